//! What one node enforces. Backends translate a plan; they decide nothing.

use std::collections::BTreeMap;
use std::net::IpAddr;

use fixedbitset::FixedBitSet;

use crate::partition::Partition;
use crate::service::Service;
use crate::span::Spans;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    pub roles: Vec<Role>,
    /// Every outcome that a packet can have, whether or not a clause leads to it.
    pub series: Vec<Series>,
    pub ingress: Rules,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Role {
    pub name: String,
    /// Whether this node has it.
    pub held: bool,
    /// How many Nodes have it.
    pub members: usize,
}

/// An index into [`Plan::series`].
pub type SeriesId = usize;

/// An outcome, and the counter of the packets that had it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Series {
    pub policy: String,
    pub rule: String,
    pub direction: Direction,
    /// Why the packets are dropped, or `None` if they are allowed.
    pub reason: Option<Reason>,
    /// It counts a part of its outcome's drops apart: those from nodes, on the cluster's own ports.
    pub is_from_member: bool,
}

impl Series {
    pub const NO_RULE: SeriesId = 0;
    pub const MALFORMED: SeriesId = 1;

    pub fn allows(&self) -> bool {
        self.reason.is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Ingress,
}

impl Direction {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ingress => "ingress",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    Denied,
    SourceNotAllowed,
    NoRule,
    Malformed,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Denied => "denied",
            Self::SourceNotAllowed => "source-not-allowed",
            Self::NoRule => "no-rule",
            Self::Malformed => "malformed",
        }
    }
}

/// The decision for one direction: the first clause that matches, or else the service's fallback.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rules {
    pub clauses: Vec<Clause>,
    /// Outcomes that depend on the service alone. Together they hold every service once.
    pub fallbacks: Vec<(Spans<Service>, SeriesId)>,
    /// The address groups that clauses refer to, each held once.
    pub groups: Vec<Spans<IpAddr>>,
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
    /// The outcome of a packet. An unknown destination matches only clauses that take any.
    pub fn judge(&self, from: IpAddr, to: Option<IpAddr>, service: Service) -> SeriesId {
        let holds = |addresses: &Addresses, address: Option<IpAddr>| match addresses {
            Addresses::Any => true,
            Addresses::In(groups) => {
                address.is_some_and(|a| groups.iter().any(|&g| self.groups[g].contains(a)))
            }
        };
        let clause = self.clauses.iter().find(|clause| {
            clause.services.contains(service) && holds(&clause.from, Some(from)) && holds(&clause.to, to)
        });
        let fallback = || self.fallbacks.iter().find(|(services, _)| services.contains(service));
        clause.map(|clause| clause.series).or_else(|| Some(fallback()?.1)).unwrap_or(Series::NO_RULE)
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
        let layers = Partition::of_layers(by_group.keys().map(|&group| &self.groups[group]));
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
            (clauses, fallback.map_or(Series::NO_RULE, |fallback| self.fallbacks[fallback].1))
        })
    }

    fn no_clauses(&self) -> ClauseSet {
        ClauseSet::with_capacity(self.clauses.len())
    }
}
