//! Telling what the node listens on and carries, for `exposure` and `preflight`, and what an edit has cut.

use std::cmp::Reverse;
use std::net::SocketAddr;

use anyhow::Result;
use rolewall_analysis::lockout::Routes;
use rolewall_analysis::traffic::{Cut, Flow, Judge, Machine, Proposed, Traffic};
use rolewall_policy::api::Mode;

use super::observer::Observer;
use super::status_store::StatusStore;
use crate::host::{PeerLinks, links, live_flows, machine_addresses, tcp_sockets, tunnel_ports, udp_sockets};
use crate::model::Compiled;

/// A busy ingress node has flows from more addresses than anyone will read.
const MAX_FLOWS: usize = 20_000;

pub fn machine(status: &StatusStore) -> Result<Machine> {
    let links = links::links()?;
    let listeners = |sockets: Vec<(SocketAddr, SocketAddr)>| {
        sockets.into_iter().filter(|(_, remote)| remote.port() == 0).map(|(local, _)| local).collect()
    };
    Ok(Machine {
        revision: status.in_force().map(|in_force| in_force.policies.revision.clone()),
        identity: status.host().identity,
        addresses: machine_addresses(&links),
        tcp_listeners: listeners(tcp_sockets()?),
        udp_listeners: listeners(udp_sockets()?),
        tunnel_ports: tunnel_ports(&links),
    })
}

pub fn read(status: &StatusStore, observer: &Observer) -> Result<Traffic> {
    let (links, in_force) = (links::links()?, status.in_force());
    let peer_links = PeerLinks::new(&links)?;
    let (mut flows, (audited, overflow)) =
        (passed_by(in_force.as_ref(), status, &peer_links)?, observer.audited());
    flows.sort_by_key(|&(_, count)| Reverse(count));
    let left_out = flows.drain(MAX_FLOWS.min(flows.len())..).map(|(_, count)| count).sum::<u64>();
    let mut peers = Vec::new();
    if let Some(Compiled { cluster, .. }) = &in_force {
        peers.extend(cluster.nodes().iter().flat_map(|node| &node.addresses));
        peers.extend(cluster.api_servers.iter().map(SocketAddr::ip));
    }
    Ok(Traffic {
        machine: machine(status)?,
        flows,
        audited,
        left_out: left_out + overflow,
        links: peer_links.own(),
        routes: Routes::to(peers, |peer| peer_links.link_to(peer)),
    })
}

/// The flows that passed `before` and are dropped `now`. Conntrack still has them, as a dropped packet changes nothing there.
pub fn cuts(before: Option<&Compiled>, now: &Compiled, status: &StatusStore) -> Result<Vec<Cut>> {
    let proposed =
        Proposed { plan: &now.plan, policies: &now.policies.set, cluster: &now.cluster, mode: Mode::Enforce };
    Ok(proposed.cuts(&passed_by(before, status, &PeerLinks::new(&links::links()?)?)?, &[]))
}

fn passed_by(
    compiled: Option<&Compiled>,
    status: &StatusStore,
    peer_links: &PeerLinks<'_>,
) -> Result<Vec<(Flow, u64)>> {
    let judge = compiled.map(|compiled| Judge::new(&compiled.plan, Mode::Enforce));
    let passes = |flow: &Flow| judge.as_ref().is_none_or(|judge| flow.stopped_by(judge).is_none());
    Ok(live_flows(&status.host().uplinks, peer_links)?.into_iter().filter(|(flow, _)| passes(flow)).collect())
}
