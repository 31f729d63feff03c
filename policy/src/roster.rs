//! Which Nodes a role has, found without trying each role on each Node.

use std::collections::HashMap;
use std::net::IpAddr;

use fixedbitset::FixedBitSet;

use crate::names::Role;
use crate::nodes::Node;

/// Its answers are sets of positions among the Nodes.
pub(crate) struct Roster<'a> {
    nodes: &'a [Node],
    /// Only the labels that some role asks about.
    labels: HashMap<&'a str, Holders<'a>>,
    /// In order.
    addresses: Vec<(IpAddr, usize)>,
}

#[derive(Default)]
struct Holders<'a> {
    all: FixedBitSet,
    by_value: HashMap<&'a str, Vec<usize>>,
}

impl<'a> Roster<'a> {
    /// It can answer for `roles` only.
    pub fn new(roles: impl IntoIterator<Item = &'a Role>, nodes: &'a [Node]) -> Self {
        let selectors = roles.into_iter().filter_map(|role| role.selector.as_ref());
        let keys = selectors.flat_map(|selector| selector.conditions().map(|condition| condition.key));
        let mut labels: HashMap<_, _> = keys.map(|key| (key, Holders::default())).collect();
        let mut addresses = Vec::new();
        for (position, node) in nodes.iter().enumerate() {
            addresses.extend(node.addresses.iter().map(|&address| (address, position)));
            for (key, value) in &node.labels {
                if let Some(holders) = labels.get_mut(key.as_str()) {
                    holders.all.grow_and_insert(position);
                    holders.by_value.entry(value).or_default().push(position);
                }
            }
        }
        addresses.sort_unstable();
        Self { nodes, labels, addresses }
    }

    pub fn selected_by(&self, role: &Role) -> FixedBitSet {
        let mut selected = self.nobody();
        let Some(selector) = &role.selector else { return selected };
        selected.insert_range(..);
        for condition in selector.conditions() {
            let holders = &self.labels[condition.key];
            let holders = condition.values.map_or_else(
                || holders.all.clone(),
                |values| {
                    let mut with_one = self.nobody();
                    with_one.extend(
                        values.iter().filter_map(|value| holders.by_value.get(value)).flatten().copied(),
                    );
                    with_one
                },
            );
            match condition.is_needed {
                true => selected.intersect_with(&holders),
                false => selected.difference_with(&holders),
            }
        }
        selected
    }

    /// Those with an address in its `cidrs`.
    pub fn covered_by(&self, role: &Role) -> FixedBitSet {
        let mut covered = self.nobody();
        for span in role.cidrs.iter() {
            let start = self.addresses.partition_point(|&(address, _)| address < span.first);
            let end = self.addresses.partition_point(|&(address, _)| address <= span.last);
            covered.extend(self.addresses[start..end].iter().map(|&(_, position)| position));
        }
        covered
    }

    pub fn member_count(&self, role: &Role) -> usize {
        self.selected_by(role).union_count(&self.covered_by(role))
    }

    fn nobody(&self) -> FixedBitSet {
        FixedBitSet::with_capacity(self.nodes.len())
    }
}
