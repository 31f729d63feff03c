//! A plan, and its stages. Each stage is one hook's rules in one mode.

use std::collections::BTreeSet;
use std::net::IpAddr;

use jiff::Timestamp;

use super::outcome::{Series, SeriesId};
use super::rules::{Addresses, Clause, Delivery, Rules};
use crate::api::Mode;
use crate::net::{Direction, Part, Service, Sighting, Spans};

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
    pub fn narrowed(&self, direction: Direction, service: Service) -> Self {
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
