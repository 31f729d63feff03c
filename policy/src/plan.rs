//! What one node enforces. Backends translate a plan; they decide nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use jiff::Timestamp;

use crate::document::Mode;
use crate::partition::Partition;
use crate::series::{Direction, Series, SeriesId};
use crate::service::Service;
use crate::sighting::{Part, Sighting};
use crate::span::Spans;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub roles: Vec<Role>,
    /// Every outcome that a packet can have, whether or not a clause leads to it.
    pub series: Vec<Series>,
    /// At each door, what is enforced comes before what is audited.
    pub stages: Vec<Stage>,
    /// When its next rule expires.
    pub valid_until: Option<Timestamp>,
}

impl Plan {
    /// At most two. A packet that one passes goes on to the next, and with none it passes.
    pub fn stages_at(&self, door: Door) -> impl Iterator<Item = &Stage> {
        self.stages.iter().filter(move |stage| stage.door == door)
    }

    /// The outcome at each stage that a packet reaches, if it is no reply. An unknown address is the
    /// node's own, and matches only clauses that take any, or the node itself.
    pub fn judge(
        &self,
        door: Door,
        from: Option<IpAddr>,
        to: Option<IpAddr>,
        service: Service,
    ) -> Vec<&Series> {
        let mut outcomes = Vec::<&Series>::new();
        for stage in self.stages_at(door) {
            if outcomes.iter().all(|earlier| !earlier.drops()) {
                outcomes.push(&self.series[stage.rules.judge(from, to, service)]);
            }
        }
        outcomes
    }

    /// The same at each door that a packet could reach, up to the outcome that drops it.
    pub fn outcomes_of(&self, packet: &Sighting) -> Vec<&Series> {
        let mut outcomes = Vec::<&Series>::new();
        for door in [Door::Ingress, Door::Sockets, Door::Egress] {
            if door.direction() == packet.direction && outcomes.iter().all(|earlier| !earlier.drops()) {
                outcomes.extend(match packet.part {
                    Part::Malformed => {
                        self.stages_at(door).take(1).map(|first| &self.series[first.malformed]).collect()
                    }
                    _ => self.judge(door, Some(packet.source), Some(packet.destination), packet.service),
                });
            }
        }
        outcomes
    }

    /// What enforced ingress rules open by name in `to`, apart from the node itself.
    pub fn named_destinations(&self) -> Spans<IpAddr> {
        let mut named = Vec::new();
        for Stage { rules, .. } in self.stages_at(Door::Ingress).filter(|stage| stage.mode == Mode::Enforce) {
            let mut groups = BTreeSet::<usize>::new();
            for clause in rules.clauses.iter().filter(|clause| self.series[clause.series].allows()) {
                if let Addresses::In(some) = &clause.to {
                    groups.extend(some);
                }
            }
            let groups = groups.into_iter().map(|group| &rules.groups[group]);
            let beyond = groups.filter(|group| group.only != Some(Delivery::Local));
            named.extend(beyond.flat_map(|group| group.addresses.iter()));
        }
        named.into_iter().collect()
    }

    /// A plan that judges this one service alike, and quickly. It takes every packet that arrives to be
    /// for the node itself, since a listener may be bound to a floating address that is elsewhere for now.
    pub(crate) fn narrowed(&self, direction: Direction, service: Service) -> Self {
        let narrow = |stage: &Stage| {
            let Rules { clauses, groups, .. } = &stage.rules;
            let clauses = clauses.iter().filter(|clause| clause.services.contains(service));
            let delivery = if direction == Direction::Ingress { Delivery::Local } else { Delivery::Transit };
            let for_delivery =
                |clause: &Clause| Clause { to: stage.rules.destinations(clause, delivery), ..clause.clone() };
            let rules = Rules {
                clauses: clauses.map(for_delivery).collect(),
                fallbacks: Vec::new(),
                otherwise: stage.rules.fallback(service),
                groups: groups.clone(),
            };
            Stage { rules, ..*stage }
        };
        let stages = self.stages.iter().filter(|stage| stage.door.direction() == direction).map(narrow);
        Self { roles: Vec::new(), series: self.series.clone(), stages: stages.collect(), ..*self }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stage {
    pub door: Door,
    pub mode: Mode,
    pub rules: Rules,
    pub malformed: SeriesId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Door {
    Ingress,
    /// What has passed ingress, as one of the node's own sockets is about to get it.
    Sockets,
    Egress,
}

impl Door {
    pub fn direction(self) -> Direction {
        if self == Self::Egress { Direction::Egress } else { Direction::Ingress }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Role {
    pub name: String,
    /// Whether this node has it.
    pub held: bool,
    /// How many Nodes have it.
    pub members: usize,
}

/// The decision of one stage: the first clause that matches, or else the service's fallback.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rules {
    pub clauses: Vec<Clause>,
    /// Outcomes that depend on the service alone. Together they hold every service once.
    pub fallbacks: Vec<(Spans<Service>, SeriesId)>,
    /// The outcome of what no rule is about. It is the last fallback, unless rules leave nothing to it.
    pub otherwise: SeriesId,
    /// The address groups that clauses refer to, each held once.
    pub groups: Vec<AddressGroup>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AddressGroup {
    /// As they are on the node now.
    pub addresses: Arc<Spans<IpAddr>>,
    /// Set if the group depends on which addresses the node holds.
    pub only: Option<Delivery>,
}

/// Whom a packet that arrives is addressed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Delivery {
    /// The node itself, though NAT may then send it on.
    Local,
    /// Something beyond the node.
    Transit,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Clause {
    pub from: Addresses,
    pub to: Addresses,
    pub services: Spans<Service>,
    pub series: SeriesId,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Addresses {
    Any,
    /// Indices into [`Rules::groups`].
    In(Vec<usize>),
}

/// Indices into [`Rules::clauses`].
pub type ClauseSet = FixedBitSet;

impl Rules {
    fn judge(&self, from: Option<IpAddr>, to: Option<IpAddr>, service: Service) -> SeriesId {
        let clause = self.clauses.iter().find(|clause| {
            clause.services.contains(service) && self.holds(&clause.from, from) && self.holds(&clause.to, to)
        });
        clause.map_or_else(|| self.fallback(service), |clause| clause.series)
    }

    /// Only the node's own address may be unknown.
    pub(crate) fn holds(&self, addresses: &Addresses, address: Option<IpAddr>) -> bool {
        let group_holds = |group: &AddressGroup| match address {
            Some(address) => group.addresses.contains(address),
            None => group.only == Some(Delivery::Local),
        };
        match addresses {
            Addresses::Any => true,
            Addresses::In(groups) => groups.iter().any(|&group| group_holds(&self.groups[group])),
        }
    }

    /// What `clause` asks of the destination of a packet whose `delivery` is known.
    pub(crate) fn destinations(&self, clause: &Clause, delivery: Delivery) -> Addresses {
        let Addresses::In(groups) = &clause.to else { return Addresses::Any };
        let may_hold = |&group: &usize| self.groups[group].only.is_none_or(|only| only == delivery);
        let groups: Vec<_> = groups.iter().copied().filter(may_hold).collect();
        let is_local = |&group: &usize| self.groups[group].only == Some(Delivery::Local);
        if groups.iter().any(is_local) { Addresses::Any } else { Addresses::In(groups) }
    }

    /// The node's own addresses, if some clause is for those.
    pub fn local_addresses(&self) -> Option<&Spans<IpAddr>> {
        self.groups.iter().find(|group| group.only == Some(Delivery::Local)).map(|group| &*group.addresses)
    }

    /// The groups on the `side` of each clause that has one.
    pub(crate) fn groups_of(
        &self,
        side: impl Fn(&Clause) -> Option<&Addresses>,
    ) -> impl Iterator<Item = &Spans<IpAddr>> {
        let groups = self.clauses.iter().filter_map(side).flat_map(|addresses| match addresses {
            Addresses::Any => &[][..],
            Addresses::In(groups) => groups,
        });
        groups.map(|&group| &*self.groups[group].addresses)
    }

    fn fallback(&self, service: Service) -> SeriesId {
        let fallback = self.fallbacks.iter().find(|(services, _)| services.contains(service));
        fallback.map_or(self.otherwise, |&(_, series)| series)
    }

    /// Every outcome that it can give, some more than once.
    pub fn outcomes(&self) -> impl Iterator<Item = SeriesId> {
        let fallbacks = self.fallbacks.iter().map(|&(_, series)| series);
        self.clauses.iter().map(|clause| clause.series).chain(fallbacks).chain([self.otherwise])
    }

    /// Classes addresses by which of `clauses` hold them on one `side`.
    pub fn classify_addresses(
        &self,
        clauses: impl IntoIterator<Item = usize>,
        side: fn(&Clause) -> &Addresses,
    ) -> Partition<IpAddr, ClauseSet> {
        let mut everywhere = self.no_clauses();
        let mut by_group = BTreeMap::new();
        for clause in clauses {
            match side(&self.clauses[clause]) {
                Addresses::Any => everywhere.insert(clause),
                Addresses::In(groups) => groups.iter().for_each(|&group| {
                    by_group.entry(group).or_insert_with(|| self.no_clauses()).insert(clause);
                }),
            }
        }
        let layers = Partition::of_layers(by_group.keys().map(|&group| &*self.groups[group].addresses));
        let users: Vec<_> = by_group.into_values().collect();
        layers.map(|groups| {
            let mut clauses = everywhere.clone();
            groups.ones().for_each(|group| clauses.union_with(&users[group]));
            clauses
        })
    }

    /// Classes services by the clauses that hold them, and their fallback.
    pub fn classify_services(&self) -> Partition<Service, (ClauseSet, SeriesId)> {
        let clauses = self.clauses.iter().map(|clause| &clause.services);
        let layers: Vec<_> = clauses.chain(self.fallbacks.iter().map(|(services, _)| services)).collect();
        Partition::of_layers(layers.into_iter()).map(|layers| {
            let mut clauses = self.no_clauses();
            clauses.extend(layers.ones().filter(|&layer| layer < self.clauses.len()));
            let fallback = layers.maximum().and_then(|last| last.checked_sub(self.clauses.len()));
            (clauses, fallback.map_or(self.otherwise, |fallback| self.fallbacks[fallback].1))
        })
    }

    fn no_clauses(&self) -> ClauseSet {
        ClauseSet::with_capacity(self.clauses.len())
    }
}
