//! Names that hold nobody, or the wrong machines.

use std::collections::HashSet;

use rolewall_policy::api::Action;
use rolewall_policy::cluster::{Membership, Node, PeerGroup};
use rolewall_policy::diagnostic::Diagnostic;
use rolewall_policy::resolve::{Peer, Rule, View};

pub fn empty_roles(membership: &Membership<'_>, are_nodes_known: bool) -> impl Iterator<Item = Diagnostic> {
    let enforcing = membership.view.roles_with_rules();
    membership.own_roles().filter_map(move |(index, role, nodes)| {
        let name = &role.name;
        let message = if role.selector.is_some() {
            let is_unmatched = are_nodes_known && nodes.selected.is_clear();
            is_unmatched.then(|| format!("the selector of role {name:?} matches no Node; check its labels"))
        } else if role.cidrs.is_empty() {
            Some(format!("role {name:?} has no members: its cidrs are empty; list its addresses"))
        } else {
            // A role that is only a peer may well stand for machines outside the cluster.
            let has_nodes = !membership.cluster.nodes().is_empty();
            let is_empty = has_nodes && enforcing.contains(&index) && nodes.covered.is_clear();
            is_empty.then(|| format!("role {name:?} has rules, but no Node lies in its cidrs; check them"))
        };
        Some(role.place.warning(message?))
    })
}

pub fn empty_pods(Membership { view, cluster, .. }: &Membership<'_>) -> Option<Diagnostic> {
    let is_empty =
        view.definitions.pods.is_none() && cluster.nodes().iter().all(|node| node.pod_cidrs.is_empty());
    let rule = first_with_pods(view).filter(|_| is_empty)?;
    Some(rule.place.warning(format!(
        "rule {:?} names \"pods\", which has no members: no Node has podCIDRs; define spec.networks.pods",
        rule.name
    )))
}

/// Warns of a deny rule, or an allow's `except`, that misses a Node, because someone else holds an address that the Node claims.
pub fn disputed_claims(membership: &Membership<'_>) -> impl Iterator<Item = Diagnostic> {
    let (view, nodes) = (membership.view, membership.cluster.nodes());
    let peers = view.own_rules().flat_map(|rule| {
        let lists =
            if rule.action == Action::Deny { [&rule.from[..], &rule.to] } else { [&rule.except[..], &[]] };
        lists.into_iter().flatten().map(move |&peer| (rule, peer))
    });
    let mut seen = HashSet::new();
    let by_claims = peers.filter(|&(_, peer)| PeerGroup::of(peer, Action::Deny) != PeerGroup::Peer(peer));
    by_claims.filter(move |&(_, peer)| seen.insert(peer)).filter_map(move |(rule, peer)| {
        let claimed = membership.addresses(PeerGroup::Peer(peer));
        let missed = claimed.without(&membership.addresses(PeerGroup::Undisputed(peer))).iter().next()?.first;
        let claims_it = |node: &&Node| {
            node.addresses.contains(&missed) || node.pod_cidrs.iter().any(|cidr| cidr.contains(&missed))
        };
        let claimants: Vec<_> =
            nodes.iter().filter(claims_it).take(2).map(|node| format!("Node {:?}", node.name)).collect();
        Some(rule.place.warning(format!(
            "rule {:?} does not {} {missed}, as the claim of {} to it is disputed; if it should, name the \
             address in the rule, or in the role's cidrs",
            rule.name,
            if rule.action == Action::Deny { "deny" } else { "leave out" },
            claimants.join(" and ")
        )))
    })
}

pub fn against_the_selector(membership: &Membership<'_>) -> impl Iterator<Item = Diagnostic> {
    let with_selectors = membership.own_roles().filter(|(_, role, _)| role.selector.is_some());
    with_selectors.filter_map(|(_, role, nodes)| {
        let mut rejected = nodes.covered.difference(&nodes.selected);
        let first = &membership.cluster.nodes()[rejected.next()?].name;
        let more = match rejected.count() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        Some(role.place.warning(format!(
            "the cidrs of role {:?} give it to Node {first:?}{more}, which its selector rejects; \
             narrow the cidrs, or mend the labels",
            role.name
        )))
    })
}

pub fn pods_among_nodes(membership: &Membership<'_>) -> Option<Diagnostic> {
    let (view, definitions) = (membership.view, &membership.view.definitions);
    let [pods, machines] = [Peer::Pods, Peer::Nodes].map(|peer| membership.addresses(PeerGroup::Peer(peer)));
    let shared = pods.iter().find_map(|range| machines.within(range).next())?.first;
    let role = definitions.roles.iter().find(|role| role.cidrs.contains(shared));
    let place = definitions.pods.as_ref().map(|pods| &pods.place).or(role.map(|role| &role.place));
    Some(place.or_else(|| Some(&first_with_pods(view)?.place))?.warning(format!(
        "\"pods\" overlaps \"nodes\" at {shared}, so a pod and a node can have each other's rights; \
         narrow the roles' cidrs, or spec.networks.pods"
    )))
}

fn first_with_pods(view: &View) -> Option<&Rule> {
    view.own_rules()
        .find(|rule| [&rule.from, &rule.to, &rule.except].iter().any(|peers| peers.contains(&Peer::Pods)))
}
