//! Limits that would hold up the cluster's own traffic. The lock-out guard lets them through, as they cut nothing.

use jiff::Timestamp;
use rolewall_policy::diagnostic::Diagnostic;
use rolewall_policy::net::{
    API_PORT, Direction, ETCD_CLIENT_PORT, ETCD_PEER_PORT, KUBELET_PORT, ProtoPort, Rate, usual_listener,
};
use rolewall_policy::resolve::{Peer, Rule, View};

use super::cover::{CoverSearch, Shape};
use super::rules::end_of;
use super::symbol::PeerSets;

/// A node that starts opens about this many connections to a lifeline at once.
const LEAST_BURST: u32 = 10;

pub fn on_the_clusters_ports(view: &View, now: Timestamp) -> Vec<Diagnostic> {
    if view.own_rules().all(|rule| rule.limit.is_none()) {
        return Vec::new();
    }
    let (mut peers, mut found) = (PeerSets::new(view), Vec::new());
    let (mut ingress, mut egress) = (CoverSearch::new(), CoverSearch::new());
    let nodes = peers.set(Peer::Nodes, false);
    for rule in view.rules.iter().filter(|rule| !rule.has_expired(now) && !rule.is_forward_only) {
        let earlier = if rule.direction == Direction::Ingress { &mut ingress } else { &mut egress };
        let shape = Shape::of(rule, &mut peers);
        let mut meets_nodes = |port| {
            rule.ports.contains(port)
                && rule.to.iter().any(|&peer| peer != Peer::Pods)
                && earlier.find(&shape.part(port, &nodes), |other| end_of(other) >= end_of(rule)).is_none()
        };
        let rate = rule.limit.filter(|_| rule.mode == view.mode);
        found.extend(rate.and_then(|rate| warning(rule, rate, &mut meets_nodes)));
        earlier.add(shape);
    }
    found
}

/// `meets_nodes` says whether the rule is the first for some node on a port.
fn warning(rule: &Rule, rate: Rate, mut meets_nodes: impl FnMut(ProtoPort) -> bool) -> Option<Diagnostic> {
    let lifelines = [API_PORT, KUBELET_PORT, ETCD_CLIENT_PORT, ETCD_PEER_PORT].map(ProtoPort::tcp);
    let is_tight = rate.flows < LEAST_BURST.max(rate.seconds);
    let port = lifelines.into_iter().find(|&port| is_tight && meets_nodes(port))?;
    Some(rule.place.warning(format!(
        "rule {:?} limits nodes to {rate} on {port} ({}), which can stall one that starts; allow nodes by an earlier \
         rule that has no limit",
        rule.name,
        usual_listener(port)?
    )))
}
