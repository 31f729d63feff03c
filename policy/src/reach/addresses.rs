//! The atoms of addresses, and their words.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use indexmap::IndexSet;
use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

use super::atoms::{Atoms, Set, complement};
use super::pairs::Block;
use super::side::{Peers, Side, tagged};
use super::vocabulary::{Name, Vocabulary, Word};
use super::witnesses::Witnesses;
use crate::address::{ALL_IPV4, ALL_IPV6};
use crate::membership::Group;
use crate::names::Peer;
use crate::span::{Span, Spans};

pub struct AddressAtoms {
    atoms: Atoms<IpAddr>,
    families: [Set; 2],
    /// The sides' groups, by identity. Holding each keeps its address from being used again.
    known: HashMap<*const Spans<IpAddr>, (Arc<Spans<IpAddr>>, Set)>,
}

impl AddressAtoms {
    /// Each address in `apart` is an atom by itself.
    pub fn new(sides: &[Side<'_>], apart: impl IntoIterator<Item = IpAddr>) -> Self {
        let groups = || sides.iter().flat_map(|side| &side.groups).map(|peers| &peers.addresses);
        let spans = apart.into_iter().map(Span::one).chain([ALL_IPV4]);
        let fixed: Vec<Spans<_>> = spans.map(|span| [span].into_iter().collect()).collect();
        let layers: IndexSet<_> = groups().map(Arc::as_ref).chain(&fixed).collect();
        let atoms = Atoms::new(layers.into_iter());
        let known = groups().map(|group| (Arc::as_ptr(group), (group.clone(), atoms.set(group.iter()))));
        Self { known: known.collect(), families: [ALL_IPV4, ALL_IPV6].map(|all| atoms.set([all])), atoms }
    }

    pub fn none(&self) -> Set {
        self.atoms.none()
    }

    pub fn any(&self) -> Set {
        complement(&self.none())
    }

    pub fn set(&self, group: &Arc<Spans<IpAddr>>) -> Set {
        self.known
            .get(&Arc::as_ptr(group))
            .map_or_else(|| self.atoms.set(group.iter()), |(_, set)| set.clone())
    }

    /// Whether a packet can have one of its pairs: both ends are of one family.
    pub fn is_possible(&self, block: &Block) -> bool {
        self.families.iter().any(|family| !family.is_disjoint(&block.from) && !family.is_disjoint(&block.to))
    }

    pub fn vocabulary(&self, sides: &[Side<'_>], witnesses: &Witnesses) -> Vocabulary<'_> {
        let groups = || sides.iter().flat_map(|side| &side.groups);
        let is_built_in = |peers: &Peers| matches!(peers.group, Group::Peer(Peer::Nodes | Peer::Pods));
        let named = |built_in| {
            let chosen = groups().filter(|peers| is_built_in(peers) == built_in);
            tagged(chosen.filter_map(|p| Some((p.name.as_deref()?, p.tag.as_str(), self.set(&p.addresses)))))
        };
        let literal = |peers: &Peers| {
            let words = || peers.addresses.iter().flat_map(cidrs).collect();
            let is_literal = peers.name.is_none() && matches!(peers.group, Group::Peer(_));
            is_literal.then(|| Name { words: words(), set: self.set(&peers.addresses) })
        };
        let mut names = vec![Name::new("any", self.any())];
        names.extend(named(false).into_iter().chain(named(true)).chain(groups().filter_map(literal)));
        names.extend(
            ["0.0.0.0/0", "::/0"].iter().zip(self.families.clone()).map(|(&n, set)| Name::new(n, set)),
        );

        // Made-up addresses are never shown: not themselves, and not as holes in what surrounds them.
        let set = |addresses: &[IpAddr]| self.atoms.set(addresses.iter().copied().map(Span::one));
        let surroundings: Set =
            witnesses.surroundings.iter().map(|&address| self.atoms.of(address)).collect();
        let examples: Vec<_> =
            witnesses.examples().map(|(text, addresses)| (text, set(&addresses))).collect();
        Vocabulary::new(names, move |set, most| {
            let (mut rest, mut words) = (set.is_disjoint(&surroundings).then(|| set.clone())?, Vec::new());
            for (text, example) in &examples {
                if example.is_subset(&rest) {
                    rest.difference_with(example);
                    words.push(Word::example(text.clone()));
                }
            }
            words.extend(self.atoms.spans(&rest).flat_map(cidrs).take(most).map(Word::plain));
            Some(words)
        })
    }
}

/// The fewest CIDRs that make up `span`. One address goes without its length.
pub fn cidrs(span: Span<IpAddr>) -> impl Iterator<Item = String> {
    let (ipv4, ipv6) = (|first, last| Ipv4Subnets::new(first, last, 0), |a, b| Ipv6Subnets::new(a, b, 0));
    let parts: [Option<IpSubnets>; 2] = match (span.first, span.last) {
        (IpAddr::V4(first), IpAddr::V4(last)) => [Some(ipv4(first, last).into()), None],
        (IpAddr::V6(first), IpAddr::V6(last)) => [None, Some(ipv6(first, last).into())],
        (IpAddr::V4(first), IpAddr::V6(last)) => {
            [Some(ipv4(first, Ipv4Addr::BROADCAST).into()), Some(ipv6(Ipv6Addr::UNSPECIFIED, last).into())]
        }
        (IpAddr::V6(_), IpAddr::V4(_)) => [None, None],
    };
    let text =
        |cidr: IpNet| if cidr == cidr.addr().into() { cidr.addr().to_string() } else { cidr.to_string() };
    parts.into_iter().flatten().flatten().map(text)
}
