//! Telling the node's answers from its requests. Each chain accepts an answer, and returns for the rest.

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
    let mut chain = vec![rule().flags(SYN | ACK, SYN).then(Verdict::Return)];
    chain.extend(per_family(KeyFields::sending, |flow| {
        [SETTLED, OPENED].map(|own| flow.is_in(own).then(Verdict::Return))
    }));
    // The two sets hold every untracked connection that the node has opened.
    chain.extend([is_reply().accept(), is_untracked().accept()]);
    chain.extend(per_family(KeyFields::sending, |flow| [flow.is_in(SERVED).accept()]));
    chain
}

/// For UDP or SCTP.
pub fn datagrams() -> Vec<NftRule> {
    unless_opened(OPENED, ADMITTED)
}

pub fn portless() -> Vec<NftRule> {
    unless_opened(OPENED_PEERS, ADMITTED_PEERS)
}

fn unless_opened(opened: FlowSet, admitted: FlowSet) -> Vec<NftRule> {
    let mut chain = per_family(KeyFields::sending, |flow| {
        [flow.is_in(opened).then(Verdict::Return), flow.is_in(admitted).accept()]
    });
    chain.push(is_reply().accept());
    chain
}

pub fn icmp_messages(family: &Family) -> Vec<NftRule> {
    let errors = icmp_errors(family).into_iter().map(|error| (error, rule().has(CT_STATE, STATE_RELATED)));
    let answers =
        queries(family).iter().map(|&(_, answer)| (icmp(family).is(family.icmp_type, [answer]), is_reply()));
    let accept = |(message, proof): (NftRule, NftRule)| {
        [proof, is_untracked()].map(|test| message.clone().and(&test).accept())
    };
    errors.chain(answers).flat_map(accept).collect()
}
