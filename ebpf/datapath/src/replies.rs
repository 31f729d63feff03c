//! Which arriving packets may be replies, and so are passed on for nftables or a CNI's program to decide.

use crate::flow::{FIRST_EPHEMERAL_PORT, Flows, State};
use crate::frame::Frame;
use crate::layout::{Address, COLLISION_PORTS, FIRST_TRANSLATED_PORT, FlowKey, Header, Link};
use crate::packet::{Kind, Packet, Parsed, TCP, UDP};
use crate::tables::Tables;

/// The filter's word is enough where nftables is sure to check it. Elsewhere it is only taken for the node's own
/// TCP connections, so that no flood of flows can cut one by filling the exact table.
#[inline(always)]
pub fn may_be_reply<F, T>(
    frame: &F,
    packet: &Packet,
    link: &Link,
    tables: &T,
    flows: &Flows<'_, impl State>,
) -> bool
where
    F: Frame + ?Sized,
    T: Tables + ?Sized,
{
    let reaches_nftables = link.has(Link::REACHES_NFTABLES);
    match packet.kind {
        Kind::Syn | Kind::Query | Kind::Notice => false,
        Kind::Error => is_about_allowed_flow(frame, packet, link, tables, flows),
        _ if reaches_nftables => flows.state.may_hold(&FlowKey::receiving(packet)),
        _ => {
            flows.state.may_hold(&FlowKey::receiving(packet))
                && (flows.note_reply(packet)
                    || packet.protocol == TCP && tables.is_own(packet.destination, packet.is_ipv6))
        }
    }
}

/// An ICMP error quotes what the node sent: a request of its own, or an answer to an allowed one.
#[inline(always)]
fn is_about_allowed_flow<F, T>(
    frame: &F,
    packet: &Packet,
    link: &Link,
    tables: &T,
    flows: &Flows<'_, impl State>,
) -> bool
where
    F: Frame + ?Sized,
    T: Tables + ?Sized,
{
    let mut sent = Packet::default();
    if frame.parse(packet.transport.wrapping_add(8), packet.is_ipv6, true, &mut sent) != Parsed::Complete {
        return false;
    }
    let key = FlowKey::sending(&sent);
    let may_be_answer = !matches!(sent.kind, Kind::Syn | Kind::Query | Kind::Error | Kind::Notice);
    sent.source.high == packet.destination.high
        && sent.source.low == packet.destination.low
        && (is_overlay(&sent, flows.header) && tables.is_own(sent.source, sent.is_ipv6)
            || flows.state.may_hold(&key) && (link.has(Link::REACHES_NFTABLES) || flows.was_opened(&key))
            || may_be_answer
                && tables.outcome(&flows.header.ingress.first, link.ports, &sent.reversed()).passes())
}

/// Conntrack's helpers expect further flows between two hosts, as for the data of FTP and TFTP.
#[inline(always)]
pub fn may_be_expected(packet: &Packet, link: &Link, state: &impl State) -> bool {
    state.may_hold(&FlowKey::receiving(packet).between_peers()) && link.has(Link::REACHES_NFTABLES)
}

/// A program that runs after ours, such as Cilium's masquerade, makes flows that we never see.
/// What could be a reply to one goes on to that program, and nftables filters what it leaves.
#[inline(always)]
pub fn may_be_translated_reply<T>(
    packet: &Packet,
    link: &Link,
    tables: &T,
    flows: &Flows<'_, impl State>,
) -> bool
where
    T: Tables + ?Sized,
{
    let beside_foreign_nat = flows.header.beside_foreign_nat != 0;
    let is_high = packet.destination_port >= FIRST_TRANSLATED_PORT;
    // A datagram could also open a flow, to a high hostPort, so one of its ends must always be known.
    let needs_known_end = match packet.kind {
        Kind::Answer | Kind::Error => !beside_foreign_nat,
        Kind::Segment | Kind::Fin | Kind::Reset if is_high => !beside_foreign_nat,
        Kind::Segment | Kind::Fin | Kind::Reset
            if beside_foreign_nat && COLLISION_PORTS.contains(&packet.destination_port) =>
        {
            true
        }
        Kind::Datagram if is_high => true,
        _ => return false,
    };
    let key = FlowKey::receiving(packet);
    let knows_an_end = || match link.has(Link::REACHES_NFTABLES) && !beside_foreign_nat {
        true => flows.state.may_hold(&key.remote_only()),
        false => flows.was_opened(&key.remote_only()) || flows.was_opened(&key.local_only()),
    };
    (!needs_known_end || knows_an_end()) && tables.is_own(packet.destination, packet.is_ipv6)
}

/// An overlay's flows are one-way, and need no record.
#[inline(always)]
pub fn is_overlay(packet: &Packet, header: &Header) -> bool {
    packet.protocol == UDP
        && packet.destination_port != 0
        && header.overlay_ports.contains(&packet.destination_port)
}

/// Whether the packet may be a reply, for all that its ports tell. Before any IPsec has been seen, only such a packet
/// is worth the slow question of whether IPsec has decrypted it.
#[inline(always)]
pub fn is_for_a_client(packet: &Packet) -> bool {
    matches!(packet.kind, Kind::Datagram | Kind::Segment | Kind::Fin | Kind::Reset)
        && packet.destination_port >= FIRST_EPHEMERAL_PORT
}

/// While no agent keeps the tables current, the node may gain a floating address, or the link may be moved into
/// a pod. So an unknown address is left to nftables, unless the address is routed on.
#[inline(always)]
pub fn is_new_address<F, T>(
    frame: &F,
    address: Address,
    is_ipv6: bool,
    link: &Link,
    tables: &T,
    state: &impl State,
) -> bool
where
    F: Frame + ?Sized,
    T: Tables + ?Sized,
{
    !tables.is_known(address, is_ipv6)
        && link.has(Link::REACHES_NFTABLES)
        && state.is_unattended()
        && !frame.is_routed_on(address, is_ipv6)
}
