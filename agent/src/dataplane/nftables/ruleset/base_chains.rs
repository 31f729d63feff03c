//! The base chains, which choose where a packet is filtered: an uplink's before NAT, any other link's on
//! delivery to the node, and what leaves by an uplink before source NAT. Each stage has base chains of its own, and
//! those of an Audit stage run later.

use std::net::IpAddr;

use nftnl::Hook::{Forward, In, PostRouting, PreRouting};
use rolewall_datapath::layout::COUNTED_OUT;
use rolewall_datapath::packet::TCP;
use rolewall_policy::api::Mode;
use rolewall_policy::net::{IndexSet, Range, RangeSet};
use rolewall_policy::plan::{Addresses, Hook, Outcome, Stage};

use super::builder::{Ruleset, Salt};
use super::cache::cache;
use super::links::{ChainHook, LinkTests, is_named, is_sent_by_a_guest};
use super::members::MemberSets;
use super::pods::{Lowered, PodRules, is_open_tcp};
use super::preliminaries::{in_mode, preliminaries, routed_discovery};
use super::sampling::{counter_name, ending, loss_counter};
use super::tracking::Tracking;
use crate::dataplane::counts::losses;
use crate::dataplane::coverage::Coverage;
use crate::dataplane::nftables::expressions::{
    CT_DIRECTION, CT_STATUS, DESTINATION_TYPE, HOST, IN_LINK, IN_LINK_KIND, LOCAL, MARK, NO_LINK, Name,
    NftRule, ORIGINAL, OUT_LINK, PACKET_TYPE, PRIORITY, PROTOCOL, ROUTE_ENCRYPTS, SOURCE_TYPE, STATUS_DNAT,
    UNICAST, Verdict, WAS_DECRYPTED, padded, rule,
};
use crate::model::{Desired, LOOPBACK_INDEX};

pub const PREROUTING: &str = "prerouting";
const ADMIT: &str = "admit";
const ADMIT_OUT: &str = "admit_out";
/// The tag that prerouting gives the node's own multicast as it comes back, for the chains at input.
const LOOPED: u32 = 0x7201;

/// The tag that prerouting gives a pod's segment to the node which it has found in the cache and counted.
const CACHED: u32 = 0x7202;
/// This priority comes after conntrack (-200), and before mangling (-150) and destination NAT (-100).
const BEFORE_NAT: i32 = -175;
const AFTER_NAT: i32 = -95;
/// IPVS translates on the way in to the node, at 99, and takes away what is for a Service's pods.
const AFTER_IPVS: i32 = 105;
const BEFORE_SOCKETS: i32 = 110;
const AFTER_SOCKETS: i32 = 115;
/// These priorities come before source NAT (100).
const BEFORE_EGRESS: i32 = 80;
const BEFORE_SOURCE_NAT: i32 = 90;

/// The chain that a packet which passes `hook` jumps to before it is counted.
pub fn admit_chain(hook: Hook) -> Option<Name> {
    match hook {
        Hook::Ingress | Hook::PodToOwnNode => Some(ADMIT.into()),
        Hook::Egress => Some(ADMIT_OUT.into()),
        _ => None,
    }
}

pub struct BaseChains<'a> {
    desired: &'a Desired,
    coverage: &'a Coverage,
    tracking: Tracking<'a>,
    members: &'a MemberSets,
    ruleset: Ruleset,
}

impl<'a> BaseChains<'a> {
    /// Builds the base chains and their helpers. `decisions` has a chain for each of the plan's stages.
    pub fn ruleset(
        desired: &'a Desired,
        coverage: &'a Coverage,
        tracking: Tracking<'a>,
        (decisions, members): (&[Name], &'a MemberSets),
        salt: Salt,
    ) -> Ruleset {
        let mut base_chains = Self { desired, coverage, tracking, members, ruleset: Ruleset::new(salt) };
        for mode in [Mode::Enforce, Mode::Audit] {
            let of_mode = desired.plan.stages.iter().zip(decisions).filter(|(stage, _)| stage.mode == mode);
            let lowered = |(stage, decision): (&'a Stage, _)| {
                (stage.hook, Lowered { stage, preliminaries: base_chains.preliminaries(stage), decision })
            };
            let stages = &of_mode.map(lowered).collect();
            base_chains.add(&PodRules { desired, mode, stages });
        }
        base_chains.ruleset.counters.extend(losses().map(|(topic, loss)| loss_counter(topic, loss)));
        base_chains.ruleset
    }

    fn add(&mut self, pods: &PodRules<'_>) {
        let PodRules { mode, stages, .. } = *pods;
        stages.get(&Hook::Ingress).into_iter().for_each(|ingress| self.ingress(ingress, pods));
        stages
            .get(&Hook::Sockets)
            .into_iter()
            .for_each(|sockets| self.sockets(sockets.stage, &sockets.filter()));
        stages.get(&Hook::Egress).into_iter().for_each(|egress| self.egress(egress.stage, &egress.filter()));
        if let Some(rules) = pods.translated(&mut self.ruleset) {
            self.base_chain("translated", mode, In, AFTER_SOCKETS, rules);
        }
        if let Some(rules) = pods.to_nodes(&mut self.ruleset) {
            self.base_chain("to_nodes", mode, PostRouting, BEFORE_EGRESS, rules);
        }
    }

    /// Adds the chains that the stage's packets end in, and its chain of preliminaries if replies may reach it.
    fn preliminaries(&mut self, stage: &Stage) -> Option<Name> {
        let (outcomes, tracking) = (&self.desired.plan.outcomes, self.tracking);
        for id in stage.rules.outcomes() {
            ending(&mut self.ruleset, self.desired, &outcomes[id]);
        }
        if matches!(stage.hook, Hook::Translated | Hook::Spoofed | Hook::PodToService) {
            return None;
        }
        let malformed = &outcomes[stage.malformed];
        // nft: counter name MALFORMED goto ENDING
        let malformed =
            rule().count(&counter_name(malformed)).then(ending(&mut self.ruleset, self.desired, malformed));
        Some(preliminaries(&mut self.ruleset, &tracking, stage, &malformed))
    }

    fn base_chain(&mut self, name: &str, mode: Mode, hook: nftnl::Hook, priority: i32, rules: Vec<NftRule>) {
        self.ruleset.base_chain(&in_mode(name, mode), hook, priority + i32::from(mode == Mode::Audit), rules);
    }

    fn ingress(&mut self, ingress: &Lowered<'_>, pods: &PodRules<'_>) {
        let (&Lowered { stage, decision, .. }, mode) = (ingress, pods.mode);
        let (links, tracking, ruleset) = (LinkTests(&self.desired.uplinks), self.tracking, &mut self.ruleset);
        let note_admitted = ruleset.named_chain("note_admitted", tracking.note_admitted());
        // nft: meta l4proto != tcp jump note_admitted
        let admit = rule().is_not(PROTOCOL, [TCP]).jump(&note_admitted);
        ruleset.named_chain(ADMIT, vec![admit.clone()]);

        let hits =
            cache(ruleset, &tracking, (stage, decision), &self.desired.plan.outcomes, &admit, self.members);
        let cached = hits.of_overlays.iter().chain(&hits.of_open_tcp).cloned().map(NftRule::accept).collect();
        let filter = &[cached, ingress.filter()].concat()[..];

        let admitted = Verdict::Goto(ruleset.named_chain("admitted_by_ebpf", vec![admit, rule().accept()]));
        let mut prerouting = self.coverage.settled(ruleset, &tracking, &admitted);
        // What the node sends to a group comes back to its own members. Only that copy has a route this early.
        // nft: meta pkttype != host fib saddr type local fib daddr type != local,unicast rt ipsec missing meta ipsec missing meta priority set 0:7201 accept
        prerouting.push(
            is_own_multicast().is(ROUTE_ENCRYPTS, [0]).is(WAS_DECRYPTED, [0]).set_priority(LOOPED).accept(),
        );
        // Counting a pod's open connections here spares them all of `input`. The tag has room for only one stage.
        // nft: ct status ! dnat HIT meta priority set 0:7202 accept
        let is_first =
            self.desired.plan.stages_at(Hook::Ingress).next().is_some_and(|first| first.mode == mode);
        let is_direct = rule().masked(CT_STATUS, STATUS_DNAT, [0; 4]);
        let early_hits = hits.of_open_tcp.iter().filter(|_| is_first);
        let early_hits = early_hits.map(|hit| is_direct.clone().and(hit).set_priority(CACHED).accept());
        let not_uplink = pods.not_uplink(ruleset, early_hits.collect());
        prerouting.extend(links.skip_unfiltered(ruleset, ChainHook::Prerouting(not_uplink)));
        let mut input = links.skip_unfiltered(ruleset, ChainHook::Input);
        // nft: meta priority 0:7202 meta l4proto tcp ct state established accept
        let was_counted =
            is_first.then(|| rule().is(PRIORITY, CACHED.to_ne_bytes()).and(&is_open_tcp()).accept());
        // The last rule so far is the slow one, for the links other than the first uplink.
        input.splice(input.len() - 1..input.len() - 1, was_counted);
        input.extend(links.came_by_vrf_port(ruleset).map(NftRule::accept));
        input.push(is_looped().accept());
        input.push(for_transparent_proxy().accept());
        input.extend(pods.at_input(ruleset));

        // With br_netfilter, a frame for a guest becomes the node's if one of the node's NAT rules takes it.
        if let Some(foreign) = links.foreign_bridged_frame(ruleset) {
            // nft: iif @bridges ether daddr != @bridge_macs ct status dnat ct direction original goto …
            let taken = foreign.has(CT_STATUS, STATUS_DNAT).is(CT_DIRECTION, ORIGINAL);
            let rules =
                vec![taken.goto(&ruleset.named_chain(&in_mode("filter_bridged", mode), filter.into()))];
            self.base_chain("bridged_nat", mode, PreRouting, AFTER_NAT, rules);
        }
        self.base_chain(PREROUTING, mode, PreRouting, BEFORE_NAT, [&prerouting, filter].concat());
        self.base_chain("input", mode, In, AFTER_IPVS, [&input, filter].concat());
        if mode == Mode::Enforce {
            self.base_chain(
                "forward",
                mode,
                Forward,
                BEFORE_NAT,
                vec![routed_discovery().then(Verdict::Drop)],
            );
        }
    }

    fn sockets(&mut self, stage: &Stage, filter: &[NftRule]) {
        let filter = [&[for_transparent_proxy().accept(), is_looped().accept()], filter].concat();
        let filter = self.ruleset.named_chain(&in_mode("filter_for_sockets", stage.mode), filter);
        let guarded = self.ruleset.among(|family| family.destination, &guarded_addresses(stage));
        let from_loopback = rule().is(IN_LINK, LOOPBACK_INDEX.to_ne_bytes());
        // nft: iif lo accept
        // nft: ip daddr GUARDED goto FILTER
        let rules =
            [from_loopback.accept()].into_iter().chain(guarded.into_iter().map(|test| test.goto(&filter)));
        self.base_chain("sockets", stage.mode, In, BEFORE_SOCKETS, rules.collect());
    }

    /// Adds the egress chain. Where eBPF filters the host's packets again, it also counts those that pass.
    fn egress(&mut self, stage: &Stage, filter: &[NftRule]) {
        let mode = stage.mode;
        // nft: oif @ebpf_exits iif 0 accept
        let counted =
            self.coverage.will_count(&mut self.ruleset).map(|exit| exit.is(IN_LINK, NO_LINK.to_ne_bytes()));
        let counted = Vec::from_iter(counted.map(NftRule::accept));
        self.ruleset.named_chain(ADMIT_OUT, counted.clone());
        let mut rules = if mode == Mode::Audit { counted } else { Vec::new() };
        rules.extend(self.skip_unfiltered_exits(stage));
        // eBPF sees a forwarded packet only after NAT has hidden its source, and so must leave it alone.
        // nft: iif != 0 meta priority set 0:7300
        rules.push(rule().is_not(IN_LINK, NO_LINK.to_ne_bytes()).set_priority(COUNTED_OUT));
        self.base_chain("egress", mode, PostRouting, BEFORE_SOURCE_NAT, [&rules, filter].concat());
    }

    /// Returns rules that accept what leaves by a link that is no uplink, unless one of the stage's rules names it.
    fn skip_unfiltered_exits(&mut self, stage: &Stage) -> Vec<NftRule> {
        let skip =
            LinkTests(&self.desired.uplinks).skip_unfiltered(&mut self.ruleset, ChainHook::Postrouting);
        let globs: IndexSet<_> =
            stage.rules.clauses.iter().filter_map(|clause| clause.links.as_deref()).collect();
        if globs.is_empty() {
            return skip;
        }
        // nft: oif lo accept
        // nft: GUEST accept
        // nft: oifname NAME return
        let mut chain =
            vec![rule().is(OUT_LINK, LOOPBACK_INDEX.to_ne_bytes()).accept(), is_sent_by_a_guest().accept()];
        let named = globs.into_iter().flat_map(|globs| is_named(globs, stage.hook));
        chain.extend(named.map(|test| test.then(Verdict::Return)).chain(skip));
        vec![rule().jump(&self.ruleset.named_chain(&in_mode("only_named_or_uplinks", stage.mode), chain))]
    }
}

/// The destinations for which `stage` may do more than pass a packet.
fn guarded_addresses(Stage { rules, .. }: &Stage) -> RangeSet<IpAddr> {
    let fallbacks = rules.fallbacks.iter().map(|(_, outcome)| (*outcome, &Addresses::Any));
    let decisions = rules.clauses.iter().map(|clause| (clause.outcome, &clause.to)).chain(fallbacks);
    let ranges = |(_, to): (_, &Addresses)| match to.parts() {
        (None, _) => vec![Range::ALL],
        (Some(groups), _) => groups.iter().flat_map(|&group| rules.groups[group].addresses.iter()).collect(),
    };
    decisions.filter(|&(outcome, _)| outcome != Outcome::UNCOUNTED).flat_map(ranges).collect()
}

fn is_own_multicast() -> NftRule {
    rule()
        .is_not(PACKET_TYPE, HOST)
        .is(SOURCE_TYPE, LOCAL)
        .is_not(DESTINATION_TYPE, LOCAL)
        .is_not(DESTINATION_TYPE, UNICAST)
}

fn is_looped() -> NftRule {
    // nft: meta priority 0:7201 meta pkttype != host fib saddr type local fib daddr type != local,unicast
    rule().is(PRIORITY, LOOPED.to_ne_bytes()).and(&is_own_multicast())
}

/// Tests for a packet that a CNI has marked and steered to its proxy. Such a packet is delivered locally, but
/// is not addressed to the node.
fn for_transparent_proxy() -> NftRule {
    // A VRF's addresses are in a table of their own, where the last test does not look.
    // nft: meta mark != 0 meta iifkind != "vrf" fib daddr type unicast
    rule().is_not(MARK, [0; 4]).is_not(IN_LINK_KIND, padded("vrf")).is(DESTINATION_TYPE, UNICAST)
}
