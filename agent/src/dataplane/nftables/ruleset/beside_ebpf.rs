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
    /// Returns the test for the packets that eBPF will filter as they leave.
    pub fn will_cover(&self, ruleset: &mut Ruleset) -> Option<NftRule> {
        let exits: Vec<_> = self.exits.iter().map(|index| vec![index.to_ne_bytes().into()]).collect();
        // nft: oif @ebpf_exits
        ruleset.one_of("ebpf_exits", &[OUT_LINK], &exits)
    }

    /// Returns tests for exactly the packets that eBPF has filtered, shown as `COVERED` in `nft:` comments.
    /// They go by index and hardware address, so nftables takes over a link that is re-created or
    /// readdressed.
    pub fn covered(&self, ruleset: &mut Ruleset) -> Vec<NftRule> {
        let (mut ethernet, mut bare) = (Vec::new(), Vec::new());
        for (index, mac) in &self.links {
            let index = index.to_ne_bytes().into();
            match mac {
                Some(mac) => ethernet.push(vec![index, mac.to_vec()]),
                None => bare.push(vec![index]),
            }
        }
        // The kernel does not need the test for Ethernet, but `nft` does, to list a set of such keys.
        let guard = if ethernet.len() > 1 { rule().ethernet() } else { rule() };
        // nft: iif . ether daddr @ebpf_links meta ipsec missing
        // nft: iif @ebpf_links meta ipsec missing
        let tests = [
            ruleset.one_of("ebpf_links", &[IN_LINK, DESTINATION_MAC], &ethernet).map(|test| guard.and(&test)),
            ruleset.one_of("ebpf_links", &[IN_LINK], &bare),
        ];
        tests.into_iter().flatten().map(|test| test.is(WAS_DECRYPTED, [0])).collect()
    }

    /// Adds a chain that ends in `next`, but returns for a packet that eBPF may have left to nftables because
    /// no agent runs. eBPF never leaves a packet whose address at the node's end is in `known`.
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
            // nft: ip daddr KNOWN NEXT (on egress: ip saddr)
            let tests = known.iter().flat_map(|addresses| ruleset.among(end, addresses));
            chain.extend(tests.map(|test| test.then(next.clone())));
            // nft: iif @ebpf_defers return (on egress: oif)
            chain.push(defers.then(Verdict::Return));
        }
        chain.push(rule().then(next));
        ruleset.hashed_chain("unless_deferred", chain)
    }

    /// Adds the chain that accepts a packet if eBPF's verdict settles it, and otherwise returns so that the
    /// packet is filtered again. It returns for what eBPF may have passed as a reply to a flow that has ended
    /// or that it cannot see. In case our hook has been lost, it also returns for the first packet of each
    /// flow to the node, where no other program can have translated it.
    pub fn second_look(&self, ruleset: &mut Ruleset, tracking: &Tracking<'_>) -> Name {
        let low_port = |protocol| rule().to_low_port().protocol(protocol);
        let back = |rule: NftRule| rule.then(Verdict::Return);
        // nft: tcp dport < 32768 ct status confirmed accept
        let mut chain = vec![low_port(TCP).has(CT_STATUS, STATUS_CONFIRMED).accept()];
        // With no other egress program, eBPF and conntrack agree that the node opened the connection.
        // nft: ct direction reply meta l4proto tcp accept
        chain.extend((!self.beside_egress_program).then(|| is_reply().protocol(TCP).accept()));
        chain.extend([
            // nft: udp dport < 32768 ct status confirmed ct state new accept
            low_port(UDP).has(CT_STATUS, STATUS_CONFIRMED).has(CT_STATE, STATE_NEW).accept(),
            back(to_dhcp_client()),
            back(to_dhcpv6_client()),
        ]);
        // nft: meta l4proto != tcp FLOW @masqueraded update @masqueraded { FLOW } return
        chain.extend(
            tracking.was_masqueraded().iter().map(|test| back(rule().is_not(PROTOCOL, [TCP]).and(test))),
        );
        if self.beside_ingress_program {
            let (first, last) =
                (COLLISION_PORTS.start.to_be_bytes(), (COLLISION_PORTS.end - 1).to_be_bytes());
            // nft: tcp dport 20000-29999 tcp flags & (syn | ack) != syn fib daddr type local return
            let may_be_reply =
                rule().protocol(TCP).between(DESTINATION_PORT, first, last).flags_not(SYN | ACK, SYN);
            chain.push(back(may_be_reply.is(DESTINATION_TYPE, LOCAL)));
        }
        for protocol in [TCP, UDP, SCTP] {
            // A program after ours may have turned an allowed port into one that no rule names.
            let settled =
                if self.beside_ingress_program { rule() } else { rule().has(CT_STATE, STATE_UNTRACKED) };
            // nft: th dport < 32768 meta l4proto tcp|udp|sctp ct state untracked accept
            // Beside such a program, the rule has no `ct state` test.
            chain.push(low_port(protocol).and(&settled).accept());
        }
        if self.beside_ingress_program {
            // nft: tcp flags & (syn | ack) == syn accept
            chain.push(tcp_flags(SYN | ACK, SYN).accept());
        }
        // nft: meta l4proto != { tcp, udp, sctp, icmp, icmpv6 } ct status confirmed ct state new accept
        let portless = [TCP, UDP, SCTP, FAMILIES[0].icmp, FAMILIES[1].icmp]
            .into_iter()
            .fold(rule(), |rule, protocol| rule.is_not(PROTOCOL, [protocol]));
        chain.push(portless.has(CT_STATUS, STATUS_CONFIRMED).has(CT_STATE, STATE_NEW).accept());
        // A program after ours may also have put a pod's address in place of the node's.
        // nft: fib daddr type != local accept
        chain.push(rule().is_not(DESTINATION_TYPE, LOCAL).accept());
        ruleset.named_chain("second_look", chain)
    }
}
