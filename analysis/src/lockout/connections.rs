//! Warnings of open connections to a lifeline's port that a plan cuts. Anyone can connect, so they are no
//! reason to refuse the plan.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use rolewall_policy::api::{Lifeline, Mode};
use rolewall_policy::net::{API_PORT, Direction};
use rolewall_policy::plan::Plan;

use super::check::PortCheck;
use super::facts::Facts;
use super::links::Links;
use super::requirements::{RemoteEnd, Requirement};

const MAX_NAMED: usize = 8;

/// Returns at most one warning for each port, direction and mode.
pub fn warnings(
    requirements: &[Requirement<'_>],
    plan: &Plan,
    before: Option<&Plan>,
    facts: &Facts,
    links: Links<'_>,
) -> Vec<String> {
    let inbound = requirements.iter().filter(|requirement| {
        requirement.direction == Direction::Ingress && requirement.lifeline != Lifeline::Overlay
    });
    let mut ports: BTreeMap<_, _> = inbound
        .map(|requirement| ((requirement.direction, requirement.port), requirement.lifeline))
        .collect();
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
        let requirement =
            Requirement { lifeline, direction, port, local: Vec::new(), peers: RemoteEnd::Each(Vec::new()) };
        let (check, earlier) = (
            PortCheck::new(&requirement, plan, links),
            before.map(|plan| PortCheck::new(&requirement, plan, links)),
        );
        let (mut dropped, mut audited) = (BTreeSet::new(), BTreeSet::new());
        for (local, peer) in ends {
            let was_cut = |earlier: &PortCheck<'_>| {
                earlier.blocking_outcome(&earlier.packet(local, peer), Mode::Enforce).is_some()
            };
            if earlier.as_ref().is_some_and(was_cut) {
                continue;
            }
            let packet = check.packet(local, peer);
            if check.blocking_outcome(&packet, Mode::Enforce).is_some() {
                dropped.insert(packet.peer());
            } else if check.blocking_outcome(&packet, Mode::Audit).is_some() {
                audited.insert(packet.peer());
            }
        }
        warnings.extend(warning(&requirement, "cuts", &dropped));
        warnings.extend(warning(&requirement, "would cut", &audited));
    }
    warnings
}

fn warning(requirement: &Requirement<'_>, cuts: &str, peers: &BTreeSet<IpAddr>) -> Option<String> {
    let mut named = peers.iter().take(MAX_NAMED).map(IpAddr::to_string).collect::<Vec<_>>().join(", ");
    if peers.len() > MAX_NAMED {
        named += &format!(" and {} more", peers.len() - MAX_NAMED);
    }
    let way = requirement.direction.peer_key();
    (!peers.is_empty()).then(|| {
        format!(
            "the policy {cuts} the open connections {way} {named} on {} ({}); allow them if they are a load \
             balancer's or an operator's",
            requirement.proto_port(),
            requirement.lifeline.name()
        )
    })
}
