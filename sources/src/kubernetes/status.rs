//! What each policy's `status` should say. One controller writes it, however many nodes there are.

use jiff::Timestamp;
use rolewall_analysis::lint;
use rolewall_policy::cluster::{Membership, Snapshot};
use rolewall_policy::diagnostic::{Diagnostic, Diagnostics, Severity};
use rolewall_policy::plan::Compiler;
use rolewall_policy::resolve::Role;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::objects::PolicyObject;
use crate::policies::Policies;

/// The longest spec that `lastAccepted` copies. With the spec, kubectl's copy of it and the managed fields,
/// the object must stay under 1.5 MiB.
const MAX_COPY: usize = 256 << 10;

/// What rolewall makes of the policy.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    /// The generation that this status is about.
    observed_generation: i64,
    /// Accepted is True if the agents can take the policy. A node that still cannot sends an Event.
    conditions: Vec<Condition>,
    /// While any policy has errors, the agents keep the last good policies.
    errors: Vec<String>,
    /// What is likely to be a mistake, though it stops nothing.
    warnings: Vec<String>,
    /// The roles that this policy defines.
    roles: Vec<RoleStatus>,
    /// The spec when it was last accepted, as JSON. An agent that starts while a policy has errors
    /// enforces these.
    last_accepted: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Condition {
    /// Accepted.
    r#type: String,
    /// True or False.
    status: String,
    /// Valid, Invalid, or Blocked if another policy is invalid.
    reason: String,
    /// The first error, if there is one.
    message: String,
    /// When the status last changed.
    last_transition_time: String,
    /// The generation that this condition is about.
    observed_generation: i64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
struct RoleStatus {
    /// The role's name.
    name: String,
    /// How many Nodes have the role.
    members: i64,
}

/// What all the policies come to, worked out once for all their statuses.
pub struct Review<'a> {
    /// Each role, and how many Nodes have it.
    roles: Vec<(&'a Role, usize)>,
    warnings: Vec<Diagnostic>,
}

impl<'a> Review<'a> {
    pub fn new(policies: &'a Policies, cluster: &'a Snapshot) -> Self {
        let compiler = Compiler::new(&policies.set, cluster, Timestamp::now());
        let roles = compiler.memberships.iter().flat_map(Membership::own_roles);
        Self {
            roles: roles.map(|(_, role, nodes)| (role, nodes.members().count_ones(..))).collect(),
            warnings: policies.warnings.iter().cloned().chain(lint::warnings(&compiler, true)).collect(),
        }
    }
}

/// The object's status as it should be, if it is not so already.
pub fn correction(object: &PolicyObject, review: &Result<Review<'_>, &Diagnostics>) -> Option<Status> {
    let (name, generation) = (&object.metadata.name, object.metadata.generation);
    let old: Status = serde_json::from_value(object.status.clone()).unwrap_or_default();
    let mut new = Status { observed_generation: generation, ..Status::default() };
    let (reason, message) = match review {
        Ok(Review { roles, warnings }) => {
            new.warnings = messages_about(name, warnings);
            let own = roles.iter().filter(|(role, _)| role.policy == *name);
            new.roles = own
                .map(|&(role, members)| RoleStatus { name: role.name.clone(), members: members as i64 })
                .collect();
            // A spec that is too long is noted as empty, which keeps the other policies from
            // being enforced alone.
            let spec = object.spec.to_string();
            new.last_accepted = Some(if spec.len() <= MAX_COPY { spec } else { String::new() });
            ("Valid", String::new())
        }
        Err(found) => {
            new.errors = messages_about(name, found.of(Severity::Error));
            new.warnings = messages_about(name, found.of(Severity::Warning));
            new.last_accepted.clone_from(&old.last_accepted);
            let first_error = found.of(Severity::Error).next()?;
            match new.errors.first() {
                Some(first) => ("Invalid", first.clone()),
                // An unchanged policy that was accepted is still in force, so its status stays.
                None if old.observed_generation == generation && old.is_accepted() => return None,
                None => ("Blocked", format!("{} has errors; mend or delete it", first_error.file)),
            }
        }
    };
    let status = if review.is_ok() { "True" } else { "False" };
    let unchanged = old.conditions.first().filter(|condition| condition.status == status);
    let now = || Timestamp::now().strftime("%FT%TZ").to_string();
    new.conditions.push(Condition {
        r#type: "Accepted".into(),
        status: status.into(),
        reason: reason.into(),
        message,
        last_transition_time: unchanged.map_or_else(now, |condition| condition.last_transition_time.clone()),
        observed_generation: generation,
    });
    (new != old).then_some(new)
}

fn messages_about<'a>(policy: &str, found: impl IntoIterator<Item = &'a Diagnostic>) -> Vec<String> {
    let source = PolicyObject::source_name(policy);
    found.into_iter().filter(|found| found.file == source).map(|found| found.message.clone()).collect()
}

impl Status {
    fn is_accepted(&self) -> bool {
        self.conditions.iter().any(|condition| condition.status == "True")
    }
}
