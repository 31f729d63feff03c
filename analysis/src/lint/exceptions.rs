//! Entries of `except` that leave nothing out.

use std::net::IpAddr;

use rolewall_policy::diagnostic::Diagnostic;
use rolewall_policy::net::{Range, RangeSet};
use rolewall_policy::resolve::{Definitions, Peer, Rule, View};

use crate::reach::cidrs;

pub fn without_effect(view: &View) -> impl Iterator<Item = Diagnostic> {
    view.own_rules().filter_map(|rule| {
        let entry = rule.except.iter().find_map(|&peer| outside(rule, peer, &view.definitions))?;
        let key = rule.direction.peer_key();
        Some(rule.place.warning(format!(
            "rule {:?} excepts {entry}, which is not in its {key:?}; mend the entry, or remove it",
            rule.name
        )))
    })
}

/// The text of an entry that has nothing in common with the rule's peers, whichever Nodes the cluster has.
fn outside(rule: &Rule, excepted: Peer, definitions: &Definitions) -> Option<String> {
    let (peers, _) = rule.direction.peer_and_own(&rule.from, &rule.to);
    let name = definitions.name_of(excepted).map(|name| format!("{name:?}"));
    if peers.is_empty() {
        return None;
    }
    if (excepted == Peer::Pods || excepted.is_workload()) && !peers.iter().any(|peer| peer.may_hold_pods()) {
        return name;
    }
    let lists: Vec<_> = peers.iter().map(|&peer| fixed_list(peer, definitions)).collect::<Option<_>>()?;
    let is_outside = |range: &Range<IpAddr>| lists.iter().all(|list| list.within(*range).next().is_none());
    let mut ranges = fixed_list(excepted, definitions)?.iter();
    match name {
        Some(name) => ranges.all(|range| is_outside(&range)).then_some(name),
        None => cidrs(ranges.find(is_outside)?).next(),
    }
}

/// The addresses of a peer that the policies spell out in full. An empty list is yet to be filled in.
fn fixed_list(
    peer: Peer,
    Definitions { roles, networks, pods, .. }: &Definitions,
) -> Option<&RangeSet<IpAddr>> {
    let list = match peer {
        Peer::Network(network) => &*networks[network].addresses,
        Peer::Role(role) if roles[role].selector.is_none() => &roles[role].cidrs,
        Peer::Pods => &*pods.as_ref()?.addresses,
        _ => return None,
    };
    (!list.is_empty()).then_some(list)
}
