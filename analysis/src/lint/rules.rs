//! Rules that open too much, or decide nothing.

use std::collections::HashMap;
use std::net::IpAddr;

use jiff::Timestamp;
use rolewall_policy::api::Action;
use rolewall_policy::cluster::{Membership, PeerGroup};
use rolewall_policy::diagnostic::Diagnostic;
use rolewall_policy::net::{ALL_IPV4, ALL_IPV6, Direction, RangeSet, WellKnownPort, sensitive_ports};
use rolewall_policy::plan::LOOPBACK;
use rolewall_policy::resolve::{Peer, Published, Rule, View};

use super::cover::{CoverSearch, Shape};
use super::symbol::{PeerSets, fixed_addresses};
use crate::breadth::{THE_INTERNET, anyone_in, breadth};

pub fn exposing(membership: &Membership<'_>, now: Timestamp) -> impl Iterator<Item = Diagnostic> {
    let view = membership.view;
    let (mut peers, mut denies) = (PeerSets::new(view), CoverSearch::new());
    let mut strangers_of = strangers(membership);
    let matters = move |rule: &&Rule| {
        rule.direction == Direction::Ingress
            && !rule.has_expired(now)
            && empty_list(rule).is_none()
            && sensitive_ports().any(|known| rule.ports.contains(known.proto_port))
    };
    view.rules.iter().filter(matters).filter_map(move |rule| {
        let strangers = strangers_of(rule)?;
        let shape = Shape::of(rule, &mut peers);
        if rule.action == Action::Deny {
            // A deny that spares only a few still keeps the internet out.
            let spares_few = anyone_in(&excepted(membership, rule)).is_empty();
            denies.add(if spares_few { shape.without_except() } else { shape });
            return None;
        }
        // Which links face the internet is not known, and `interfaces` is a way to keep it out.
        if rule.mode != view.mode || rule.interfaces.is_some() || !may_reach_the_node(view, rule) {
            return None;
        }
        let (from, mut is_open_now, mut open) =
            (fixed_addresses(&strangers).collect::<Vec<_>>(), false, Vec::new());
        for &WellKnownPort { name, proto_port, .. } in
            sensitive_ports().filter(|known| rule.ports.contains(known.proto_port))
        {
            let part = shape.with(proto_port, &from);
            if denies.find(&part, |deny| end_of(deny) >= end_of(rule)).is_none() {
                is_open_now |= denies.find(&part, |_| true).is_none();
                open.push((name, proto_port.to_string()));
            }
        }
        let named = open.chunk_by(|a, b| a.0 == b.0).map(|ports| {
            format!("{} ({})", ports[0].0, ports.iter().map(|port| &*port.1).collect::<Vec<_>>().join(", "))
        });
        let open = named.collect::<Vec<_>>().join(", ");
        let is_all = strangers.covers(ALL_IPV4) || strangers.covers(ALL_IPV6);
        let whom = if is_all { "any address" } else { "much of the internet" };
        let when = if is_open_now { "" } else { " once an earlier deny expires" };
        let fix = "name the roles that need it in \"from\", or narrow \"ports\"";
        (!open.is_empty())
            .then(|| rule.place.warning(format!("rule {:?} opens {open} to {whom}{when}; {fix}", rule.name)))
    })
}

/// Returns a function that gives a rule's sources, in each family where they are as good as anyone.
fn strangers(membership: &Membership<'_>) -> impl FnMut(&Rule) -> Option<RangeSet<IpAddr>> {
    let mut breadths = HashMap::new();
    move |rule| {
        let groups: Vec<_> =
            rule.from.iter().map(|&peer| (peer, membership.addresses(PeerGroup::Peer(peer)))).collect();
        // An upper bound is tested first. Few rules pass it, and the others are spared a copy of their lists.
        let at_most =
            groups.iter().map(|(peer, group)| *breadths.entry(*peer).or_insert_with(|| breadth(group)));
        (at_most.sum::<f64>() >= THE_INTERNET)
            .then(|| RangeSet::from_iter(groups.iter().flat_map(|(_, group)| group.iter())))
            .map(|named| anyone_in(&named.without(&excepted(membership, rule))))
            .filter(|strangers| !strangers.is_empty())
    }
}

fn excepted(membership: &Membership<'_>, rule: &Rule) -> RangeSet<IpAddr> {
    let groups = rule.except.iter().map(|&peer| membership.addresses(PeerGroup::excepted(peer, rule.action)));
    groups.fold(RangeSet::default(), |all, group| all.union(&group))
}

pub fn end_of(rule: &Rule) -> Timestamp {
    rule.expires.unwrap_or(Timestamp::MAX)
}

fn may_reach_the_node(view: &View, rule: &Rule) -> bool {
    let may_hold_it = |peer: &Peer| match *peer {
        Peer::Pods => false,
        Peer::Network(network) => !view.definitions.networks[network].addresses.is_empty(),
        _ => true,
    };
    rule.may_open_a_socket() && rule.to.iter().any(may_hold_it)
}

pub fn expired(view: &View, now: Timestamp) -> impl Iterator<Item = Diagnostic> {
    view.own_rules().filter(move |rule| rule.has_expired(now)).filter_map(|rule| {
        let (name, end) = (&rule.name, rule.expires?);
        Some(rule.place.warning(format!("rule {name:?} expired at {end}; remove it, or set a later time")))
    })
}

pub fn never_winning(view: &View, now: Timestamp) -> impl Iterator<Item = Diagnostic> {
    let (mut peers, mut ingress, mut egress) = (PeerSets::new(view), CoverSearch::new(), CoverSearch::new());
    view.own_rules().filter(move |rule| !rule.has_expired(now)).filter_map(move |rule| {
        let warn = |why| Some(rule.place.warning(format!("rule {:?} can never win: {why}", rule.name)));
        if let Some(key) = empty_list(rule) {
            return warn(format!("its {key:?} is empty and matches nothing; fill it in, or remove the rule"));
        }
        if rule.interfaces.as_ref().is_some_and(|links| links.globs == [LOOPBACK]) {
            return warn("loopback is never filtered; name other interfaces, or remove the rule".into());
        }
        let shape = Shape::of(rule, &mut peers);
        if shape.is_empty() {
            let key = rule.direction.peer_key();
            return warn(format!(
                "its \"except\" leaves out all of its {key:?}; narrow it, or remove the rule"
            ));
        }
        // What a rule follows changes with the cluster, so it neither shadows nor is shadowed.
        if rule.published.is_some() {
            return None;
        }
        let earlier = if rule.direction == Direction::Ingress { &mut ingress } else { &mut egress };
        let Some(shadows) = earlier.find(&shape, |other| end_of(other) >= end_of(rule)) else {
            earlier.add(shape);
            return None;
        };
        let shadows = listed(&shadows, rule);
        warn(format!("it is shadowed by {shadows}; remove it, or give it a lower priority number"))
    })
}

fn empty_list(rule: &Rule) -> Option<&'static str> {
    let lists = [
        ("roles", rule.roles.as_ref().is_some_and(Vec::is_empty)),
        ("from", rule.from.is_empty()),
        ("to", rule.to.is_empty()),
        ("interfaces", rule.interfaces.as_ref().is_some_and(|links| links.globs.is_empty())),
        ("ports", rule.ports.is_empty() && rule.published.is_none()),
        (
            "hostPorts",
            matches!(&rule.published, Some(Published::HostPorts(workloads)) if workloads.is_empty()),
        ),
    ];
    lists.into_iter().find(|&(_, is_empty)| is_empty).map(|(key, _)| key)
}

/// Names the first few `rules`, each with its policy unless that is the policy of `beside`.
fn listed(rules: &[&Rule], beside: &Rule) -> String {
    const NAMED: usize = 3;
    let name = |rule: &&Rule| match rule.policy == beside.policy {
        true => format!("rule {:?}", rule.name),
        false => format!("rule {:?} of policy {:?}", rule.name, rule.policy),
    };
    let more = (rules.len() > NAMED).then(|| format!("{} more", rules.len() - NAMED));
    rules.iter().take(NAMED).map(name).chain(more).collect::<Vec<_>>().join(" and ")
}
