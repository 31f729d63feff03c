//! Telling replies from requests.
//!
//! Conntrack does most of it. Our own sets cover its two blind spots: flows that another tool has
//! marked NOTRACK, and TCP connections that it picked up midway and so may have backwards.

use rolewall_datapath::layout::{FIRST_TRANSLATED_PORT, Timeouts};
use rolewall_datapath::packet::{ACK, FIN, RST, SCTP, SYN, TCP, UDP};

use super::builder::{Ruleset, Salt};
use super::flow_sets::{
    ADMITTED, ADMITTED_PEERS, FlowSet, KeyFields, MASQUERADED, OPENED, OPENED_PEERS, SERVED, SETTLED,
    by_family, icmp, icmp_errors, is_reply, per_family, queries, tcp_flags,
};
use crate::dataplane::nftables::expressions::{
    CT_STATE, CT_STATUS, Element, FAMILIES, Family, IN_LINK, LOOPBACK, NO_LINK, Name, NftRule, OUT_LINK,
    PROTOCOL, SOURCE_PORT, STATE_NEW, STATE_RELATED, STATE_UNTRACKED, STATUS_CONFIRMED, STATUS_DNAT,
    STATUS_SNAT, Set, SetKind, Value, Verdict, key, octets, rule,
};
use crate::host::{ExistingFlow, Origin};

/// After source NAT, so that a flow is recorded as its replies will arrive.
pub const POSTROUTING_PRIORITY: i32 = 300;

pub struct Tracking<'a>(pub &'a Timeouts);

impl Tracking<'_> {
    /// Our sets, and the chains that watch what leaves. Installing it also turns conntrack on.
    pub fn ruleset(&self, salt: Salt) -> Ruleset {
        let timeouts = self.0;
        let mut ruleset = Ruleset::new(salt);
        for set in [OPENED, SETTLED, ADMITTED, OPENED_PEERS, ADMITTED_PEERS, MASQUERADED, SERVED] {
            for view in FAMILIES.map(KeyFields::sending) {
                let kind = SetKind::Dynamic { capacity: set.capacity };
                ruleset
                    .lasting_sets
                    .push((view.set(set), Set { key: view.key(set), kind, elements: vec![] }));
            }
        }

        let handshake = by_family(&mut ruleset, "sent_syn", KeyFields::sending, |flow| {
            let accepts = || rule().flags(ACK, ACK).is(IN_LINK, NO_LINK.to_ne_bytes());
            let note_served = flow.add(SERVED, timeouts.tcp).then(Verdict::Return);
            [
                // A NodePort is no listener, and the node's own connections may use its number.
                accepts().masked(CT_STATUS, STATUS_DNAT, [0; 4]).and(&note_served),
                accepts().has(CT_STATE, STATE_UNTRACKED).and(&note_served),
                rule().flags(ACK, 0).and(&flow.is_in(SERVED)).and(&flow.add(OPENED, timeouts.tcp_transient)),
            ]
        });
        let handshake = ruleset.chain("sent_syn", handshake);
        let untracked = self.sent_untracked(&mut ruleset);
        let masqueraded =
            per_family(KeyFields::sending, |flow| [flow.add(MASQUERADED, self.longest_in_ebpf())]);
        let masqueraded = ruleset.chain("sent_masqueraded", masqueraded);
        let low_port = rule().below(SOURCE_PORT, FIRST_TRANSLATED_PORT.to_be_bytes());
        let rules = vec![
            rule().has(CT_STATUS, STATUS_SNAT).is_not(PROTOCOL, [TCP]).and(&low_port).jump(&masqueraded),
            tcp_flags(SYN, SYN).is_not(OUT_LINK, LOOPBACK.to_ne_bytes()).jump(&handshake),
            rule().has(CT_STATE, STATE_UNTRACKED).is_not(OUT_LINK, LOOPBACK.to_ne_bytes()).goto(&untracked),
        ];
        ruleset.base_chain("postrouting", nftnl::Hook::PostRouting, POSTROUTING_PRIORITY, rules);
        ruleset
    }

    fn sent_untracked(&self, ruleset: &mut Ruleset) -> Name {
        let timeouts = self.0;
        let mut chain = per_family(KeyFields::sending, |flow| {
            let closes = rule().flags_not(FIN | RST, 0).protocol(TCP);
            [
                tcp_flags(SYN | ACK, SYN).and(&flow.add(OPENED, timeouts.tcp_transient)),
                closes.and(&flow.shift(SETTLED, OPENED, timeouts.tcp_transient)),
            ]
        });
        chain.push(rule().protocol(TCP).accept());
        let request_unless_answer = |guard: NftRule, admitted, opened, seconds| {
            let mut rules = per_family(KeyFields::sending, |flow| {
                [flow.renew(admitted, seconds).accept(), flow.add(opened, seconds)]
            });
            rules.push(rule().accept());
            rules.into_iter().map(move |rule| guard.clone().and(&rule))
        };
        for (protocol, seconds) in [(UDP, timeouts.udp), (SCTP, timeouts.sctp)] {
            chain.extend(request_unless_answer(rule().protocol(protocol), ADMITTED, OPENED, seconds));
        }
        for family in FAMILIES {
            let opens = KeyFields::sending(family).add(OPENED_PEERS, timeouts.icmp);
            chain.extend(
                queries(family)
                    .iter()
                    .map(|&(query, _)| icmp(family).is(family.icmp_type, [query]).and(&opens)),
            );
            chain.push(icmp(family).accept());
        }
        chain.extend(request_unless_answer(rule(), ADMITTED_PEERS, OPENED_PEERS, timeouts.other));
        ruleset.chain("sent_untracked", chain)
    }

    /// For TCP: accepts a reply, and returns from the chain on a bare SYN, which is never one.
    pub fn tcp_replies(&self, ruleset: &mut Ruleset) -> Vec<NftRule> {
        let Timeouts { tcp, tcp_transient, .. } = *self.0;
        let by_our_sets = |flow: KeyFields| {
            [
                rule().flags(RST, RST).and(&flow.shift(SETTLED, OPENED, tcp_transient)),
                rule().flags(SYN, SYN).and(&flow.shift(OPENED, SETTLED, tcp)),
                flow.renew(SETTLED, tcp).accept(),
                flow.renew(OPENED, tcp_transient).accept(),
            ]
        };
        let as_reply = by_family(ruleset, "tcp_reply", KeyFields::receiving, |flow| {
            let by_conntrack = [flow.is_not_in(SERVED).accept(), rule().has(CT_STATUS, STATUS_SNAT).accept()];
            [&by_conntrack[..], &by_our_sets(flow), &[flow.add(SERVED, tcp)]].concat()
        });
        let mut chain = vec![
            rule().flags(SYN | ACK, SYN).then(Verdict::Return),
            is_reply().goto(&ruleset.chain("tcp_reply", as_reply)),
        ];
        chain.extend(by_family(ruleset, "tcp_in", KeyFields::receiving, by_our_sets));
        chain
    }

    /// Its ticks are longer than a second.
    fn longest_in_ebpf(&self) -> u32 {
        self.0.udp.max(self.0.sctp) / 8 * 9 + 10
    }

    /// Tests for a datagram that eBPF may take for a reply to a pod, though the pod's flow has ended.
    pub fn was_masqueraded(&self) -> Vec<NftRule> {
        per_family(KeyFields::receiving, |flow| [flow.renew(MASQUERADED, self.longest_in_ebpf())])
    }

    /// For UDP or SCTP.
    pub fn datagram_replies(&self, flow: KeyFields, protocol: u8) -> Vec<NftRule> {
        replies(flow, OPENED, ADMITTED, self.0.of(protocol, 0))
    }

    pub fn portless_replies(&self, flow: KeyFields) -> Vec<NftRule> {
        replies(flow, OPENED_PEERS, ADMITTED_PEERS, self.0.other)
    }

    /// For the family's own ICMP: answers, and errors about known flows.
    pub fn icmp_replies(&self, ruleset: &mut Ruleset, family: &Family) -> Vec<NftRule> {
        let quoted = KeyFields::quoted(family);
        let mut errors = vec![rule().has(CT_STATE, STATE_RELATED).accept()];
        errors.extend(
            [OPENED, SETTLED, ADMITTED, OPENED_PEERS, ADMITTED_PEERS].map(|t| quoted.is_in(t).accept()),
        );
        errors.push(
            rule()
                .has(CT_STATE, STATE_UNTRACKED)
                .is(quoted.protocol, [TCP])
                .and(&quoted.is_in(SERVED))
                .accept(),
        );
        let errors = ruleset.chain(&format!("icmp{}_error", family.version), errors);

        let of_type = |message_type| icmp(family).is(family.icmp_type, [message_type]);
        let mut chain: Vec<_> = icmp_errors(family).into_iter().map(|error| error.goto(&errors)).collect();
        for &(_, answer) in queries(family) {
            chain.push(of_type(answer).and(&is_reply()).accept());
            chain.push(of_type(answer).and(&KeyFields::receiving(family).is_in(OPENED_PEERS)).accept());
        }
        chain
    }

    /// For what a rule lets in, but TCP: the node's answer must not pass for a request, even if
    /// only the answer is untracked.
    pub fn note_admitted(&self) -> Vec<NftRule> {
        let done = |rule: NftRule| rule.then(Verdict::Return);
        // A flow that is never answered, such as VXLAN's, need not be renewed.
        let is_unanswered = rule().has(CT_STATUS, STATUS_CONFIRMED).has(CT_STATE, STATE_NEW);
        let mut chain = vec![done(is_unanswered)];
        chain.extend(FAMILIES.map(|family| done(icmp(family))));
        for protocol in [UDP, SCTP] {
            let add = |flow: KeyFields| {
                [rule().protocol(protocol).and(&flow.add(ADMITTED, self.0.of(protocol, 0)))]
            };
            chain.extend(per_family(KeyFields::receiving, add));
            chain.push(done(rule().protocol(protocol)));
        }
        chain.extend(per_family(KeyFields::receiving, |flow| [flow.add(ADMITTED_PEERS, self.0.other)]));
        chain
    }

    /// What our sets need to hold so that connections older than the table are judged rightly.
    pub fn adopt(&self, flows: &[ExistingFlow]) -> Vec<(Name, Element)> {
        let element = |flow: &ExistingFlow| {
            let (local, remote) = (octets(flow.local.ip()), octets(flow.remote.ip()));
            let (local_port, remote_port) =
                (flow.local.port().to_be_bytes(), flow.remote.port().to_be_bytes());
            let ports = || key(&[&local, &remote, &[flow.protocol], &local_port, &remote_port]);
            let (set, key, seconds) = match (flow.origin, flow.protocol) {
                _ if flow.is_in_conntrack => return None,
                (Origin::Peer, TCP) => (SERVED, key(&[&local, &local_port]), self.0.tcp),
                (Origin::Peer, _) => (ADMITTED, ports(), self.0.udp),
                (Origin::Node, TCP) => (SETTLED, ports(), self.0.tcp),
                (Origin::Node, _) => (OPENED, ports(), self.0.udp),
            };
            let view = KeyFields::sending(FAMILIES[usize::from(flow.local.is_ipv6())]);
            Some((view.set(set), Element { key, value: Value::Seconds(seconds) }))
        };
        flows.iter().filter_map(element).collect()
    }
}

/// Once conntrack has lost an inbound flow, it takes the node's next answer for a request.
fn replies(flow: KeyFields, opened: FlowSet, admitted: FlowSet, seconds: u32) -> Vec<NftRule> {
    vec![
        is_reply().and(&flow.renew(admitted, seconds)).then(Verdict::Return),
        is_reply().accept(),
        flow.renew(opened, seconds).accept(),
    ]
}
