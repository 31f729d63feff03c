//! A part of our table that is installed in one transaction.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use rolewall_policy::Spans;

use super::syntax::{
    Chain, Element, FAMILIES, Family, Field, Name, Rule, Set, SetKind, Value, bits, key, rule,
};

/// A range of a field's values, both ends included.
pub type Range = (u128, u128);

#[derive(Default)]
pub struct Section {
    /// Starts the names that are new in each generation, so that one can be built beside another.
    prefix: String,
    pub chains: Vec<Chain>,
    /// Each with its name. A set that is asked for twice is made once.
    pub sets: HashMap<Set, Name>,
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

    /// The generation that a chain or a set belongs to.
    pub fn generation_of(name: &str) -> Option<u64> {
        name.strip_prefix('g')?.split_once('_')?.0.parse().ok()
    }

    pub fn all_sets(&self) -> impl Iterator<Item = (&Name, &Set)> {
        let lasting = self.lasting_sets.iter().map(|(name, set)| (name, set));
        self.sets.iter().map(|(set, name)| (name, set)).chain(lasting)
    }

    pub fn names(&self) -> impl Iterator<Item = Name> {
        let sets = self.all_sets().map(|(name, _)| name);
        self.chains.iter().map(|chain| &chain.name).chain(sets).chain(&self.counters).cloned()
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
        let name = Name::from(format!("{}{purpose}_{}", self.prefix, self.chains.len()));
        self.chains.push(Chain { name: name.clone(), hook: None, rules });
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
        let mut elements = Vec::new();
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
        let number = self.sets.len();
        self.sets.entry(set).or_insert_with(|| format!("{}{purpose}_{number}", self.prefix).into()).clone()
    }
}

fn bytes(field: Field, value: u128) -> Vec<u8> {
    value.to_be_bytes()[16 - field.length as usize..].into()
}
