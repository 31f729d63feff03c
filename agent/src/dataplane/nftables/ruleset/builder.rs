//! Collecting and naming the chains, sets and counters of a part of our table that is written as a whole.

use std::collections::HashSet;
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;

use rolewall_policy::net::RangeSet;
use xxhash_rust::xxh3::Xxh3;

use crate::dataplane::nftables::expressions::{
    Chain, Element, FAMILIES, Family, Field, Key, Name, NftRule, Set, SetKind, Value, bits, key, rule,
};

/// The kernel makes a set of single ports a bitmap of 32 KiB, so sets past this many are made of ranges.
const MAX_PORT_BITMAPS: usize = 256;
const MAX_RANGES_WITHOUT_A_SET: usize = 8;

/// A range of a field's values, both ends included.
pub type Interval = (u128, u128);

/// The seed of the digests in names. It is random because a kubelet chooses some of what goes into a set.
#[derive(Clone, Copy, Default)]
pub struct Salt(u64);

impl Salt {
    const PREFIX: &str = "salt_";

    pub fn random() -> Self {
        Self(RandomState::new().hash_one(()))
    }

    /// Finds the salt that a table with these chains was built with, if they record exactly one.
    pub fn among(chains: &HashSet<Name>) -> Option<Self> {
        let mut salts = chains.iter().filter_map(|name| name.strip_prefix(Self::PREFIX)?.parse().ok());
        salts.next().filter(|_| salts.next().is_none()).map(Self)
    }

    /// Returns the name of the empty chain that records the salt in the table.
    pub fn chain_name(self) -> String {
        format!("{}{}", Self::PREFIX, self.0)
    }

    fn digest(self, contents: &impl Hash) -> u128 {
        let mut hasher = Xxh3::with_seed(self.0);
        contents.hash(&mut hasher);
        hasher.digest128()
    }
}

/// Chains, sets and counters that are installed together.
///
/// The constant sets, and the chains from [`Self::hashed_chain`], are named by a digest of what they hold. So a
/// new generation is built beside the one in force, and shares all that is the same. A release that hands the
/// kernel the same [`Set`] in another form must change [`Salt::PREFIX`].
#[derive(Default)]
pub struct Ruleset {
    salt: Salt,
    pub chains: Vec<Chain>,
    /// The constant sets that are not in the kernel yet.
    pub sets: Vec<(Name, Set)>,
    /// The names that are digests, kept so that a chain or set that is asked for twice is made once.
    parts: HashSet<Name>,
    sets_in_kernel: HashSet<Name>,
    set_count: usize,
    port_bitmaps: usize,
    /// Sets that the kernel fills. Each keeps what it holds for as long as some generation has its name.
    pub lasting_sets: Vec<(Name, Set)>,
    /// The counters that the rules refer to.
    pub counters: HashSet<Name>,
    /// The chains that the rules refer to, and that a later ruleset fills.
    pub awaited_chains: HashSet<Name>,
}

impl Ruleset {
    pub fn new(salt: Salt) -> Self {
        Self { salt, ..Self::default() }
    }

    /// Names the sets that the kernel already has, so that the ruleset does not keep their elements.
    pub fn beside(self, sets_in_kernel: HashSet<Name>) -> Self {
        Self { sets_in_kernel, ..self }
    }

    pub fn names(&self) -> impl Iterator<Item = Name> {
        let lasting = self.lasting_sets.iter().map(|(name, _)| name);
        let chains = self.chains.iter().map(|chain| &chain.name);
        chains.chain(&self.parts).chain(lasting).chain(&self.counters).cloned()
    }

    /// How many constant sets the rules use.
    pub fn set_count(&self) -> usize {
        self.set_count
    }

    /// Returns a digest for each chain, which covers its name and all its rules.
    pub fn digests(&self) -> impl Iterator<Item = u128> {
        self.chains.iter().map(|chain| self.salt.digest(chain))
    }

    /// Returns how many rules each chain has.
    pub fn lengths(&self) -> impl Iterator<Item = (Name, usize)> {
        self.chains.iter().map(|chain| (chain.name.clone(), chain.rules.len()))
    }

    /// Adds a chain with a fixed name, whose rules are replaced when the ruleset is installed. A chain that
    /// is asked for twice is made once.
    pub fn named_chain(&mut self, name: &str, rules: Vec<NftRule>) -> Name {
        if !self.has_chain(name) {
            self.chains.push(Chain { name: name.into(), hook: None, rules });
        }
        name.into()
    }

    pub fn has_chain(&self, name: &str) -> bool {
        self.chains.iter().any(|chain| *chain.name == *name)
    }

    pub fn base_chain(
        &mut self,
        name: &str,
        hook: nftnl::Hook,
        priority: nftnl::Priority,
        rules: Vec<NftRule>,
    ) {
        self.chains.push(Chain { name: name.into(), hook: Some((hook, priority)), rules });
    }

    /// Adds a chain that is named by `purpose` and a digest of its rules.
    pub fn hashed_chain(&mut self, purpose: &str, rules: Vec<NftRule>) -> Name {
        let name = self.name(purpose, &rules);
        if self.parts.insert(name.clone()) {
            self.chains.push(Chain { name: name.clone(), hook: None, rules });
        }
        name
    }

    /// Returns the test that `fields` are one of `keys`, or `None` if there are no keys. A single key is
    /// compared directly, with no set.
    pub fn one_of(&mut self, purpose: &str, fields: &[Field], keys: &[Vec<Vec<u8>>]) -> Option<NftRule> {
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

    /// Returns the test that `field` lies in one of `intervals`, which are in order and not empty. Adjacent
    /// intervals are not joined in a set, so that single keys stay in a hash table.
    pub fn within(&mut self, field: Field, intervals: &[Interval]) -> NftRule {
        match *intervals {
            [(first, last)] if first == last => rule().is(field, bytes(field, first)),
            [(first, _), .., (_, last)] | [(first, last)] if is_unbroken(intervals) => {
                rule().between(field, bytes(field, first), bytes(field, last))
            }
            _ => rule().is_in(&[field], &self.set_of(field, intervals)),
        }
    }

    /// Returns tests of which one passes if `guard` does and `field` lies in one of `intervals`. A few ranges get a
    /// test each, and need no set.
    pub fn within_few_sets(
        &mut self,
        guard: &NftRule,
        field: Field,
        intervals: Vec<Interval>,
    ) -> Vec<NftRule> {
        let mut runs: Vec<_> = intervals.chunk_by(|(_, last), (next, _)| last + 1 == *next).collect();
        if runs.len() > MAX_RANGES_WITHOUT_A_SET {
            runs = vec![&intervals];
        }
        runs.into_iter().map(|run| guard.clone().and(&self.within(field, run))).collect()
    }

    /// Returns tests of which one passes if `addresses` hold the given `end` of a packet. The tests for
    /// single addresses come first, as a hash table is quicker than a search among ranges.
    pub fn among(&mut self, end: fn(&Family) -> Field, addresses: &RangeSet<IpAddr>) -> Vec<NftRule> {
        let mut tests = Vec::new();
        for are_single in [true, false] {
            for family in FAMILIES {
                let intervals = intervals_of(addresses, family, are_single);
                if !intervals.is_empty() {
                    tests.push(rule().family(family).and(&self.within(end(family), &intervals)));
                }
            }
        }
        tests
    }

    /// Returns a test for each family, which passes if `addresses` do not hold the given `end` of a packet.
    pub fn not_among(&mut self, end: fn(&Family) -> Field, addresses: &RangeSet<IpAddr>) -> [NftRule; 2] {
        FAMILIES.map(|family| {
            let (mut test, field) = (rule().family(family), end(family));
            for are_single in [true, false] {
                test = match *intervals_of(addresses, family, are_single) {
                    [] => test,
                    [(only, _)] if are_single => test.is_not(field, bytes(field, only)),
                    ref intervals => test.is_not_in(&[field], &self.set_of(field, intervals)),
                };
            }
            test
        })
    }

    fn set_of(&mut self, field: Field, intervals: &[Interval]) -> Name {
        self.intervals("set", field, intervals.iter().map(|&interval| (interval, Value::None)))
    }

    /// Adds a set or a map. It is a hash table if every range is a single key.
    pub fn intervals(
        &mut self,
        purpose: &str,
        field: Field,
        entries: impl Iterator<Item = (Interval, Value)>,
    ) -> Name {
        let entries: Vec<_> = entries.collect();
        let mut is_exact = entries.iter().all(|((first, last), _)| first == last);
        if is_exact && field.length == 2 && entries.iter().all(|(_, value)| *value == Value::None) {
            self.port_bitmaps += 1;
            is_exact = self.port_bitmaps <= MAX_PORT_BITMAPS;
        }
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

    pub fn set(&mut self, purpose: &str, set: Set) -> Name {
        self.named_set(self.name(purpose, &set), set)
    }

    /// Adds a set under a name that no other set has ever had.
    pub fn named_set(&mut self, name: Name, set: Set) -> Name {
        if self.parts.insert(name.clone()) {
            self.set_count += 1;
            if !self.sets_in_kernel.contains(&name) {
                self.sets.push((name.clone(), set));
            }
        }
        name
    }

    fn name(&self, purpose: &str, contents: &impl Hash) -> Name {
        format!("{purpose}_{:032x}", self.salt.digest(contents)).into()
    }
}

/// Returns either the single addresses of a family, or its wider ranges.
fn intervals_of(addresses: &RangeSet<IpAddr>, family: &Family, are_single: bool) -> Vec<Interval> {
    let intervals = addresses.within(family.addresses).map(|range| (bits(range.first), bits(range.last)));
    intervals.filter(|(first, last)| (first == last) == are_single).collect()
}

fn is_unbroken(intervals: &[Interval]) -> bool {
    intervals.is_sorted_by(|(_, last), (next, _)| last + 1 == *next)
}

pub fn bytes(field: Field, value: u128) -> Key {
    Key::from_slice(&value.to_be_bytes()[16 - field.length as usize..])
}
