//! Decides whether a packet on an uplink passes, and counts it.

use crate::flow::{Flows, State};
use crate::frame::{self, Frame, MacField, Payload};
use crate::layout::{COLLISION_PORTS, FIRST_TRANSLATED_PORT, FlowKey, Link, PackedOutcome};
use crate::link_control::{is_link_control, is_sent_link_control};
use crate::packet::{self, Kind, Packet, Parsed};
use crate::sample::Sample;
use crate::tables::Tables;

/// The first ephemeral port in a new network namespace, such as a pod's.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// The tag of a frame that has been counted on its way through a switch. The direction's flag is added to it.
const COUNTED: u32 = 0x7200;

/// The counters and samples that record each packet's outcome.
pub trait Stats {
    fn count(&self, slot: u32, length: u32);
    /// Runs [`crate::sample::take`].
    fn sample(&self, packet: &Packet, outcome: PackedOutcome, flags: u8);
}

/// Returns whether the frame passes.
#[inline(always)]
pub fn ingress<F, T>(frame: &F, link_index: u32, tables: &T, state: &(impl State + Stats)) -> bool
where
    F: Frame + ?Sized,
    T: Tables + ?Sized,
{
    let (header, link) = (tables.header(), tables.link(link_index));
    let (payload, has_own_mac) = frame::open(frame, link, MacField::Destination);
    let mut packet = Packet::default();
    let parsed = match payload {
        // A frame to any other hardware address may be a guest's, and nftables filters the node's copy. If
        // such a frame is for the node's IP address, it must not reach a CNI's program unfiltered.
        Payload::Ip { offset, is_ipv6 }
            if has_own_mac
                || packet::destination(frame, offset, is_ipv6)
                    .is_some_and(|to| tables.is_own(to, is_ipv6)) =>
        {
            frame.parse(offset, is_ipv6, false, &mut packet)
        }
        Payload::TooManyTags if has_own_mac => Parsed::Malformed,
        _ => return true,
    };
    let recorder = Recorder::new(state, frame, link, has_own_mac, 0);
    match parsed {
        Parsed::Complete => {}
        Parsed::LaterFragment => return true,
        Parsed::Malformed => {
            return frame.was_decrypted(true) || recorder.record_malformed(&packet, header.ingress.malformed);
        }
    }

    let flows = Flows { state, timeouts: &header.timeouts };
    if is_link_control(&packet)
        || flows.note_reply(&packet)
        || is_about_allowed_flow(frame, &packet, tables, &flows)
    {
        return true;
    }

    let outcome = tables.outcome(&header.ingress.first, &packet);
    // Our flows only ever saw the ciphertext, so what IPsec has decrypted is left to nftables too.
    if !outcome.allows() && may_be_translated_reply(&packet, tables, &flows)
        || frame.was_decrypted(!outcome.passes())
    {
        return true;
    }
    let is_left_to_nftables = !outcome.passes()
        && !tables.is_known(packet.destination, packet.is_ipv6)
        && defers(link, state)
        && !frame.is_routed_on(packet.destination, packet.is_ipv6);
    if !is_left_to_nftables && !recorder.record(&packet, outcome) {
        return false;
    }
    flows.note_admitted(&packet);
    if header.beside_foreign_nat != 0 && header.egress.stages != 0 {
        flows.note_admitted_remote_end(&packet);
    }
    if header.ingress.stages > 1 && !is_left_to_nftables && !may_be_translated_reply(&packet, tables, &flows)
    {
        recorder.record(&packet, tables.outcome(&header.ingress.second, &packet));
    }
    true
}

/// Returns whether the frame passes, and records the flows that the node opens.
#[inline(always)]
pub fn egress<F, T>(frame: &F, link_index: u32, tables: &T, state: &(impl State + Stats)) -> bool
where
    F: Frame + ?Sized,
    T: Tables + ?Sized,
{
    let (header, link) = (tables.header(), tables.link(link_index));
    let (Payload::Ip { offset, is_ipv6 }, has_own_mac) = frame::open(frame, link, MacField::Source) else {
        return true;
    };
    let mut packet = Packet::default();
    let parsed = frame.parse(offset, is_ipv6, false, &mut packet);
    let is_own = || tables.is_own(packet.source, is_ipv6);
    if parsed == Parsed::LaterFragment || !has_own_mac && !is_own() {
        return true;
    }
    let (hook, recorder) =
        (&header.egress, Recorder::new(state, frame, link, has_own_mac, Sample::IS_EGRESS));
    if parsed == Parsed::Malformed {
        return hook.stages == 0 || recorder.record_malformed(&packet, hook.malformed);
    }

    let flows = Flows { state, timeouts: &header.timeouts };
    let mut passes = true;
    if hook.stages != 0
        && !is_sent_link_control(&packet, is_own)
        && flows.is_request(&packet, header.beside_foreign_nat != 0)
    {
        let outcome = tables.outcome(&hook.first, &packet);
        let is_left_to_nftables = !outcome.passes()
            && defers(link, state)
            && !is_own()
            && !frame.is_routed_on(packet.source, is_ipv6);
        passes = is_left_to_nftables || recorder.record(&packet, outcome);
        if passes && !is_left_to_nftables && hook.stages > 1 {
            recorder.record(&packet, tables.outcome(&hook.second, &packet));
        }
    }
    // A connection that has been cut is still forgotten when the node closes it.
    if passes || matches!(packet.kind, Kind::Fin | Kind::Reset) {
        note_sent(&packet, frame.is_from_host(), tables, &flows);
    }
    passes
}

#[inline(always)]
fn defers(link: &Link, state: &impl State) -> bool {
    link.flags & Link::DEFERS != 0 && state.is_unattended()
}

/// Counts and samples the outcomes of one frame.
struct Recorder<'a, L> {
    stats: &'a L,
    /// False if nftables, or the program on another link, also filters the packet and counts it.
    counts_what_passes: bool,
    flags: u8,
}

impl<'a, L: Stats> Recorder<'a, L> {
    #[inline(always)]
    fn new(stats: &'a L, frame: &(impl Frame + ?Sized), link: &Link, has_own_mac: bool, flags: u8) -> Self {
        let is_arriving = flags & Sample::IS_EGRESS == 0;
        let counts_what_passes = has_own_mac
            && (link.flags & (Link::DROPS_ONLY | Link::ON_SWITCH) == 0
                || link.flags & Link::DROPS_ONLY == 0 && frame.tag(COUNTED | u32::from(flags), is_arriving));
        Self { stats, counts_what_passes, flags }
    }

    /// Counts and samples the packet, and returns whether it passes.
    #[inline(always)]
    fn record(&self, packet: &Packet, outcome: PackedOutcome) -> bool {
        if self.counts_what_passes || !outcome.passes() {
            self.stats.count(outcome.slot(), packet.length);
            if outcome.is_sampled() {
                self.stats.sample(packet, outcome, self.flags);
            }
        }
        outcome.passes()
    }

    #[inline(always)]
    fn record_malformed(self, packet: &Packet, outcome: PackedOutcome) -> bool {
        Self { flags: self.flags | Sample::IS_MALFORMED, ..self }.record(packet, outcome)
    }
}

#[inline(always)]
fn note_sent(
    packet: &Packet,
    is_from_host: bool,
    tables: &(impl Tables + ?Sized),
    flows: &Flows<'_, impl State>,
) {
    let is_own = || tables.is_own(packet.source, packet.is_ipv6);
    if !flows.note_sent(packet, is_from_host) {
        // Where conntrack was off, nothing tells the agent of a routed pod's connections but their ports.
        let is_from_client =
            packet.source_port >= FIRST_EPHEMERAL_PORT && packet.destination_port < FIRST_EPHEMERAL_PORT;
        if packet.kind == Kind::Segment
            && is_from_client
            && !is_own()
            && flows.state.now() < tables.header().adopts_until
        {
            flows.adopt(packet);
        }
        return;
    }
    // A pod's flow is always noted, to cover the moments before the agent learns of foreign NAT.
    let (is_own, beside_foreign_nat) = (is_own(), tables.header().beside_foreign_nat != 0);
    if beside_foreign_nat || !is_own {
        flows.note_remote_end(packet);
    }
    if beside_foreign_nat && is_own {
        flows.note_local_end(packet);
    }
}

/// An ICMP error quotes what the node sent: a request of its own, or an answer to an allowed one.
#[inline(always)]
fn is_about_allowed_flow<F, T>(frame: &F, packet: &Packet, tables: &T, flows: &Flows<'_, impl State>) -> bool
where
    F: Frame + ?Sized,
    T: Tables + ?Sized,
{
    if packet.kind != Kind::Error {
        return false;
    }
    let mut sent = Packet::default();
    if frame.parse(packet.transport.wrapping_add(8), packet.is_ipv6, true, &mut sent) != Parsed::Complete {
        return false;
    }
    let may_be_answer = !matches!(sent.kind, Kind::Syn | Kind::Query | Kind::Error | Kind::Notice);
    sent.source.high == packet.destination.high
        && sent.source.low == packet.destination.low
        && (flows.was_opened(&FlowKey::sending(&sent))
            || may_be_answer && tables.outcome(&tables.header().ingress.first, &sent.reversed()).passes())
}

/// A program that runs after ours, such as Cilium's masquerade, makes flows that we never see.
/// What could be a reply to one goes on to that program, and nftables filters what it leaves.
#[inline(always)]
fn may_be_translated_reply<T>(packet: &Packet, tables: &T, flows: &Flows<'_, impl State>) -> bool
where
    T: Tables + ?Sized,
{
    let beside_foreign_nat = tables.header().beside_foreign_nat != 0;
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
    (!needs_known_end || flows.knows_either_end(packet)) && tables.is_own(packet.destination, packet.is_ipv6)
}
