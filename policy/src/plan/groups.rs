//! The sets of addresses that one stage's clauses refer to, each held once.
//!
//! A workload's group has no addresses yet, so each question about it is answered for any pods that it may get.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::sync::Arc;

use super::openings::Opening;
use super::rules::{AddressGroup, Addresses, Clause, Delivery, Members};
use crate::api::Action;
use crate::cluster::{Membership, PeerGroup};
use crate::net::{Direction, IndexSet, Range, RangeSet};
use crate::resolve::Peer;

type AddressSet = Arc<RangeSet<IpAddr>>;

pub struct Groups<'a, 'n> {
    membership: &'a Membership<'n>,
    /// The node's own addresses.
    local: &'a RangeSet<IpAddr>,
    groups: IndexSet<Shared>,
    ids: HashMap<(PeerGroup, Option<Delivery>), usize>,
    /// The intersection of each two groups that it has been asked for.
    intersections: HashMap<(usize, usize), usize>,
}

/// A group of addresses. It can hold every Node, so only its size, its first range and its workload are hashed.
#[derive(PartialEq, Eq)]
struct Shared(AddressGroup);

impl Hash for Shared {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0.addresses.len(), self.0.addresses.iter().next(), &self.0.members).hash(state);
    }
}

impl<'a, 'n> Groups<'a, 'n> {
    pub fn new(membership: &'a Membership<'n>, local: &'a RangeSet<IpAddr>) -> Self {
        Self {
            membership,
            local,
            groups: IndexSet::default(),
            ids: HashMap::new(),
            intersections: HashMap::new(),
        }
    }

    pub fn of(&mut self, addresses: impl Into<AddressSet>) -> Addresses {
        let id = self.id(AddressGroup::of(addresses));
        Addresses::In(Vec::from_iter((!self.groups[id].0.addresses.is_empty()).then_some(id)))
    }

    pub fn sources(&mut self, opening: &Opening<'_>) -> Addresses {
        self.sources_among(opening, &opening.rule.from, opening.rule.excepted_sources())
    }

    /// The sources of an opening, with only `peers` as its rule's `from`, and `excepted` as its `except`.
    pub fn sources_among(&mut self, opening: &Opening<'_>, peers: &[Peer], excepted: &[Peer]) -> Addresses {
        let sources = self.of_peers(peers.iter().map(|&peer| PeerGroup::of(peer, opening.rule.action)));
        let sources = self.without_peers(&sources, excepted, opening.rule.action);
        match &opening.source_ranges {
            Some(ranges) => self.within(&sources, ranges.clone()),
            None => sources,
        }
    }

    pub fn destinations(&mut self, Opening { rule, to, .. }: &Opening<'_>) -> Addresses {
        if let Some(group) = to {
            return Addresses::In(vec![self.id(group.clone())]);
        }
        let destinations = self.union(rule.to.iter().map(|&peer| {
            let only = match peer {
                Peer::Local => Some(Delivery::Local),
                // The node's address on the pod network is still the node's.
                Peer::Pods if rule.direction == Direction::Ingress => Some(Delivery::Transit),
                _ => None,
            };
            (PeerGroup::of(peer, rule.action), only)
        }));
        self.without_peers(&destinations, rule.excepted_destinations(), rule.action)
    }

    /// Leaves out what a rule that has this `action` names in `except`.
    pub fn without_peers(&mut self, addresses: &Addresses, excepted: &[Peer], action: Action) -> Addresses {
        let excepted = self.of_peers(excepted.iter().map(|&peer| PeerGroup::excepted(peer, action)));
        self.without(addresses, &excepted)
    }

    pub fn without(&self, addresses: &Addresses, excepted: &Addresses) -> Addresses {
        let ((included, earlier), (Some(excepted), _)) = (addresses.parts(), excepted.parts()) else {
            return Addresses::NONE;
        };
        let group = |&id: &usize| &*self.groups[id].0.addresses;
        let excepted: Vec<_> =
            earlier.iter().chain(excepted).copied().filter(|&id| !self.at_most(id).is_empty()).collect();
        let is_partly_left = |range| {
            !excepted
                .iter()
                .map(group)
                .fold(RangeSet::from_iter([range]), |rest, hole| rest.without(hole))
                .is_empty()
        };
        let keeps = |&id: &usize| {
            excepted.is_empty()
                || self.groups[id].0.only.is_some()
                || self.at_most(id).iter().any(is_partly_left)
        };
        let included = included.map(|ids| ids.iter().copied().filter(keeps).collect());
        Addresses::of_parts(included, excepted)
    }

    pub fn of_peers(&mut self, groups: impl IntoIterator<Item = PeerGroup>) -> Addresses {
        self.union(groups.into_iter().map(|group| (group, None)))
    }

    pub fn nodes(&mut self) -> Addresses {
        self.of_peers([PeerGroup::of(Peer::Nodes, Action::Allow)])
    }

    /// The addresses under which other nodes may send for the pods that an opening admits. A node that the rule
    /// leaves out takes its masqueraded pods with it.
    pub fn masqueraded(&mut self, opening: &Opening<'_>) -> Addresses {
        if opening.rule.except.contains(&Peer::Pods) {
            return Addresses::NONE;
        }
        let hosts = self.hosts_of_pods(opening);
        self.without_peers(&hosts, &opening.rule.except, opening.rule.action)
    }

    /// The addresses that a receiver lets in for an opening, trusting the sender's node to keep out all but the pods
    /// that the rule names.
    pub fn left_to_senders(&mut self, opening: &Opening<'_>) -> Addresses {
        let rule = opening.rule;
        let mut members = self.possible_members(&rule.from);
        if let Some(ranges) = &opening.source_ranges {
            members = self.within(&members, ranges.clone());
        }
        let sources = self.masqueraded(opening).union(&members);
        self.without_peers(&sources, &rule.except, rule.action)
    }

    /// The addresses that other nodes' pods may have if they belong to the workloads among `peers`.
    pub fn possible_members(&mut self, peers: &[Peer]) -> Addresses {
        let members = self.of_peers(peers.iter().filter_map(|&peer| match peer {
            Peer::Workload(workload) => Some(PeerGroup::PossibleMembers(workload)),
            _ => None,
        }));
        self.without_empty(members)
    }

    fn hosts_of_pods(&mut self, opening: &Opening<'_>) -> Addresses {
        let from = &opening.rule.from;
        let may_be_pods = from.iter().filter(|peer| peer.may_hold_pods());
        let possible = |&peer: &Peer| match peer {
            Peer::Workload(workload) => PeerGroup::PossibleMembers(workload),
            _ => PeerGroup::Peer(peer),
        };
        let Some(ranges) = &opening.source_ranges else {
            let hosts = may_be_pods.filter(|_| !from.contains(&Peer::Nodes));
            let hosts = self.of_peers(hosts.map(|&peer| PeerGroup::Masqueraded(peer)));
            return self.without_empty(hosts);
        };
        let pods = may_be_pods.map(|peer| self.membership.addresses(possible(peer)).intersection(ranges));
        let hosts = self.membership.hosts_of(&pods.fold(RangeSet::default(), |all, some| all.union(&some)));
        self.of(hosts)
    }

    fn without_empty(&self, mut addresses: Addresses) -> Addresses {
        if let Addresses::In(ids) = &mut addresses {
            ids.retain(|&id| !self.at_most(id).is_empty());
        }
        addresses
    }

    fn union(&mut self, groups: impl Iterator<Item = (PeerGroup, Option<Delivery>)>) -> Addresses {
        let mut ids = Vec::new();
        for (group, only) in groups {
            let intern = || {
                let new = match (group, only) {
                    (PeerGroup::Peer(Peer::Workload(workload)), _) => of_members(workload, RangeSet::all()),
                    (_, None) => AddressGroup::of(self.membership.addresses(group)),
                    (_, Some(Delivery::Local)) => AddressGroup::of(self.local.clone()),
                    (_, Some(Delivery::Transit)) => {
                        AddressGroup::of(self.membership.addresses(group).without(self.local))
                    }
                };
                self.groups.insert_full(Shared(AddressGroup { only, ..new })).0
            };
            let id = *self.ids.entry((group, only)).or_insert_with(intern);
            if only.is_none() && self.groups[id].0.addresses.covers(Range::ALL) {
                return Addresses::Any;
            }
            ids.push(id);
        }
        Addresses::of(ids)
    }

    fn id(&mut self, group: AddressGroup) -> usize {
        self.groups.insert_full(Shared(group)).0
    }

    /// All the addresses that a group may come to hold.
    fn at_most(&self, id: usize) -> &RangeSet<IpAddr> {
        let AddressGroup { addresses, members, .. } = &self.groups[id].0;
        members.as_ref().map_or(addresses, |members| &members.within)
    }

    pub fn within(&mut self, addresses: &Addresses, limit: impl Into<AddressSet>) -> Addresses {
        let limit = self.of(limit);
        self.intersection(addresses, &limit)
    }

    /// The result goes by addresses alone, whatever their delivery. Only `one` may name workloads.
    pub fn intersection(&mut self, one: &Addresses, other: &Addresses) -> Addresses {
        let (included, excepted) =
            (self.common(one.parts().0, other.parts().0), [one.parts().1, other.parts().1].concat());
        self.without(&self.without_empty(included), &Addresses::of(excepted))
    }

    fn common(&mut self, ones: Option<&[usize]>, others: Option<&[usize]>) -> Addresses {
        let Some((ones, others)) = ones.zip(others) else {
            return Addresses::of_parts(ones.or(others).map(Vec::from), Vec::new());
        };
        let mut ids = Vec::new();
        for pair in ones.iter().flat_map(|&one| others.iter().map(move |&other| (one, other))) {
            let work_out = || {
                let (one, other) = (&self.groups[pair.0].0, &self.groups[pair.1].0.addresses);
                let common = match &one.members {
                    // The set may list every Node's `podCIDR`, so the workloads share it.
                    Some(Members { workload, within }) if within.covers(Range::ALL) => {
                        of_members(*workload, other.clone())
                    }
                    Some(Members { workload, within }) => of_members(*workload, within.intersection(other)),
                    None => AddressGroup::of(one.addresses.intersection(other)),
                };
                self.groups.insert_full(Shared(common)).0
            };
            ids.push(*self.intersections.entry(pair).or_insert_with(work_out));
        }
        Addresses::of(ids)
    }

    /// Splits destinations into those that are only for what passes through a node, and the rest.
    pub fn split_transit(&self, addresses: Addresses) -> [Addresses; 2] {
        let Addresses::In(ids) = addresses else { return [Addresses::NONE, addresses] };
        let (transit, rest) = ids.iter().partition(|&&id| self.groups[id].0.only == Some(Delivery::Transit));
        [transit, rest].map(Addresses::of)
    }

    pub fn hold_the_node(&self, addresses: &Addresses) -> bool {
        addresses
            .parts()
            .0
            .is_none_or(|ids| ids.iter().any(|&id| self.groups[id].0.only == Some(Delivery::Local)))
    }

    /// All that `addresses` name. `Any` names none.
    pub fn named_in(&self, addresses: &Addresses) -> impl Iterator<Item = Range<IpAddr>> {
        addresses.ids().iter().flat_map(|&id| self.groups[id].0.addresses.iter())
    }

    /// Returns only the groups that `clauses` use, and numbers them anew in the clauses.
    pub fn finish(self, clauses: &mut [Clause]) -> Vec<AddressGroup> {
        let mut used = IndexSet::default();
        for side in clauses.iter_mut().flat_map(|clause| [&mut clause.from, &mut clause.to]) {
            let mut renumber = |ids: &[usize]| ids.iter().map(|&id| used.insert_full(id).0).collect();
            let (included, excepted) = side.parts();
            *side = Addresses::of_parts(included.map(&mut renumber), renumber(excepted));
        }
        used.into_iter().map(|id| self.groups[id].0.clone()).collect()
    }
}

fn of_members(workload: usize, within: impl Into<AddressSet>) -> AddressGroup {
    let members = Some(Members { workload, within: within.into() });
    AddressGroup { members, ..AddressGroup::of(RangeSet::default()) }
}
