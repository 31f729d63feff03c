//! Putting a set of atoms into few words.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use serde::Serialize;

use super::atoms::{Set, complement, without};

/// Wordings are compared only up to this cost, as a poor one can run to a million CIDRs.
const MAX_COMPARED_COST: usize = 256;

/// A set in words: all that is in an entry of `include`, and in none of `except`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Description {
    pub include: Vec<String>,
    pub except: Vec<String>,
}

/// A set that has words of its own: a name, or the CIDRs that a rule lists.
pub struct NamedSet {
    pub words: Vec<String>,
    pub set: Set,
}

impl NamedSet {
    pub fn new(word: impl Into<String>, set: Set) -> Self {
        Self { words: vec![word.into()], set }
    }
}

/// A word for atoms that have no name, and what it costs to read. A name costs 1.
pub struct Word {
    pub text: String,
    pub cost: usize,
}

impl Word {
    pub fn plain(text: String) -> Self {
        Self { text, cost: 1 }
    }

    /// An example stands for more than it says, so it costs as much as several names.
    pub fn example(text: String) -> Self {
        Self { text, cost: 8 }
    }
}

/// Spells out a set, or gives up on one that it cannot. It may stop at the given number of words.
type Spell<'a> = Box<dyn Fn(&Set, usize) -> Option<Vec<Word>> + 'a>;

pub struct Vocabulary<'a> {
    /// The named sets, each once, under its best name.
    names: Vec<NamedSet>,
    largest_first: Vec<usize>,
    spell: Spell<'a>,
    known: HashMap<Set, Description>,
}

/// Some names, and words for the atoms that they leave.
#[derive(Default)]
struct Wording {
    names: Vec<usize>,
    words: Vec<Word>,
    cost: usize,
}

impl<'a> Vocabulary<'a> {
    /// Of two names for one set, the earlier is used.
    pub fn new(mut names: Vec<NamedSet>, spell: impl Fn(&Set, usize) -> Option<Vec<Word>> + 'a) -> Self {
        let mut seen = HashSet::new();
        names.retain(|name| !name.set.is_clear() && seen.insert(name.set.clone()));
        let mut largest_first: Vec<_> = (0..names.len()).collect();
        largest_first.sort_by_cached_key(|&name| Reverse(names[name].set.count_ones(..)));
        Self { names, largest_first, spell: Box::new(spell), known: HashMap::new() }
    }

    pub fn describe(&mut self, set: &Set) -> Description {
        if !self.known.contains_key(set) {
            let [include, except] = self.phrase(set, &self.widened(set), usize::MAX).unwrap_or_default();
            self.known.insert(
                set.clone(),
                Description { include: self.words(include), except: self.words(except) },
            );
        }
        self.known[set].clone()
    }

    /// `set`, and each name that is worth including though it holds too much. The smallest is tried first.
    fn widened(&self, set: &Set) -> Set {
        let cost =
            |within: &Set, limit| Some(self.phrase(set, within, limit)?.iter().map(|part| part.cost).sum());
        let (mut widened, mut least) = (set.clone(), cost(set, MAX_COMPARED_COST).unwrap_or(usize::MAX));
        for name in self.largest_first.iter().rev().map(|&name| &self.names[name].set) {
            // A name and an exception cost 2 at least.
            if least > 2 && !name.is_disjoint(set) && !name.is_subset(&widened) {
                let wider = &widened | name;
                if let Some(lower) = cost(&wider, least.min(MAX_COMPARED_COST)).filter(|&cost| cost < least) {
                    (widened, least) = (wider, lower);
                }
            }
        }
        widened
    }

    /// What to include and what to except, with included names that lie `within` a wider set.
    fn phrase(&self, set: &Set, within: &Set, limit: usize) -> Option<[Wording; 2]> {
        let include = self.wording(set, within, limit)?;
        let mut excess = Set::new();
        include.names.iter().for_each(|&name| excess.union_with(&self.names[name].set));
        let except = self.wording(&without(&excess, set), &complement(set), limit)?;
        Some([include, except])
    }

    /// Covers `needed` with the largest names that lie in `allowed`. It stops once it has `limit` words.
    fn wording(&self, needed: &Set, allowed: &Set, limit: usize) -> Option<Wording> {
        let (mut names, mut rest) = (Vec::new(), needed.clone());
        for &name in &self.largest_first {
            let set = &self.names[name].set;
            if !set.is_disjoint(&rest) && set.is_subset(allowed) {
                rest.difference_with(set);
                names.push(name);
            }
        }
        let spelt = |names: Vec<usize>, rest: &Set, limit| {
            let words = if rest.is_clear() { Vec::new() } else { (self.spell)(rest, limit)? };
            let named: usize = names.iter().map(|&name| self.names[name].words.len()).sum();
            Some(Wording { cost: named + words.iter().map(|word| word.cost).sum::<usize>(), names, words })
        };
        // Names can be in the way, as when one cuts a hole in a large CIDR.
        let with_names = spelt(names, &rest, limit)?;
        let without_names =
            spelt(Vec::new(), needed, with_names.cost).filter(|plain| plain.cost < with_names.cost);
        without_names.or(Some(with_names))
    }

    fn words(&self, mut wording: Wording) -> Vec<String> {
        wording.names.sort_unstable();
        let named = wording.names.iter().flat_map(|&name| self.names[name].words.iter().cloned());
        named.chain(wording.words.into_iter().map(|word| word.text)).collect()
    }
}
