//! Sharing the work with eBPF, so that each packet is counted once.

use std::net::IpAddr;

use rolewall_datapath::layout::COLLISION_PORTS;
use rolewall_datapath::packet::{ACK, SCTP, SYN, TCP, UDP};
use rolewall_policy::net::{Direction, RangeSet};

use super::builder::Ruleset;
use super::flow_sets::{is_reply, tcp_flags};
use super::preliminaries::{to_dhcp_client, to_dhcpv6_client};
use super::tracking::Tracking;
use crate::dataplane::coverage::Coverage;
use crate::dataplane::nftables::expressions::{
    CT_STATE, CT_STATUS, DESTINATION_MAC, DESTINATION_PORT, DESTINATION_TYPE, FAMILIES, Family, Field,
    IN_LINK, LOCAL, Name, NftRule, OUT_LINK, PROTOCOL, STATE_NEW, STATE_UNTRACKED, STATUS_CONFIRMED, Verdict,
    WAS_DECRYPTED, rule,
};

impl Coverage {
    /// The test for the packets that eBPF will judge as they leave.
    pub fn will_cover(&self, ruleset: &mut Ruleset) -> Option<NftRule> {
        let exits: Vec<_> = self.exits.iter().map(|index| vec![index.to_ne_bytes().into()]).collect();
        ruleset.one_of("ebpf_exits", &[OUT_LINK], &exits)
    }

    /// Tests for the very packets that eBPF has judged. They go by index and hardware address, so a
    /// link that is re-created or readdressed falls back to being judged here.
    pub fn covered(&self, ruleset: &mut Ruleset) -> Vec<NftRule> {
        let (mut ethernet, mut bare) = (Vec::new(), Vec::new());
        for (index, mac) in &self.links {
            let index = index.to_ne_bytes().into();
            match mac {
                Some(mac) => ethernet.push(vec![index, mac.to_vec()]),
                None => bare.push(vec![index]),
            }
        }
        // Only `nft` needs the test for Ethernet, to list a set of such keys.
        let guard = if ethernet.len() > 1 { rule().ethernet() } else { rule() };
        let tests = [
            ruleset.one_of("ebpf_links", &[IN_LINK, DESTINATION_MAC], &ethernet).map(|test| guard.and(&test)),
            ruleset.one_of("ebpf_links", &[IN_LINK], &bare),
        ];
        tests.into_iter().flatten().map(|test| test.is(WAS_DECRYPTED, [0])).collect()
    }

    /// A chain that ends in `next`, and returns for what eBPF may have left to us as it has no agent. It never
    /// does where the node's end of the packet is `known`.
    pub fn unless_deferred(
        &self,
        ruleset: &mut Ruleset,
        direction: Direction,
        known: &[&RangeSet<IpAddr>],
        next: Verdict,
    ) -> Name {
        let (link, end): (_, fn(&Family) -> Field) = match direction {
            Direction::Ingress => (IN_LINK, |family| family.destination),
            Direction::Egress => (OUT_LINK, |family| family.source),
        };
        let indices: Vec<_> = self.deferring.iter().map(|index| vec![index.to_ne_bytes().into()]).collect();
        let mut chain = Vec::new();
        if let Some(defers) = ruleset.one_of("ebpf_defers", &[link], &indices) {
            let tests = known.iter().flat_map(|addresses| ruleset.among(end, addresses));
            chain.extend(tests.map(|test| test.then(next.clone())));
            chain.push(defers.then(Verdict::Return));
        }
        chain.push(rule().then(next));
        ruleset.new_chain("unless_deferred", chain)
    }

    /// Accepts what eBPF's verdict settles, and returns for the rest: what eBPF may have passed as a
    /// reply to a flow that has ended or that it cannot see, and, where no other program can have
    /// translated it, the first packet of each flow to the node, in case our hook has been lost.
    pub fn second_look(&self, ruleset: &mut Ruleset, tracking: &Tracking<'_>) -> Name {
        let low_port = |protocol| rule().to_low_port().protocol(protocol);
        let back = |rule: NftRule| rule.then(Verdict::Return);
        let mut chain = vec![low_port(TCP).has(CT_STATUS, STATUS_CONFIRMED).accept()];
        // eBPF and conntrack then agree that the node opened it.
        chain.extend((!self.beside_egress_program).then(|| is_reply().protocol(TCP).accept()));
        chain.extend([
            low_port(UDP).has(CT_STATUS, STATUS_CONFIRMED).has(CT_STATE, STATE_NEW).accept(),
            back(to_dhcp_client()),
            back(to_dhcpv6_client()),
        ]);
        chain.extend(
            tracking.was_masqueraded().iter().map(|test| back(rule().is_not(PROTOCOL, [TCP]).and(test))),
        );
        if self.beside_ingress_program {
            let (first, last) =
                (COLLISION_PORTS.start.to_be_bytes(), (COLLISION_PORTS.end - 1).to_be_bytes());
            let may_be_reply =
                rule().protocol(TCP).between(DESTINATION_PORT, first, last).flags_not(SYN | ACK, SYN);
            chain.push(back(may_be_reply.is(DESTINATION_TYPE, LOCAL)));
        }
        for protocol in [TCP, UDP, SCTP] {
            // A program after ours may have turned an allowed port into one that no rule names.
            let settled =
                if self.beside_ingress_program { rule() } else { rule().has(CT_STATE, STATE_UNTRACKED) };
            chain.push(low_port(protocol).and(&settled).accept());
        }
        if self.beside_ingress_program {
            chain.push(tcp_flags(SYN | ACK, SYN).accept());
        }
        let portless = [TCP, UDP, SCTP, FAMILIES[0].icmp, FAMILIES[1].icmp]
            .into_iter()
            .fold(rule(), |rule, protocol| rule.is_not(PROTOCOL, [protocol]));
        chain.push(portless.has(CT_STATUS, STATUS_CONFIRMED).has(CT_STATE, STATE_NEW).accept());
        // It may also have put a pod's address in place of the node's.
        chain.push(rule().is_not(DESTINATION_TYPE, LOCAL).accept());
        ruleset.chain("second_look", chain)
    }
}
