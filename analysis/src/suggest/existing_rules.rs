//! What the author has closed on purpose, and a new rule must not open.

use std::collections::HashMap;
use std::net::IpAddr;

use rolewall_policy::api::Action;
use rolewall_policy::cluster::{Identity, Membership, PeerGroup};
use rolewall_policy::net::{ALL_IPV4, ALL_IPV6, Range, SampledPacket};
use rolewall_policy::plan::Plan;
use rolewall_policy::resolve::{DEFAULT_PRIORITY, Peer, Rule, View};

/// The `from` or `to` of a new rule.
#[derive(Clone, Copy)]
pub(super) enum Endpoint {
    Address(IpAddr),
    Named(Peer),
}

pub(super) struct ExistingRules<'a> {
    membership: Membership<'a>,
    /// Those in force on this node.
    denies: Vec<&'a Rule>,
    expired_allows: Vec<&'a Rule>,
    overlaps: HashMap<[Peer; 2], bool>,
}

impl<'a> ExistingRules<'a> {
    pub fn new(view: &'a View, membership: Membership<'a>, identity: &Identity, plan: &Plan) -> Self {
        let own: Vec<_> = view.rules_for(identity).collect();
        // The plan lasts until the first of the rules that it still has expires.
        let has_expired =
            |rule: &Rule| rule.expires.is_some_and(|end| plan.valid_until.is_none_or(|next| end < next));
        let rules = |action, is_expired| {
            own.iter()
                .copied()
                .filter(|rule| rule.action == action && has_expired(rule) == is_expired)
                .collect()
        };
        let (denies, expired_allows) = (rules(Action::Deny, false), rules(Action::Allow, true));
        Self { membership, denies, expired_allows, overlaps: HashMap::new() }
    }

    /// A deny that a new rule with these `ends` would lose to, or would take anything from. Only a
    /// catch-all is there to be outranked.
    pub fn denying(&mut self, sample: &SampledPacket, ends: [Endpoint; 2]) -> Option<&'a Rule> {
        (0..self.denies.len()).find_map(|position| {
            let rule = self.denies[position];
            let objects = match rule.priority <= DEFAULT_PRIORITY {
                true => self.meets(rule, sample, ends_of(sample)),
                false => self.meets(rule, sample, ends) && !self.is_catch_all(rule, sample),
            };
            objects.then_some(rule)
        })
    }

    pub fn once_admitting(&mut self, sample: &SampledPacket) -> Option<&'a Rule> {
        (0..self.expired_allows.len()).find_map(|position| {
            let rule = self.expired_allows[position];
            self.meets(rule, sample, ends_of(sample)).then_some(rule)
        })
    }

    fn is_catch_all(&mut self, rule: &Rule, sample: &SampledPacket) -> bool {
        let family = if sample.source.is_ipv4() { ALL_IPV4 } else { ALL_IPV6 };
        let mut is_all = |&peer| self.membership.addresses(PeerGroup::Peer(peer)).covers(family);
        rule.from.iter().any(&mut is_all) && rule.to.iter().any(is_all)
    }

    fn meets(&mut self, rule: &Rule, sample: &SampledPacket, [from, to]: [Endpoint; 2]) -> bool {
        rule.direction == sample.direction
            && rule.ports.contains(sample.proto_port)
            && rule.from.iter().any(|&peer| self.overlap(peer, from))
            && rule.to.iter().any(|&peer| self.overlap(peer, to))
    }

    fn overlap(&mut self, peer: Peer, end: Endpoint) -> bool {
        let addresses = self.membership.addresses(PeerGroup::Peer(peer));
        let holds_some = |range| addresses.within(range).next().is_some();
        match end {
            Endpoint::Address(address) => holds_some(Range::one(address)),
            Endpoint::Named(name) => *self
                .overlaps
                .entry([peer, name])
                .or_insert_with(|| self.membership.addresses(PeerGroup::Peer(name)).iter().any(holds_some)),
        }
    }
}

fn ends_of(sample: &SampledPacket) -> [Endpoint; 2] {
    [sample.source, sample.destination].map(Endpoint::Address)
}
