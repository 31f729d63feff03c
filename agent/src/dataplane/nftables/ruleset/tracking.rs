//! Recording flows, and telling the replies that the node receives from requests.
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

/// This priority comes after source NAT, so that a flow is recorded as its replies will arrive.
pub const POSTROUTING_PRIORITY: i32 = 300;

pub struct Tracking<'a>(pub &'a Timeouts);

impl Tracking<'_> {
    /// Builds our flow sets, and the chains that watch what leaves. Installing them also turns conntrack on.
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
                // nft: tcp flags ack iif 0 ct status ! dnat update @served { ip saddr . th sport } return
                accepts().masked(CT_STATUS, STATUS_DNAT, [0; 4]).and(&note_served),
                // nft: tcp flags ack iif 0 ct state untracked update @served { ip saddr . th sport } return
                accepts().has(CT_STATE, STATE_UNTRACKED).and(&note_served),
                // nft: tcp flags ! ack ip saddr . th sport @served update @opened { FLOW }
                rule().flags(ACK, 0).and(&flow.is_in(SERVED)).and(&flow.add(OPENED, timeouts.tcp_transient)),
            ]
        });
        let handshake = ruleset.named_chain("sent_syn", handshake);
        let untracked = self.sent_untracked(&mut ruleset);
        // nft: update @masqueraded { FLOW }
        let masqueraded =
            per_family(KeyFields::sending, |flow| [flow.add(MASQUERADED, self.longest_in_ebpf())]);
        let masqueraded = ruleset.named_chain("sent_masqueraded", masqueraded);
        let low_port = rule().below(SOURCE_PORT, FIRST_TRANSLATED_PORT.to_be_bytes());
        let rules = vec![
            // nft: ct status snat meta l4proto != tcp th sport < 32768 jump sent_masqueraded
            rule().has(CT_STATUS, STATUS_SNAT).is_not(PROTOCOL, [TCP]).and(&low_port).jump(&masqueraded),
            // nft: tcp flags syn oif != lo jump sent_syn
            tcp_flags(SYN, SYN).is_not(OUT_LINK, LOOPBACK.to_ne_bytes()).jump(&handshake),
            // nft: ct state untracked oif != lo goto sent_untracked
            rule().has(CT_STATE, STATE_UNTRACKED).is_not(OUT_LINK, LOOPBACK.to_ne_bytes()).goto(&untracked),
        ];
        ruleset.base_chain("postrouting", nftnl::Hook::PostRouting, POSTROUTING_PRIORITY, rules);
        ruleset
    }

    /// Adds the chain that records the outbound flows that another tool has marked NOTRACK.
    fn sent_untracked(&self, ruleset: &mut Ruleset) -> Name {
        let timeouts = self.0;
        let mut chain = per_family(KeyFields::sending, |flow| {
            let closes = rule().flags_not(FIN | RST, 0).protocol(TCP);
            [
                // nft: tcp flags & (syn | ack) == syn update @opened { FLOW }
                tcp_flags(SYN | ACK, SYN).and(&flow.add(OPENED, timeouts.tcp_transient)),
                // nft: tcp flags fin,rst FLOW @settled update @opened { FLOW } delete @settled { FLOW }
                closes.and(&flow.shift(SETTLED, OPENED, timeouts.tcp_transient)),
            ]
        });
        chain.push(rule().protocol(TCP).accept());
        // nft: GUARD FLOW @ADMITTED update @ADMITTED { FLOW } accept
        // nft: GUARD update @OPENED { FLOW }
        // nft: GUARD accept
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
            // nft: icmp type QUERY update @opened_peers { FLOW }
            let opens = KeyFields::sending(family).add(OPENED_PEERS, timeouts.icmp);
            chain.extend(
                queries(family)
                    .iter()
                    .map(|&(query, _)| icmp(family).is(family.icmp_type, [query]).and(&opens)),
            );
            chain.push(icmp(family).accept());
        }
        chain.extend(request_unless_answer(rule(), ADMITTED_PEERS, OPENED_PEERS, timeouts.other));
        ruleset.named_chain("sent_untracked", chain)
    }

    /// Returns rules that accept a TCP reply. They leave the chain on a bare SYN, which is never a reply.
    pub fn tcp_replies(&self, ruleset: &mut Ruleset) -> Vec<NftRule> {
        let Timeouts { tcp, tcp_transient, .. } = *self.0;
        let by_our_sets = |flow: KeyFields| {
            [
                // nft: tcp flags rst FLOW @settled update @opened { FLOW } delete @settled { FLOW }
                rule().flags(RST, RST).and(&flow.shift(SETTLED, OPENED, tcp_transient)),
                // nft: tcp flags syn FLOW @opened update @settled { FLOW } delete @opened { FLOW }
                rule().flags(SYN, SYN).and(&flow.shift(OPENED, SETTLED, tcp)),
                // nft: FLOW @settled update @settled { FLOW } accept
                flow.renew(SETTLED, tcp).accept(),
                // nft: FLOW @opened update @opened { FLOW } accept
                flow.renew(OPENED, tcp_transient).accept(),
            ]
        };
        let as_reply = by_family(ruleset, "tcp_reply", KeyFields::receiving, |flow| {
            // nft: ip daddr . th dport != @served accept
            // nft: ct status snat accept
            // The rules of `by_our_sets` follow, and then:
            // nft: update @served { ip daddr . th dport }
            let by_conntrack = [flow.is_not_in(SERVED).accept(), rule().has(CT_STATUS, STATUS_SNAT).accept()];
            [&by_conntrack[..], &by_our_sets(flow), &[flow.add(SERVED, tcp)]].concat()
        });
        let mut chain = vec![
            // nft: tcp flags & (syn | ack) == syn return
            rule().flags(SYN | ACK, SYN).then(Verdict::Return),
            // nft: ct direction reply goto tcp_reply
            is_reply().goto(&ruleset.named_chain("tcp_reply", as_reply)),
        ];
        chain.extend(by_family(ruleset, "tcp_in", KeyFields::receiving, by_our_sets));
        chain
    }

    /// Returns how many seconds eBPF may remember an idle UDP or SCTP flow. eBPF counts its timeouts in ticks
    /// of 2^30 ns, which are longer than a second, so this adds an eighth and a margin.
    fn longest_in_ebpf(&self) -> u32 {
        self.0.udp.max(self.0.sctp) / 8 * 9 + 10
    }

    /// Tests for a datagram that eBPF may take for a reply to a pod, though the pod's flow has ended.
    pub fn was_masqueraded(&self) -> Vec<NftRule> {
        // nft: FLOW @masqueraded update @masqueraded { FLOW }
        per_family(KeyFields::receiving, |flow| [flow.renew(MASQUERADED, self.longest_in_ebpf())])
    }

    /// Returns rules that accept a reply in UDP or SCTP.
    pub fn datagram_replies(&self, flow: KeyFields, protocol: u8) -> Vec<NftRule> {
        replies(flow, OPENED, ADMITTED, self.0.of(protocol, 0))
    }

    pub fn portless_replies(&self, flow: KeyFields) -> Vec<NftRule> {
        replies(flow, OPENED_PEERS, ADMITTED_PEERS, self.0.other)
    }

    /// Returns rules that accept answers, and errors about known flows, in the family's own ICMP.
    pub fn icmp_replies(&self, ruleset: &mut Ruleset, family: &Family) -> Vec<NftRule> {
        let quoted = KeyFields::quoted(family);
        // nft: ct state related accept
        // nft: QUOTED_FLOW @opened|@settled|@admitted|@opened_peers|@admitted_peers accept
        let mut errors = vec![rule().has(CT_STATE, STATE_RELATED).accept()];
        errors.extend(
            [OPENED, SETTLED, ADMITTED, OPENED_PEERS, ADMITTED_PEERS].map(|t| quoted.is_in(t).accept()),
        );
        // nft: ct state untracked QUOTED_PROTOCOL tcp QUOTED_SADDR . QUOTED_SPORT @served accept
        errors.push(
            rule()
                .has(CT_STATE, STATE_UNTRACKED)
                .is(quoted.protocol, [TCP])
                .and(&quoted.is_in(SERVED))
                .accept(),
        );
        let errors = ruleset.named_chain(&format!("icmp{}_error", family.version), errors);

        let of_type = |message_type| icmp(family).is(family.icmp_type, [message_type]);
        // nft: icmp type ERROR goto icmp4_error
        let mut chain: Vec<_> = icmp_errors(family).into_iter().map(|error| error.goto(&errors)).collect();
        for &(_, answer) in queries(family) {
            // nft: icmp type ANSWER ct direction reply accept
            chain.push(of_type(answer).and(&is_reply()).accept());
            // nft: icmp type ANSWER FLOW @opened_peers accept
            chain.push(of_type(answer).and(&KeyFields::receiving(family).is_in(OPENED_PEERS)).accept());
        }
        chain
    }

    /// Returns rules that record a flow, other than TCP, that a rule lets in. The node's answer must not pass
    /// for a request, even if only the answer is untracked.
    pub fn note_admitted(&self) -> Vec<NftRule> {
        let done = |rule: NftRule| rule.then(Verdict::Return);
        // A flow that is never answered, such as VXLAN's, need not be renewed.
        // nft: ct status confirmed ct state new return
        let is_unanswered = rule().has(CT_STATUS, STATUS_CONFIRMED).has(CT_STATE, STATE_NEW);
        let mut chain = vec![done(is_unanswered)];
        chain.extend(FAMILIES.map(|family| done(icmp(family))));
        for protocol in [UDP, SCTP] {
            // nft: meta l4proto udp|sctp update @admitted { FLOW }
            let add = |flow: KeyFields| {
                [rule().protocol(protocol).and(&flow.add(ADMITTED, self.0.of(protocol, 0)))]
            };
            chain.extend(per_family(KeyFields::receiving, add));
            chain.push(done(rule().protocol(protocol)));
        }
        // nft: update @admitted_peers { FLOW }
        chain.extend(per_family(KeyFields::receiving, |flow| [flow.add(ADMITTED_PEERS, self.0.other)]));
        chain
    }

    /// Returns the elements that our sets need so that flows older than the table are filtered correctly.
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

/// Returns rules that accept a reply. They do not trust conntrack about a flow in `admitted`: once conntrack
/// has lost an inbound flow, it takes the node's next answer for a request.
fn replies(flow: KeyFields, opened: FlowSet, admitted: FlowSet, seconds: u32) -> Vec<NftRule> {
    vec![
        // nft: ct direction reply FLOW @ADMITTED update @ADMITTED { FLOW } return
        is_reply().and(&flow.renew(admitted, seconds)).then(Verdict::Return),
        // nft: ct direction reply accept
        is_reply().accept(),
        // nft: FLOW @OPENED update @OPENED { FLOW } accept
        flow.renew(opened, seconds).accept(),
    ]
}
