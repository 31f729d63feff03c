//! Which Nodes each role has, found without trying each role on each Node.

use fixedbitset::FixedBitSet;
use foldhash::HashMap;
use indexmap::IndexMap;

use super::identity::Identity;
use super::node::{Node, NodeFields};
use super::snapshot::Snapshot;
use crate::api::Selector;
use crate::resolve::Role;

/// One role's Nodes, by their positions in the snapshot.
pub struct RoleNodes {
    /// The Nodes that the role's selector matches.
    pub selected: FixedBitSet,
    /// The Nodes that have an address in the role's `cidrs`.
    pub covered: FixedBitSet,
}

impl RoleNodes {
    pub fn members(&self) -> FixedBitSet {
        &self.selected | &self.covered
    }
}

/// The Nodes that have one label.
#[derive(Default)]
struct Holders<'a> {
    all: FixedBitSet,
    by_value: HashMap<&'a str, Vec<usize>>,
}

/// The Nodes of each of `roles`. For one machine, [`Role::is_held_by`] gives the same answer.
pub fn index_roles(roles: &[&Role], cluster: &Snapshot) -> Vec<RoleNodes> {
    let conditions = roles.iter().flat_map(|role| &role.selector).flat_map(Selector::conditions);
    let mut labels: HashMap<_, _> = conditions.map(|condition| (condition.key, Holders::default())).collect();
    for (position, node) in cluster.nodes().iter().enumerate() {
        for (key, value) in node.labels.iter() {
            if let Some(holders) = labels.get_mut(key) {
                holders.all.grow_and_insert(position);
                holders.by_value.entry(value).or_default().push(position);
            }
        }
    }
    let nodes_of = |role: &&Role| {
        let select = |selector| select(selector, &labels, cluster.nodes().len());
        let claims = role.cidrs.iter().flat_map(|range| cluster.claims_within(range));
        RoleNodes {
            selected: role.selector.as_ref().map(select).unwrap_or_default(),
            covered: claims.map(|&(_, position)| position).collect(),
        }
    };
    roles.iter().map(nodes_of).collect()
}

fn select(selector: &Selector, labels: &HashMap<&str, Holders<'_>>, node_count: usize) -> FixedBitSet {
    let mut selected = FixedBitSet::with_capacity(node_count);
    selected.insert_range(..);
    for condition in selector.conditions() {
        let Holders { all, by_value } = &labels[condition.key];
        let holders = match condition.values {
            Some(values) => {
                values.iter().filter_map(|value| by_value.get(value)).flatten().copied().collect()
            }
            None => all.clone(),
        };
        match condition.is_needed {
            true => selected.intersect_with(&holders),
            false => selected.difference_with(&holders),
        }
    }
    selected
}

/// Groups the positions of the `machines` that have the same roles. A key holds positions among `roles`.
pub fn group_by_roles(roles: &[&Role], machines: &[Identity]) -> IndexMap<FixedBitSet, Vec<usize>> {
    let as_node = |machine: &Identity| {
        let (labels, addresses) = (machine.labels.clone().unwrap_or_default(), machine.addresses.clone());
        Node::from(NodeFields { labels, addresses, ..NodeFields::default() })
    };
    let cluster = Snapshot::of_nodes(machines.iter().map(as_node).collect::<Vec<_>>());
    let mut told = HashMap::<_, Vec<_>>::default();
    for (position, machine) in machines.iter().enumerate() {
        machine.roles.iter().for_each(|name| told.entry(name).or_default().push(position));
    }

    let mut held = vec![FixedBitSet::with_capacity(roles.len()); machines.len()];
    for (index, RoleNodes { selected, covered }) in index_roles(roles, &cluster).iter().enumerate() {
        // No selector matches a machine that has no Node.
        let selected = selected.ones().filter(|&position| machines[position].labels.is_some());
        let told = told.get(&roles[index].name).into_iter().flatten().copied();
        selected.chain(covered.ones()).chain(told).for_each(|position| held[position].insert(index));
    }
    let mut groups = IndexMap::<_, Vec<_>>::new();
    for (position, held) in held.into_iter().enumerate() {
        groups.entry(held).or_default().push(position);
    }
    groups
}
