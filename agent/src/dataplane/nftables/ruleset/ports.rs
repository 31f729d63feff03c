//! Testing a packet's destination and port, as they are now or as they were before NAT.

use rolewall_policy::net::{ProtoPort, Range, RangeSet, WITH_PORTS, WITH_TYPES};

use super::builder::Ruleset;
use crate::dataplane::nftables::expressions::{
    DESTINATION_PORT, Family, Field, ICMP_TYPE_AND_CODE, NftRule, ORIGINAL_PORT, PROTOCOL, rule,
};

#[derive(Clone, Copy)]
pub struct Destination {
    pub address: fn(&Family) -> Field,
    port: Field,
}

impl Destination {
    pub const NOW: Self = Self { address: |family| family.destination, port: DESTINATION_PORT };
    pub const BEFORE_NAT: Self = Self { address: |family| family.original_destination, port: ORIGINAL_PORT };

    /// The protocols that a rule can match in part, each with the field that it matches and all that field's values.
    pub fn port_fields(self) -> impl Iterator<Item = (u8, Field, Range<ProtoPort>)> {
        let fields = WITH_PORTS
            .map(|protocol| (protocol, self.port))
            .into_iter()
            .chain(WITH_TYPES.map(|protocol| (protocol, ICMP_TYPE_AND_CODE)));
        fields.map(|(protocol, field)| (protocol, field, ProtoPort::all_of(protocol)))
    }

    /// Returns tests of which one passes for a packet to one of `ports`.
    pub fn port_tests(self, ruleset: &mut Ruleset, ports: &RangeSet<ProtoPort>) -> Vec<NftRule> {
        let is_whole = |protocol: &u8| ports.covers(ProtoPort::all_of(*protocol));
        let whole = (0..=u8::MAX).filter(is_whole).map(|protocol| (protocol.into(), protocol.into()));
        let mut tests = ruleset.within_few_sets(&rule(), PROTOCOL, whole.collect());
        for (protocol, field, window) in self.port_fields().filter(|(protocol, ..)| !is_whole(protocol)) {
            let intervals =
                ports.within(window).map(|range| (range.first.port.into(), range.last.port.into()));
            tests.extend(ruleset.within_few_sets(&rule().protocol(protocol), field, intervals.collect()));
        }
        tests
    }
}
