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

pub struct Matcher<'m, 'a> {
    pub membership: &'m Membership<'a>,
    /// The node's own addresses.
    local: RangeSet<IpAddr>,
    /// A cache of whether two names share an address, which is slow to find out for large ones.
    overlaps: RefCell<HashMap<(PeerGroup, Peer), bool>>,
}

impl<'m, 'a> Matcher<'m, 'a> {
    pub fn new(membership: &'m Membership<'a>, node: &Identity) -> Self {
        Self { membership, local: node.local_addresses(), overlaps: RefCell::default() }
    }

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
        rule.from.iter().any(|&peer| self.holds(PeerGroup::of(peer, rule.action), source))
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
        let mut peers = rule.to.iter().filter(|&&peer| Some(peer) != left_out);
        peers.any(|&peer| self.holds(PeerGroup::of(peer, rule.action), destination))
    }

    fn holds(&self, group: PeerGroup, endpoint: Endpoint) -> bool {
        let addresses = self.membership.addresses(group);
        match endpoint {
            Endpoint::Address(address) => addresses.contains(address),
            Endpoint::Own => addresses.covers(Range::ALL),
            Endpoint::AllOf(name) => name == group.peer() || addresses.covers(Range::ALL),
            Endpoint::OneOf(name) => *self.overlaps.borrow_mut().entry((group, name)).or_insert_with(|| {
                let named = self.membership.addresses(PeerGroup::Peer(name));
                named.iter().any(|range| addresses.within(range).next().is_some())
            }),
        }
    }
}
