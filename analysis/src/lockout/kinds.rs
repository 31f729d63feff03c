//! Grouping Nodes that get the same rules for their lifelines, so that one check does for a whole group.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;

use indexmap::IndexSet;
use rolewall_policy::api::Action;
use rolewall_policy::cluster::{Node, PeerGroup};
use rolewall_policy::net::ProtoPort;
use rolewall_policy::resolve::{Peer, Rule, View};

use super::rules_by_role::RulesByRole;

/// What a Node is taken to serve, beside SSH and the kubelet.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Duties {
    pub has_api: bool,
    pub has_etcd: bool,
}

/// The position of the first Node of each kind that has an address.
pub fn one_of_each(
    indexes: &mut [RulesByRole<'_>],
    nodes: &[Node],
    ports: &[ProtoPort],
    duties: impl Fn(&Node) -> Duties,
) -> Vec<usize> {
    let numbers: Vec<_> = indexes.iter().map(|by_role| number_alike(by_role.view, ports)).collect();
    let (mut by_roles, mut by_effects, mut firsts) = (HashSet::new(), HashSet::new(), Vec::new());
    for (position, node) in nodes.iter().enumerate().filter(|(_, node)| !node.addresses.is_empty()) {
        let roles: Vec<_> = indexes.iter().map(|by_role| by_role.roles_of[position].clone()).collect();
        if by_roles.insert((duties(node), roles)) {
            let indexes = indexes.iter_mut().zip(&numbers);
            let effects: Vec<_> =
                indexes.map(|(by_role, numbers)| effects(by_role, numbers, position, node)).collect();
            let families: Vec<_> = node.addresses.iter().map(IpAddr::is_ipv4).collect();
            firsts.extend(by_effects.insert((duties(node), families, effects)).then_some(position));
        }
    }
    firsts
}

/// A number for each rule. Rules that do the same for the same peers on `ports` share a number.
fn number_alike(view: &View, ports: &[ProtoPort]) -> Vec<usize> {
    // Each rule's literal addresses are a network of their own, however alike they are.
    let meaning = |&peer: &Peer| match peer {
        Peer::Network(network) if view.definitions.networks[network].name.is_none() => {
            (None, Some(&view.definitions.networks[network].addresses))
        }
        _ => (Some(peer), None),
    };
    let mut numbers = IndexSet::new();
    let number = |rule: &Rule| {
        let peers: Vec<_> = rule.direction.peer_and_own(&rule.from, &rule.to).0.iter().map(meaning).collect();
        let ports: Vec<_> = ports.iter().map(|&proto_port| rule.ports.contains(proto_port)).collect();
        let rank = (rule.priority, rule.action == Action::Deny, rule.is_forward_only);
        numbers.insert_full((rule.direction, rank, peers, ports)).0
    };
    view.rules.iter().map(number).collect()
}

/// A match between a rule and one of a Node's own addresses.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Effect {
    rule_number: usize,
    /// The address's position among the Node's addresses.
    address: usize,
    /// Whether the match is by `pods`, which as a destination leaves out the node.
    is_through_pods: bool,
}

fn effects(
    by_role: &mut RulesByRole<'_>,
    numbers: &[usize],
    position: usize,
    node: &Node,
) -> BTreeSet<Effect> {
    let mut effects = BTreeSet::new();
    for index in by_role.rules_of(position) {
        let (rule, rule_number) = (&by_role.view.rules[index], numbers[index]);
        let (_, own) = rule.direction.peer_and_own(&rule.from, &rule.to);
        // A rule that is the same on every node tells no two Nodes apart.
        if rule.roles.is_none() && (own.contains(&Peer::Any) || own.contains(&Peer::Local)) {
            continue;
        }
        for &peer in own {
            let (addresses, is_through_pods) =
                (by_role.membership.addresses(PeerGroup::Peer(peer)), peer == Peer::Pods);
            let held = (0..node.addresses.len()).filter(|&at| addresses.contains(node.addresses[at]));
            effects.extend(held.map(|address| Effect { rule_number, address, is_through_pods }));
        }
    }
    effects
}
