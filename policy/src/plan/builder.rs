//! Turning one hook's rules into clauses, and choosing the outcome that counts each drop.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::sync::Arc;

use super::hook::{Effect, Hook};
use super::outcome::{Outcome, OutcomeId, Reason};
use super::rules::{AddressGroup, Addresses, Clause, Delivery, Rules};
use super::stages::Stage;
use crate::api::{Action, Mode};
use crate::cluster::{Membership, PeerGroup};
use crate::limits::MAX_CLAUSES;
use crate::net::{
    Direction, IndexSet, ProtoPort, Range, RangeSet, cluster_ports, covers_all_tcp_or_udp, width,
};
use crate::resolve::{Peer, Rule};

/// Takes decisions in order of precedence, and keeps only the parts that can still match.
#[derive(Default)]
struct Decisions {
    clauses: Vec<Clause>,
    fallbacks: Vec<(RangeSet<ProtoPort>, OutcomeId)>,
    /// The ports that have a fallback: no later decision can reach them.
    settled: RangeSet<ProtoPort>,
}

impl Decisions {
    fn add(&mut self, from: Addresses, to: Addresses, ports: &RangeSet<ProtoPort>, outcome: OutcomeId) {
        let ports = ports.without(&self.settled);
        if ports.is_empty() {
            return;
        }
        if from == Addresses::Any && to == Addresses::Any {
            self.settled = self.settled.union(&ports);
            self.fallbacks.push((ports, outcome));
        } else {
            self.clauses.push(Clause { from, to, ports, outcome });
        }
    }
}

impl Rules {
    /// Equivalent rules for the packets of one `delivery`, which need not test whether the
    /// destination is local.
    pub fn for_delivery(&self, delivery: Delivery) -> Self {
        let mut decisions = Decisions::default();
        for clause in &self.clauses {
            let to = self.destinations(clause, delivery);
            if to != Addresses::In(Vec::new()) {
                decisions.add(clause.from.clone(), to, &clause.ports, clause.outcome);
            }
        }
        for (ports, outcome) in &self.fallbacks {
            decisions.add(Addresses::Any, Addresses::Any, ports, *outcome);
        }
        let Decisions { clauses, fallbacks, .. } = decisions;
        Self { clauses, fallbacks, otherwise: self.otherwise, groups: self.groups.clone() }
    }
}

pub struct StageBuilder<'a, 'n> {
    hook: Hook,
    mode: Mode,
    membership: &'a Membership<'n>,
    /// The node's own addresses.
    local: &'a RangeSet<IpAddr>,
    outcomes: &'a mut IndexSet<Outcome>,
    decisions: Decisions,
    /// The cluster's own ports that are already decided, from every source, for packets to the node itself.
    settled_locally: RangeSet<ProtoPort>,
    groups: IndexSet<Shared>,
    group_ids: HashMap<(PeerGroup, Option<Delivery>), usize>,
}

/// A group of addresses. It can hold every Node, so only its size and its start are hashed.
#[derive(PartialEq, Eq)]
struct Shared(AddressGroup);

impl Hash for Shared {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0.addresses.len(), self.0.addresses.iter().next()).hash(state);
    }
}

impl<'a, 'n> StageBuilder<'a, 'n> {
    pub fn new(
        hook: Hook,
        membership: &'a Membership<'n>,
        local: &'a RangeSet<IpAddr>,
        outcomes: &'a mut IndexSet<Outcome>,
    ) -> Self {
        Self {
            hook,
            mode: membership.view.mode,
            membership,
            local,
            outcomes,
            decisions: Decisions::default(),
            settled_locally: RangeSet::default(),
            groups: IndexSet::default(),
            group_ids: HashMap::new(),
        }
    }

    /// Unless the stage `is_first` at its hook, an earlier stage has counted what passes.
    pub fn build(mut self, rules: &[&Rule], is_first: bool) -> Stage {
        let no_rule = match self.hook.direction() {
            Direction::Ingress => self.default_outcome(Reason::NoRule),
            Direction::Egress => Outcome::UNCOUNTED,
        };
        let drops_by_default = self.hook.default_effect() == Effect::NoRule;
        let malformed = self.default_outcome(Reason::Malformed);
        let mut chargeable = Vec::new();
        for &rule in rules {
            let effect = self.hook.effect_of(rule);
            let outcome = match effect {
                Effect::NoRule => no_rule,
                Effect::Deny => self.dropped(Outcome::of(rule), Reason::Denied),
                Effect::Allow if is_first || rule.logs && rule.mode == self.mode => {
                    self.id(Outcome::of(rule))
                }
                Effect::Allow | Effect::Pass => Outcome::UNCOUNTED,
            };
            let (from, to) =
                (self.addresses(&rule.from, rule.action, false), self.addresses(&rule.to, rule.action, true));
            self.decide(from, to.clone(), &rule.ports, outcome);
            if drops_by_default && effect == Effect::Allow && !covers_all_tcp_or_udp(&rule.ports) {
                chargeable.push((to, rule));
            }
        }
        // A packet that no rule matches is charged to the narrowest allow rule that it misses
        // only by its source.
        chargeable.sort_by_cached_key(|(_, rule)| width(&rule.ports));
        for (position, (to, rule)) in chargeable.iter().enumerate() {
            let outcome = self.dropped(Outcome::of(rule), Reason::SourceNotAllowed);
            if self.decisions.clauses.len() + chargeable.len() - position < MAX_CLAUSES {
                self.single_out_members(to, &rule.ports, outcome);
            }
            self.decide(Addresses::Any, to.clone(), &rule.ports, outcome);
        }
        let otherwise = if drops_by_default { no_rule } else { Outcome::UNCOUNTED };
        let everything = [Range::ALL].into_iter().collect();
        if self.decisions.clauses.len() < MAX_CLAUSES {
            self.single_out_members(&Addresses::Any, &everything, otherwise);
        }
        self.decide(Addresses::Any, Addresses::Any, &everything, otherwise);

        let Self { hook, mode, decisions: Decisions { clauses, fallbacks, .. }, groups, .. } = self;
        let rules = Rules {
            clauses,
            fallbacks,
            otherwise,
            groups: groups.into_iter().map(|group| group.0).collect(),
        };
        Stage { hook, mode, rules, malformed }
    }

    fn id(&mut self, outcome: Outcome) -> OutcomeId {
        self.outcomes.insert_full(outcome).0
    }

    fn dropped(&mut self, outcome: Outcome, reason: Reason) -> OutcomeId {
        self.id(outcome.dropped(reason, self.mode))
    }

    /// A default outcome exists in both modes, so that it keeps its count when the mode changes.
    fn default_outcome(&mut self, reason: Reason) -> OutcomeId {
        let outcome = Outcome { direction: self.hook.direction(), ..Outcome::uncounted() };
        self.outcomes.extend([Mode::Enforce, Mode::Audit].map(|mode| outcome.clone().dropped(reason, mode)));
        self.dropped(outcome, reason)
    }

    /// Counts drops from nodes on the cluster's own ports apart.
    /// They are worth an alert, and a stranger's are not.
    fn single_out_members(&mut self, to: &Addresses, ports: &RangeSet<ProtoPort>, outcome: OutcomeId) {
        if !self.holds_the_node(to) || !self.outcomes[outcome].drops() {
            return;
        }
        let ports = of_the_cluster(ports).without(&self.settled_locally);
        if !ports.is_empty() {
            let nodes = self.addresses(&[Peer::Nodes], Action::Allow, false);
            let part = self.id(Outcome { is_from_member: true, ..self.outcomes[outcome].clone() });
            self.decide(nodes, to.clone(), &ports, part);
        }
    }

    fn holds_the_node(&self, to: &Addresses) -> bool {
        match to {
            Addresses::Any => true,
            Addresses::In(ids) => ids.iter().any(|&id| self.groups[id].0.only == Some(Delivery::Local)),
        }
    }

    fn addresses(&mut self, peers: &[Peer], action: Action, is_destination: bool) -> Addresses {
        let mut ids = Vec::new();
        for &peer in peers {
            let group = PeerGroup::of(peer, action);
            let only = match peer {
                Peer::Local => Some(Delivery::Local),
                // The node's address on the pod network is still the node's.
                Peer::Pods if is_destination && self.hook.direction() == Direction::Ingress => {
                    Some(Delivery::Transit)
                }
                _ => None,
            };
            let intern = || {
                let addresses = match only {
                    None => self.membership.addresses(group),
                    Some(Delivery::Local) => Arc::new(self.local.clone()),
                    Some(Delivery::Transit) => self.membership.addresses(group).without(self.local).into(),
                };
                self.groups.insert_full(Shared(AddressGroup { addresses, only })).0
            };
            let id = *self.group_ids.entry((group, only)).or_insert_with(intern);
            if only.is_none() && self.groups[id].0.addresses.covers(Range::ALL) {
                return Addresses::Any;
            }
            ids.push(id);
        }
        ids.sort_unstable();
        ids.dedup();
        Addresses::In(ids)
    }

    fn decide(&mut self, from: Addresses, to: Addresses, ports: &RangeSet<ProtoPort>, outcome: OutcomeId) {
        if from == Addresses::Any && self.holds_the_node(&to) {
            self.settled_locally = self.settled_locally.union(&of_the_cluster(ports));
        }
        self.decisions.add(from, to, ports, outcome);
    }
}

/// The part of `ports` that nodes use among themselves.
fn of_the_cluster(ports: &RangeSet<ProtoPort>) -> RangeSet<ProtoPort> {
    let cluster = cluster_ports();
    cluster.without(&cluster.without(ports))
}
