//! Ports, roles, links and peers as sets in one space, whatever Nodes the cluster has today.

use std::collections::HashMap;
use std::net::IpAddr;
use std::rc::Rc;

use rolewall_policy::net::{ALL_IPV4, ALL_IPV6, Key, ProtoPort, Range, RangeSet};
use rolewall_policy::plan::LinkClasses;
use rolewall_policy::resolve::{Definitions, Peer, Rule, View};

pub type Set = Rc<RangeSet<Symbol>>;

/// A kind of thing, and which one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Symbol(u8, u128);

const PORT: u8 = 1;
const IPV4: u8 = 2;
const IPV6: u8 = 3;
/// The nodes of a role, by the role's index. In a peer, it stands for those outside the role's `cidrs`.
const ROLE: u8 = 4;
/// All pods, or from 1 on a workload's, by its index.
const PODS: u8 = 5;
/// The addresses that an empty network will be filled with, by the network's index.
const BLANK: u8 = 6;
const LOCAL: u8 = 7;
/// The links of a class, by its index.
const LINK: u8 = 8;

impl Key for Symbol {
    const MIN: Self = Self(0, 0);
    const MAX: Self = Self(u8::MAX, u128::MAX);

    fn next(self) -> Option<Self> {
        let Self(kind, value) = self;
        value.checked_add(1).map(|value| Self(kind, value)).or_else(|| Some(Self(kind.checked_add(1)?, 0)))
    }

    fn previous(self) -> Option<Self> {
        let Self(kind, value) = self;
        let before = value.checked_sub(1).map(|value| Self(kind, value));
        before.or_else(|| Some(Self(kind.checked_sub(1)?, u128::MAX)))
    }
}

impl Symbol {
    pub fn role(index: usize) -> Self {
        Self(ROLE, index as u128)
    }

    fn address(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self(IPV4, address.to_bits().into()),
            IpAddr::V6(address) => Self(IPV6, address.to_bits()),
        }
    }
}

pub fn set(ranges: impl IntoIterator<Item = Range<Symbol>>) -> Set {
    Rc::new(ranges.into_iter().collect())
}

pub fn ports(ranges: impl IntoIterator<Item = Range<ProtoPort>>) -> Set {
    let symbol = |proto_port: ProtoPort| Symbol(PORT, proto_port.to_bits().into());
    set(ranges.into_iter().map(|range| Range { first: symbol(range.first), last: symbol(range.last) }))
}

/// All of IPv4, and all of IPv6.
pub fn families() -> [Range<Symbol>; 2] {
    [ALL_IPV4, ALL_IPV6].map(addresses)
}

fn addresses(range: Range<IpAddr>) -> Range<Symbol> {
    Range { first: Symbol::address(range.first), last: Symbol::address(range.last) }
}

pub fn fixed_addresses(ranges: &RangeSet<IpAddr>) -> impl Iterator<Item = Range<Symbol>> {
    [ALL_IPV4, ALL_IPV6].into_iter().flat_map(|family| ranges.within(family)).map(addresses)
}

/// Whether `set` is only addresses that the policies spell out, and none that come of Nodes or pods.
pub fn is_fixed(set: &RangeSet<Symbol>) -> bool {
    set.iter().all(|range| range.first.0 == range.last.0 && [IPV4, IPV6].contains(&range.first.0))
}

/// Works out each peer's set once, so that rules share a long list and do not copy it.
pub struct PeerSets<'a> {
    definitions: &'a Definitions,
    known: HashMap<(Peer, bool), Set>,
    links: LinkClasses,
    every_link: Set,
}

impl<'a> PeerSets<'a> {
    pub fn new(view: &'a View) -> Self {
        let (links, every_link) = (LinkClasses::of_rules(&view.rules), set([Range::ALL]));
        Self { definitions: &view.definitions, known: HashMap::new(), links, every_link }
    }

    pub fn links(&self, rule: &Rule) -> Set {
        let Some(globs) = rule.interfaces.as_deref() else { return self.every_link.clone() };
        set(self.links.set(Some(globs)).ones().map(|class| Range::one(Symbol(LINK, class as u128))))
    }

    pub fn set(&mut self, peer: Peer, is_destination: bool) -> Set {
        let Definitions { roles, networks, pods, .. } = self.definitions;
        let list = |addresses: &RangeSet<IpAddr>, if_empty| match addresses {
            _ if addresses.is_empty() => set([Range::one(if_empty)]),
            _ if addresses.covers(Range::ALL) => set([Range::ALL]),
            _ => set(fixed_addresses(addresses)),
        };
        let work_out = || match (peer, pods) {
            (Peer::Any, _) => set([Range::ALL]),
            (Peer::Local, _) => set([Range::one(Symbol(LOCAL, 0))]),
            (Peer::Nodes, _) => {
                let every_role = Range { first: Symbol(ROLE, 0), last: Symbol(ROLE, u128::MAX) };
                set(roles.iter().flat_map(|role| fixed_addresses(&role.cidrs)).chain([every_role]))
            }
            // As a destination, `pods` leaves out the node's own addresses, and so is no fixed list.
            (Peer::Pods, Some(pods)) if !is_destination => list(&pods.addresses, Symbol(PODS, 0)),
            (Peer::Pods, _) => set([Range { first: Symbol(PODS, 0), last: Symbol(PODS, u128::MAX) }]),
            (Peer::Workload(workload), _) => set([Range::one(Symbol(PODS, 1 + workload as u128))]),
            (Peer::Role(role), _) if roles[role].selector.is_none() => {
                list(&roles[role].cidrs, Symbol::role(role))
            }
            (Peer::Role(role), _) => {
                set(fixed_addresses(&roles[role].cidrs).chain([Range::one(Symbol::role(role))]))
            }
            (Peer::Network(network), _) => list(&networks[network].addresses, Symbol(BLANK, network as u128)),
        };
        self.known.entry((peer, is_destination)).or_insert_with(work_out).clone()
    }
}
