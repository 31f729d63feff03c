//! Nodes that get the same rules for their lifelines, so that one trial does for all of them.

use std::collections::{BTreeSet, HashMap, HashSet};

use indexmap::IndexSet;
use jiff::Timestamp;

use crate::document::Action;
use crate::membership::{Group, Membership};
use crate::names::Peer;
use crate::nodes::Node;
use crate::policy_set::{PolicySet, View};
use crate::roster::Roster;
use crate::rule::Rule;
use crate::series::Direction;
use crate::service::Service;

/// The first Node of each kind that has an address. Nodes whose `duties` differ are of different kinds.
pub fn one_of_each<'a>(
    policies: &PolicySet,
    memberships: &mut [Membership<'_>],
    nodes: &'a [Node],
    services: &[Service],
    now: Timestamp,
    duties: impl Fn(&Node) -> [bool; 2],
) -> Vec<&'a Node> {
    let views: Vec<_> = policies.views.iter().map(|view| Effects::new(view, nodes, services, now)).collect();
    let (mut by_roles, mut by_effects, mut firsts) = (HashSet::new(), HashSet::new(), Vec::new());
    for (position, node) in nodes.iter().enumerate().filter(|(_, node)| !node.addresses.is_empty()) {
        let roles: Vec<_> = views.iter().map(|view| &view.roles_of[position]).collect();
        if by_roles.insert((duties(node), roles)) {
            let effects = views.iter().zip(&mut *memberships);
            let effects: Vec<_> =
                effects.map(|(view, membership)| view.on(position, node, membership)).collect();
            let families: Vec<_> = node.addresses.iter().map(|address| address.is_ipv4()).collect();
            firsts.extend(by_effects.insert((duties(node), families, effects)).then_some(node));
        }
    }
    firsts
}

/// One view's rules, with one number for those that do the same to the lifelines' ports.
struct Effects<'a> {
    /// By role, where `None` is every node. Each has its rule's own end.
    given_by: HashMap<Option<usize>, Vec<(usize, &'a [Peer])>>,
    /// By Node. Only the roles that have rules.
    roles_of: Vec<Vec<usize>>,
}

impl<'a> Effects<'a> {
    fn new(view: &'a View, nodes: &[Node], services: &[Service], now: Timestamp) -> Self {
        let (mut numbers, mut given_by) = (IndexSet::new(), HashMap::<_, Vec<_>>::new());
        for rule in view.rules.iter().filter(|rule| !rule.has_expired(now)) {
            let (peers, own) = ends(rule);
            // Each rule's literal addresses are a network of their own, however alike they are.
            let peers = peers.iter().map(|&peer| match peer {
                Peer::Network(network) if view.definitions.networks[network].name.is_none() => {
                    (None, Some(&view.definitions.networks[network].addresses))
                }
                _ => (Some(peer), None),
            });
            let ports: Vec<_> = services.iter().map(|&service| rule.services.contains(service)).collect();
            let rank = (rule.priority, rule.action == Action::Deny, rule.is_forward_only);
            let number = numbers.insert_full((rule.direction, rank, peers.collect::<Vec<_>>(), ports)).0;
            let roles = rule.roles.iter().flatten().copied().map(Some);
            for role in roles.chain(rule.roles.is_none().then_some(None)) {
                given_by.entry(role).or_default().push((number, own));
            }
        }
        // What is the same on every node tells none apart.
        given_by.entry(None).or_default().retain(|(_, own)| !own.contains(&Peer::Any));

        let (roles, mut roles_of) = (&view.definitions.roles, vec![Vec::new(); nodes.len()]);
        let roster = Roster::new(roles, nodes);
        for (index, role) in
            roles.iter().enumerate().filter(|(index, _)| given_by.contains_key(&Some(*index)))
        {
            let members = &roster.selected_by(role) | &roster.covered_by(role);
            members.ones().for_each(|position| roles_of[position].push(index));
        }
        Self { given_by, roles_of }
    }

    /// Each effect, with each of the Node's addresses that it is for.
    fn on(
        &self,
        position: usize,
        node: &Node,
        membership: &mut Membership<'_>,
    ) -> BTreeSet<(usize, usize, bool)> {
        let roles = self.roles_of[position].iter().copied().map(Some).chain([None]);
        let mut effects = BTreeSet::new();
        for &(number, own) in roles.flat_map(|role| &self.given_by[&role]) {
            for &peer in own {
                let addresses = membership.addresses(Group::Peer(peer));
                let held = (0..node.addresses.len()).filter(|&at| addresses.contains(node.addresses[at]));
                // As a destination, `pods` leaves out the node.
                effects.extend(held.map(|at| (number, at, peer == Peer::Pods)));
            }
        }
        effects
    }
}

/// The peer's, and the node's own.
fn ends(rule: &Rule) -> (&[Peer], &[Peer]) {
    if rule.direction == Direction::Ingress { (&rule.from, &rule.to) } else { (&rule.to, &rule.from) }
}
