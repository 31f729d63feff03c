//! Limiting the new flows from each source.
//!
//! All rules share the sets of buckets. A flood of spoofed sources can fill those, and then a source that has no
//! bucket of its own shares one with the sources whose addresses end alike. So no full set lifts a limit.

use std::collections::BTreeSet;
use std::hash::BuildHasher;

use rolewall_datapath::packet::{ACK, SYN, TCP, UDP};
use rolewall_policy::net::{Direction, Rate};
use rolewall_policy::plan::Outcome;
use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use super::builder::Ruleset;
use super::flow_sets::{ADMITTED, ADMITTED_PEERS, KeyFields, OPENED, OPENED_PEERS, tcp_flags};
use crate::dataplane::counts::outcome_key;
use crate::dataplane::nftables::expressions::{
    CT_STATE, CT_STATUS, DESTINATION_PORT, FAMILIES, Family, Field, Name, NftRule, PROTOCOL,
    STATE_INVALID_OR_UNTRACKED, STATUS_CONFIRMED, Set, SetKind, constant, rule,
};

/// The start of the names of the sets of sources that have a bucket of their own.
pub const LIMITED: &str = "limited";
pub const LIMITED_CAPACITY: u32 = 1 << 16;
/// Other sets bound what these hold: the sources above, and the 65,536 ways in which an address can end.
const NEVER_FULL: u32 = 1 << 30;

/// Returns tests of which one passes for a packet that opens a flow past `rate`. `excess` is its outcome.
pub fn excess_tests(
    ruleset: &mut Ruleset,
    rate: Rate,
    excess: &Outcome,
    overlay_ports: &BTreeSet<u16>,
) -> Vec<NftRule> {
    // A bucket keeps the rate that it was made with, so a new rate needs new buckets.
    let id = constant(Xxh3DefaultBuilder.hash_one((outcome_key(excess), rate)) as u32);
    let mut tests = Vec::new();
    for family in FAMILIES {
        let (own, shared) = ([family.source, PROTOCOL, id], [family.end_of_source, id]);
        let sources = lasting_set(ruleset, LIMITED, family, &own, LIMITED_CAPACITY);
        let buckets = lasting_set(ruleset, "buckets", family, &own, NEVER_FULL);
        let shared_buckets = lasting_set(ruleset, "shared_buckets", family, &shared, NEVER_FULL);
        for is_new in new_flow_tests(ruleset, family, excess, overlay_ports) {
            // nft: NEW update @limited { SOURCE } update @buckets { SOURCE limit rate over RATE }
            // nft: NEW SOURCE != @limited update @shared_buckets { END_OF_SOURCE limit rate over RATE }
            tests.push(is_new.clone().update(&own, &sources, rate.seconds).is_over(&own, &buckets, rate));
            tests.push(is_new.is_not_in(&own, &sources).is_over(&shared, &shared_buckets, rate));
        }
    }
    tests
}

fn lasting_set(ruleset: &mut Ruleset, name: &str, family: &Family, key: &[Field], capacity: u32) -> Name {
    let name = Name::from(format!("{name}{}", family.version));
    if ruleset.lasting_sets.iter().all(|(known, _)| *known != name) {
        let set = Set { key: key.into(), kind: SetKind::Dynamic { capacity }, elements: Vec::new() };
        ruleset.lasting_sets.push((name.clone(), set));
    }
    name
}

/// An overlay's packets have no flows of their own to limit.
fn new_flow_tests(
    ruleset: &mut Ruleset,
    family: &Family,
    excess: &Outcome,
    overlay_ports: &BTreeSet<u16>,
) -> [NftRule; 3] {
    let (flow, [with_ports, without_ports]) = match excess.direction {
        Direction::Ingress => (KeyFields::receiving(family), [ADMITTED, ADMITTED_PEERS]),
        Direction::Egress => (KeyFields::sending(family), [OPENED, OPENED_PEERS]),
    };
    let is_unknown = flow.is_not_in(with_ports).and(&flow.is_not_in(without_ports));
    let overlays: Vec<_> =
        overlay_ports.iter().map(|port| vec![vec![UDP], port.to_be_bytes().into()]).collect();
    let (mut is_other, key) = (rule().family(family).is_not(PROTOCOL, [TCP]), [PROTOCOL, DESTINATION_PORT]);
    if !overlays.is_empty() {
        is_other = is_other.is_not_in(&key, &ruleset.exact_set("overlays", &key, &overlays));
    }
    // Our sets keep a flow open that conntrack has lost. But an enforced stage has put even a new flow there by the
    // time that an audited stage looks.
    let was_never_seen = if excess.is_audited { rule() } else { is_unknown.clone() };
    // nft: tcp flags & (syn | ack) == syn
    // nft: meta l4proto != tcp PORT != @overlays_… ct status ! confirmed|ct state invalid,untracked FLOW != @admitted
    [
        tcp_flags(SYN | ACK, SYN).family(family),
        is_other.clone().masked(CT_STATUS, STATUS_CONFIRMED, [0; 4]).and(&was_never_seen),
        is_other.has(CT_STATE, STATE_INVALID_OR_UNTRACKED).and(&is_unknown),
    ]
}
