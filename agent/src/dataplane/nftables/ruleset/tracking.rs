//! Recording the flows that conntrack cannot be trusted with.
//!
//! Conntrack decides what is a reply. Our own sets cover its two blind spots: flows that another tool has marked
//! NOTRACK, and flows that it has lost and may pick up backwards. No set grants anything by being full.

use std::collections::BTreeSet;

use rolewall_datapath::layout::{Flow, HELPED, Timeouts};
use rolewall_datapath::packet::{ACK, FIN, RST, SCTP, SYN, TCP, UDP};

use super::builder::{Ruleset, Salt};
use super::flow_sets::{
    ADMITTED, ADMITTED_PEERS, BOUND, CROWDED, CROWDED_PROTOCOLS, DIALLED, FLOW_SETS, FlowSet, KeyFields,
    OPENED, OPENED_PEERS, OVERFLOW_COUNTER, RESERVED, SERVED, SETTLED, icmp, is_untracked, per_family,
    queries, tcp_flags,
};
use crate::dataplane::nftables::expressions::{
    CT_STATE, CT_STATUS, DESTINATION_PORT, Element, FAMILIES, IN_LINK, IPV4, NO_LINK, Name, NftRule,
    OUT_LINK, STATE_NEW, STATE_NEW_OR_UNTRACKED, STATUS_CONFIRMED, STATUS_DNAT, STATUS_HELPER_OR_EXPECTED,
    Set, SetKind, Value, Verdict, key, octets, rule, transport,
};
use crate::host::{ExistingFlow, Origin};
use crate::model::LOOPBACK_INDEX;

/// This priority comes after source NAT, so that a flow is recorded as its replies will arrive.
const POSTROUTING_PRIORITY: i32 = 300;
/// The timeout of a port's record, in seconds. A connection can outlast any shorter one.
const FOR_GOOD: u32 = 1 << 30;
/// How many seconds a server may take to answer a client that got in while there was no table.
const LATE_ANSWER: u32 = 10;

#[derive(Clone, Copy)]
pub struct Tracking<'a> {
    pub timeouts: &'a Timeouts,
    pub overlay_ports: &'a BTreeSet<u16>,
    /// Whether the kernel has nft_socket.
    pub finds_sockets: bool,
}

impl Tracking<'_> {
    /// Builds our flow sets, and the chains that watch what leaves. Installing them also turns conntrack on.
    pub fn ruleset(&self, salt: Salt) -> Ruleset {
        let mut ruleset = Ruleset::new(salt);
        ruleset.counters.insert(OVERFLOW_COUNTER.into());
        for set in FLOW_SETS {
            for view in FAMILIES.map(KeyFields::sending) {
                let kind = SetKind::Dynamic { capacity: set.capacity };
                ruleset
                    .lasting_sets
                    .push((view.set(set), Set { key: view.key(set), kind, elements: vec![] }));
            }
        }
        ruleset.lasting_sets.dedup_by(|one, next| one.0 == next.0);

        let (handshake, untracked) = (self.sent_syn(&mut ruleset), self.sent_untracked(&mut ruleset));
        let rules = vec![
            // eBPF then lets through what the helper may expect.
            // nft: ct status expected,helper meta priority set 0:7400
            rule().has(CT_STATUS, STATUS_HELPER_OR_EXPECTED).set_priority(HELPED),
            // nft: tcp flags syn oif != lo jump sent_syn
            tcp_flags(SYN, SYN).is_not(OUT_LINK, LOOPBACK_INDEX.to_ne_bytes()).jump(&handshake),
            // nft: ct state untracked oif != lo goto sent_untracked
            is_untracked().is_not(OUT_LINK, LOOPBACK_INDEX.to_ne_bytes()).goto(&untracked),
        ];
        ruleset.base_chain("postrouting", nftnl::Hook::PostRouting, POSTROUTING_PRIORITY, rules);
        ruleset
    }

    /// Adds the chain that records which ports accept connections, and which open them.
    fn sent_syn(&self, ruleset: &mut Ruleset) -> Name {
        let port = KeyFields::sending(&IPV4);
        let (accepts, opens) = (|| from_host().flags(ACK, ACK), || rule().flags(ACK, 0));
        let note_served = port.add(SERVED, FOR_GOOD).then(Verdict::Return);
        let mut chain = vec![
            // A NodePort is no listener, and the node's own connections may use its number.
            // nft: iif 0 tcp flags ack ct status ! dnat update @served_ports { PORT } return
            accepts().masked(CT_STATUS, STATUS_DNAT, [0; 4]).and(&note_served),
            // nft: iif 0 tcp flags ack ct state untracked update @served_ports { PORT } return
            accepts().and(&is_untracked()).and(&note_served),
            // nft: tcp flags ! ack iif 0|ct state untracked update @dialled_ports { PORT }
            opens().and(&from_host()).and(&port.add(DIALLED, FOR_GOOD)),
            opens().and(&is_untracked()).and(&port.add(DIALLED, FOR_GOOD)),
        ];
        // A port that does both says nothing of a connection's direction.
        // nft: tcp flags ! ack iif 0 PORT @served_ports update @opened { FLOW }
        let is_ambiguous = opens().and(&from_host()).and(&port.is_in(SERVED));
        let note =
            |flow: KeyFields| [is_ambiguous.clone().and(&flow.add(OPENED, self.timeouts.tcp_transient))];
        chain.extend(per_family(KeyFields::sending, note));
        ruleset.named_chain("sent_syn", chain)
    }

    /// Adds the chain that records the outbound flows that another tool has marked NOTRACK.
    fn sent_untracked(&self, ruleset: &mut Ruleset) -> Name {
        let Timeouts { tcp_transient, udp, sctp, icmp: icmp_timeout, other, .. } = *self.timeouts;
        // An overlay's flows get no replies, but its peers are noted, for errors such as "packet too big".
        // nft: udp dport OVERLAY update @opened_peers { FLOW } accept
        // nft: udp dport OVERLAY accept
        let mut chain = Vec::new();
        for test in self.overlay_tests() {
            let note = per_family(KeyFields::sending, |flow| [flow.add(OPENED_PEERS, udp)]);
            chain.extend(note.iter().chain([&rule()]).map(|note| test.clone().and(note).accept()));
        }
        chain.extend(per_family(KeyFields::sending, |flow| {
            let closes = rule().flags_not(FIN | RST, 0).protocol(TCP);
            // nft: tcp flags fin,rst FLOW @settled update @opened { FLOW } delete @settled { FLOW }
            [closes.and(&flow.shift(SETTLED, OPENED, tcp_transient))]
        }));
        // nft: update @opened { FLOW } accept
        // nft: iif 0 update @reserved { FLOW } accept
        // nft: counter name flow_overflows accept
        let open = |seconds| {
            let mut rules = per_family(KeyFields::sending, |flow| {
                [flow.add(OPENED, seconds).accept(), from_host().and(&flow.add(RESERVED, seconds)).accept()]
            });
            rules.push(overflow().accept());
            rules
        };
        // nft: tcp flags & (syn | ack) == syn goto open_tcp
        chain.push(tcp_flags(SYN | ACK, SYN).goto(&ruleset.named_chain("open_tcp", open(tcp_transient))));
        chain.push(rule().protocol(TCP).accept());
        for (name, protocol, seconds) in [("sent_udp", UDP, udp), ("sent_sctp", SCTP, sctp)] {
            // An answer opens no flow.
            // nft: FLOW @admitted update @admitted { FLOW } accept
            // nft: LOCAL_END @crowded update @crowded { LOCAL_END } accept
            // nft: iif 0 PORT @bound_ports th dport >= 32768 update @admitted { FLOW } accept
            let answers = per_family(KeyFields::sending, |flow| {
                let tests = [
                    flow.renew(ADMITTED, seconds),
                    flow.renew(CROWDED, seconds),
                    from_host().and(&flow.is_in(BOUND)).and(&flow.adopt_client(seconds)),
                ];
                tests.map(NftRule::accept)
            });
            chain.push(
                rule().protocol(protocol).goto(&ruleset.named_chain(name, [answers, open(seconds)].concat())),
            );
        }
        for family in FAMILIES {
            // nft: icmp type QUERY update @opened_peers { FLOW }
            let opens = KeyFields::sending(family).add(OPENED_PEERS, icmp_timeout);
            chain.extend(
                queries(family)
                    .iter()
                    .map(|&(query, _)| icmp(family).is(family.icmp_type, [query]).and(&opens)),
            );
            chain.push(icmp(family).accept());
        }
        // nft: FLOW @admitted_peers|@crowded_protocols update @admitted_peers|@crowded_protocols { FLOW } accept
        // nft: update @opened_peers { FLOW } accept
        chain.extend(per_family(KeyFields::sending, |flow| {
            [
                flow.renew(ADMITTED_PEERS, other),
                flow.renew(CROWDED_PROTOCOLS, other),
                flow.add(OPENED_PEERS, other),
            ]
            .map(NftRule::accept)
        }));
        chain.push(overflow());
        ruleset.named_chain("sent_untracked", chain)
    }

    /// Returns tests of which one passes for a packet to an overlay. Its flows are one-way, and need no record.
    pub fn overlay_tests(&self) -> impl Iterator<Item = NftRule> {
        self.overlay_ports.iter().map(|port| rule().is(DESTINATION_PORT, port.to_be_bytes()).protocol(UDP))
    }

    /// Returns tests of which one passes for an overlay's packet that is well formed and no reply.
    pub fn overlay_requests(&self) -> impl Iterator<Item = NftRule> {
        // nft: udp dport OVERLAY ct state new,untracked @th,56,8 >= 0
        let is_whole = rule().at_least(transport(7, 1), [0]);
        self.overlay_tests().map(move |test| test.has(CT_STATE, STATE_NEW_OR_UNTRACKED).and(&is_whole))
    }

    /// Returns rules that record a flow, other than TCP, that a rule lets in. The node's answer must not pass
    /// for a request, even if only the answer is untracked, or conntrack has lost the flow meanwhile.
    pub fn note_admitted(&self) -> Vec<NftRule> {
        let done = |rule: NftRule| rule.then(Verdict::Return);
        let mut chain: Vec<_> = self.overlay_tests().map(done).collect();
        // A flow that has not been answered need not be renewed.
        // nft: ct status confirmed ct state new return
        chain.push(done(rule().has(CT_STATUS, STATUS_CONFIRMED).has(CT_STATE, STATE_NEW)));
        chain.extend(FAMILIES.map(|family| done(icmp(family))));
        // nft: GUARD update @admitted|@admitted_peers { FLOW } return
        // nft: GUARD counter name flow_overflows update @crowded|@crowded_protocols { LOCAL_END } return
        let mut note = |guard: NftRule, admitted, crowded, seconds| {
            chain.extend(per_family(KeyFields::receiving, |flow| {
                [done(guard.clone().and(&flow.add(admitted, seconds)))]
            }));
            chain.extend(per_family(KeyFields::receiving, |flow| {
                [done(guard.clone().and(&overflow()).and(&flow.add(crowded, seconds)))]
            }));
        };
        note(rule().protocol(UDP), ADMITTED, CROWDED, self.timeouts.udp);
        note(rule().protocol(SCTP), ADMITTED, CROWDED, self.timeouts.sctp);
        note(rule(), ADMITTED_PEERS, CROWDED_PROTOCOLS, self.timeouts.other);
        chain
    }

    /// Returns the elements that our sets need so that flows older than the table are filtered correctly.
    pub fn adopt(&self, flows: &[ExistingFlow], udp_servers: &BTreeSet<u16>) -> Vec<(Name, Element)> {
        let Timeouts { tcp, tcp_transient, udp, .. } = *self.timeouts;
        let element = |key, seconds| Element { key, value: Value::Seconds(seconds) };
        let of_port = |set: FlowSet, protocol: u8, port: u16, seconds| {
            (Name::from(set.name), element(key(&[&[protocol], &port.to_be_bytes()]), seconds))
        };
        let is_served = |flow: &&ExistingFlow| {
            (flow.origin, flow.protocol, flow.is_in_conntrack) == (Origin::Peer, TCP, false)
        };
        let served: BTreeSet<_> = flows.iter().filter(is_served).map(|flow| flow.local.port()).collect();

        let mut elements: Vec<_> = served.iter().map(|&port| of_port(SERVED, TCP, port, FOR_GOOD)).collect();
        elements.extend(udp_servers.iter().map(|&port| of_port(BOUND, UDP, port, LATE_ANSWER)));
        for flow in flows {
            let ExistingFlow { protocol, local, remote, origin, phase, is_in_conntrack, .. } = *flow;
            let (set, seconds) = match (origin, protocol) {
                (Origin::Node, TCP) => {
                    elements.push(of_port(DIALLED, TCP, local.port(), FOR_GOOD));
                    if is_in_conntrack && !served.contains(&local.port()) {
                        continue;
                    }
                    if phase == Flow::OPEN { (SETTLED, tcp) } else { (OPENED, tcp_transient) }
                }
                (_, UDP) if is_in_conntrack => continue,
                (Origin::Node, UDP) => (OPENED, udp),
                (Origin::Peer, UDP) => (ADMITTED, udp),
                _ => continue,
            };
            let [local_port, remote_port] = [local, remote].map(|end| end.port().to_be_bytes());
            let key =
                key(&[&octets(local.ip()), &octets(remote.ip()), &[protocol], &local_port, &remote_port]);
            elements.push((
                KeyFields::sending(FAMILIES[usize::from(local.is_ipv6())]).set(set),
                element(key, seconds),
            ));
        }
        elements
    }
}

fn overflow() -> NftRule {
    rule().count(&OVERFLOW_COUNTER.into())
}

/// Tests `iif 0`: the packet is from one of the host's own sockets.
fn from_host() -> NftRule {
    rule().is(IN_LINK, NO_LINK.to_ne_bytes())
}
