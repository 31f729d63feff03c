//! Listing conntrack's entries.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use netlink_packet_core::Nla;
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Tuple,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use rolewall_datapath::layout::Flow;
use rolewall_datapath::packet::{ICMP, ICMPV6, SCTP, TCP, UDP};

use super::netlink::Netlink;

pub type Ends = (u8, SocketAddr, SocketAddr);

pub struct Entry {
    pub protocol: u8,
    /// The source and destination in each direction.
    pub original: (SocketAddr, SocketAddr),
    pub reply: (SocketAddr, SocketAddr),
    pub phase: u32,
}

pub fn conntrack_entries() -> Result<Vec<Entry>> {
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    let request = NetfilterMessage::new(header, ConntrackMessage::Get(Vec::new()));
    let dump = || {
        Netlink::open(libc::NETLINK_NETFILTER)?.dump_messages(&request, |answer| match answer?.inner {
            NetfilterMessageInner::Conntrack(ConntrackMessage::New(attributes)) => entry(&attributes),
            _ => None,
        })
    };
    dump().context("cannot list conntrack's flows; load nf_conntrack_netlink")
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

/// For ICMP, the source's port is the type and the code, and the destination's is the identifier.
fn tuple(parts: &[Tuple]) -> Option<Ends> {
    const ICMP_ID: [u16; 2] = [4, 7];
    const ICMP_TYPE: [u16; 2] = [5, 8];
    const ICMP_CODE: [u16; 2] = [6, 9];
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
                ProtoTuple::Other(other) if ICMP_TYPE.contains(&other.kind()) => {
                    ports[0] |= big_endian(other) << 8
                }
                ProtoTuple::Other(other) if ICMP_CODE.contains(&other.kind()) => {
                    ports[0] |= big_endian(other)
                }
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
