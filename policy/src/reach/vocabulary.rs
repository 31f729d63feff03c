//! Putting a set of atoms into few words.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::iter;

use serde::Serialize;

use super::atoms::{Set, complement, without};

/// All that is in an entry of `include`, and in none of `except`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Description {
    pub include: Vec<String>,
    pub except: Vec<String>,
}

/// A set that has words of its own: a name, or the CIDRs that a rule lists.
pub struct Name {
    pub words: Vec<String>,
    pub set: Set,
}

impl Name {
    pub fn new(word: impl Into<String>, set: Set) -> Self {
        Self { words: vec![word.into()], set }
    }
}

/// A word for atoms that have no name, and how much of the reader's patience it takes. A name takes 1.
pub struct Word {
    pub text: String,
    pub cost: usize,
}

impl Word {
    pub fn plain(text: String) -> Self {
        Self { text, cost: 1 }
    }

    /// It stands for more than it says, so names are better even if it takes several.
    pub fn example(text: String) -> Self {
        Self { text, cost: 8 }
    }
}

/// Spells out a set, or gives up on one that it cannot. It may stop at the given number of words.
type Spell<'a> = Box<dyn Fn(&Set, usize) -> Option<Vec<Word>> + 'a>;

pub struct Vocabulary<'a> {
    /// Each set once, under its best name.
    names: Vec<Name>,
    largest_first: Vec<usize>,
    spell: Spell<'a>,
    known: HashMap<Set, Description>,
}

/// Some names, and the atoms that they leave to be spelt out.
struct Cover {
    names: Vec<usize>,
    rest: Set,
    words: Vec<Word>,
    cost: usize,
}

impl<'a> Vocabulary<'a> {
    /// Of two names for one set, the earlier is used.
    pub fn new(mut names: Vec<Name>, spell: impl Fn(&Set, usize) -> Option<Vec<Word>> + 'a) -> Self {
        let mut seen = HashSet::new();
        names.retain(|name| !name.set.is_clear() && seen.insert(name.set.clone()));
        let mut largest_first: Vec<_> = (0..names.len()).collect();
        largest_first.sort_by_cached_key(|&name| Reverse(names[name].set.count_ones(..)));
        Self { names, largest_first, spell: Box::new(spell), known: HashMap::new() }
    }

    pub fn describe(&mut self, set: &Set) -> Description {
        if !self.known.contains_key(set) {
            // A poor way to say it can run to a million CIDRs, so long ones are tried only if all else fails.
            let mut limits = iter::successors(Some(256_usize), |limit| limit.checked_mul(16));
            let description = limits.find_map(|limit| self.shortest(set, limit)).unwrap_or_default();
            self.known.insert(set.clone(), description);
        }
        self.known[set].clone()
    }

    /// A plain list, or a list that holds too much and exceptions to it.
    fn shortest(&self, set: &Set, mut limit: usize) -> Option<Description> {
        let (mut best, mut unnamed) = (None, set.clone());
        if let Some(plain) = self.cover(set, set, limit) {
            (limit, unnamed) = (plain.cost, plain.rest.clone());
            best = Some(Description { include: self.words(plain), except: Vec::new() });
        }
        for (base, name) in self.names.iter().enumerate() {
            let may_help = !name.set.is_disjoint(&unnamed) || set.is_subset(&name.set);
            if limit > name.words.len() + 1
                && may_help
                && !name.set.is_subset(set)
                && let Some((include, except)) = self.with_exceptions(set, base, limit)
            {
                limit = include.cost + except.cost;
                best = Some(Description { include: self.words(include), except: self.words(except) });
            }
        }
        best
    }

    /// Starts from the name `base`, takes away what is too much, and adds what is missing.
    fn with_exceptions(&self, set: &Set, base: usize, limit: usize) -> Option<(Cover, Cover)> {
        let Name { words, set: base_set } = &self.names[base];
        let room = limit - words.len();
        let except = self.cover(&without(base_set, set), &complement(set), room)?;
        let mut allowed = set | base_set;
        except.names.iter().for_each(|&name| allowed.union_with(&self.names[name].set));
        let mut include = self.cover(&without(set, base_set), &allowed, room - except.cost)?;
        include.names.push(base);
        include.cost += words.len();
        Some((include, except))
    }

    /// Covers `needed` at a cost below `limit`, with names that lie wholly in `allowed`.
    fn cover(&self, needed: &Set, allowed: &Set, limit: usize) -> Option<Cover> {
        let (mut names, mut rest) = (Vec::new(), needed.clone());
        for &name in &self.largest_first {
            let set = &self.names[name].set;
            if !set.is_disjoint(&rest) && set.is_subset(allowed) {
                rest.difference_with(set);
                names.push(name);
                if names.len() >= limit {
                    return None;
                }
            }
        }
        // A name can be in the way: others cover it, or it cuts a hole in one large CIDR.
        let mut best = self.completed(names.clone(), rest, limit)?;
        for name in names.into_iter().rev() {
            let others: Vec<_> = best.names.iter().copied().filter(|&other| other != name).collect();
            let mut rest = needed.clone();
            others.iter().for_each(|&other| rest.difference_with(&self.names[other].set));
            let cannot_gain = best.words.is_empty() && !rest.is_clear() && self.names[name].words.len() == 1;
            if !cannot_gain
                && let Some(shorter) = self.completed(others, rest, best.cost.min(limit))
                && shorter.cost < best.cost.min(limit)
            {
                best = shorter;
            }
        }
        (best.cost < limit).then_some(best)
    }

    /// At a cost of `limit` or more, its words may be cut short.
    fn completed(&self, names: Vec<usize>, rest: Set, limit: usize) -> Option<Cover> {
        let words = if rest.is_clear() { Vec::new() } else { (self.spell)(&rest, limit)? };
        let named: usize = names.iter().map(|&name| self.names[name].words.len()).sum();
        let cost = named + words.iter().map(|word| word.cost).sum::<usize>();
        Some(Cover { names, rest, words, cost })
    }

    fn words(&self, mut cover: Cover) -> Vec<String> {
        cover.names.sort_unstable();
        let named = cover.names.iter().flat_map(|&name| self.names[name].words.iter().cloned());
        named.chain(cover.words.into_iter().map(|word| word.text)).collect()
    }
}
