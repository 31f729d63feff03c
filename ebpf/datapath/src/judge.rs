//! How a packet on an uplink is judged.

use crate::flow::{Flows, State};
use crate::frame::{self, End, Frame, Payload};
use crate::layout::{FIRST_TRANSLATED_PORT, FlowKey, Link, Outcome};
use crate::packet::{self, Kind, Packet, Parsed};
use crate::tables::Tables;
use crate::upkeep::is_upkeep;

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
    let (packet, length) = match packet::parse(frame, offset, is_ipv6) {
        (Parsed::Packet(packet), length) => (packet, length),
        (Parsed::Malformed, length) => return Verdict::Count(Outcome::MALFORMED, length),
        (Parsed::LaterFragment, _) => return Verdict::Pass,
    };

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
    Verdict::Count(outcome, length)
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
    let (Parsed::Packet(packet), _) = packet::parse(frame, offset, is_ipv6) else { return };
    let flows = Flows { state, lifetimes: &tables.header().lifetimes };
    let is_own = || tables.is_own(packet.source, is_ipv6);
    if !(has_own_mac || is_own()) || !flows.note_sent(&packet) {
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
    let Some(sent) = packet::parse_quoted(frame, packet) else { return false };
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
    let fits = match packet.kind {
        Kind::Syn | Kind::Query | Kind::Notice => false,
        Kind::Answer | Kind::Error => true,
        _ => packet.destination_port >= FIRST_TRANSLATED_PORT,
    };
    // A datagram needs more than to fit, since it could also open a flow to a high hostPort.
    let is_harmless = tables.header().beside_translator != 0 && packet.kind != Kind::Datagram;
    fits && (is_harmless || flows.knows_either_end(packet))
        && tables.is_own(packet.destination, packet.is_ipv6)
}
