//! Finding the flows that are older than our hooks, and who started each.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use rolewall_datapath::layout::Flow;
use rolewall_datapath::packet::{TCP, UDP};

use super::conntrack::{Ends, conntrack_entries};
use super::sockets::{ephemeral_ports, tcp_sockets, udp_sockets};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The node, or a pod behind it.
    Node,
    Peer,
}

/// A flow as the uplink sees it. An ICMP query has its identifier as one port, and its type and code as the other.
#[derive(Clone, Copy, Debug)]
pub struct ExistingFlow {
    pub protocol: u8,
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub origin: Origin,
    /// One of [`Flow`]'s phases.
    pub phase: u32,
    /// Whether conntrack knows the flow, the right way round.
    pub is_in_conntrack: bool,
    /// Whether the node opened it, by the word of conntrack or of the socket table.
    pub may_be_outbound: bool,
}

/// Conntrack takes whoever speaks first for the originator, so the socket table overrules it.
pub fn existing_flows(own: &[IpAddr]) -> Result<Vec<ExistingFlow>> {
    let own: HashSet<_> = own.iter().copied().collect();
    let mut flows = HashMap::new();
    for entry in conntrack_entries()? {
        // We do not know on which side of the node the network is. Taking both is what conntrack does.
        let sides = [(Origin::Node, entry.reply), (Origin::Peer, entry.original)];
        for (origin, (remote, local)) in sides.into_iter().filter(|(_, (remote, _))| !is_local(&own, remote))
        {
            let flow = ExistingFlow {
                protocol: entry.protocol,
                local,
                remote,
                origin,
                phase: entry.phase,
                is_in_conntrack: true,
                may_be_outbound: origin == Origin::Node,
            };
            flows.insert((flow.protocol, local, remote), flow);
        }
    }

    let ephemeral = ephemeral_ports();
    for protocol in [TCP, UDP] {
        let sockets = if protocol == TCP { tcp_sockets()? } else { udp_sockets()? };
        let listeners: HashSet<_> =
            sockets.iter().filter(|(_, remote)| remote.port() == 0).map(|s| s.0).collect();
        for &(local, remote) in
            sockets.iter().filter(|(_, remote)| remote.port() != 0 && !is_local(&own, remote))
        {
            let ends: Ends = (protocol, local, remote);
            let tracked = flows.get(&ends).map(|flow| flow.origin);
            let origin = match tracked {
                Some(origin) if protocol == UDP => origin,
                _ if is_listened_on(&listeners, local) => Origin::Peer,
                // The connection's listener may have been closed since it accepted.
                Some(Origin::Peer) if !ephemeral.contains(&local.port()) => Origin::Peer,
                _ => Origin::Node,
            };
            let is_in_conntrack = tracked == Some(origin) && (origin, protocol) != (Origin::Peer, TCP);
            let may_be_outbound = origin == Origin::Node || tracked == Some(Origin::Node);
            flows.insert(
                ends,
                ExistingFlow {
                    protocol,
                    local,
                    remote,
                    origin,
                    phase: Flow::OPEN,
                    is_in_conntrack,
                    may_be_outbound,
                },
            );
        }
    }
    Ok(flows.into_values().collect())
}

/// The ports of the UDP sockets that are not connected, and that lie below the ephemeral range.
pub fn udp_server_ports() -> Result<BTreeSet<u16>> {
    let first_ephemeral = *ephemeral_ports().start();
    let unconnected = udp_sockets()?.into_iter().filter(|(_, remote)| remote.port() == 0);
    Ok(unconnected.map(|(local, _)| local.port()).filter(|&port| port < first_ephemeral).collect())
}

fn is_local(own: &HashSet<IpAddr>, address: &SocketAddr) -> bool {
    address.ip().is_loopback() || own.contains(&address.ip())
}

fn is_listened_on(listeners: &HashSet<SocketAddr>, local: SocketAddr) -> bool {
    let wildcards = [IpAddr::from([0; 16]), if local.is_ipv4() { IpAddr::from([0; 4]) } else { local.ip() }];
    wildcards
        .into_iter()
        .chain([local.ip()])
        .any(|address| listeners.contains(&(address, local.port()).into()))
}
