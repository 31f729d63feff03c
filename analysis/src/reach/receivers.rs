//! The nodes that a diff is about, in groups that get the same plans.

use std::net::IpAddr;

use indexmap::{IndexMap, IndexSet};
use rolewall_policy::cluster::{Identity, Node, group_by_roles};
use rolewall_policy::net::{ALL_IPV4, Range, RangeSet};

use super::addresses::cidrs;
use super::atoms::{Atoms, Set, complement};
use super::row::EVERY_NODE;
use super::side::{Side, tagged};
use super::vocabulary::{NamedSet, Vocabulary, Word};

pub struct Receivers {
    /// The groups, keyed by the roles that their members hold, among the roles of all sides.
    groups: IndexMap<Set, Members>,
}

struct Members {
    /// The identity of one member, which stands for the whole group.
    identity: Identity,
    all: Vec<Member>,
}

#[derive(Clone)]
enum Member {
    Named(String),
    MadeUp(String),
    /// Machines with no Node, given by their ranges of addresses.
    Machines(Vec<Range<IpAddr>>),
}

impl Receivers {
    pub fn new(sides: &[Side<'_>], nodes: &[Node], are_made_up: bool) -> Self {
        let roles: Vec<_> = sides.iter().flat_map(Side::roles).map(|(role, _)| role).collect();
        let of_node = if are_made_up { Member::MadeUp } else { Member::Named };
        let mut all: Vec<_> = nodes.iter().map(|node| (node.into(), of_node(node.name.clone()))).collect();
        for places in places_in_roles(sides) {
            let identity = Identity { addresses: vec![places[0].first], ..Identity::default() };
            all.push((identity, Member::Machines(places)));
        }
        let only_by_flag = roles.iter().filter(|role| role.selector.is_none() && role.cidrs.is_empty());
        for name in only_by_flag.map(|role| &role.name).collect::<IndexSet<_>>() {
            let identity = Identity { roles: vec![name.clone()], ..Identity::default() };
            all.push((identity, Member::Named(format!("--role {name}"))));
        }
        if are_made_up || nodes.is_empty() {
            all.push((Identity::default(), Member::Named("machines with no role".into())));
        }

        let (identities, members): (Vec<_>, Vec<_>) = all.into_iter().unzip();
        let of_positions = |alike: Vec<usize>| Members {
            identity: identities[alike[0]].clone(),
            all: alike.into_iter().map(|position| members[position].clone()).collect(),
        };
        let groups = group_by_roles(&roles, &identities).into_iter();
        Self { groups: groups.map(|(held, alike)| (held, of_positions(alike))).collect() }
    }

    /// One identity for each group. Their positions are the atoms of the vocabulary.
    pub fn identities(&self) -> impl Iterator<Item = &Identity> {
        self.groups.values().map(|members| &members.identity)
    }

    pub fn none(&self) -> Set {
        Set::with_capacity(self.groups.len())
    }

    pub fn vocabulary(&self, sides: &[Side<'_>]) -> Vocabulary<'_> {
        let roles = sides.iter().flat_map(Side::roles).enumerate().map(|(index, (role, tag))| {
            let mut holders = self.none();
            self.groups.keys().enumerate().for_each(|(group, held)| holders.set(group, held[index]));
            (role.name.as_str(), tag, holders)
        });
        let names = [NamedSet::new(EVERY_NODE, complement(&self.none()))].into_iter().chain(tagged(roles));
        Vocabulary::new(names.collect(), |set, _| {
            let (mut named, mut made_up, mut machines) = (Vec::new(), Vec::new(), Vec::new());
            for member in set.ones().flat_map(|group| &self.groups[group].all) {
                match member {
                    Member::Named(name) => named.push(Word::plain(name.clone())),
                    Member::MadeUp(name) => made_up.push(Word::example(name.clone())),
                    Member::Machines(places) => machines.extend_from_slice(places),
                }
            }
            let machines = RangeSet::from_iter(machines);
            let machines =
                machines.iter().flat_map(cidrs).map(|cidr| Word::plain(format!("machines in {cidr}")));
            Some(named.into_iter().chain(made_up).chain(machines).collect())
        })
    }
}

/// The addresses at which a machine with no Node has a role, in parts that no rule or name tells apart.
fn places_in_roles(sides: &[Side<'_>]) -> impl Iterator<Item = Vec<Range<IpAddr>>> {
    let cidrs = || sides.iter().flat_map(Side::roles).map(|(role, _)| &role.cidrs);
    let groups = sides.iter().flat_map(|side| &side.groups).map(|peers| &*peers.addresses);
    let ipv4 = [ALL_IPV4].into_iter().collect();
    let atoms = Atoms::new(cidrs().chain(groups).chain([&ipv4]).collect::<IndexSet<_>>().into_iter());
    let in_roles = atoms.set(cidrs().flat_map(RangeSet::iter));
    let mut parts = IndexMap::<_, Vec<_>>::new();
    for &(run, atom) in atoms.runs().iter().filter(|&&(_, atom)| in_roles[atom]) {
        parts.entry(atom).or_default().push(run);
    }
    parts.into_values()
}
