//! Decides whether a packet that leaves passes, and records the flows that the node opens.
//!
//! nftables has filtered nearly all that leaves, so rules are only applied here where a frame may have skipped it,
//! and egress rules to each SYN, in case the nftables table is gone.

use crate::flow::{FIRST_EPHEMERAL_PORT, Flows, State};
use crate::frame::{self, Frame, MacField, Payload};
use crate::layout::{COUNTED_OUT, Flow, FlowKey, HELPED, Link};
use crate::link_control::is_sent_link_control;
use crate::packet::{Kind, Packet, Parsed, TCP};
use crate::recorder::{Recorder, Stats};
use crate::replies::{is_for_a_client, is_new_address, is_overlay};
use crate::sample::Sample;
use crate::tables::Tables;

/// A part of the work that few frames need.
///
/// Linux 6.1 would follow each part again for every path that leads to it, and pass its limit of a million steps.
/// So the programs run each as a global function, which the verifier checks once.
#[derive(Clone, Copy)]
pub enum Step {
    /// Apply the rules of the node that a pod's packet is for.
    NodeRules,
    EgressRules,
    /// Note the packet in the exact table of flows.
    ExactFlows,
}

/// What [`filter`] has found out about a frame, for a [`Step`].
#[derive(Clone, Copy)]
pub struct Facts(pub u8);

impl Facts {
    const HAS_OWN_SOURCE: u8 = 1;
    const HAS_OWN_MAC: u8 = 2;
    const HAD_TAG: u8 = 4;
    const IS_MALFORMED: u8 = 8;

    #[inline(always)]
    fn with(self, flag: u8, holds: bool) -> Self {
        Self(self.0 | (flag * u8::from(holds)))
    }

    #[inline(always)]
    fn has(self, flag: u8) -> bool {
        self.0 & flag != 0
    }
}

/// Returns whether the frame passes. `call` must lead to [`Step::run`].
#[inline(always)]
pub fn filter(
    frame: &(impl Frame + ?Sized),
    link_index: u32,
    tables: &(impl Tables + ?Sized),
    state: &impl State,
    call: impl Fn(Step, &Packet, Facts) -> bool,
) -> bool {
    let (header, link) = (tables.header(), tables.link(link_index));
    let (Payload::Ip { offset, is_ipv6 }, has_own_mac) = frame::open(frame, link, MacField::Source) else {
        return true;
    };
    let mut packet = Packet::default();
    let parsed = frame.parse(offset, is_ipv6, false, &mut packet);
    let is_own = tables.is_primary(packet.source, is_ipv6) || tables.is_own(packet.source, is_ipv6);
    let is_uplink = !link.has(Link::IS_OTHER_EXIT);
    if parsed == Parsed::LaterFragment || is_uplink && !is_own && !has_own_mac {
        return true;
    }
    let is_filtered = frame.priority() == COUNTED_OUT && !frame.is_from_packet_socket();
    let had_tag = header.to_nodes.stages | header.egress.stages != 0 && frame.take_tag(COUNTED_OUT);
    let facts = Facts(0)
        .with(Facts::HAS_OWN_SOURCE, is_own)
        .with(Facts::HAS_OWN_MAC, has_own_mac)
        .with(Facts::HAD_TAG, had_tag)
        .with(Facts::IS_MALFORMED, parsed == Parsed::Malformed);
    if header.to_nodes.stages != 0
        && !(is_own || is_filtered || link.has(Link::REACHES_NFTABLES))
        && parsed == Parsed::Complete
        && !call(Step::NodeRules, &packet, facts)
    {
        return false;
    }
    // A pod's request that leaves by a tunnel may be answered by an uplink.
    if !is_own && !is_uplink {
        if parsed == Parsed::Complete && packet.may_open_a_flow() {
            state.stamp(&FlowKey::sending(&packet));
        }
        return true;
    }
    let is_helped = frame.priority() == HELPED;
    if is_helped {
        state.stamp(&FlowKey::sending(&packet).between_peers());
    }
    let needs_rules = header.egress.stages != 0
        && is_uplink
        && !is_filtered
        && (may_have_skipped_nftables(frame, link) || packet.kind == Kind::Syn && !is_helped);
    let passes = !needs_rules || call(Step::EgressRules, &packet, facts);
    // A connection that has been cut is still forgotten when the node closes it.
    if parsed == Parsed::Complete
        && (passes || matches!(packet.kind, Kind::Fin | Kind::Reset))
        && !(is_own && is_overlay(&packet, header))
    {
        stamp(&packet, is_own, state);
        if header.keeps_exact_flows != 0 {
            call(Step::ExactFlows, &packet, facts);
        }
    }
    passes
}

impl Step {
    /// Returns whether the packet passes. The `tables` may be newer than those that [`filter`] has.
    #[inline(always)]
    pub fn run(
        self,
        frame: &(impl Frame + ?Sized),
        link_index: u32,
        tables: &(impl Tables + ?Sized),
        state: &(impl State + Stats),
        (packet, facts): (&Packet, Facts),
    ) -> bool {
        let (header, is_own) = (tables.header(), facts.has(Facts::HAS_OWN_SOURCE));
        let flows = Flows { state, header };
        let recorder = |link, counts_passing, flags| Recorder {
            frame,
            stats: state,
            link,
            counts_passing,
            had_tag: facts.has(Facts::HAD_TAG),
            flags: Sample::IS_EGRESS | flags,
        };
        match self {
            Self::NodeRules => {
                if header.to_nodes.stages == 0 || tables.link(frame.arrived_by()).is_known() {
                    return true;
                }
                let link = tables.link(link_index);
                let is_request = if link.has(Link::IS_OTHER_EXIT) {
                    packet.may_open_a_flow() && !is_for_a_client(packet)
                } else {
                    // The filter of flows has false hits, and a pod could look for one.
                    is_overlay(packet, header) || flows.is_request(packet)
                };
                !is_request
                    || recorder(link, true, Sample::IS_TO_NODE).record_stages(
                        packet,
                        tables,
                        &header.to_nodes,
                    )
            }
            Self::EgressRules => {
                let link = tables.link_of(frame, link_index);
                if header.egress.stages == 0
                    || link.has(Link::HAS_OTHER_MACVLAN)
                        && !facts.has(Facts::HAS_OWN_MAC)
                        && !frame.is_from_packet_socket()
                    || is_new_address(frame, packet.source, packet.is_ipv6, link, tables, state)
                {
                    return true;
                }
                let recorder = recorder(
                    link,
                    facts.has(Facts::HAS_OWN_MAC) && may_have_skipped_nftables(frame, link),
                    0,
                );
                if facts.has(Facts::IS_MALFORMED) {
                    return recorder.record_malformed(packet, header.egress.malformed);
                }
                is_sent_link_control(packet, || is_own)
                    || !flows.is_request(packet)
                    || recorder.record_stages(packet, tables, &header.egress)
            }
            Self::ExactFlows => {
                note_exact_flow(packet, is_own, &flows);
                true
            }
        }
    }
}

#[inline(always)]
fn may_have_skipped_nftables(frame: &(impl Frame + ?Sized), link: &Link) -> bool {
    !link.has(Link::REACHES_NFTABLES) || frame.is_from_packet_socket()
}

/// Notes the packet's flow in the filter of flows, if the node may have opened it.
#[inline(always)]
fn stamp(packet: &Packet, is_own: bool, state: &impl State) {
    let key = FlowKey::sending(packet);
    // Conntrack may pick up a pod's connection to any port, and no socket of the host's tells of that one.
    let is_pods_segment =
        !is_own && packet.kind == Kind::Segment && packet.source_port >= FIRST_EPHEMERAL_PORT;
    if packet.may_open_a_flow() || is_pods_segment {
        state.stamp(&key);
        // A CNI that masquerades in tc may start while no agent is there to see it.
        if !is_own {
            state.stamp(&key.remote_only());
        }
    }
}

#[inline(always)]
fn note_exact_flow(packet: &Packet, is_own: bool, flows: &Flows<'_, impl State>) {
    let key = FlowKey::sending(packet);
    if flows.note_sent(packet, is_own) && flows.header.beside_foreign_nat != 0 {
        flows.keep(&key.remote_only(), Flow::OPEN);
        if is_own && packet.protocol != TCP {
            flows.keep(&key.local_only(), Flow::OPEN);
        }
    }
}
