//! Telling the node's answers from its requests on egress. Each chain accepts an answer, and returns for any
//! other packet.

use rolewall_datapath::packet::{ACK, SYN};

use super::flow_sets::{
    ADMITTED, ADMITTED_PEERS, DIALLED, FlowSet, KeyFields, OPENED, OPENED_PEERS, RESERVED, SERVED, SETTLED,
    icmp, icmp_errors, is_reply, is_untracked, per_family, queries,
};
use crate::dataplane::nftables::expressions::{
    CT_STATE, CT_STATUS, Family, IN_LINK, IPV4, NO_LINK, NftRule, STATE_RELATED, STATUS_DNAT, Verdict, rule,
};

pub fn tcp() -> Vec<NftRule> {
    // nft: tcp flags & (syn | ack) == syn return
    let mut chain = vec![rule().flags(SYN | ACK, SYN).then(Verdict::Return)];
    chain.extend(per_family(KeyFields::sending, |flow| {
        // nft: FLOW @settled|@opened|@reserved return
        [SETTLED, OPENED, RESERVED].map(|own| flow.is_in(own).then(Verdict::Return))
    }));
    // Conntrack may have picked up one of the host's own connections backwards.
    // nft: tcp flags ! syn iif 0 ct status ! dnat PORT @dialled_ports PORT != @served_ports return
    let port = KeyFields::sending(&IPV4);
    let from_host =
        rule().flags(SYN, 0).is(IN_LINK, NO_LINK.to_ne_bytes()).masked(CT_STATUS, STATUS_DNAT, [0; 4]);
    chain.push(from_host.and(&port.is_in(DIALLED)).and(&port.is_not_in(SERVED)).then(Verdict::Return));
    // Those sets hold every untracked connection that the node has opened, so any other untracked
    // segment is an answer.
    // nft: ct direction reply accept
    // nft: ct state untracked accept
    chain.extend([is_reply().accept(), is_untracked().accept()]);
    // nft: iif 0 PORT @served_ports accept
    chain.push(rule().is(IN_LINK, NO_LINK.to_ne_bytes()).and(&port.is_in(SERVED)).accept());
    chain
}

/// Returns the rules that accept an answer in UDP or SCTP.
pub fn datagrams() -> Vec<NftRule> {
    unless_opened(OPENED, ADMITTED)
}

pub fn portless() -> Vec<NftRule> {
    unless_opened(OPENED_PEERS, ADMITTED_PEERS)
}

fn unless_opened(opened: FlowSet, admitted: FlowSet) -> Vec<NftRule> {
    let mut chain = per_family(KeyFields::sending, |flow| {
        // nft: FLOW @OPENED return
        // nft: FLOW @ADMITTED accept
        [flow.is_in(opened).then(Verdict::Return), flow.is_in(admitted).accept()]
    });
    chain.push(is_reply().accept());
    chain
}

pub fn icmp_messages(family: &Family) -> Vec<NftRule> {
    // nft: icmp type ERROR ct state related|untracked accept
    // nft: icmp type ANSWER ct direction reply accept
    // nft: icmp type ANSWER ct state untracked accept
    let errors = icmp_errors(family).into_iter().map(|error| (error, rule().has(CT_STATE, STATE_RELATED)));
    let answers =
        queries(family).iter().map(|&(_, answer)| (icmp(family).is(family.icmp_type, [answer]), is_reply()));
    let accept = |(message, proof): (NftRule, NftRule)| {
        [proof, is_untracked()].map(|test| message.clone().and(&test).accept())
    };
    errors.chain(answers).flat_map(accept).collect()
}
