//! Whether a rule, as it is written, matches a packet on one node.
//!
//! A plan gives a packet's verdict, but no longer has rules that are expired, shadowed or for other roles.
//! `explain` and `suggest` ask about those here.

use std::collections::HashMap;
use std::net::IpAddr;

use super::identity::Identity;
use super::membership::{Membership, PeerGroup};
use crate::net::{Direction, Range, RangeSet};
use crate::resolve::{Peer, Rule};

/// A source or a destination to match a rule against.
#[derive(Clone, Copy)]
pub enum Endpoint {
    Address(IpAddr),
    /// The node itself, at an address that is not known.
    Own,
    /// Any one of the addresses that a name stands for.
    Named(Peer),
}

pub struct Matcher<'m, 'a> {
    pub membership: &'m mut Membership<'a>,
    /// The node's own addresses.
    local: RangeSet<IpAddr>,
    /// A cache of whether two names share an address, which is slow to find out for large ones.
    overlaps: HashMap<(PeerGroup, Peer), bool>,
}

impl<'m, 'a> Matcher<'m, 'a> {
    pub fn new(membership: &'m mut Membership<'a>, node: &Identity) -> Self {
        Self { membership, local: node.local_addresses(), overlaps: HashMap::new() }
    }

    pub fn matches_source(&mut self, rule: &Rule, source: Endpoint) -> bool {
        rule.from.iter().any(|&peer| self.holds(PeerGroup::of(peer, rule.action), source))
    }

    /// In the `to` of an ingress rule, `self` is only the node's own addresses, and `pods` is
    /// never one of them.
    pub fn matches_destination(&mut self, rule: &Rule, destination: Endpoint) -> bool {
        let left_out = match destination {
            _ if rule.direction == Direction::Egress => None,
            Endpoint::Own => Some(Peer::Pods),
            Endpoint::Address(address) if self.local.contains(address) => Some(Peer::Pods),
            Endpoint::Address(_) => Some(Peer::Local),
            Endpoint::Named(_) => None,
        };
        let mut peers = rule.to.iter().filter(|&&peer| Some(peer) != left_out);
        peers.any(|&peer| self.holds(PeerGroup::of(peer, rule.action), destination))
    }

    fn holds(&mut self, group: PeerGroup, endpoint: Endpoint) -> bool {
        let addresses = self.membership.addresses(group);
        match endpoint {
            Endpoint::Address(address) => addresses.contains(address),
            Endpoint::Own => addresses.covers(Range::ALL),
            Endpoint::Named(name) => *self.overlaps.entry((group, name)).or_insert_with(|| {
                let named = self.membership.addresses(PeerGroup::Peer(name));
                named.iter().any(|range| addresses.within(range).next().is_some())
            }),
        }
    }
}
