//! How a packet on an uplink is judged.

use crate::flow::{Flows, State};
use crate::frame::{self, End, Frame, Payload};
use crate::layout::{COLLISION_PORTS, FIRST_TRANSLATED_PORT, FlowKey, Link, Outcome};
use crate::packet::{self, Kind, Packet, Parsed};
use crate::tables::Tables;
use crate::upkeep::is_upkeep;

/// In a new network namespace, such as a pod's.
const FIRST_EPHEMERAL_PORT: u16 = 32768;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Passes uncounted.
    Pass,
    /// Is counted, with its IP length, and passes if the outcome allows it.
    Count(Outcome, u32),
}

#[inline(always)]
pub fn ingress<F, T>(frame: &F, link_index: u32, tables: &T, state: &impl State) -> Verdict
where
    F: Frame + ?Sized,
    T: Tables + ?Sized,
{
    let link = tables.link(link_index);
    let (payload, has_own_mac) = frame::open(frame, link, End::Destination);
    let (offset, is_ipv6) = match payload {
        Payload::Ip { offset, is_ipv6 } => (offset, is_ipv6),
        Payload::TooManyTags if has_own_mac => return Verdict::Count(Outcome::MALFORMED, 0),
        _ => return Verdict::Pass,
    };
    // A frame to any other hardware address may be a guest's, and nftables judges the node's copy.
    // One that is for the node's IP address all the same must not reach a CNI's program unjudged.
    if !has_own_mac
        && !packet::destination(frame, offset, is_ipv6).is_some_and(|to| tables.is_own(to, is_ipv6))
    {
        return Verdict::Pass;
    }
    let mut packet = Packet::default();
    match frame.parse(offset, is_ipv6, false, &mut packet) {
        Parsed::Whole => {}
        Parsed::LaterFragment => return Verdict::Pass,
        Parsed::Malformed => return Verdict::Count(Outcome::MALFORMED, packet.length),
    }

    let flows = Flows { state, lifetimes: &tables.header().lifetimes };
    if is_upkeep(&packet)
        || flows.note_reply(&packet)
        || is_about_allowed_flow(frame, &packet, tables, &flows)
    {
        return Verdict::Pass;
    }

    let outcome = tables.outcome(&tables.header().ingress, &packet);
    if outcome.allows() {
        flows.note_admitted(&packet);
        if !has_own_mac || link.flags & Link::DROPS_ONLY != 0 {
            return Verdict::Pass;
        }
    } else if may_be_translated_reply(&packet, tables, &flows) {
        return Verdict::Pass;
    }
    Verdict::Count(outcome, packet.length)
}

/// Records the flows that the node opens.
#[inline(always)]
pub fn egress<F, T>(frame: &F, link_index: u32, tables: &T, state: &impl State)
where
    F: Frame + ?Sized,
    T: Tables + ?Sized,
{
    let (Payload::Ip { offset, is_ipv6 }, has_own_mac) =
        frame::open(frame, tables.link(link_index), End::Source)
    else {
        return;
    };
    let mut packet = Packet::default();
    if frame.parse(offset, is_ipv6, false, &mut packet) != Parsed::Whole {
        return;
    }
    let flows = Flows { state, lifetimes: &tables.header().lifetimes };
    let is_own = || tables.is_own(packet.source, is_ipv6);
    if !has_own_mac && !is_own() {
        return;
    }
    if !flows.note_sent(&packet) {
        // Where conntrack was off, nothing tells the agent of a routed pod's connections but their ports.
        let is_from_client =
            packet.source_port >= FIRST_EPHEMERAL_PORT && packet.destination_port < FIRST_EPHEMERAL_PORT;
        if packet.kind == Kind::Segment
            && is_from_client
            && !is_own()
            && state.now() < tables.header().adopts_until
        {
            flows.adopt(&packet);
        }
        return;
    }
    // A pod's flow is always noted, for the moments before the agent learns of a translator.
    let (is_own, beside_translator) = (is_own(), tables.header().beside_translator != 0);
    if beside_translator || !is_own {
        flows.note_remote_end(&packet);
    }
    if beside_translator && is_own {
        flows.note_local_end(&packet);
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
    if frame.parse(packet.transport.wrapping_add(8), packet.is_ipv6, true, &mut sent) != Parsed::Whole {
        return false;
    }
    let may_be_answer = !matches!(sent.kind, Kind::Syn | Kind::Query | Kind::Error | Kind::Notice);
    sent.source.high == packet.destination.high
        && sent.source.low == packet.destination.low
        && (flows.was_opened(&FlowKey::sending(&sent))
            || may_be_answer && tables.outcome(&tables.header().ingress, &sent.reversed()).allows())
}

/// A program that runs after ours, such as Cilium's masquerade, makes flows that we never see.
/// What could be a reply to one goes on to that program, and nftables judges what it leaves.
#[inline(always)]
fn may_be_translated_reply<T>(packet: &Packet, tables: &T, flows: &Flows<'_, impl State>) -> bool
where
    T: Tables + ?Sized,
{
    let beside_translator = tables.header().beside_translator != 0;
    let is_high = packet.destination_port >= FIRST_TRANSLATED_PORT;
    // Only a datagram could also open a flow, to a high hostPort, so it always needs a witness.
    let needs_witness = match packet.kind {
        Kind::Answer | Kind::Error => !beside_translator,
        Kind::Segment | Kind::Fin | Kind::Reset if is_high => !beside_translator,
        Kind::Segment | Kind::Fin | Kind::Reset
            if beside_translator && COLLISION_PORTS.contains(&packet.destination_port) =>
        {
            true
        }
        Kind::Datagram if is_high => true,
        _ => return false,
    };
    (!needs_witness || flows.knows_either_end(packet)) && tables.is_own(packet.destination, packet.is_ipv6)
}
