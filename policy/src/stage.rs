//! Turning one direction's rules into clauses, and charging each drop.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::sync::Arc;

use crate::document::{Action, Mode};
use crate::limits::MAX_CLAUSES;
use crate::membership::{Group, Membership};
use crate::names::Peer;
use crate::partition::IndexSet;
use crate::plan::{Addresses, Clause, Door, Rules, Stage};
use crate::rule::Rule;
use crate::series::{Direction, Reason, Series, SeriesId};
use crate::service::{Service, cluster_services, covers_all_tcp_or_udp, width};
use crate::span::{Span, Spans};

/// Takes decisions in order of precedence, and keeps only the parts that can still match.
pub(crate) struct StageBuilder<'a, 'n> {
    door: Door,
    mode: Mode,
    membership: &'a mut Membership<'n>,
    own: &'a Spans<IpAddr>,
    series: &'a mut IndexSet<Series>,
    clauses: Vec<Clause>,
    fallbacks: Vec<(Spans<Service>, SeriesId)>,
    /// The services that have a fallback: no later decision can reach them.
    settled: Spans<Service>,
    groups: IndexSet<Shared>,
    /// By group, and whether it leaves out the node's own addresses.
    group_ids: HashMap<(Group, bool), usize>,
}

/// A group of addresses. It can hold every Node, so only its size and its start are hashed.
#[derive(PartialEq, Eq)]
struct Shared(Arc<Spans<IpAddr>>);

impl Hash for Shared {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0.len(), self.0.iter().next()).hash(state);
    }
}

impl<'a, 'n> StageBuilder<'a, 'n> {
    pub fn new(
        door: Door,
        mode: Mode,
        membership: &'a mut Membership<'n>,
        own: &'a Spans<IpAddr>,
        series: &'a mut IndexSet<Series>,
    ) -> Self {
        let (clauses, fallbacks, settled, groups, group_ids) = Default::default();
        Self { door, mode, membership, own, series, clauses, fallbacks, settled, groups, group_ids }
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
        for (to, rule) in chargeable {
            let series = self.dropped(Series::of(rule), Reason::SourceNotAllowed);
            self.charge(to, &rule.services, series);
        }
        let otherwise = if self.door == Door::Ingress { no_rule } else { Series::UNCOUNTED };
        self.charge(Addresses::Any, &[Span::ALL].into_iter().collect(), otherwise);

        let Self { door, mode, clauses, fallbacks, groups, .. } = self;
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
    fn charge(&mut self, to: Addresses, services: &Spans<Service>, series: SeriesId) {
        if to == Addresses::Any && self.series[series].drops() && self.clauses.len() < MAX_CLAUSES {
            let cluster = cluster_services();
            let services = cluster.without(&cluster.without(services)).without(&self.settled);
            if !services.is_empty() {
                let nodes = self.addresses(&[Peer::Nodes], Action::Allow, false);
                let part = self.id(Series { is_from_member: true, ..self.series[series].clone() });
                self.decide(nodes, Addresses::Any, &services, part);
            }
        }
        self.decide(Addresses::Any, to, services, series);
    }

    fn addresses(&mut self, peers: &[Peer], action: Action, is_destination: bool) -> Addresses {
        let mut ids = Vec::new();
        for &peer in peers {
            let group = Group::of(peer, action);
            // The node's address on the pod network is still the node's.
            let leaves_out_own = is_destination && peer == Peer::Pods;
            let intern = || {
                let all = self.membership.addresses(group);
                self.groups
                    .insert_full(Shared(if leaves_out_own { all.without(self.own).into() } else { all }))
                    .0
            };
            let id = *self.group_ids.entry((group, leaves_out_own)).or_insert_with(intern);
            if self.groups[id].0.covers(Span::ALL) {
                return Addresses::Any;
            }
            ids.push(id);
        }
        ids.sort_unstable();
        ids.dedup();
        Addresses::In(ids)
    }

    fn decide(&mut self, from: Addresses, to: Addresses, services: &Spans<Service>, series: SeriesId) {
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
