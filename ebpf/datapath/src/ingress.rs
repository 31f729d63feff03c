//! Decides whether a packet that arrives on an uplink passes, and counts it.

use crate::flow::{Flows, State};
use crate::frame::{self, Frame, MacField, Payload};
use crate::layout::{COUNTED_IN, Link, PackedOutcome};
use crate::link_control::is_link_control;
use crate::packet::{self, Kind, Packet, Parsed, TCP};
use crate::recorder::{Recorder, Stats};
use crate::replies::{
    is_for_a_client, is_new_address, is_overlay, may_be_expected, may_be_reply, may_be_translated_reply,
};
use crate::tables::Tables;

/// Returns whether the frame passes. A frame that a rule lets in is counted and tagged, and nftables filters
/// each frame that has no tag.
#[inline(always)]
pub fn filter<F, T>(frame: &F, link_index: u32, tables: &T, state: &(impl State + Stats)) -> bool
where
    F: Frame + ?Sized,
    T: Tables + ?Sized,
{
    let (header, link) = (tables.header(), tables.link_of(frame, link_index));
    if F::IS_XDP && link.has(Link::NEEDS_VLAN_ID) {
        return true;
    }
    // What comes out of a tunnel still has the tag of the packet that carried it.
    let had_tag = frame.take_tag(COUNTED_IN);
    let recorder = Recorder { frame, stats: state, link, counts_passing: true, had_tag, flags: 0 };
    // The usual packets get copies of the filter, from which the compiler removes all that cannot apply to them.
    // The verifier has no room for a limit in them.
    if T::HAS_FAST_PATH && header.has_limits == 0 {
        if let Some(packet) = usual_packet::<false>(frame, link, tables) {
            return filter_arriving::<false, F>(&packet, tables, &recorder);
        }
        if let Some(packet) = usual_packet::<true>(frame, link, tables) {
            return filter_arriving::<false, F>(&packet, tables, &recorder);
        }
    }
    let (payload, has_own_mac) = frame::open(frame, link, MacField::Destination);
    let mut packet = Packet::default();
    let parsed = match payload {
        // A frame to any other hardware address may be a guest's, and nftables filters the node's copy. If
        // such a frame is for the node's IP address, it must not reach a CNI's program unfiltered.
        Payload::Ip { offset, is_ipv6 }
            if has_own_mac
                || !link.has(Link::HAS_OTHER_MACVLAN)
                    && packet::destination(frame, offset, is_ipv6)
                        .is_some_and(|to| tables.is_own(to, is_ipv6)) =>
        {
            frame.parse(offset, is_ipv6, false, &mut packet)
        }
        Payload::TooManyTags if has_own_mac => Parsed::Malformed,
        _ => return true,
    };
    let recorder =
        Recorder { counts_passing: frame.forget(has_own_mac), had_tag: frame.forget(had_tag), ..recorder };
    match parsed {
        Parsed::Complete => filter_arriving::<true, F>(&packet, tables, &recorder),
        Parsed::LaterFragment => true,
        Parsed::Malformed => {
            frame.was_decrypted(true) || recorder.record_malformed(&packet, header.ingress.malformed)
        }
    }
}

/// Parses a frame if it is TCP or UDP for the node's first address, with no tags, options or fragments.
#[inline(always)]
fn usual_packet<const IS_IPV6: bool>(
    frame: &(impl Frame + ?Sized),
    link: &Link,
    tables: &(impl Tables + ?Sized),
) -> Option<Packet> {
    let packet = frame.parse_plain::<IS_IPV6>(link)?;
    tables.is_primary(packet.destination, IS_IPV6).then_some(packet)
}

#[inline(always)]
fn filter_arriving<const IS_GENERAL: bool, F: Frame + ?Sized>(
    packet: &Packet,
    tables: &(impl Tables + ?Sized),
    recorder: &Recorder<'_, F, impl State + Stats>,
) -> bool {
    let (&Recorder { frame, stats: state, link, .. }, header) = (recorder, tables.header());
    let flows = Flows { state, header };
    if is_link_control(packet) || may_be_reply(frame, packet, link, tables, &flows) {
        return true;
    }
    let outcome = tables.outcome(&header.ingress.first, link.ports, packet);
    // Our flows only ever saw the ciphertext, so what IPsec has decrypted is left to nftables too.
    if !outcome.allows() && may_be_translated_reply(packet, link, tables, &flows)
        || !outcome.passes() && is_new_address(frame, packet.destination, packet.is_ipv6, link, tables, state)
        || !outcome.allows() && may_be_expected(packet, link, state)
        || frame.was_decrypted(!outcome.passes() && is_for_a_client(packet))
        || IS_GENERAL
            && (outcome.limit().is_some() || header.audits_limits != 0 && outcome.passes())
            && is_limited_by_nftables(packet, link)
    {
        return true;
    }
    if !record::<IS_GENERAL, F>(packet, outcome, tables, recorder) {
        return false;
    }
    if header.ingress.stages > 1 && !may_be_translated_reply(packet, link, tables, &flows) {
        let audited = tables.outcome(&header.ingress.second, link.ports, packet);
        record::<IS_GENERAL, F>(packet, audited, tables, recorder);
    }
    // A flow that XDP had noted would look open to the limits in tc, which follows.
    if !F::IS_XDP
        && (header.keeps_exact_flows != 0 || header.egress.stages != 0)
        && !is_overlay(packet, header)
    {
        flows.note_admitted(packet);
    }
    true
}

/// Returns whether the packet passes. Only the general filter meets limits.
#[inline(always)]
fn record<const IS_GENERAL: bool, F: Frame + ?Sized>(
    packet: &Packet,
    outcome: PackedOutcome,
    tables: &(impl Tables + ?Sized),
    recorder: &Recorder<'_, F, impl Stats>,
) -> bool {
    recorder.record(packet, if IS_GENERAL { recorder.limit(packet, outcome, tables) } else { outcome })
}

/// Outside TCP, only a record of flows tells a new one from an open one. eBPF keeps none of inbound ICMP, so
/// nftables always limits that. It also limits the datagrams that are sure to reach it.
#[inline(always)]
fn is_limited_by_nftables(packet: &Packet, link: &Link) -> bool {
    packet.protocol != TCP && (packet.kind != Kind::Datagram || link.has(Link::REACHES_NFTABLES))
}
