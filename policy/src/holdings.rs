//! Which roles machines have, and so which rules.

use std::collections::{HashMap, HashSet};

use fixedbitset::FixedBitSet;

use crate::membership::Identity;
use crate::names::Role;
use crate::nodes::{Node, NodeFields};
use crate::policy_set::View;
use crate::roster::Roster;
use crate::rule::Rule;

impl View {
    /// By role.
    pub fn held_by(&self, node: &Identity) -> Vec<bool> {
        self.definitions.roles.iter().map(|role| role.is_held_by(node)).collect()
    }

    /// Those that have expired too.
    pub fn rules_for(&self, node: &Identity) -> impl Iterator<Item = &Rule> + use<'_> {
        let held = self.held_by(node);
        self.rules.iter().filter(move |rule| rule.applies_with(&held))
    }

    pub fn roles_with_rules(&self) -> HashSet<usize> {
        self.rules.iter().flat_map(|rule| rule.roles.iter().flatten().copied()).collect()
    }
}

/// For each machine, the positions among `roles` of those that it has. It does not try each role on each
/// machine.
pub(crate) fn roles_held(roles: &[&Role], machines: &[Identity]) -> Vec<FixedBitSet> {
    let as_node = |machine: &Identity| {
        let (labels, addresses) = (machine.labels.clone().unwrap_or_default(), machine.addresses.clone());
        Node::from(NodeFields { labels, addresses, ..NodeFields::default() })
    };
    let nodes: Vec<_> = machines.iter().map(as_node).collect();
    let roster = Roster::new(roles.iter().copied(), &nodes);
    let mut told = HashMap::<_, Vec<_>>::new();
    for (position, machine) in machines.iter().enumerate() {
        machine.roles.iter().for_each(|name| told.entry(name).or_default().push(position));
    }

    let mut held = vec![FixedBitSet::with_capacity(roles.len()); machines.len()];
    for (index, role) in roles.iter().enumerate() {
        // No selector matches a machine that has no Node.
        let selected = roster.selected_by(role).into_ones().filter(|&at| machines[at].labels.is_some());
        let told = told.get(&role.name).into_iter().flatten().copied();
        for position in selected.chain(roster.covered_by(role).into_ones()).chain(told) {
            held[position].insert(index);
        }
    }
    held
}
