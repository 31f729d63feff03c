//! Who uses a lifeline's port now, and is about to lose it. Anyone can connect, so this only warns.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use rolewall_policy::api::{Lifeline, Mode};
use rolewall_policy::net::Direction;
use rolewall_policy::plan::Plan;

use super::facts::Facts;
use super::machines::API_PORT;
use super::needs::{Need, Peers};
use super::trial::Trial;

const MOST_NAMED: usize = 8;

/// At most one for each port, direction and mode.
pub fn warnings(needs: &[Need<'_>], plan: &Plan, before: Option<&Plan>, facts: &Facts) -> Vec<String> {
    let inbound = needs.iter().filter(|need| need.direction == Direction::Ingress);
    let mut ports: BTreeMap<_, _> =
        inbound.map(|need| ((need.direction, need.port), need.lifeline)).collect();
    // The way to the API server may lead through a load balancer, which is no endpoint.
    let api_ports = facts.api_servers.iter().map(SocketAddr::port).chain([API_PORT]);
    ports.extend(api_ports.map(|port| ((Direction::Egress, port), Lifeline::Api)));

    let mut warnings = Vec::new();
    for ((direction, port), lifeline) in ports {
        let is_on_port = |(local, remote): &(SocketAddr, SocketAddr)| {
            port == if direction == Direction::Ingress { local.port() } else { remote.port() }
        };
        let ends: BTreeSet<_> = facts
            .open(direction)
            .filter(is_on_port)
            .map(|(local, remote)| (local.ip(), remote.ip()))
            .collect();
        let need = Need { lifeline, direction, port, local: Vec::new(), peers: Peers::Each(Vec::new()) };
        let (trial, earlier) = (Trial::new(&need, plan), before.map(|plan| Trial::new(&need, plan)));
        let (mut dropped, mut audited) = (BTreeSet::new(), BTreeSet::new());
        for packet in ends.into_iter().map(|(local, peer)| trial.packet(local, peer)) {
            if earlier.as_ref().is_some_and(|earlier| earlier.stop(&packet, Mode::Enforce).is_some()) {
                continue;
            }
            if trial.stop(&packet, Mode::Enforce).is_some() {
                dropped.insert(packet.peer());
            } else if trial.stop(&packet, Mode::Audit).is_some() {
                audited.insert(packet.peer());
            }
        }
        warnings.extend(warning(&need, "cuts", &dropped));
        warnings.extend(warning(&need, "would cut", &audited));
    }
    warnings
}

fn warning(need: &Need<'_>, cuts: &str, peers: &BTreeSet<IpAddr>) -> Option<String> {
    let mut named = peers.iter().take(MOST_NAMED).map(IpAddr::to_string).collect::<Vec<_>>().join(", ");
    if peers.len() > MOST_NAMED {
        named += &format!(" and {} more", peers.len() - MOST_NAMED);
    }
    let way = need.direction.peer_key();
    (!peers.is_empty()).then(|| {
        format!(
            "the policy {cuts} the open connections {way} {named} on {} ({}); allow them if they are a load \
             balancer's or an operator's",
            need.service(),
            need.lifeline.name()
        )
    })
}
