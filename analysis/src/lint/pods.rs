//! What the rules mean for pods, where that may surprise their author.

use rolewall_policy::api::Action;
use rolewall_policy::cluster::{Membership, PeerGroup};
use rolewall_policy::diagnostic::Diagnostic;
use rolewall_policy::net::Direction;
use rolewall_policy::plan::LinkClasses;
use rolewall_policy::resolve::{Peer, PolicySet, Rule};

/// Names each rule whose meaning for pods is not what it was in 0.1.0, when a masqueraded pod passed as its node.
/// They are no mistakes, so they are notes and not warnings.
pub fn notes(policies: &PolicySet) -> Vec<String> {
    let changes = [
        (
            Direction::Ingress,
            Action::Allow,
            Named::Nodes,
            "a masqueraded pod no longer gets in as its node by",
        ),
        (Direction::Ingress, Action::Allow, Named::Pods, "masqueraded pods now get in by"),
        (Direction::Ingress, Action::Deny, Named::Pods, "masqueraded pods are now denied by"),
        (
            Direction::Egress,
            Action::Allow,
            Named::Nodes,
            "a masqueraded pod no longer gets out as its node by",
        ),
        (Direction::Egress, Action::Allow, Named::Pods, "masqueraded pods now get out by"),
        (
            Direction::Egress,
            Action::Deny,
            Named::Nodes,
            "a masqueraded pod is no longer kept in as its node by",
        ),
        (Direction::Egress, Action::Deny, Named::Pods, "masqueraded pods are now kept in by"),
    ];
    let note = |(direction, action, named, change)| {
        let rules = policies.views.iter().flat_map(|view| view.own_rules());
        let changed = rules.filter(|rule| {
            (rule.direction, rule.action, only_named(rule)) == (direction, action, Some(named))
        });
        let names: Vec<_> = changed.map(|rule| format!("{:?}", rule.name)).collect();
        let rules = if names.len() == 1 { "rule" } else { "rules" };
        (!names.is_empty()).then(|| format!("since 0.2.0, {change} the {rules} {}", names.join(", ")))
    };
    changes.into_iter().filter_map(note).collect()
}

#[derive(Clone, Copy, PartialEq)]
enum Named {
    Nodes,
    Pods,
}

/// Whether the rule's sources may hold nodes and no pods, or pods and not all nodes.
fn only_named(rule: &Rule) -> Option<Named> {
    let has = |peer| rule.from.contains(&peer);
    let may_hold_nodes = |peer: &Peer| matches!(peer, Peer::Nodes | Peer::Role(_));
    match () {
        () if has(Peer::Any) || has(Peer::Nodes) && has(Peer::Pods) || rule.published.is_some() => None,
        () if has(Peer::Pods) => Some(Named::Pods),
        () => rule.from.iter().any(may_hold_nodes).then_some(Named::Nodes),
    }
}

/// Warns of a rule for pods that a deny of some Nodes outranks. The receiver sees only the Node's address.
pub fn denied_with_their_nodes(membership: &Membership<'_>) -> impl Iterator<Item = Diagnostic> {
    let nodes = membership.addresses(PeerGroup::Peer(Peer::Nodes));
    let is_of_pods = |peer: &Peer| matches!(peer, Peer::Pods | Peer::Workload(_));
    let (mut denies, links) = (Vec::<&Rule>::new(), LinkClasses::of_rules(&membership.view.rules));
    membership.view.own_rules().filter(|rule| rule.direction == Direction::Ingress).filter_map(move |rule| {
        if rule.action == Action::Deny {
            let addresses = |&peer: &Peer| membership.addresses(PeerGroup::Peer(peer));
            let kept = rule.except.iter().fold(nodes.clone(), |kept, peer| kept.without(&addresses(peer)).into());
            let names_nodes = |peer: &Peer| {
                let is_of_nodes = matches!(peer, Peer::Nodes | Peer::Role(_)) && !rule.except.contains(peer);
                is_of_nodes && !rule.except.contains(&Peer::Nodes) || addresses(peer).overlaps(&kept)
            };
            let spares_pods = !rule.from.contains(&Peer::Any) && !rule.from.contains(&Peer::Pods)
                || rule.except.iter().any(is_of_pods);
            denies.extend((spares_pods && rule.from.iter().any(names_nodes)).then_some(rule));
            return None;
        }
        let shares_a_role = |deny: &Rule| match (&deny.roles, &rule.roles) {
            (Some(ones), Some(others)) => ones.iter().any(|role| others.contains(role)),
            _ => true,
        };
        let shares_a_link =
            |deny: &Rule| !links.set(deny.interfaces.as_deref()).is_disjoint(&links.set(rule.interfaces.as_deref()));
        let mut earlier = denies.iter().filter(|_| rule.from.iter().any(is_of_pods) && rule.to.contains(&Peer::Local));
        let deny = earlier.find(|deny| deny.ports.overlaps(&rule.ports) && shares_a_role(deny) && shares_a_link(deny))?;
        Some(rule.place.warning(format!(
            "rule {:?} does not admit the masqueraded pods of the nodes that rule {:?} denies; if it should, give it a \
             lower priority number",
            rule.name, deny.name
        )))
    })
}
