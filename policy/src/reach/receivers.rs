//! The nodes that a diff is about, in groups that get the same plans.

use std::net::IpAddr;

use indexmap::{IndexMap, IndexSet};

use super::EVERY_NODE;
use super::addresses::cidrs;
use super::atoms::{Atoms, Set, complement};
use super::side::{Side, tagged};
use super::vocabulary::{Name, Vocabulary, Word};
use crate::address::ALL_IPV4;
use crate::membership::{Group, Identity};
use crate::names::Peer;
use crate::nodes::Node;
use crate::span::{Span, Spans};

#[derive(Default)]
pub struct Receivers {
    groups: IndexMap<Kind, Members>,
}

/// All that a plan depends on.
#[derive(PartialEq, Eq, Hash)]
struct Kind {
    /// For each role of each side.
    held: Vec<bool>,
    /// Its addresses that a rule's `to: [pods]` leaves out.
    own_in_pods: Vec<IpAddr>,
}

struct Members {
    /// One of them.
    identity: Identity,
    named: Vec<String>,
    made_up: Vec<String>,
    /// Where those with no Node are.
    machines: Vec<Span<IpAddr>>,
}

impl Receivers {
    pub fn new(sides: &[Side<'_>], nodes: &[Node], are_made_up: bool) -> Self {
        let (mut receivers, roles) =
            (Self::default(), || sides.iter().flat_map(Side::roles).map(|role| role.0));
        let is_to_pods = sides.iter().flat_map(Side::rules).any(|rule| rule.to.contains(&Peer::Pods));
        let groups = sides.iter().flat_map(|side| &side.groups);
        let pods = groups.filter(|peers| is_to_pods && peers.group == Group::Peer(Peer::Pods));
        let pods: Spans<_> = pods.flat_map(|peers| peers.addresses.iter()).collect();
        let kind = |identity: &Identity| Kind {
            held: roles().map(|role| role.is_held_by(identity)).collect(),
            own_in_pods: identity.addresses.iter().copied().filter(|&own| pods.contains(own)).collect(),
        };

        for node in nodes {
            let members = receivers.group_of(node.into(), kind);
            if are_made_up { &mut members.made_up } else { &mut members.named }.push(node.name.clone());
        }
        for places in places_in_roles(sides) {
            let identity = Identity { addresses: vec![places[0].first], ..Identity::default() };
            receivers.group_of(identity, kind).machines.extend(places);
        }
        for role in roles().filter(|role| role.selector.is_none() && role.cidrs.is_empty()) {
            let identity = Identity { roles: vec![role.name.clone()], ..Identity::default() };
            receivers.group_of(identity, kind).named = vec![format!("--role {}", role.name)];
        }
        if are_made_up || nodes.is_empty() {
            receivers.group_of(Identity::default(), kind).named.push("machines with no role".into());
        }
        receivers
    }

    fn group_of(&mut self, identity: Identity, kind: impl Fn(&Identity) -> Kind) -> &mut Members {
        let (named, made_up, machines) = Default::default();
        self.groups.entry(kind(&identity)).or_insert(Members { identity, named, made_up, machines })
    }

    /// One of each group. Their positions are the atoms of the vocabulary.
    pub fn identities(&self) -> impl Iterator<Item = &Identity> {
        self.groups.values().map(|members| &members.identity)
    }

    pub fn none(&self) -> Set {
        Set::with_capacity(self.groups.len())
    }

    pub fn own_in_pods(&self) -> impl Iterator<Item = IpAddr> {
        self.groups.keys().flat_map(|kind| kind.own_in_pods.iter().copied())
    }

    pub fn vocabulary(&self, sides: &[Side<'_>]) -> Vocabulary<'_> {
        let roles = sides.iter().flat_map(Side::roles).enumerate().map(|(index, (role, tag))| {
            let mut holders = self.none();
            self.groups.keys().enumerate().for_each(|(group, kind)| holders.set(group, kind.held[index]));
            (role.name.as_str(), tag, holders)
        });
        let names = [Name::new(EVERY_NODE, complement(&self.none()))].into_iter().chain(tagged(roles));
        Vocabulary::new(names.collect(), |set, _| {
            let members = || set.ones().map(|group| &self.groups[group]);
            let named = members().flat_map(|members| &members.named).cloned().map(Word::plain);
            let made_up = members().flat_map(|members| &members.made_up).cloned().map(Word::example);
            let machines: Spans<_> = members().flat_map(|members| &members.machines).copied().collect();
            let machines =
                machines.iter().flat_map(cidrs).map(|cidr| Word::plain(format!("machines in {cidr}")));
            Some(named.chain(made_up).chain(machines).collect())
        })
    }
}

/// Where a machine with no Node has a role, in parts that no rule or name tells apart.
fn places_in_roles(sides: &[Side<'_>]) -> impl Iterator<Item = Vec<Span<IpAddr>>> {
    let cidrs = || sides.iter().flat_map(Side::roles).map(|(role, _)| &role.cidrs);
    let groups = sides.iter().flat_map(|side| &side.groups).map(|peers| &*peers.addresses);
    let ipv4 = [ALL_IPV4].into_iter().collect();
    let atoms = Atoms::new(cidrs().chain(groups).chain([&ipv4]).collect::<IndexSet<_>>().into_iter());
    let in_roles = atoms.set(cidrs().flat_map(Spans::iter));
    let mut parts = IndexMap::<_, Vec<_>>::new();
    for &(run, atom) in atoms.runs().iter().filter(|&&(_, atom)| in_roles[atom]) {
        parts.entry(atom).or_default().push(run);
    }
    parts.into_values()
}
