//! A part of our table that is installed in one transaction.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;
use std::sync::LazyLock;

use rolewall_policy::Spans;
use xxhash_rust::xxh3::Xxh3;

use super::syntax::{
    Chain, Element, FAMILIES, Family, Field, Key, Name, Rule, Set, SetKind, Value, bits, key, rule,
};

/// A range of a field's values, both ends included.
pub type Range = (u128, u128);

/// Chains and sets, each by the digest of its contents.
pub type Parts = HashMap<u128, Name>;

#[derive(Default)]
pub struct Section {
    /// Starts the names that are new in each generation, so that one can be built beside another.
    prefix: String,
    pub chains: Vec<Chain>,
    /// Those that are not in the kernel yet.
    pub sets: Vec<(Name, Set)>,
    /// The chains and sets that it has named. One that is asked for twice is made once.
    parts: Parts,
    /// Those of the generation in force. They never change, so this one can share them.
    reusable: Parts,
    /// Sets that the kernel fills, and that outlive every generation.
    pub lasting_sets: Vec<(Name, Set)>,
    /// Counters that its rules refer to, and chains of a later section that they do.
    pub counters: HashSet<Name>,
    pub awaited_chains: HashSet<Name>,
}

impl Section {
    pub fn new(generation: u64) -> Self {
        Self { prefix: format!("g{generation}_"), ..Self::default() }
    }

    pub fn reusing(self, reusable: Parts) -> Self {
        Self { reusable, ..self }
    }

    /// The generation that a chain or a set belongs to.
    pub fn generation_of(name: &str) -> Option<u64> {
        name.strip_prefix('g')?.split_once('_')?.0.parse().ok()
    }

    pub fn names(&self) -> impl Iterator<Item = Name> {
        let lasting = self.lasting_sets.iter().map(|(name, _)| name);
        let chains = self.chains.iter().map(|chain| &chain.name);
        chains.chain(self.parts.values()).chain(lasting).chain(&self.counters).cloned()
    }

    pub fn into_parts(self) -> Parts {
        self.parts
    }

    /// One for each chain, with its name and all its rules.
    pub fn digests(&self) -> impl Iterator<Item = u128> {
        self.chains.iter().map(digest)
    }

    /// How many rules each chain has.
    pub fn lengths(&self) -> impl Iterator<Item = (Name, usize)> {
        self.chains.iter().map(|chain| (chain.name.clone(), chain.rules.len()))
    }

    /// A chain that keeps its name: installing the section replaces its rules. One that is asked for
    /// twice is made once.
    pub fn chain(&mut self, name: &str, rules: Vec<Rule>) -> Name {
        if !self.has_chain(name) {
            self.chains.push(Chain { name: name.into(), hook: None, rules });
        }
        name.into()
    }

    pub fn has_chain(&self, name: &str) -> bool {
        self.chains.iter().any(|chain| *chain.name == *name)
    }

    pub fn base_chain(&mut self, name: &str, hook: nftnl::Hook, priority: nftnl::Priority, rules: Vec<Rule>) {
        self.chains.push(Chain { name: name.into(), hook: Some((hook, priority)), rules });
    }

    pub fn new_chain(&mut self, purpose: &str, rules: Vec<Rule>) -> Name {
        let digest = digest(&(purpose, &rules));
        let is_repeat = self.parts.contains_key(&digest);
        let name = self.name(purpose, digest);
        self.chains.extend((!is_repeat).then(|| Chain { name: name.clone(), hook: None, rules }));
        name
    }

    /// The test that `fields` are one of `keys`, or `None` if nothing can pass it.
    pub fn one_of(&mut self, purpose: &str, fields: &[Field], keys: &[Vec<Vec<u8>>]) -> Option<Rule> {
        match keys {
            [] => None,
            [only] => {
                Some(fields.iter().zip(only).fold(rule(), |rule, (&field, value)| rule.is(field, value)))
            }
            _ => Some(rule().is_in(fields, &self.exact_set(purpose, fields, keys))),
        }
    }

    pub fn exact_set(&mut self, purpose: &str, fields: &[Field], keys: &[Vec<Vec<u8>>]) -> Name {
        let joined = keys.iter().map(|parts| key(&parts.iter().map(Vec::as_slice).collect::<Vec<_>>()));
        let mut elements: Vec<_> = joined.map(|key| Element { key, value: Value::None }).collect();
        elements.sort_by(|a, b| a.key.cmp(&b.key));
        elements.dedup();
        self.set(purpose, Set { key: fields.into(), kind: SetKind::Exact, elements })
    }

    /// The test that `field` lies in one of `ranges`, which are in order and not empty.
    pub fn within(&mut self, field: Field, ranges: &[Range]) -> Rule {
        let mut merged = ranges.to_vec();
        merged.dedup_by(|later, earlier| {
            let touches = earlier.1 + 1 == later.0;
            if touches {
                earlier.1 = later.1;
            }
            touches
        });
        match merged[..] {
            [(first, last)] if first == last => rule().is(field, bytes(field, first)),
            [(first, last)] => rule().between(field, bytes(field, first), bytes(field, last)),
            _ => rule().is_in(&[field], &self.ranges("set", field, merged.iter().map(|&r| (r, Value::None)))),
        }
    }

    /// The test that `addresses` hold one end of a packet, once for each family that they have.
    pub fn among(&mut self, end: fn(&Family) -> Field, addresses: &Spans<IpAddr>) -> Vec<Rule> {
        let test = |family: &Family| {
            let ranges: Vec<_> =
                addresses.within(family.addresses).map(|span| (bits(span.first), bits(span.last))).collect();
            (!ranges.is_empty()).then(|| rule().family(family).and(&self.within(end(family), &ranges)))
        };
        FAMILIES.into_iter().filter_map(test).collect()
    }

    /// A set or a map. It is a hash table if every range is a single key.
    pub fn ranges(
        &mut self,
        purpose: &str,
        field: Field,
        entries: impl Iterator<Item = (Range, Value)>,
    ) -> Name {
        let entries: Vec<_> = entries.collect();
        let is_exact = entries.iter().all(|((first, last), _)| first == last);
        let greatest = u128::MAX >> (128 - 8 * field.length);
        let mut elements = Vec::with_capacity(entries.len() * if is_exact { 1 } else { 2 });
        for ((first, last), value) in entries {
            elements.push(Element { key: bytes(field, first), value });
            if !is_exact && last != greatest {
                elements.push(Element { key: bytes(field, last + 1), value: Value::End });
            }
        }
        let kind = if is_exact { SetKind::Exact } else { SetKind::Intervals };
        self.set(purpose, Set { key: vec![field], kind, elements })
    }

    fn set(&mut self, purpose: &str, set: Set) -> Name {
        let digest = digest(&set);
        let is_new = !self.parts.contains_key(&digest) && !self.reusable.contains_key(&digest);
        let name = self.name(purpose, digest);
        self.sets.extend(is_new.then(|| (name.clone(), set)));
        name
    }

    fn name(&mut self, purpose: &str, digest: u128) -> Name {
        let number = self.parts.len();
        let new = || format!("{}{purpose}_{number}", self.prefix).into();
        self.parts
            .entry(digest)
            .or_insert_with(|| self.reusable.get(&digest).cloned().unwrap_or_else(new))
            .clone()
    }
}

/// It is keyed, because a kubelet chooses some of what goes in.
fn digest(contents: &impl Hash) -> u128 {
    static SEED: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()));
    let mut hasher = Xxh3::with_seed(*SEED);
    contents.hash(&mut hasher);
    hasher.digest128()
}

fn bytes(field: Field, value: u128) -> Key {
    Key::from_slice(&value.to_be_bytes()[16 - field.length as usize..])
}
