//! Telling uplinks, pods' links and tunnels apart, and the node's frames from its guests'.

use rolewall_policy::net::{Hook, LinkGlobs, NamePattern};

use super::builder::Ruleset;
use crate::dataplane::nftables::expressions::{
    DESTINATION_MAC, DESTINATION_TYPE, Field, IN_LINK, IN_LINK_KIND, IN_LINK_NAME, IN_VRF_PORT, LOCAL,
    NO_LINK, Name, NftRule, OUT_LINK, OUT_LINK_KIND, OUT_LINK_NAME, SOURCE_TYPE, Verdict, padded, rule,
};
use crate::model::{LOOPBACK_INDEX, UPLINK_KINDS, Uplinks};

/// The kinds of link that a CNI gives its pods. The first three leave it to us to check a pod's source.
const POD_LINK_KINDS: [&str; 4] = ["veth", "netkit", "bridge", "openvswitch"];
/// Cilium and Calico send the host's own packets round through these pairs of veths.
const HOST_PAIRS: [&str; 4] = ["cilium_host", "cilium_net", "bpfin.cali", "bpfout.cali"];
const TUNNEL_KINDS: [&str; 15] = [
    "tun",
    "wireguard",
    "vxlan",
    "geneve",
    "ipip",
    "ip6tnl",
    "sit",
    "gre",
    "gretap",
    "ip6gre",
    "ip6gretap",
    "xfrm",
    "vti",
    "vti6",
    "ppp",
];

/// `nft --json list` aborts on a mask for a name unless the mask is text too.
const ASCII_BITS: u8 = 0x7f;

#[derive(Clone, PartialEq)]
pub enum ChainHook {
    /// The packets of other links than uplinks go on to this chain.
    Prerouting(Name),
    Input,
    Postrouting,
}

/// Tests that a packet which came by no uplink came by a pod's link.
pub fn is_from_pod(ruleset: &mut Ruleset) -> NftRule {
    is_from_pod_by(ruleset, &POD_LINK_KINDS)
}

/// Works as [`is_from_pod`] does, but leaves out Open vSwitch, whose CNIs send under addresses that have no route.
pub fn is_from_routed_pod(ruleset: &mut Ruleset) -> NftRule {
    is_from_pod_by(ruleset, &POD_LINK_KINDS[..3])
}

fn is_from_pod_by(ruleset: &mut Ruleset, kinds: &[&str]) -> NftRule {
    // nft: meta iifkind @kinds_… iifname != @host_pairs_…
    let pairs = ruleset.exact_set("host_pairs", &[IN_LINK_NAME], &HOST_PAIRS.map(|name| vec![padded(name)]));
    is_of_kind(ruleset, kinds).is_not_in(&[IN_LINK_NAME], &pairs)
}

pub fn is_from_tunnel(ruleset: &mut Ruleset) -> NftRule {
    is_of_kind(ruleset, &TUNNEL_KINDS)
}

/// A guest's frame under br_netfilter has no input link. The node's own packets have none either, but a routed pod's
/// packets have one.
pub fn is_sent_by_a_guest() -> NftRule {
    // nft: meta oifkind "bridge" iif 0 fib saddr type != local
    rule().is(OUT_LINK_KIND, padded("bridge")).is(IN_LINK, NO_LINK.to_ne_bytes()).is_not(SOURCE_TYPE, LOCAL)
}

fn is_of_kind(ruleset: &mut Ruleset, kinds: &[&str]) -> NftRule {
    let kinds: Vec<_> = kinds.iter().map(|kind| vec![padded(kind)]).collect();
    rule().is_in(&[IN_LINK_KIND], &ruleset.exact_set("kinds", &[IN_LINK_KIND], &kinds))
}

/// Returns tests of which one passes if `globs` match the link that a packet arrives on or leaves by.
pub fn is_named(globs: &LinkGlobs, hook: Hook) -> Vec<NftRule> {
    let field = if hook.is_on_the_way_out() { OUT_LINK_NAME } else { IN_LINK_NAME };
    let test = |NamePattern { bytes, is_prefix }: &NamePattern| {
        if let Some(mut name) = bytes.iter().copied().collect::<Option<Vec<_>>>() {
            name.resize(if *is_prefix { name.len() } else { libc::IFNAMSIZ }, 0);
            // nft: iifname "NAME"|"PREFIX*"
            return rule().is(field, name);
        }
        let wanted = |place: usize| bytes.get(place).copied().unwrap_or((!is_prefix).then_some(0));
        let mask: [u8; libc::IFNAMSIZ] = std::array::from_fn(|place| wanted(place).map_or(0, |_| ASCII_BITS));
        let last: [u8; libc::IFNAMSIZ] =
            std::array::from_fn(|place| if place + 1 == bytes.len() { ASCII_BITS } else { 0 });
        // A name is padded with zeros, which a wildcard must not match.
        // nft: iifname & MASK == VALUE iifname & LAST != 0
        rule().masked(field, mask, std::array::from_fn(|place| wanted(place).unwrap_or(0))).has(field, last)
    };
    globs.patterns.iter().map(test).collect()
}

pub struct LinkTests<'a>(pub &'a Uplinks);

impl LinkTests<'_> {
    /// Returns rules that accept the packets that are not filtered at `hook`. Prerouting and input ask the
    /// same questions, so each packet is filtered at one of them.
    pub fn skip_unfiltered(&self, ruleset: &mut Ruleset, hook: ChainHook) -> Vec<NftRule> {
        let by_link = rule().jump(&self.link_chain(ruleset, &hook));
        let link = if hook == ChainHook::Postrouting { OUT_LINK } else { IN_LINK };
        // Most packets use the first uplink, and one test settles them.
        let first = self.0.filtered.iter().find(|link| link.is_up && !link.is("bridge"));
        match (first.map(|link| link.index.to_ne_bytes()), hook) {
            (None, _) => vec![by_link],
            // nft: iif FIRST accept
            // nft: jump only_other_links
            (Some(first), ChainHook::Input) => vec![rule().is(link, first).accept(), by_link],
            // nft: iif != FIRST jump only_uplinks_else_… (on egress: oif != FIRST jump only_uplinks_out)
            (Some(first), _) => vec![rule().is_not(link, first).and(&by_link)],
        }
    }

    /// Adds a chain that returns for the packets that are filtered at `hook`, and ends the others. The
    /// `nft:` comments show prerouting's rules.
    fn link_chain(&self, ruleset: &mut Ruleset, hook: &ChainHook) -> Name {
        let (name, mut uplink, other) = match hook {
            ChainHook::Prerouting(next) => {
                (format!("only_uplinks_else_{next}"), Verdict::Return, Verdict::Goto(next.clone()))
            }
            ChainHook::Input => ("only_other_links".into(), Verdict::Accept, Verdict::Return),
            ChainHook::Postrouting => ("only_uplinks_out".into(), Verdict::Return, Verdict::Accept),
        };
        let (link, link_name, link_kind) = match hook {
            ChainHook::Postrouting => (OUT_LINK, OUT_LINK_NAME, OUT_LINK_KIND),
            _ => (IN_LINK, IN_LINK_NAME, IN_LINK_KIND),
        };
        if let Some(macs) = self.bridge_macs(ruleset) {
            // nft: meta iifkind "bridge" ether daddr != @bridge_macs
            let foreign =
                rule().is(link_kind, padded("bridge")).ethernet().is_not_in(&[DESTINATION_MAC], &macs);
            let guest = match hook {
                // The bridge's hardware address may have changed since we looked, so the IP address is tested
                // too. After NAT that test would prove nothing.
                // nft: … fib daddr type != local accept
                ChainHook::Prerouting(_) => foreign.is_not(DESTINATION_TYPE, LOCAL),
                ChainHook::Input => foreign,
                ChainHook::Postrouting => is_sent_by_a_guest(),
            };
            let for_guest = if *hook == ChainHook::Input { Verdict::Return } else { Verdict::Accept };
            let chain = vec![guest.then(for_guest), rule().then(uplink)];
            uplink = Verdict::Goto(ruleset.named_chain(&format!("{name}_unless_guest"), chain));
        }

        let Uplinks { lookalikes, name_prefixes, by_default, .. } = self.0;
        let indices = index_keys(self.0.filtered.iter().map(|link| link.index));
        let lookalikes = index_keys(lookalikes.iter().copied());
        // nft: iif lo accept
        // nft: iif @uplinks return (with a bridge: goto …_unless_guest, here and below)
        // nft: iif @not_uplinks accept
        let mut chain = vec![rule().is(link, LOOPBACK_INDEX.to_ne_bytes()).accept()];
        chain.extend(ruleset.one_of("uplinks", &[link], &indices).map(|rule| rule.then(uplink.clone())));
        chain
            .extend(ruleset.one_of("not_uplinks", &[link], &lookalikes).map(|rule| rule.then(other.clone())));

        // The remaining rules are for links that appear while the agent is not looking.
        // nft: iifname @uplink_names return
        // nft: iifname "PREFIX*" return
        // nft: meta iifkind { "bond", "team", "vlan" } return
        let names: Vec<_> = self.0.names.iter().map(|name| vec![padded(name)]).collect();
        let mut likely: Vec<_> = ruleset.one_of("uplink_names", &[link_name], &names).into_iter().collect();
        likely.extend(name_prefixes.iter().map(|prefix| match prefix.as_str() {
            "" => rule(),
            prefix => rule().is(link_name, prefix),
        }));
        if *by_default {
            likely.extend(ruleset.one_of(
                "uplink_kinds",
                &[link_kind],
                &UPLINK_KINDS.map(|k| vec![padded(k)]),
            ));
        }
        chain.extend(likely.into_iter().map(|rule| rule.then(uplink.clone())));
        if *by_default {
            // A physical link has no kind, so it fails this rule and the next one takes it for an uplink.
            // nft: meta iifkind != "none" accept
            chain.push(rule().is_not(link_kind, padded("none")).then(other));
            chain.push(rule().then(uplink));
        } else {
            chain.push(rule().then(other));
        }
        ruleset.named_chain(&name, chain)
    }

    /// Returns the test that a packet came by an uplink in a VRF. Past prerouting, its link is no longer the uplink but
    /// the VRF. The kernel refuses this test in any chain that postrouting can reach.
    pub fn came_by_vrf_port(&self, ruleset: &mut Ruleset) -> Option<NftRule> {
        // nft: meta sdif @vrf_ports
        ruleset.one_of("vrf_ports", &[IN_VRF_PORT], &index_keys(self.0.vrf_ports.iter().copied()))
    }

    /// Returns the test that `link` is an uplink or another exit, or with `with_uplinks` false, the latter alone.
    pub fn is_exit(&self, ruleset: &mut Ruleset, link: Field, with_uplinks: bool) -> Option<NftRule> {
        let exits = self.0.other_exits.iter().chain(self.0.filtered.iter().filter(|_| with_uplinks));
        ruleset.one_of("exits", &[link], &index_keys(exits.map(|exit| exit.index)))
    }

    fn bridge_macs(&self, ruleset: &mut Ruleset) -> Option<Name> {
        let macs: Vec<_> = self.0.bridge_macs.iter().map(|mac| vec![mac.to_vec()]).collect();
        (!macs.is_empty()).then(|| ruleset.exact_set("bridge_macs", &[DESTINATION_MAC], &macs))
    }

    pub fn foreign_bridged_frame(&self, ruleset: &mut Ruleset) -> Option<NftRule> {
        let bridges = self.0.filtered.iter().filter(|link| link.is("bridge"));
        let bridges = index_keys(bridges.map(|link| link.index));
        let on_bridge = ruleset.one_of("bridges", &[IN_LINK], &bridges)?;
        // nft: iif @bridges ether daddr != @bridge_macs
        Some(on_bridge.ethernet().is_not_in(&[DESTINATION_MAC], &self.bridge_macs(ruleset)?))
    }
}

/// The keys of a set of links.
pub fn index_keys(indices: impl Iterator<Item = u32>) -> Vec<Vec<Vec<u8>>> {
    indices.map(|index| vec![index.to_ne_bytes().into()]).collect()
}
