//! Finding the flows that are older than our hooks, and who started each.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use netlink_packet_core::Nla;
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Tuple,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use netlink_packet_sock_diag::SockDiagMessage;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
use rolewall_datapath::layout::Flow;
use rolewall_datapath::packet::{ICMP, ICMPV6, SCTP, TCP, UDP};

use crate::netlink::Netlink;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The node, or a pod behind it.
    Node,
    Peer,
}

/// A flow as the uplink sees it. An ICMP query has its identifier and its type as ports.
#[derive(Clone, Copy, Debug)]
pub struct ExistingFlow {
    pub protocol: u8,
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub origin: Origin,
    /// One of [`Flow`]'s phases.
    pub phase: u32,
    /// Whether conntrack knows it, the right way round.
    pub is_in_conntrack: bool,
}

type Ends = (u8, SocketAddr, SocketAddr);

/// Conntrack takes whoever speaks first for the originator, so the socket table overrules it.
pub fn find(own: &[IpAddr]) -> Result<Vec<ExistingFlow>> {
    let own: HashSet<_> = own.iter().copied().collect();
    let mut flows = HashMap::new();
    for entry in conntrack_entries().context("cannot list conntrack's flows; load nf_conntrack_netlink")? {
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
                // Its listener may have been closed since.
                Some(Origin::Peer) if !ephemeral.contains(&local.port()) => Origin::Peer,
                _ => Origin::Node,
            };
            let is_in_conntrack = tracked == Some(origin) && (origin, protocol) != (Origin::Peer, TCP);
            flows.insert(
                ends,
                ExistingFlow { protocol, local, remote, origin, phase: Flow::OPEN, is_in_conntrack },
            );
        }
    }
    Ok(flows.into_values().collect())
}

/// The local and remote end of each. A listener's remote port is 0.
pub fn tcp_sockets() -> Result<Vec<(SocketAddr, SocketAddr)>> {
    sockets(TCP).context("cannot list the open sockets; load tcp_diag")
}

/// Some kernels are built without udp_diag. Conntrack then has to tell which UDP flows are open.
fn udp_sockets() -> Result<Vec<(SocketAddr, SocketAddr)>> {
    match sockets(UDP) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            tracing::debug!("the kernel has no udp_diag, so only conntrack's UDP flows are adopted");
            Ok(Vec::new())
        }
        found => found.context("cannot list the open UDP sockets"),
    }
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

fn ephemeral_ports() -> RangeInclusive<u16> {
    let setting = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let mut ends = setting.split_whitespace().filter_map(|port| port.parse().ok());
    ends.next().unwrap_or(32768)..=ends.next().unwrap_or(60999)
}

/// The local and remote end of each socket. A listener's remote port is 0.
fn sockets(protocol: u8) -> std::io::Result<Vec<(SocketAddr, SocketAddr)>> {
    let netlink = Netlink::open(libc::NETLINK_SOCK_DIAG)?;
    let mut sockets = Vec::new();
    for (family, socket_id) in [(libc::AF_INET, SocketId::new_v4()), (libc::AF_INET6, SocketId::new_v6())] {
        let mut states = StateFlags::all() - StateFlags::TIME_WAIT;
        // An unconnected UDP socket is "closed". A TCP socket that is only bound is no listener.
        states.set(StateFlags::CLOSE, protocol == UDP);
        let request = InetRequest {
            family: family as u8,
            protocol,
            extensions: ExtensionFlags::empty(),
            states,
            socket_id,
        };
        sockets.extend(netlink.dump_messages(&SockDiagMessage::InetRequest(request), |answer| {
            let Some(SockDiagMessage::InetResponse(socket)) = answer else { return None };
            let id = socket.header.socket_id;
            let end = |address: IpAddr, port| SocketAddr::new(address.to_canonical(), port);
            Some((end(id.source_address, id.source_port), end(id.destination_address, id.destination_port)))
        })?);
    }
    Ok(sockets)
}

struct Entry {
    protocol: u8,
    /// The source and destination in each direction.
    original: (SocketAddr, SocketAddr),
    reply: (SocketAddr, SocketAddr),
    phase: u32,
}

fn conntrack_entries() -> std::io::Result<Vec<Entry>> {
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    let request = NetfilterMessage::new(header, ConntrackMessage::Get(Vec::new()));
    Netlink::open(libc::NETLINK_NETFILTER)?.dump_messages(&request, |answer| match answer?.inner {
        NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) => entry(&attributes),
        _ => None,
    })
}

fn entry(attributes: &[ConntrackAttribute]) -> Option<Entry> {
    let (mut original, mut reply, mut phase) = (None, None, Flow::OPEN);
    for attribute in attributes {
        match attribute {
            ConntrackAttribute::CtaTupleOrig(parts) => original = tuple(parts),
            ConntrackAttribute::CtaTupleReply(parts) => reply = tuple(parts),
            ConntrackAttribute::CtaProtoInfo(infos) => phase = tcp_phase(infos).unwrap_or(phase),
            _ => {}
        }
    }
    let ((protocol, source, destination), (_, mut reply_source, reply_destination)) = (original?, reply?);
    if matches!(protocol, ICMP | ICMPV6) {
        reply_source.set_port(source.port());
    }
    Some(Entry { protocol, original: (source, destination), reply: (reply_source, reply_destination), phase })
}

fn tcp_phase(infos: &[ProtoInfo]) -> Option<u32> {
    const ESTABLISHED: u8 = 3;
    let [ProtoInfo::TCP(details), ..] = infos else { return None };
    details.iter().find_map(|detail| match detail {
        ProtoInfoTCP::State(..ESTABLISHED) => Some(Flow::OPENING),
        ProtoInfoTCP::State(ESTABLISHED) => Some(Flow::OPEN),
        ProtoInfoTCP::State(_) => Some(Flow::CLOSING),
        _ => None,
    })
}

/// For ICMP, the source's port is the type and the destination's is the identifier.
fn tuple(parts: &[Tuple]) -> Option<Ends> {
    const ICMP_ID: [u16; 2] = [4, 7];
    const ICMP_TYPE: [u16; 2] = [5, 8];
    let (mut protocol, mut source, mut destination, mut ports) = (None, None, None, [0, 0]);
    for part in parts {
        match part {
            Tuple::Ip(addresses) => addresses.iter().for_each(|address| match *address {
                IPTuple::SourceAddress(address) => source = Some(address),
                IPTuple::DestinationAddress(address) => destination = Some(address),
                _ => {}
            }),
            Tuple::Proto(details) => details.iter().for_each(|detail| match detail {
                ProtoTuple::Protocol(number) => protocol = Some(u8::from(*number)),
                ProtoTuple::SourcePort(port) => ports[0] = *port,
                ProtoTuple::DestinationPort(port) => ports[1] = *port,
                ProtoTuple::Other(other) if ICMP_TYPE.contains(&other.kind()) => ports[0] = big_endian(other),
                ProtoTuple::Other(other) if ICMP_ID.contains(&other.kind()) => ports[1] = big_endian(other),
                _ => {}
            }),
            _ => {}
        }
    }
    if !matches!(protocol?, TCP | UDP | SCTP | ICMP | ICMPV6) {
        ports = [0, 0];
    }
    Some((protocol?, (source?, ports[0]).into(), (destination?, ports[1]).into()))
}

fn big_endian(attribute: &impl Nla) -> u16 {
    let mut bytes = vec![0; attribute.value_len()];
    attribute.emit_value(&mut bytes);
    bytes.iter().fold(0, |number: u16, &byte| number.wrapping_shl(8) | u16::from(byte))
}
