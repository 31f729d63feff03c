//! Collecting one stage's clauses and outcomes.

use std::net::IpAddr;
use std::sync::Arc;

use super::groups::Groups;
use super::openings::Opening;
use super::outcome::{Outcome, OutcomeId, Reason};
use super::rules::{Addresses, Clause, ClauseSet, Delivery, Rules};
use super::stages::{Scope, Stage};
use crate::api::Mode;
use crate::cluster::{Identity, Membership, PeerGroup};
use crate::limits::MAX_OUTCOMES;
use crate::net::{Hook, IndexSet, ProtoPort, RangeSet};
use crate::resolve::Peer;

/// How many counters are left for the `default` outcomes of the stages that are still to be built.
const KEPT_FOR_DEFAULTS: usize = 16;

/// Takes decisions in order of precedence, and keeps only the parts that can still match.
#[derive(Default)]
struct Decisions {
    clauses: Vec<Clause>,
    fallbacks: Vec<(RangeSet<ProtoPort>, OutcomeId)>,
    /// The ports that have a fallback: no later decision can reach them.
    settled: RangeSet<ProtoPort>,
}

impl Decisions {
    fn add(&mut self, clause: Clause) {
        let ports = clause.ports.without(&self.settled);
        if ports.is_empty() || clause.from == Addresses::NONE || clause.to == Addresses::NONE {
            return;
        }
        if let Clause {
            from: Addresses::Any, to: Addresses::Any, links: None, limit: None, outcome, ..
        } = clause
        {
            self.settled = self.settled.union(&ports);
            self.fallbacks.push((ports, outcome));
        } else {
            self.clauses.push(Clause { ports, ..clause });
        }
    }
}

impl Rules {
    /// Equivalent rules for the packets of one `delivery`, which need not test whether the
    /// destination is local.
    pub fn for_delivery(&self, delivery: Delivery) -> Self {
        self.with_clauses(
            self.clauses
                .iter()
                .map(|clause| Clause { to: self.destinations(clause, delivery), ..clause.clone() }),
        )
    }

    /// Equivalent rules for the destinations that just these `clauses` hold, which need not test them.
    pub fn for_destinations(&self, clauses: &ClauseSet) -> Self {
        self.with_clauses(
            clauses.ones().map(|clause| Clause { to: Addresses::Any, ..self.clauses[clause].clone() }),
        )
    }

    /// Equivalent rules for a source that is in just those groups that `holds` accepts, which need not test it.
    /// They match nothing outside `ports`.
    pub fn for_source(&self, holds: impl Fn(usize) -> bool, ports: &RangeSet<ProtoPort>) -> Self {
        let clauses = self.clauses.iter().filter(|clause| clause.from.holds(&holds));
        self.with_clauses_on(ports, clauses.map(|clause| Clause { from: Addresses::Any, ..clause.clone() }))
    }

    /// Equivalent rules for one link, which need not test it. `None` is a link that no glob matches.
    pub fn on_link(&self, link: Option<&str>) -> Self {
        let clauses = self.clauses.iter().filter(|clause| clause.applies_on(link));
        self.with_clauses(clauses.map(|clause| Clause { links: None, ..clause.clone() }))
    }

    fn with_clauses(&self, clauses: impl Iterator<Item = Clause>) -> Self {
        self.with_clauses_on(&RangeSet::all(), clauses)
    }

    fn with_clauses_on(&self, ports: &RangeSet<ProtoPort>, clauses: impl Iterator<Item = Clause>) -> Self {
        let mut decisions = Decisions { settled: RangeSet::all().without(ports), ..Decisions::default() };
        clauses.for_each(|clause| decisions.add(clause));
        for (ports, outcome) in &self.fallbacks {
            decisions.add(Clause::new(Addresses::Any, Addresses::Any, ports.clone(), *outcome));
        }
        let Decisions { clauses, fallbacks, .. } = decisions;
        Self { clauses, fallbacks, otherwise: self.otherwise, groups: self.groups.clone() }
    }
}

/// One node, in one view.
pub struct Context<'a, 'n> {
    pub membership: &'a Membership<'n>,
    pub node: &'a Identity,
    /// The node's own addresses.
    pub local: &'a RangeSet<IpAddr>,
    /// Whether the plan is to be enforced, and so must allow for masquerade.
    pub allows_for_masquerade: bool,
}

impl Context<'_, '_> {
    /// The addresses that are surely Nodes'. One in a role's `cidrs` may be any machine's.
    pub fn claimed_addresses(&self) -> RangeSet<IpAddr> {
        let claimed = self.membership.addresses(PeerGroup::Masqueraded(Peer::Any));
        claimed.intersection(&self.membership.addresses(PeerGroup::Undisputed(Peer::Nodes)))
    }

    /// The node's addresses that other nodes know to be its own.
    pub fn known_addresses(&self) -> RangeSet<IpAddr> {
        let is_claimed = |address: &IpAddr| {
            self.membership.cluster.claimants(*address).next().is_some()
                && self.membership.addresses(PeerGroup::Undisputed(Peer::Nodes)).contains(*address)
        };
        RangeSet::of_keys(self.node.addresses.iter().copied().filter(is_claimed))
    }

    /// The addresses that a pod may have. A stage for pods leaves the rest out, as lists of those can be long.
    pub fn pod_addresses(&self) -> Arc<RangeSet<IpAddr>> {
        Arc::new(self.membership.possible_pod_addresses(&self.membership.cluster.objects))
    }
}

pub struct StageBuilder<'a, 'n> {
    pub hook: Hook,
    pub mode: Mode,
    pub context: &'a Context<'a, 'n>,
    pub groups: Groups<'a, 'n>,
    pub outcomes: &'a mut IndexSet<Outcome>,
    decisions: Decisions,
    /// The value of [`Context::pod_addresses`], once it is needed.
    pod_addresses: Option<Addresses>,
}

impl<'a, 'n> StageBuilder<'a, 'n> {
    pub fn new(hook: Hook, context: &'a Context<'a, 'n>, outcomes: &'a mut IndexSet<Outcome>) -> Self {
        Self {
            hook,
            mode: context.membership.view.mode,
            context,
            groups: Groups::new(context.membership, context.local),
            outcomes,
            decisions: Decisions::default(),
            pod_addresses: None,
        }
    }

    pub fn decide(
        &mut self,
        from: Addresses,
        to: Addresses,
        ports: &RangeSet<ProtoPort>,
        outcome: OutcomeId,
    ) {
        self.add(Clause::new(from, to, ports.clone(), outcome));
    }

    pub fn add(&mut self, clause: Clause) {
        self.decisions.add(clause);
    }

    pub fn clause_count(&self) -> usize {
        self.decisions.clauses.len()
    }

    pub fn finish(mut self, otherwise: OutcomeId, scope: Option<Scope>) -> Stage {
        let malformed = self.default_outcome(Reason::Malformed);
        self.decide(Addresses::Any, Addresses::Any, &RangeSet::all(), otherwise);
        let Self { hook, mode, decisions: Decisions { mut clauses, fallbacks, .. }, groups, .. } = self;
        let groups = groups.finish(&mut clauses);
        Stage { hook, mode, rules: Rules { clauses, fallbacks, otherwise, groups }, malformed, scope }
    }

    /// The sources of an opening that a pod of this node can match. It never passes as a node.
    /// With `takes_any_as_pod`, `pods` is whatever address a pod has.
    pub fn pod_sources(&mut self, opening: &Opening<'_>, takes_any_as_pod: bool) -> Addresses {
        let of_pods = |peers: &[Peer]| {
            let peers = peers.iter().copied().filter(|peer| peer.may_hold_pods());
            Vec::from_iter(
                peers.map(|peer| if peer == Peer::Pods && takes_any_as_pod { Peer::Any } else { peer }),
            )
        };
        let sources =
            self.groups.sources_among(opening, &of_pods(&opening.rule.from), &of_pods(&opening.rule.except));
        if sources.parts().0.is_none() {
            return sources;
        }
        let possible = self.pod_addresses.get_or_insert_with(|| self.groups.of(self.context.pod_addresses()));
        self.groups.intersection(&sources, possible)
    }

    pub fn id(&mut self, outcome: Outcome) -> OutcomeId {
        self.outcomes.insert_full(outcome).0
    }

    /// The outcome exists in both modes, so that it keeps its count when the mode changes. Once the counters have
    /// run out, another node's rule has none, and its drops count as `no-rule`.
    pub fn dropped(&mut self, outcome: Outcome, reason: Reason) -> OutcomeId {
        let [enforced, audited] =
            [Mode::Enforce, Mode::Audit].map(|mode| outcome.clone().dropped(reason, mode));
        if !self.outcomes.contains(&enforced)
            && !outcome.policy.is_empty()
            && self.outcomes.len() + KEPT_FOR_DEFAULTS > MAX_OUTCOMES
        {
            return self.default_outcome(Reason::NoRule);
        }
        self.outcomes.extend([enforced, audited]);
        self.id(outcome.dropped(reason, self.mode))
    }

    pub fn default_outcome(&mut self, reason: Reason) -> OutcomeId {
        self.dropped(Outcome { direction: self.hook.direction(), ..Outcome::uncounted() }, reason)
    }
}
