//! Telling the node's answers from its requests on egress. Each chain accepts an answer, and returns for any
//! other packet.

use rolewall_datapath::packet::{ACK, SYN};

use super::flow_sets::{
    ADMITTED, ADMITTED_PEERS, FlowSet, KeyFields, OPENED, OPENED_PEERS, SERVED, SETTLED, icmp, icmp_errors,
    is_reply, per_family, queries,
};
use crate::dataplane::nftables::expressions::{
    CT_STATE, Family, NftRule, STATE_RELATED, STATE_UNTRACKED, Verdict, rule,
};

fn is_untracked() -> NftRule {
    rule().has(CT_STATE, STATE_UNTRACKED)
}

pub fn tcp() -> Vec<NftRule> {
    // nft: tcp flags & (syn | ack) == syn return
    let mut chain = vec![rule().flags(SYN | ACK, SYN).then(Verdict::Return)];
    chain.extend(per_family(KeyFields::sending, |flow| {
        // nft: FLOW @settled|@opened return
        [SETTLED, OPENED].map(|own| flow.is_in(own).then(Verdict::Return))
    }));
    // `settled` and `opened` hold every untracked connection that the node has opened, so any other untracked
    // segment is an answer.
    // nft: ct direction reply accept
    // nft: ct state untracked accept
    chain.extend([is_reply().accept(), is_untracked().accept()]);
    // nft: ip saddr . th sport @served accept
    chain.extend(per_family(KeyFields::sending, |flow| [flow.is_in(SERVED).accept()]));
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
