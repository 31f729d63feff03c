//! Which Nodes a role has, found without trying each role on each Node.

use std::cell::OnceCell;
use std::net::IpAddr;

use fixedbitset::FixedBitSet;
use foldhash::HashMap;

use super::identity::Identity;
use super::node::{Node, NodeFields};
use crate::net::{Key, Range};
use crate::resolve::Role;

/// An index of Nodes by label and by address. It answers with sets of positions in `nodes`.
pub struct NodeIndex<'a> {
    pub nodes: &'a [Node],
    /// The Nodes that have each label. Only the labels that some role asks about are indexed.
    labels: HashMap<&'a str, Holders<'a>>,
    claims: OnceCell<Vec<(IpAddr, usize)>>,
}

#[derive(Default)]
struct Holders<'a> {
    all: FixedBitSet,
    by_value: HashMap<&'a str, Vec<usize>>,
}

impl<'a> NodeIndex<'a> {
    /// The index can evaluate the selectors of `roles`, and no others.
    pub fn new(roles: impl IntoIterator<Item = &'a Role>, nodes: &'a [Node]) -> Self {
        let selectors = roles.into_iter().filter_map(|role| role.selector.as_ref());
        let keys = selectors.flat_map(|selector| selector.conditions().map(|condition| condition.key));
        let mut labels: HashMap<_, _> = keys.map(|key| (key, Holders::default())).collect();
        for (position, node) in nodes.iter().enumerate() {
            for (key, value) in node.labels.iter() {
                if let Some(holders) = labels.get_mut(key) {
                    holders.all.grow_and_insert(position);
                    holders.by_value.entry(value).or_default().push(position);
                }
            }
        }
        Self { nodes, labels, claims: OnceCell::new() }
    }

    /// Each claimed address with its Node's position, sorted by address.
    pub fn claims(&self) -> &[(IpAddr, usize)] {
        self.claims.get_or_init(|| {
            let nodes = self.nodes.iter().zip(0..);
            let mut claims: Vec<_> = nodes
                .flat_map(|(node, position)| node.addresses.iter().map(move |&a| (a, position)))
                .collect();
            claims.sort_unstable_by_key(|&(address, _)| address.rank());
            claims
        })
    }

    pub fn claims_within(&self, range: Range<IpAddr>) -> &[(IpAddr, usize)] {
        let start = self.claims().partition_point(|&(address, _)| address < range.first);
        let end = self.claims().partition_point(|&(address, _)| address <= range.last);
        &self.claims()[start..end]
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

    /// The Nodes that have an address in the role's `cidrs`.
    pub fn covered_by(&self, role: &Role) -> FixedBitSet {
        let mut covered = self.nobody();
        for range in role.cidrs.iter() {
            covered.extend(self.claims_within(range).iter().map(|&(_, position)| position));
        }
        covered
    }

    pub fn members(&self, role: &Role) -> FixedBitSet {
        &self.selected_by(role) | &self.covered_by(role)
    }

    fn nobody(&self) -> FixedBitSet {
        FixedBitSet::with_capacity(self.nodes.len())
    }
}

/// For each machine, the positions among `roles` of those that it has. It does not try each role on each
/// machine.
pub fn roles_held(roles: &[&Role], machines: &[Identity]) -> Vec<FixedBitSet> {
    let as_node = |machine: &Identity| {
        let (labels, addresses) = (machine.labels.clone().unwrap_or_default(), machine.addresses.clone());
        Node::from(NodeFields { labels, addresses, ..NodeFields::default() })
    };
    let nodes: Vec<_> = machines.iter().map(as_node).collect();
    let node_index = NodeIndex::new(roles.iter().copied(), &nodes);
    let mut told = HashMap::<_, Vec<_>>::default();
    for (position, machine) in machines.iter().enumerate() {
        machine.roles.iter().for_each(|name| told.entry(name).or_default().push(position));
    }

    let mut held = vec![FixedBitSet::with_capacity(roles.len()); machines.len()];
    for (index, role) in roles.iter().enumerate() {
        // No selector matches a machine that has no Node.
        let selected = node_index.selected_by(role).into_ones().filter(|&at| machines[at].labels.is_some());
        let told = told.get(&role.name).into_iter().flatten().copied();
        for position in selected.chain(node_index.covered_by(role).into_ones()).chain(told) {
            held[position].insert(index);
        }
    }
    held
}
