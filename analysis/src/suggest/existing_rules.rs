//! What the author has closed on purpose, and a new rule must not open.

use rolewall_policy::api::Action;
use rolewall_policy::cluster::{Endpoint, Identity, Matcher, Membership, PeerGroup};
use rolewall_policy::net::{ALL_IPV4, ALL_IPV6, Direction, SampledPacket, covers_all_tcp_or_udp};
use rolewall_policy::plan::Plan;
use rolewall_policy::resolve::{DEFAULT_PRIORITY, Rule};

pub(super) struct ExistingRules<'m, 'a> {
    matcher: Matcher<'m, 'a>,
    /// The deny rules in force on this node.
    denies: Vec<&'a Rule>,
    expired_allows: Vec<&'a Rule>,
    /// The allow rules in force that have `except` or `interfaces`.
    narrowed_allows: Vec<&'a Rule>,
}

impl<'m, 'a> ExistingRules<'m, 'a> {
    pub fn new(membership: &'m Membership<'a>, identity: &Identity, plan: &Plan) -> Self {
        let own: Vec<_> = membership.view.rules_for(identity).collect();
        // The plan lasts until the first of the rules that it still has expires.
        let has_expired =
            |rule: &Rule| rule.expires.is_some_and(|end| plan.valid_until.is_none_or(|next| end < next));
        let rules = |action, is_expired| -> Vec<&'a Rule> {
            own.iter()
                .copied()
                .filter(|rule| rule.action == action && has_expired(rule) == is_expired)
                .collect()
        };
        let (denies, expired_allows) = (rules(Action::Deny, false), rules(Action::Allow, true));
        let mut narrowed_allows = rules(Action::Allow, false);
        narrowed_allows.retain(|rule| !rule.except.is_empty() || rule.interfaces.is_some());
        Self { matcher: Matcher::new(membership, identity), denies, expired_allows, narrowed_allows }
    }

    /// A deny that a new rule with these `ends` would lose to, or would take anything from. Only a
    /// catch-all is there to be outranked.
    pub fn denying(&self, sample: &SampledPacket, ends: [Endpoint; 2]) -> Option<&'a Rule> {
        self.denies.iter().copied().find(|rule| match rule.priority <= DEFAULT_PRIORITY {
            true => self.matches_sample(rule, sample),
            false => self.matches(rule, sample, ends) && !self.is_catch_all(rule, sample),
        })
    }

    pub fn once_admitting(&self, sample: &SampledPacket) -> Option<&'a Rule> {
        self.expired_allows.iter().copied().find(|rule| self.matches_sample(rule, sample))
    }

    /// An allow whose `except` or `interfaces` a new rule with these `ends` would undo.
    pub fn leaving_out(&self, sample: &SampledPacket, [from, to]: [Endpoint; 2]) -> Option<&'a Rule> {
        self.narrowed_allows.iter().copied().find(|rule| {
            let is_for_the_node = || match rule.direction {
                Direction::Ingress => {
                    self.matcher.matches_destination(rule, Endpoint::Address(sample.destination))
                }
                Direction::Egress => self.matcher.matches_source(rule, Endpoint::Address(sample.source)),
            };
            let excepts = (rule.direction == sample.direction && rule.ports.contains(sample.proto_port))
                && is_for_the_node()
                && self.matcher.excepts(rule, rule.direction.peer_and_own(from, to).0);
            // A rule that gives one link every port says nothing of what the others should have.
            let is_for_other_links = !rule.applies_on(sample.link.as_deref())
                && !covers_all_tcp_or_udp(&rule.ports)
                && self.matches(rule, sample, ends_of(sample));
            excepts || is_for_other_links
        })
    }

    fn matches_sample(&self, rule: &Rule, sample: &SampledPacket) -> bool {
        rule.applies_on(sample.link.as_deref()) && self.matches(rule, sample, ends_of(sample))
    }

    fn is_catch_all(&self, rule: &Rule, sample: &SampledPacket) -> bool {
        let family = if sample.source.is_ipv4() { ALL_IPV4 } else { ALL_IPV6 };
        let is_all = |&peer| self.matcher.membership.addresses(PeerGroup::Peer(peer)).covers(family);
        rule.from.iter().any(is_all) && rule.to.iter().any(is_all)
    }

    fn matches(&self, rule: &Rule, sample: &SampledPacket, ends: [Endpoint; 2]) -> bool {
        self.matcher.matches(rule, sample.direction, ends, sample.proto_port)
    }
}

fn ends_of(sample: &SampledPacket) -> [Endpoint; 2] {
    [sample.source, sample.destination].map(Endpoint::Address)
}
