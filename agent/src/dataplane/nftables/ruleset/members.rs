//! The sets that hold the addresses of the workloads' pods.
//!
//! Each class of members has a set, and rules of its own that test no source. So a pod that comes or goes changes
//! only the keys of a set, for which the kernel need not check the table again.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;

use rolewall_policy::plan::{MemberClass, Plan};

use super::builder::{Ruleset, bytes};
use crate::dataplane::nftables::expressions::{
    Element, FAMILIES, Family, Key, Name, NftRule, Set, SetKind, Value, bits, rule,
};

/// A new generation keeps the classes that have lost their members, unless there were more classes than this.
const MAX_KEPT_CLASSES: usize = 64;

/// The keys in each of some sets.
pub type Keys = BTreeMap<Name, BTreeSet<Key>>;

#[derive(Clone, Default)]
pub struct MemberSets {
    /// The part of the sets' names that tells this generation from others.
    generation: u64,
    classes: BTreeMap<MemberClass, Vec<IpAddr>>,
}

impl MemberSets {
    /// `earlier` are the sets of a plan that differs only in its members. The sets are named by what `hasher` makes of
    /// their first keys. Keys change in place, so a hasher must not be used again once its sets are in force.
    pub fn new(plan: &Plan, earlier: Option<&Self>, hasher: &RandomState) -> Self {
        let earlier = earlier.filter(|earlier| earlier.classes.len() <= MAX_KEPT_CLASSES);
        let mut classes = earlier.map(Self::empty_classes).unwrap_or_default();
        classes.extend(plan.member_classes());
        Self { generation: hasher.hash_one(&classes), classes }
    }

    /// The same sets with the members of `plan`, unless that needs a new class. Nor may an address change its class,
    /// as a packet could then miss it in both.
    pub fn with_members_of(&self, plan: &Plan) -> Option<Self> {
        let mut classes = self.empty_classes();
        classes.extend(plan.member_classes());
        let (changed, before) = (Self { classes, ..*self }, BTreeMap::from_iter(self.members()));
        let stays = |(address, class)| before.get(&address).is_none_or(|&earlier| earlier == class);
        (changed.classes.len() == self.classes.len() && changed.members().all(stays)).then_some(changed)
    }

    fn empty_classes(&self) -> BTreeMap<MemberClass, Vec<IpAddr>> {
        self.classes.keys().map(|class| (class.clone(), Vec::new())).collect()
    }

    /// Each address, with the number of its class.
    fn members(&self) -> impl Iterator<Item = (IpAddr, usize)> {
        let classes = self.classes.values().enumerate();
        classes.flat_map(|(class, addresses)| addresses.iter().map(move |&address| (address, class)))
    }

    /// The name of a class's set or, for `None`, of the set of all members.
    fn name(&self, family: &Family, class: Option<usize>) -> Name {
        let suffix = class.map(|class| format!("_{class}")).unwrap_or_default();
        format!("members{}_{:016x}{suffix}", family.version, self.generation).into()
    }

    fn sets(&self) -> impl Iterator<Item = (Name, &'static Family, BTreeSet<Key>)> {
        let all =
            (!self.classes.is_empty()).then(|| (None, self.members().map(|(address, _)| address).collect()));
        let sets = (0..).map(Some).zip(self.classes.values().cloned()).chain(all);
        sets.flat_map(move |(class, addresses)| {
            FAMILIES.map(|family| {
                let of_family =
                    addresses.iter().filter(|address| address.is_ipv4() == family.addresses.first.is_ipv4());
                let keys = of_family.map(|&address| bytes(family.source, bits(address)));
                (self.name(family, class), family, keys.collect())
            })
        })
    }

    pub fn keys(&self) -> Keys {
        self.sets().map(|(name, _, keys)| (name, keys)).collect()
    }

    pub fn declare(&self, ruleset: &mut Ruleset) {
        for (name, family, keys) in self.sets() {
            let elements = keys.into_iter().map(|key| Element { key, value: Value::None }).collect();
            ruleset.named_set(name, Set { key: vec![family.source], kind: SetKind::Variable, elements });
        }
    }

    /// Returns a test for each family that the source is in a class or, for `None`, in any.
    pub fn is_member(&self, class: Option<usize>) -> [NftRule; 2] {
        FAMILIES.map(|family| rule().family(family).is_in(&[family.source], &self.name(family, class)))
    }

    /// Returns the test that the source of a packet of this `family` is no member.
    pub fn is_no_member(&self, family: &Family) -> NftRule {
        match self.classes.is_empty() {
            true => rule(),
            false => rule().is_not_in(&[family.source], &self.name(family, None)),
        }
    }

    /// Returns each class with its number, and the test whether a group of the stage at `position` holds it.
    pub fn classes_at(
        &self,
        position: usize,
    ) -> impl Iterator<Item = (usize, impl Fn(usize) -> bool + Copy)> {
        self.classes.keys().map(move |class| move |group| class.contains(&(position, group))).enumerate()
    }
}
