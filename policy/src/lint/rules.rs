//! Rules that open too much, or decide nothing.

use jiff::Timestamp;

use super::cover::{Cover, Shape};
use super::symbol::Peers;
use crate::diagnostic::Diagnostic;
use crate::document::Action;
use crate::names::Peer;
use crate::policy_set::View;
use crate::rule::Rule;
use crate::series::Direction;
use crate::service::Service;
use crate::service::protocol::{TCP, UDP};

/// What a stranger must never reach.
const GUARDED: [(&str, u8, &[u16]); 4] = [
    ("etcd", TCP, &[2379, 2380]),
    ("the kubelet", TCP, &[10250, 10255]),
    ("VXLAN", UDP, &[4789, 8472]),
    ("the journal gateway", TCP, &[19531]),
];

pub fn exposing(view: &View, now: Timestamp) -> impl Iterator<Item = Diagnostic> {
    let (mut peers, mut denies) = (Peers::new(&view.definitions), Cover::new());
    let in_force = move |rule: &&Rule| rule.direction == Direction::Ingress && !rule.has_expired(now);
    view.rules.iter().filter(in_force).filter_map(move |rule| {
        let shape = Shape::of(rule, &mut peers);
        let strangers = shape.open_families();
        if strangers.is_empty() || empty_list(rule).is_some() {
            return None;
        }
        if rule.action == Action::Deny {
            denies.add(shape);
            return None;
        }
        if rule.mode != view.mode || !may_reach_the_node(view, rule) {
            return None;
        }
        let mut is_open = |service| {
            rule.services.contains(service)
                && denies.find(&shape.with(service, &strangers), |_| true).is_none()
        };
        let open = GUARDED.iter().filter_map(|&(name, protocol, ports)| {
            let services = ports.iter().map(|&port| Service { protocol, port });
            let open: Vec<_> = services.filter(|&service| is_open(service)).map(|s| s.to_string()).collect();
            (!open.is_empty()).then(|| format!("{name} ({})", open.join(", ")))
        });
        let open = open.collect::<Vec<_>>().join(", ");
        let fix = "name the roles that need it in \"from\", or narrow \"ports\"";
        (!open.is_empty())
            .then(|| rule.place.warning(format!("rule {:?} opens {open} to any address; {fix}", rule.name)))
    })
}

fn may_reach_the_node(view: &View, rule: &Rule) -> bool {
    let may_hold_it = |peer: &Peer| match *peer {
        Peer::Pods => false,
        Peer::Network(network) => !view.definitions.networks[network].addresses.is_empty(),
        _ => true,
    };
    !rule.is_forward_only && rule.to.iter().any(may_hold_it)
}

pub fn expired(view: &View, now: Timestamp) -> impl Iterator<Item = Diagnostic> {
    view.own_rules().filter(move |rule| rule.has_expired(now)).filter_map(|rule| {
        let (name, end) = (&rule.name, rule.expires?);
        Some(rule.place.warning(format!("rule {name:?} expired at {end}; remove it, or set a later time")))
    })
}

pub fn never_winning(view: &View, now: Timestamp) -> impl Iterator<Item = Diagnostic> {
    let (mut peers, mut ingress, mut egress) = (Peers::new(&view.definitions), Cover::new(), Cover::new());
    view.own_rules().filter(move |rule| !rule.has_expired(now)).filter_map(move |rule| {
        let warn = |why| Some(rule.place.warning(format!("rule {:?} can never win: {why}", rule.name)));
        if let Some(key) = empty_list(rule) {
            return warn(format!("its {key:?} is empty and matches nothing; fill it in, or remove the rule"));
        }
        let earlier = if rule.direction == Direction::Ingress { &mut ingress } else { &mut egress };
        let shape = Shape::of(rule, &mut peers);
        let end = |rule: &Rule| rule.expires.unwrap_or(Timestamp::MAX);
        let Some(shadows) = earlier.find(&shape, |other| end(other) >= end(rule)) else {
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
        ("ports", rule.services.is_empty()),
    ];
    lists.into_iter().find(|&(_, is_empty)| is_empty).map(|(key, _)| key)
}

/// The first few, as one would call them next to `beside`.
fn listed(rules: &[&Rule], beside: &Rule) -> String {
    const NAMED: usize = 3;
    let name = |rule: &&Rule| match rule.policy == beside.policy {
        true => format!("rule {:?}", rule.name),
        false => format!("rule {:?} of policy {:?}", rule.name, rule.policy),
    };
    let more = (rules.len() > NAMED).then(|| format!("{} more", rules.len() - NAMED));
    rules.iter().take(NAMED).map(name).chain(more).collect::<Vec<_>>().join(" and ")
}
