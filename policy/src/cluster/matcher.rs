//! Whether a rule, as it is written, matches a packet on one node.
//!
//! A plan gives a packet's verdict, but no longer has rules that are expired, shadowed or for other roles.
//! `explain` and `suggest` ask about those here.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::IpAddr;

use super::identity::Identity;
use super::membership::{Membership, PeerGroup};
use crate::net::{Direction, ProtoPort, Range, RangeSet};
use crate::resolve::{Peer, Rule};

/// A source or a destination to match a rule against.
#[derive(Clone, Copy)]
pub enum Endpoint {
    Address(IpAddr),
    /// The node itself, at an address that is not known.
    Own,
    /// Any one of the addresses that a name stands for.
    OneOf(Peer),
    /// All the addresses that a name stands for, whichever Nodes the cluster has.
    AllOf(Peer),
}

/// A group, what is left out of it, and a name that may share an address with the rest.
type Overlap = (PeerGroup, Vec<PeerGroup>, Peer);

pub struct Matcher<'m, 'a> {
    pub membership: &'m Membership<'a>,
    /// The node's own addresses.
    local: RangeSet<IpAddr>,
    /// A cache of whether two names share an address, which is slow to find out for large ones.
    overlaps: RefCell<HashMap<Overlap, bool>>,
}

impl Rule {
    /// A link of `None` is one that no glob matches.
    pub fn applies_on(&self, link: Option<&str>) -> bool {
        self.interfaces.as_ref().is_none_or(|globs| link.is_some_and(|name| globs.matches(name)))
    }
}

impl<'m, 'a> Matcher<'m, 'a> {
    pub fn new(membership: &'m Membership<'a>, node: &Identity) -> Self {
        Self { membership, local: node.local_addresses(), overlaps: RefCell::default() }
    }

    /// The link is left to [`Rule::applies_on`].
    pub fn matches(
        &self,
        rule: &Rule,
        direction: Direction,
        [from, to]: [Endpoint; 2],
        port: ProtoPort,
    ) -> bool {
        rule.direction == direction
            && rule.ports.contains(port)
            && self.matches_source(rule, from)
            && self.matches_destination(rule, to)
    }

    pub fn matches_source(&self, rule: &Rule, source: Endpoint) -> bool {
        self.any_holds(rule, rule.from.iter(), rule.excepted_sources(), source)
    }

    /// Whether the rule names the packet's `peer`, and leaves some of it out by `except`.
    pub fn excepts(&self, rule: &Rule, peer: Endpoint) -> bool {
        let (named, _) = rule.direction.peer_and_own(&rule.from, &rule.to);
        rule.except.iter().any(|&name| self.holds(PeerGroup::excepted(name, rule.action), &[], peer))
            && self.any_holds(rule, named.iter(), &[], peer)
    }

    /// In the `to` of an ingress rule, `self` is only the node's own addresses, and `pods` is
    /// never one of them.
    pub fn matches_destination(&self, rule: &Rule, destination: Endpoint) -> bool {
        let left_out = match destination {
            _ if rule.direction == Direction::Egress => None,
            Endpoint::Own => Some(Peer::Pods),
            Endpoint::Address(address) if self.local.contains(address) => Some(Peer::Pods),
            Endpoint::Address(_) | Endpoint::AllOf(_) => Some(Peer::Local),
            Endpoint::OneOf(_) => None,
        };
        let peers = rule.to.iter().filter(|&&peer| Some(peer) != left_out);
        self.any_holds(rule, peers, rule.excepted_destinations(), destination)
    }

    fn any_holds<'p>(
        &self,
        rule: &Rule,
        mut peers: impl Iterator<Item = &'p Peer>,
        excepted: &[Peer],
        endpoint: Endpoint,
    ) -> bool {
        let excepted: Vec<_> = excepted.iter().map(|&peer| PeerGroup::excepted(peer, rule.action)).collect();
        peers.any(|&peer| self.holds(PeerGroup::of(peer, rule.action), &excepted, endpoint))
    }

    fn holds(&self, group: PeerGroup, excepted: &[PeerGroup], endpoint: Endpoint) -> bool {
        let addresses = self.membership.addresses(group);
        let is_kept = || !excepted.iter().any(|&hole| self.holds(hole, &[], endpoint));
        match endpoint {
            Endpoint::Address(address) => addresses.contains(address) && is_kept(),
            Endpoint::Own => addresses.covers(Range::ALL) && is_kept(),
            Endpoint::AllOf(name) => {
                // Only networks stay apart whichever Nodes the cluster has.
                let is_apart = |&hole: &PeerGroup| {
                    matches!((name, hole.peer()), (Peer::Network(_), Peer::Network(_)))
                        && !self.holds(hole, &[], Endpoint::OneOf(name))
                };
                (name == group.peer() || addresses.covers(Range::ALL)) && excepted.iter().all(is_apart)
            }
            Endpoint::OneOf(name) => {
                *self.overlaps.borrow_mut().entry((group, excepted.into(), name)).or_insert_with(|| {
                    let shared = self.membership.addresses(PeerGroup::Peer(name)).intersection(&addresses);
                    let holes = excepted.iter().map(|&hole| self.membership.addresses(hole));
                    !holes.fold(shared, |rest, hole| rest.without(&hole)).is_empty()
                })
            }
        }
    }
}
