//! Deciding whether a change of policy is refused.

use rolewall_policy::api::{Lifeline, Mode};
use rolewall_policy::cluster::{Identity, Snapshot};
use rolewall_policy::net::API_PORT;
use rolewall_policy::plan::{CompileError, Compiler, Plan};
use rolewall_policy::resolve::PolicySet;

use super::check::PortCheck;
use super::connections;
use super::facts::Facts;
use super::links::Links;
use super::machines::Machines;
use super::requirements::{self, Requirement};
use super::violation::Violation;

/// If this many Nodes get through, a single one that does not is likelier to be at fault than the policy.
const ENOUGH_OTHERS: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lockout {
    pub lifeline: Lifeline,
    /// The message names the lifeline, a packet, the rule that drops it, and the fix.
    pub message: String,
    /// The policy whose rule drops the packet, if a rule does.
    pub policy: Option<String>,
}

/// What the guard has found. Each list of lock-outs has at most one for a lifeline.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Findings {
    pub refused: Vec<Lockout>,
    /// The lock-outs that would be refused if the Audit policies were enforced.
    pub would_refuse: Vec<Lockout>,
    pub warnings: Vec<String>,
}

/// Compiles the plan that [`guard`] takes. It asks what the rules mean, which the plan in force hides by its
/// allowance for masquerade.
pub fn plan_for_guard(compiler: &Compiler<'_>, identity: &Identity) -> Result<Plan, CompileError> {
    compiler.compile_rules(identity, &identity.local_addresses(), |rule| rule.published.is_none())
}

/// `before` is the last good policy, compiled against the same Nodes. What it cuts too is no reason to
/// refuse, or one odd Node could hold up every change.
pub fn guard(
    (policies, plan): (&PolicySet, &Plan),
    before: Option<(&PolicySet, &Plan)>,
    cluster: &Snapshot,
    facts: &Facts,
    links: Links<'_>,
) -> Findings {
    let requirements = requirements::of(facts, &Machines::new(cluster, API_PORT));
    let mut findings = Findings::default();
    for view in &policies.views {
        let cuts =
            if view.mode == Mode::Enforce { &mut findings.refused } else { &mut findings.would_refuse };
        for requirement in
            requirements.iter().filter(|requirement| !view.may_cut.contains(&requirement.lifeline))
        {
            let (refused, excused) = find_violations(requirement, plan, view.mode, before, links);
            if cuts.iter().all(|cut| cut.lifeline != requirement.lifeline) {
                cuts.extend(refused.map(|violation| Lockout {
                    lifeline: requirement.lifeline,
                    message: violation.to_string(),
                    policy: Some(violation.outcome().policy.to_string()).filter(|name| !name.is_empty()),
                }));
            }
            findings.warnings.extend(excused.map(|violation| violation.to_string()));
        }
    }
    findings.warnings.extend(connections::warnings(
        &requirements,
        plan,
        before.map(|(_, plan)| plan),
        facts,
        links,
    ));
    findings
}

/// The violation that is a reason to refuse the plan, and the one that is only worth a warning.
fn find_violations<'a>(
    requirement: &'a Requirement<'a>,
    plan: &Plan,
    mode: Mode,
    before: Option<(&PolicySet, &Plan)>,
    links: Links<'a>,
) -> (Option<Violation<'a>>, Option<Violation<'a>>) {
    let blocked_peers = PortCheck::new(requirement, plan, links).blocked_peers(mode);
    let (mut excused, mut refused): (Vec<_>, Vec<_>) = match before {
        _ if blocked_peers.is_empty() => return (None, None),
        Some((policies, plan)) if !policies.may_cut(requirement.lifeline) => {
            let earlier = PortCheck::new(requirement, plan, links);
            blocked_peers
                .into_iter()
                .partition(|blocked_peer| earlier.blocked_peer(blocked_peer.machine, Mode::Enforce).is_some())
        }
        _ => (Vec::new(), blocked_peers),
    };
    if requirement.is_for_all_nodes()
        && refused.len() == 1
        && requirement.machines().len() - excused.len() > ENOUGH_OTHERS
    {
        excused.append(&mut refused);
    }
    (Violation::new(requirement, refused), Violation::new(requirement, excused))
}
