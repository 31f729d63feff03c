//! Sharing the work with eBPF, so that each packet is counted once.
//!
//! eBPF tags each packet that it has let in by a rule and counted. nftables filters and counts all others.

use rolewall_datapath::layout::COUNTED_IN;
use rolewall_datapath::link_control::DHCP_CLIENT;
use rolewall_datapath::packet::UDP;

use super::builder::Ruleset;
use super::flow_sets::{icmp, icmp_errors, queries};
use super::links::index_keys;
use super::tracking::Tracking;
use crate::dataplane::coverage::Coverage;
use crate::dataplane::nftables::expressions::{
    DESTINATION_MAC, DESTINATION_PORT, DESTINATION_TYPE, FAMILIES, IN_LINK, Name, NftRule, OUT_LINK,
    PRIORITY, UNICAST, Verdict, WAS_DECRYPTED, rule,
};

impl Coverage {
    /// Returns the test for the packets that eBPF will count as they leave.
    pub fn will_count(&self, ruleset: &mut Ruleset) -> Option<NftRule> {
        // nft: oif @ebpf_exits
        ruleset.one_of("ebpf_exits", &[OUT_LINK], &index_keys(self.exits.iter().copied()))
    }

    /// Returns rules that end the chain for what eBPF has settled. `admitted` is the verdict for a tagged packet.
    pub fn settled(
        &self,
        ruleset: &mut Ruleset,
        tracking: &Tracking<'_>,
        admitted: &Verdict,
    ) -> Vec<NftRule> {
        // IPsec and tunnels hand on the tag of the packet that they have unwrapped.
        // nft: meta priority 0:7200 iif @ebpf_links meta ipsec missing ADMITTED
        let is_tagged = |on_link: NftRule| {
            rule().is(PRIORITY, COUNTED_IN.to_ne_bytes()).and(&on_link).is(WAS_DECRYPTED, [0])
        };
        let tagged =
            ruleset.one_of("ebpf_links", &[IN_LINK], &index_keys(self.links.iter().copied())).map(is_tagged);
        let mut rules = Vec::new();
        if let Some(tagged) = tagged {
            // Most of a node's packets are an overlay's, which need no record.
            // nft: udp dport OVERLAY TAGGED accept
            rules.extend(tracking.overlay_tests().map(|overlay| overlay.and(&tagged).accept()));
            rules.push(tagged.then(admitted.clone()));
        }
        for translated in self.translated(ruleset) {
            // A program after ours may have put a pod's address in a reply, whose request skipped conntrack.
            // nft: TRANSLATED fib daddr type unicast jump for_pods
            rules.push(translated.is(DESTINATION_TYPE, UNICAST).jump(&for_pods(ruleset)));
        }
        rules
    }

    /// Returns tests for the packets that eBPF has filtered on `translated_links`. They go by index and hardware
    /// address, so nftables takes over a link that is re-created or readdressed.
    fn translated(&self, ruleset: &mut Ruleset) -> Vec<NftRule> {
        let (mut ethernet, mut bare) = (Vec::new(), Vec::new());
        for (index, mac) in &self.translated_links {
            let index = index.to_ne_bytes().into();
            match mac {
                Some(mac) => ethernet.push(vec![index, mac.to_vec()]),
                None => bare.push(vec![index]),
            }
        }
        // The kernel does not need the test for Ethernet, but `nft` does, to list a set of such keys.
        let guard = if ethernet.len() > 1 { rule().ethernet() } else { rule() };
        // nft: iif . ether daddr @translated_links meta ipsec missing
        // nft: iif @translated_links meta ipsec missing
        let tests = [
            ruleset
                .one_of("translated_links", &[IN_LINK, DESTINATION_MAC], &ethernet)
                .map(|test| guard.and(&test)),
            ruleset.one_of("translated_links", &[IN_LINK], &bare),
        ];
        tests.into_iter().flatten().map(|test| test.is(WAS_DECRYPTED, [0])).collect()
    }
}

/// eBPF passes DHCP to any address, and leaves the limits on ICMP to nftables. So those are filtered again, unless
/// they may be replies.
fn for_pods(ruleset: &mut Ruleset) -> Name {
    // nft: udp dport 68 return
    let dhcp = rule().protocol(UDP).is(DESTINATION_PORT, DHCP_CLIENT.to_be_bytes());
    let mut rules = vec![dhcp.then(Verdict::Return)];
    for family in FAMILIES {
        // nft: icmp type ERROR accept
        // nft: icmp type ANSWER accept
        // nft: meta l4proto icmp return
        let answers = queries(family).iter().map(|&(_, answer)| icmp(family).is(family.icmp_type, [answer]));
        rules.extend(icmp_errors(family).into_iter().chain(answers).map(NftRule::accept));
        rules.push(icmp(family).then(Verdict::Return));
    }
    rules.push(rule().accept());
    ruleset.named_chain("for_pods", rules)
}
