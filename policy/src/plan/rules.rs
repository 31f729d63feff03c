//! One stage's decision, as an ordered list of clauses.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::sync::Arc;

use fixedbitset::FixedBitSet;

use super::outcome::OutcomeId;
use crate::net::{LinkGlobs, Partition, ProtoPort, RangeSet, Rate};

/// The decision of one stage: the first clause that matches, or else the port's fallback.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rules {
    pub clauses: Vec<Clause>,
    /// Outcomes that depend on the protocol and port alone. Together they hold every `ProtoPort` once.
    pub fallbacks: Vec<(RangeSet<ProtoPort>, OutcomeId)>,
    /// The outcome of what no rule is about. It is the last fallback, unless rules leave nothing to it.
    pub otherwise: OutcomeId,
    /// The address groups that clauses refer to, each held once.
    pub groups: Vec<AddressGroup>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AddressGroup {
    /// The group's addresses, as they are on the node now.
    pub addresses: Arc<RangeSet<IpAddr>>,
    /// The only delivery that the group matches, if it depends on which addresses the node holds.
    pub only: Option<Delivery>,
    /// Which pods the group stands for, if it is a workload's.
    pub members: Option<Members>,
}

impl AddressGroup {
    pub fn of(addresses: impl Into<Arc<RangeSet<IpAddr>>>) -> Self {
        Self { addresses: addresses.into(), only: None, members: None }
    }
}

/// The pods of a workload whose addresses lie `within` a set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Members {
    pub workload: usize,
    pub within: Arc<RangeSet<IpAddr>>,
}

/// `within` can be large, and reaches the kernel only through the group's addresses. So it is not hashed.
impl Hash for Members {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.workload.hash(state);
    }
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
    pub ports: RangeSet<ProtoPort>,
    /// `None` is every link.
    pub links: Option<Arc<LinkGlobs>>,
    pub outcome: OutcomeId,
    pub limit: Option<Limit>,
}

impl Clause {
    pub fn new(from: Addresses, to: Addresses, ports: RangeSet<ProtoPort>, outcome: OutcomeId) -> Self {
        Self { from, to, ports, links: None, outcome, limit: None }
    }

    /// A link of `None` is one that no glob matches.
    pub fn applies_on(&self, link: Option<&str>) -> bool {
        self.links.as_ref().is_none_or(|globs| link.is_some_and(|name| globs.matches(name)))
    }
}

/// A rate of new flows from each source, past which a clause has another outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limit {
    pub rate: Rate,
    pub excess: OutcomeId,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Addresses {
    Any,
    /// Indices into [`Rules::groups`].
    In(Vec<usize>),
    /// What is in the first and in none of the groups. The difference is not worked out, as many rules may each
    /// leave a little out of one long list.
    Except(Box<Addresses>, Vec<usize>),
}

impl Addresses {
    pub const NONE: Self = Self::In(Vec::new());

    pub fn of(mut ids: Vec<usize>) -> Self {
        ids.sort_unstable();
        ids.dedup();
        Self::In(ids)
    }

    /// The groups that are included, or `None` for any address, and the groups that are left out of them.
    pub fn parts(&self) -> (Option<&[usize]>, &[usize]) {
        match self {
            Self::Any => (None, &[]),
            Self::In(ids) => (Some(ids), &[]),
            Self::Except(included, excepted) => (included.parts().0, excepted),
        }
    }

    /// The opposite of [`Self::parts`].
    pub fn of_parts(included: Option<Vec<usize>>, excepted: Vec<usize>) -> Self {
        let included = included.map_or(Self::Any, Self::of);
        if excepted.is_empty() || included == Self::NONE {
            included
        } else {
            Self::Except(included.into(), excepted)
        }
    }

    /// The groups that are included, which for `Any` are none.
    pub fn ids(&self) -> &[usize] {
        self.parts().0.unwrap_or_default()
    }

    /// The groups that are included or left out.
    pub fn all_ids(&self) -> impl Iterator<Item = usize> {
        self.ids().iter().chain(self.parts().1).copied()
    }

    /// Whether these hold an address that is in just those groups that `group_holds` accepts.
    pub fn holds(&self, group_holds: impl Fn(usize) -> bool) -> bool {
        let any_holds = |groups: &[usize]| groups.iter().any(|&group| group_holds(group));
        let (included, excepted) = self.parts();
        included.is_none_or(any_holds) && !any_holds(excepted)
    }

    /// All that either includes, less what both leave out.
    pub fn union(&self, other: &Self) -> Self {
        let ((ones, left_out), (others, also_left_out)) = (self.parts(), other.parts());
        let excepted = left_out.iter().copied().filter(|id| also_left_out.contains(id)).collect();
        Self::of_parts(ones.zip(others).map(|(ones, others)| [ones, others].concat()), excepted)
    }
}

/// Indices into [`Rules::clauses`].
pub type ClauseSet = FixedBitSet;

impl Rules {
    pub fn first_match(
        &self,
        [from, to]: [Option<IpAddr>; 2],
        proto_port: ProtoPort,
        link: Option<&str>,
    ) -> Option<&Clause> {
        self.clauses.iter().find(|clause| {
            clause.ports.contains(proto_port)
                && clause.applies_on(link)
                && self.holds(&clause.from, from)
                && self.holds(&clause.to, to)
        })
    }

    pub fn depend_on_links(&self) -> bool {
        self.clauses.iter().any(|clause| clause.links.is_some())
    }

    /// Whether `addresses` hold `address`.
    /// `None` is the node's own address, the only one that may be unknown.
    pub fn holds(&self, addresses: &Addresses, address: Option<IpAddr>) -> bool {
        let group_holds = |group: &AddressGroup| match address {
            Some(address) => group.addresses.contains(address),
            None => group.only == Some(Delivery::Local),
        };
        addresses.holds(|group| group_holds(&self.groups[group]))
    }

    /// What `clause` asks of the destination of a packet whose `delivery` is known.
    pub fn destinations(&self, clause: &Clause, delivery: Delivery) -> Addresses {
        let (Some(groups), excepted) = clause.to.parts() else { return clause.to.clone() };
        let may_hold = |&group: &usize| self.groups[group].only.is_none_or(|only| only == delivery);
        let groups: Vec<_> = groups.iter().copied().filter(may_hold).collect();
        let is_local = |&group: &usize| self.groups[group].only == Some(Delivery::Local);
        Addresses::of_parts((!groups.iter().any(is_local)).then_some(groups), excepted.into())
    }

    /// The node's own addresses, if some clause is for those.
    pub fn local_addresses(&self) -> Option<&RangeSet<IpAddr>> {
        self.groups.iter().find(|group| group.only == Some(Delivery::Local)).map(|group| &*group.addresses)
    }

    /// The groups that are included or left out on the `side` of each clause that has one.
    pub fn groups_of(
        &self,
        side: impl Fn(&Clause) -> Option<&Addresses>,
    ) -> impl Iterator<Item = &RangeSet<IpAddr>> {
        let groups = self.clauses.iter().filter_map(side).flat_map(Addresses::all_ids);
        groups.map(|group| &*self.groups[group].addresses)
    }

    pub fn fallback(&self, proto_port: ProtoPort) -> OutcomeId {
        let fallback = self.fallbacks.iter().find(|(ports, _)| ports.contains(proto_port));
        fallback.map_or(self.otherwise, |&(_, outcome)| outcome)
    }

    /// Every outcome that these rules can give, some more than once.
    pub fn outcomes(&self) -> impl Iterator<Item = OutcomeId> {
        let fallbacks = self.fallbacks.iter().map(|&(_, outcome)| outcome);
        let excesses = self.clauses.iter().filter_map(|clause| Some(clause.limit?.excess));
        self.clauses
            .iter()
            .map(|clause| clause.outcome)
            .chain(excesses)
            .chain(fallbacks)
            .chain([self.otherwise])
    }

    /// Classes addresses by which of `clauses` hold them on one `side`.
    pub fn classify_addresses(
        &self,
        clauses: impl IntoIterator<Item = usize>,
        side: fn(&Clause) -> &Addresses,
    ) -> Partition<IpAddr, ClauseSet> {
        let mut everywhere = self.no_clauses();
        // Each group has the clauses that include it, and those that leave it out.
        let mut by_group = BTreeMap::<usize, [ClauseSet; 2]>::new();
        for clause in clauses {
            let (included, excepted) = side(&self.clauses[clause]).parts();
            everywhere.set(clause, included.is_none());
            for (part, groups) in [included.unwrap_or_default(), excepted].into_iter().enumerate() {
                groups
                    .iter()
                    .for_each(|&group| by_group.entry(group).or_default()[part].grow_and_insert(clause));
            }
        }
        let layers = Partition::of_layers(by_group.keys().map(|&group| &*self.groups[group].addresses));
        let (including, excepting): (Vec<_>, Vec<_>) = by_group.into_values().map(Into::into).unzip();
        layers.map(|groups| {
            let mut clauses = everywhere.clone();
            groups.ones().for_each(|group| clauses.union_with(&including[group]));
            groups.ones().for_each(|group| clauses.difference_with(&excepting[group]));
            clauses
        })
    }

    /// Classes ports by the clauses that hold them, and by their fallback.
    pub fn classify_ports(&self) -> Partition<ProtoPort, (ClauseSet, OutcomeId)> {
        let clauses = self.clauses.iter().map(|clause| &clause.ports);
        let layers: Vec<_> = clauses.chain(self.fallbacks.iter().map(|(ports, _)| ports)).collect();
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
