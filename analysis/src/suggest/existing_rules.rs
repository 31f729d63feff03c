//! What the author has closed on purpose, and a new rule must not open.

use rolewall_policy::api::Action;
use rolewall_policy::cluster::{Endpoint, Identity, Matcher, Membership, PeerGroup};
use rolewall_policy::net::{ALL_IPV4, ALL_IPV6, SampledPacket};
use rolewall_policy::plan::Plan;
use rolewall_policy::resolve::{DEFAULT_PRIORITY, Rule, View};

pub(super) struct ExistingRules<'m, 'a> {
    matcher: Matcher<'m, 'a>,
    /// The deny rules in force on this node.
    denies: Vec<&'a Rule>,
    expired_allows: Vec<&'a Rule>,
}

impl<'m, 'a> ExistingRules<'m, 'a> {
    pub fn new(view: &'a View, membership: &'m mut Membership<'a>, identity: &Identity, plan: &Plan) -> Self {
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
        Self { matcher: Matcher::new(membership, identity), denies, expired_allows }
    }

    /// A deny that a new rule with these `ends` would lose to, or would take anything from. Only a
    /// catch-all is there to be outranked.
    pub fn denying(&mut self, sample: &SampledPacket, ends: [Endpoint; 2]) -> Option<&'a Rule> {
        (0..self.denies.len()).find_map(|position| {
            let rule = self.denies[position];
            let objects = match rule.priority <= DEFAULT_PRIORITY {
                true => self.matches(rule, sample, ends_of(sample)),
                false => self.matches(rule, sample, ends) && !self.is_catch_all(rule, sample),
            };
            objects.then_some(rule)
        })
    }

    pub fn once_admitting(&mut self, sample: &SampledPacket) -> Option<&'a Rule> {
        (0..self.expired_allows.len()).find_map(|position| {
            let rule = self.expired_allows[position];
            self.matches(rule, sample, ends_of(sample)).then_some(rule)
        })
    }

    fn is_catch_all(&mut self, rule: &Rule, sample: &SampledPacket) -> bool {
        let family = if sample.source.is_ipv4() { ALL_IPV4 } else { ALL_IPV6 };
        let mut is_all = |&peer| self.matcher.membership.addresses(PeerGroup::Peer(peer)).covers(family);
        rule.from.iter().any(&mut is_all) && rule.to.iter().any(is_all)
    }

    fn matches(&mut self, rule: &Rule, sample: &SampledPacket, [from, to]: [Endpoint; 2]) -> bool {
        rule.direction == sample.direction
            && rule.ports.contains(sample.proto_port)
            && self.matcher.matches_source(rule, from)
            && self.matcher.matches_destination(rule, to)
    }
}

fn ends_of(sample: &SampledPacket) -> [Endpoint; 2] {
    [sample.source, sample.destination].map(Endpoint::Address)
}
