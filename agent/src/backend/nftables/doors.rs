//! Where packets are judged: an uplink's before NAT, and any other link's on delivery to the node.

use rolewall_datapath::layout::{COLLISION_PORTS, FIRST_TRANSLATED_PORT};
use rolewall_datapath::packet::{ACK, SCTP, SYN, TCP, UDP};

use super::judge::{preliminaries, routed_discovery, to_dhcp_client, to_dhcpv6_client};
use super::section::Section;
use super::syntax::{
    CT_DIRECTION, CT_STATE, CT_STATUS, DESTINATION_MAC, DESTINATION_PORT, DESTINATION_TYPE, FAMILIES,
    IN_LINK, IN_LINK_KIND, IN_LINK_NAME, LOCAL, LOOPBACK, MARK, Name, ORIGINAL, PROTOCOL, Rule, STATE_NEW,
    STATE_UNTRACKED, STATUS_CONFIRMED, STATUS_DNAT, TCP_FLAGS, UNICAST, Verdict, WAS_DECRYPTED, padded, rule,
};
use super::tracking::Tracking;
use crate::backend::Coverage;
use crate::uplinks::{UPLINK_KINDS, Uplinks};

pub const PREROUTING: &str = "prerouting";
pub const ADMIT: &str = "admit";

/// After conntrack (-200), and before mangling (-150) and destination NAT (-100).
const BEFORE_NAT: i32 = -175;
const AFTER_NAT: i32 = -95;
/// IPVS translates on the way in to the node, at 99, and takes away what is for a Service's pods.
const AFTER_IPVS: i32 = 105;

pub struct Doors<'a> {
    pub uplinks: &'a Uplinks,
    pub coverage: &'a Coverage,
    pub tracking: &'a Tracking<'a>,
    pub decision: &'a Name,
    pub malformed: &'a Name,
}

#[derive(Clone, Copy, PartialEq)]
enum Door {
    Prerouting,
    Input,
}

impl Doors<'_> {
    pub fn section(&self, generation: u64) -> Section {
        let mut section = Section::new(generation);
        let preliminaries = preliminaries(&mut section, self.tracking, self.malformed);
        let judge = [rule().jump(&preliminaries), rule().goto(self.decision)];
        let not_loopback = rule().is(IN_LINK, LOOPBACK.to_ne_bytes()).accept();

        let covered = self.covered(&mut section);
        let second_look = self.second_look(&mut section);
        let mut prerouting = vec![not_loopback.clone()];
        prerouting.extend(covered.iter().map(|covered| covered.clone().jump(&second_look)));
        prerouting.push(rule().jump(&self.sort(&mut section, Door::Prerouting)));
        prerouting.extend(judge.clone());
        section.base_chain(PREROUTING, nftnl::Hook::PreRouting, BEFORE_NAT, prerouting);

        let mut input = vec![not_loopback, rule().jump(&self.sort(&mut section, Door::Input))];
        input.push(for_transparent_proxy().accept());
        input.extend(judge.clone());
        section.base_chain("input", nftnl::Hook::In, AFTER_IPVS, input);

        section.base_chain(
            "forward",
            nftnl::Hook::Forward,
            BEFORE_NAT,
            vec![routed_discovery().then(Verdict::Drop)],
        );

        // With br_netfilter, a frame for a guest becomes the node's if one of its NAT rules takes it.
        if let Some(foreign) = self.foreign_bridged_frame(&mut section) {
            let taken = foreign.has(CT_STATUS, STATUS_DNAT).is(CT_DIRECTION, ORIGINAL);
            let rules = vec![taken.goto(&section.chain("judge", judge.into()))];
            section.base_chain("bridged_nat", nftnl::Hook::PreRouting, AFTER_NAT, rules);
        }

        // eBPF has counted what it allowed.
        let mut admit = vec![rule().jump(&section.chain("note_admitted", self.tracking.note_admitted()))];
        admit.extend(covered.into_iter().map(Rule::accept));
        section.chain(ADMIT, admit);
        section
    }

    /// A chain that returns for the packets that `door` judges, and accepts the others. Both doors
    /// ask the same questions, so each packet is judged at one of them.
    fn sort(&self, section: &mut Section, door: Door) -> Name {
        let (name, mut uplink, other) = match door {
            Door::Prerouting => ("only_uplinks", Verdict::Return, Verdict::Accept),
            Door::Input => ("only_other_links", Verdict::Accept, Verdict::Return),
        };
        if let Some(macs) = self.bridge_macs(section) {
            let mut guest =
                rule().is(IN_LINK_KIND, padded("bridge")).ethernet().is_not_in(&[DESTINATION_MAC], &macs);
            if door == Door::Prerouting {
                // The bridge's address may have changed since we looked. After NAT this would prove nothing.
                guest = guest.is_not(DESTINATION_TYPE, LOCAL);
            }
            let chain = vec![guest.then(other.clone()), rule().then(uplink)];
            uplink = Verdict::Goto(section.chain(&format!("{name}_unless_guest"), chain));
        }

        let Uplinks { lookalikes, name_prefixes, by_default, .. } = self.uplinks;
        let indices: Vec<_> =
            self.uplinks.judged.iter().map(|link| vec![link.index.to_ne_bytes().into()]).collect();
        let lookalikes: Vec<_> = lookalikes.iter().map(|index| vec![index.to_ne_bytes().into()]).collect();
        let mut chain = Vec::new();
        chain.extend(section.one_of("uplinks", &[IN_LINK], &indices).map(|rule| rule.then(uplink.clone())));
        chain.extend(
            section.one_of("not_uplinks", &[IN_LINK], &lookalikes).map(|rule| rule.then(other.clone())),
        );

        // The rest is for links that appear while the agent is not looking.
        let names: Vec<_> = self.uplinks.names.iter().map(|name| vec![padded(name)]).collect();
        let mut likely: Vec<_> =
            section.one_of("uplink_names", &[IN_LINK_NAME], &names).into_iter().collect();
        likely.extend(name_prefixes.iter().map(|prefix| match prefix.as_str() {
            "" => rule(),
            prefix => rule().is(IN_LINK_NAME, prefix),
        }));
        if *by_default {
            likely.extend(section.one_of(
                "uplink_kinds",
                &[IN_LINK_KIND],
                &UPLINK_KINDS.map(|k| vec![padded(k)]),
            ));
        }
        chain.extend(likely.into_iter().map(|rule| rule.then(uplink.clone())));
        if *by_default {
            chain.push(rule().is_not(IN_LINK_KIND, padded("none")).then(other));
            chain.push(rule().then(uplink));
        } else {
            chain.push(rule().then(other));
        }
        section.chain(name, chain)
    }

    fn bridge_macs(&self, section: &mut Section) -> Option<Name> {
        let macs: Vec<_> = self.uplinks.bridge_macs.iter().map(|mac| vec![mac.to_vec()]).collect();
        (!macs.is_empty()).then(|| section.exact_set("bridge_macs", &[DESTINATION_MAC], &macs))
    }

    fn foreign_bridged_frame(&self, section: &mut Section) -> Option<Rule> {
        let bridges = self.uplinks.judged.iter().filter(|link| link.is("bridge"));
        let bridges: Vec<_> = bridges.map(|link| vec![link.index.to_ne_bytes().into()]).collect();
        let on_bridge = section.one_of("bridges", &[IN_LINK], &bridges)?;
        Some(on_bridge.ethernet().is_not_in(&[DESTINATION_MAC], &self.bridge_macs(section)?))
    }

    /// Tests for the very packets that eBPF has judged. They go by index and hardware address, so a
    /// link that is re-created or readdressed falls back to being judged here.
    fn covered(&self, section: &mut Section) -> Vec<Rule> {
        let (mut ethernet, mut bare) = (Vec::new(), Vec::new());
        for (index, mac) in &self.coverage.links {
            let index = index.to_ne_bytes().into();
            match mac {
                Some(mac) => ethernet.push(vec![index, mac.to_vec()]),
                None => bare.push(vec![index]),
            }
        }
        let ethernet = section.one_of("ebpf_links", &[IN_LINK, DESTINATION_MAC], &ethernet);
        let tests = [
            ethernet.map(|test| rule().ethernet().and(&test)),
            section.one_of("ebpf_links", &[IN_LINK], &bare),
        ];
        tests.into_iter().flatten().map(|test| test.is(WAS_DECRYPTED, [0])).collect()
    }

    /// Accepts what eBPF's verdict settles, and returns for the rest: what eBPF may have passed as a
    /// reply to a flow that has ended or that it cannot see, and, where no other program can have
    /// translated it, the first packet of each flow to the node, in case our hook has been lost.
    fn second_look(&self, section: &mut Section) -> Name {
        let low_port =
            |protocol| rule().protocol(protocol).below(DESTINATION_PORT, FIRST_TRANSLATED_PORT.to_be_bytes());
        let back = |rule: Rule| rule.then(Verdict::Return);
        let mut chain = vec![
            low_port(TCP).has(CT_STATUS, STATUS_CONFIRMED).accept(),
            low_port(UDP).has(CT_STATUS, STATUS_CONFIRMED).has(CT_STATE, STATE_NEW).accept(),
            back(to_dhcp_client()),
            back(to_dhcpv6_client()),
        ];
        chain.extend(
            self.tracking.was_masqueraded().iter().map(|test| back(rule().is_not(PROTOCOL, [TCP]).and(test))),
        );
        if self.coverage.beside_ingress_program {
            let (first, last) =
                (COLLISION_PORTS.start.to_be_bytes(), (COLLISION_PORTS.end - 1).to_be_bytes());
            let may_be_reply = rule().protocol(TCP).between(DESTINATION_PORT, first, last).masked_not(
                TCP_FLAGS,
                [SYN | ACK],
                [SYN],
            );
            chain.push(back(may_be_reply.is(DESTINATION_TYPE, LOCAL)));
        }
        for protocol in [TCP, UDP, SCTP] {
            // A program after ours may have turned an allowed port into one that no rule names.
            let settled = if self.coverage.beside_ingress_program {
                rule()
            } else {
                rule().has(CT_STATE, STATE_UNTRACKED)
            };
            chain.push(low_port(protocol).and(&settled).accept());
        }
        if self.coverage.beside_ingress_program {
            chain.push(rule().protocol(TCP).masked(TCP_FLAGS, [SYN | ACK], [SYN]).accept());
        }
        let portless = [TCP, UDP, SCTP, FAMILIES[0].icmp, FAMILIES[1].icmp]
            .into_iter()
            .fold(rule(), |rule, protocol| rule.is_not(PROTOCOL, [protocol]));
        chain.push(portless.has(CT_STATUS, STATUS_CONFIRMED).has(CT_STATE, STATE_NEW).accept());
        // It may also have put a pod's address in place of the node's.
        chain.push(rule().is_not(DESTINATION_TYPE, LOCAL).accept());
        section.chain("second_look", chain)
    }
}

/// What a CNI has marked and steered to its proxy is delivered here, but is not addressed to the node.
fn for_transparent_proxy() -> Rule {
    // A VRF's addresses are in a table of their own, where the last test does not look.
    rule().is_not(MARK, [0; 4]).is_not(IN_LINK_KIND, padded("vrf")).is(DESTINATION_TYPE, UNICAST)
}
