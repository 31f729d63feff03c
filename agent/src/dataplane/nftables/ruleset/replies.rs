//! Telling the replies that the node receives from requests. Each chain accepts a reply, and returns for any other
//! packet.

use rolewall_datapath::layout::Timeouts;
use rolewall_datapath::packet::{ACK, RST, SYN, TCP};

use super::builder::Ruleset;
use super::flow_sets::{
    ADMITTED, ADMITTED_PEERS, BOUND, CROWDED, CROWDED_PROTOCOLS, DIALLED, KeyFields, OPENED, OPENED_PEERS,
    RESERVED, SERVED, SETTLED, icmp, icmp_errors, is_reply, is_untracked, per_family, queries,
};
use super::tracking::Tracking;
use crate::dataplane::nftables::expressions::{
    CT_STATE, CT_STATUS, DESTINATION_TYPE, Family, IPV4, LOCAL, NftRule, SOCKET_IS_WILDCARD, STATE_RELATED,
    STATUS_ASSURED, STATUS_SNAT, Verdict, rule,
};

impl Tracking<'_> {
    pub fn tcp_replies(&self, ruleset: &mut Ruleset) -> Vec<NftRule> {
        let (Timeouts { tcp, tcp_transient, .. }, port) = (*self.timeouts, KeyFields::receiving(&IPV4));
        let mut by_our_sets = per_family(KeyFields::receiving, |flow| {
            [
                // nft: tcp flags rst FLOW @settled update @opened { FLOW } delete @settled { FLOW }
                rule().flags(RST, RST).and(&flow.shift(SETTLED, OPENED, tcp_transient)),
                // nft: tcp flags syn FLOW @opened update @settled { FLOW } delete @opened { FLOW }
                rule().flags(SYN, SYN).and(&flow.shift(OPENED, SETTLED, tcp)),
                // nft: FLOW @SET update @SET { FLOW } accept
                flow.renew(SETTLED, tcp).accept(),
                flow.renew(OPENED, tcp_transient).accept(),
                flow.renew(RESERVED, tcp_transient).accept(),
            ]
        });
        // Conntrack has lost the connection, and its socket is on a port that only opens connections.
        // nft: PORT != @served_ports socket wildcard 0 accept
        by_our_sets
            .extend(self.finds_sockets.then(|| port.is_not_in(SERVED).is(SOCKET_IS_WILDCARD, [0]).accept()));
        let by_our_sets = ruleset.named_chain("tcp_dialled", by_our_sets);
        // Conntrack takes whoever speaks first for the originator, so a port that serves needs more proof.
        // nft: PORT != @served_ports|ct status snat|fib daddr type != local accept
        let proofs = [
            port.is_not_in(SERVED),
            rule().has(CT_STATUS, STATUS_SNAT),
            rule().is_not(DESTINATION_TYPE, LOCAL),
        ];
        let mut as_reply = Vec::from(proofs.map(NftRule::accept));
        as_reply.push(rule().goto(&by_our_sets));
        vec![
            // nft: tcp flags & (syn | ack) == syn return
            rule().flags(SYN | ACK, SYN).then(Verdict::Return),
            // nft: ct direction reply goto tcp_reply
            is_reply().goto(&ruleset.named_chain("tcp_reply", as_reply)),
            // nft: PORT @dialled_ports goto tcp_dialled
            port.is_in(DIALLED).goto(&by_our_sets),
        ]
    }

    /// The rules for UDP or SCTP.
    pub fn datagram_replies(&self, flow: KeyFields, protocol: u8) -> Vec<NftRule> {
        let seconds = self.timeouts.of(protocol, 0);
        // A flow that has long gone both ways is older than the time without a table.
        // nft: ct status ! assured REMOTE_PORT >= 32768 PORT @bound_ports fib daddr type local update @admitted { FLOW }
        let is_young = rule().masked(CT_STATUS, STATUS_ASSURED, [0; 4]);
        let is_late_answer =
            is_young.and(&flow.is_in(BOUND)).is(DESTINATION_TYPE, LOCAL).and(&flow.adopt_client(seconds));
        let is_inbound = [flow.renew(ADMITTED, seconds), flow.is_in(CROWDED), is_late_answer];
        replies(is_inbound, [flow.renew(OPENED, seconds), flow.renew(RESERVED, seconds)])
    }

    pub fn portless_replies(&self, flow: KeyFields) -> Vec<NftRule> {
        let renew = |set| flow.renew(set, self.timeouts.other);
        replies([renew(ADMITTED_PEERS), flow.is_in(CROWDED_PROTOCOLS)], [renew(OPENED_PEERS)])
    }

    /// The rules that accept answers, and errors about known flows, in the family's own ICMP.
    pub fn icmp_replies(&self, ruleset: &mut Ruleset, family: &Family) -> Vec<NftRule> {
        let quoted = KeyFields::quoted(family);
        // nft: ct state related accept
        // nft: QUOTED_FLOW @SET accept
        let mut errors = vec![rule().has(CT_STATE, STATE_RELATED).accept()];
        let sets = [OPENED, RESERVED, SETTLED, ADMITTED, OPENED_PEERS, ADMITTED_PEERS];
        errors.extend(sets.map(|set| quoted.is_in(set).accept()));
        // nft: ct state untracked QUOTED_PORT @served_ports accept
        errors.push(is_untracked().is(quoted.protocol, [TCP]).and(&quoted.is_in(SERVED)).accept());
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
}

/// Conntrack is not trusted about a flow that passes one of the tests `is_inbound`: once it has lost an inbound
/// flow, it takes the node's next answer for a request.
fn replies(
    is_inbound: impl IntoIterator<Item = NftRule>,
    is_untracked_reply: impl IntoIterator<Item = NftRule>,
) -> Vec<NftRule> {
    // nft: ct direction reply ct status snat accept
    let mut chain = vec![is_reply().has(CT_STATUS, STATUS_SNAT).accept()];
    // nft: ct direction reply IS_INBOUND return
    chain.extend(is_inbound.into_iter().map(|test| is_reply().and(&test).then(Verdict::Return)));
    // nft: ct direction reply accept
    chain.push(is_reply().accept());
    // nft: FLOW @OPENED update @OPENED { FLOW } accept
    chain.extend(is_untracked_reply.into_iter().map(NftRule::accept));
    chain
}
