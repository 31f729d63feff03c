//! Turning one direction's rules into clauses, and charging each drop.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::sync::Arc;

use super::outcome::{Reason, Series, SeriesId};
use super::rules::{AddressGroup, Addresses, Clause, Delivery, Rules};
use super::stages::{Door, Stage};
use crate::api::{Action, Mode};
use crate::cluster::{Group, Membership};
use crate::limits::MAX_CLAUSES;
use crate::net::{Direction, IndexSet, Service, Span, Spans, cluster_services, covers_all_tcp_or_udp, width};
use crate::resolve::{Peer, Rule};

/// Takes decisions in order of precedence, and keeps only the parts that can still match.
#[derive(Default)]
struct Decisions {
    clauses: Vec<Clause>,
    fallbacks: Vec<(Spans<Service>, SeriesId)>,
    /// The services that have a fallback: no later decision can reach them.
    settled: Spans<Service>,
}

impl Decisions {
    fn add(&mut self, from: Addresses, to: Addresses, services: &Spans<Service>, series: SeriesId) {
        let services = services.without(&self.settled);
        if services.is_empty() {
            return;
        }
        if from == Addresses::Any && to == Addresses::Any {
            self.settled = self.settled.union(&services);
            self.fallbacks.push((services, series));
        } else {
            self.clauses.push(Clause { from, to, services, series });
        }
    }
}

impl Rules {
    /// Rules that decide alike for the packets of one `delivery`, and need not ask whose the destination is.
    pub fn for_delivery(&self, delivery: Delivery) -> Self {
        let mut decisions = Decisions::default();
        for clause in &self.clauses {
            let to = self.destinations(clause, delivery);
            if to != Addresses::In(Vec::new()) {
                decisions.add(clause.from.clone(), to, &clause.services, clause.series);
            }
        }
        for (services, series) in &self.fallbacks {
            decisions.add(Addresses::Any, Addresses::Any, services, *series);
        }
        let Decisions { clauses, fallbacks, .. } = decisions;
        Self { clauses, fallbacks, otherwise: self.otherwise, groups: self.groups.clone() }
    }
}

pub struct StageBuilder<'a, 'n> {
    door: Door,
    mode: Mode,
    membership: &'a mut Membership<'n>,
    /// The node's own addresses.
    local: &'a Spans<IpAddr>,
    series: &'a mut IndexSet<Series>,
    decisions: Decisions,
    /// The cluster's own services on which no more is to be decided for the node itself.
    settled_locally: Spans<Service>,
    groups: IndexSet<Shared>,
    group_ids: HashMap<(Group, Option<Delivery>), usize>,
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
        door: Door,
        mode: Mode,
        membership: &'a mut Membership<'n>,
        local: &'a Spans<IpAddr>,
        series: &'a mut IndexSet<Series>,
    ) -> Self {
        Self {
            door,
            mode,
            membership,
            local,
            series,
            decisions: Decisions::default(),
            settled_locally: Spans::default(),
            groups: IndexSet::default(),
            group_ids: HashMap::new(),
        }
    }

    /// Unless it `is_first` at its door, an earlier stage has counted what passes.
    pub fn build(mut self, rules: &[&Rule], is_first: bool) -> Stage {
        let direction = self.door.direction();
        let no_rule = match direction {
            Direction::Ingress => self.default_series(Reason::NoRule),
            Direction::Egress => Series::UNCOUNTED,
        };
        let malformed = self.default_series(Reason::Malformed);
        let mut chargeable = Vec::new();
        for &rule in rules {
            let series = match rule.action {
                _ if self.door == Door::Sockets && rule.is_forward_only => no_rule,
                _ if self.door == Door::Sockets => Series::UNCOUNTED,
                Action::Deny => self.dropped(Series::of(rule), Reason::Denied),
                Action::Allow if is_first || rule.logs && rule.mode == self.mode => self.id(Series::of(rule)),
                Action::Allow => Series::UNCOUNTED,
            };
            let (from, to) =
                (self.addresses(&rule.from, rule.action, false), self.addresses(&rule.to, rule.action, true));
            self.decide(from, to.clone(), &rule.services, series);
            if (self.door, rule.action) == (Door::Ingress, Action::Allow)
                && !covers_all_tcp_or_udp(&rule.services)
            {
                chargeable.push((to, rule));
            }
        }
        // What no rule took is charged to the narrowest allow rule that only its source kept it from.
        chargeable.sort_by_cached_key(|(_, rule)| width(&rule.services));
        for (position, (to, rule)) in chargeable.iter().enumerate() {
            let series = self.dropped(Series::of(rule), Reason::SourceNotAllowed);
            if self.decisions.clauses.len() + chargeable.len() - position < MAX_CLAUSES {
                self.single_out_members(to, &rule.services, series);
            }
            self.decide(Addresses::Any, to.clone(), &rule.services, series);
        }
        let otherwise = if self.door == Door::Ingress { no_rule } else { Series::UNCOUNTED };
        let everything = [Span::ALL].into_iter().collect();
        if self.decisions.clauses.len() < MAX_CLAUSES {
            self.single_out_members(&Addresses::Any, &everything, otherwise);
        }
        self.decide(Addresses::Any, Addresses::Any, &everything, otherwise);

        let Self { door, mode, decisions: Decisions { clauses, fallbacks, .. }, groups, .. } = self;
        let rules = Rules {
            clauses,
            fallbacks,
            otherwise,
            groups: groups.into_iter().map(|group| group.0).collect(),
        };
        Stage { door, mode, rules, malformed }
    }

    fn id(&mut self, series: Series) -> SeriesId {
        self.series.insert_full(series).0
    }

    fn dropped(&mut self, series: Series, reason: Reason) -> SeriesId {
        self.id(series.dropped(reason, self.mode))
    }

    /// It exists in both modes, so that it keeps its count when the mode changes.
    fn default_series(&mut self, reason: Reason) -> SeriesId {
        let series = Series { direction: self.door.direction(), ..Series::uncounted() };
        self.series.extend([Mode::Enforce, Mode::Audit].map(|mode| series.clone().dropped(reason, mode)));
        self.dropped(series, reason)
    }

    /// A node that is dropped on one of the cluster's own ports is worth an alert, and a stranger is not.
    fn single_out_members(&mut self, to: &Addresses, services: &Spans<Service>, series: SeriesId) {
        if !self.holds_the_node(to) || !self.series[series].drops() {
            return;
        }
        let services = of_the_cluster(services).without(&self.settled_locally);
        if !services.is_empty() {
            let nodes = self.addresses(&[Peer::Nodes], Action::Allow, false);
            let part = self.id(Series { is_from_member: true, ..self.series[series].clone() });
            self.decide(nodes, to.clone(), &services, part);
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
            let group = Group::of(peer, action);
            let only = match peer {
                Peer::Local => Some(Delivery::Local),
                // The node's address on the pod network is still the node's.
                Peer::Pods if is_destination && self.door != Door::Egress => Some(Delivery::Transit),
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
            if only.is_none() && self.groups[id].0.addresses.covers(Span::ALL) {
                return Addresses::Any;
            }
            ids.push(id);
        }
        ids.sort_unstable();
        ids.dedup();
        Addresses::In(ids)
    }

    fn decide(&mut self, from: Addresses, to: Addresses, services: &Spans<Service>, series: SeriesId) {
        if from == Addresses::Any && self.holds_the_node(&to) {
            self.settled_locally = self.settled_locally.union(&of_the_cluster(services));
        }
        self.decisions.add(from, to, services, series);
    }
}

/// Those of `services` that nodes use among themselves.
fn of_the_cluster(services: &Spans<Service>) -> Spans<Service> {
    let cluster = cluster_services();
    cluster.without(&cluster.without(services))
}
