//! The rules that bear on a lifeline, filed by role, so that a machine's plan costs only its own rules.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use jiff::Timestamp;
use rolewall_policy::cluster::{Identity, Membership, Node, roles_held};
use rolewall_policy::net::{ProtoPort, Range};
use rolewall_policy::plan::{Plan, PlanBuilder};
use rolewall_policy::resolve::View;

/// One view's rules, filed by role. A rule or a role goes by its position in the view, and a machine by its
/// position in the list that was given to `new`.
pub struct RulesByRole<'a> {
    pub view: &'a View,
    pub membership: Membership<'a>,
    /// The roles of each machine. Only the roles that have rules are listed.
    pub roles_of: Vec<Vec<usize>>,
    everywhere: Vec<usize>,
    by_role: HashMap<usize, Vec<usize>>,
}

impl<'a> RulesByRole<'a> {
    pub fn new(
        view: &'a View,
        nodes: &'a [Node],
        machines: &[Identity],
        ports: &[ProtoPort],
        now: Timestamp,
    ) -> Self {
        let (mut everywhere, mut by_role) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        for (index, rule) in view.rules.iter().enumerate() {
            if rule.has_expired(now) || !ports.iter().any(|&proto_port| rule.ports.contains(proto_port)) {
                continue;
            }
            match &rule.roles {
                Some(roles) => roles.iter().for_each(|&role| by_role.entry(role).or_default().push(index)),
                None => everywhere.push(index),
            }
        }
        let with_rules: Vec<_> = by_role.keys().copied().collect();
        let roles: Vec<_> = with_rules.iter().map(|&role| &view.definitions.roles[role]).collect();
        let held = roles_held(&roles, machines);
        let roles_of = held.iter().map(|held| held.ones().map(|at| with_rules[at]).collect()).collect();
        Self { view, membership: Membership::new(&view.definitions, nodes), roles_of, everywhere, by_role }
    }

    /// The rules of `machine`, in order of precedence.
    pub fn rules_of(&self, machine: usize) -> BTreeSet<usize> {
        let of_roles = self.roles_of[machine].iter().flat_map(|role| &self.by_role[role]);
        of_roles.chain(&self.everywhere).copied().collect()
    }
}

/// A plan that stops the same packets as the machine's real one, on the ports that the rules were filed for.
/// It is `None` past the limit of rules, where the policies are refused in any case.
pub fn plan(
    indexes: &mut [RulesByRole<'_>],
    machine: usize,
    addresses: &[IpAddr],
    now: Timestamp,
) -> Option<Plan> {
    let local = addresses.iter().copied().map(Range::one).collect();
    let mut builder = PlanBuilder::new(&local, now);
    for by_role in indexes {
        let rules = by_role.rules_of(machine).into_iter().map(|rule| &by_role.view.rules[rule]).collect();
        builder.add_view(by_role.view.mode, rules, &mut by_role.membership).ok()?;
    }
    Some(builder.finish())
}
