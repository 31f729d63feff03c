//! Putting a set of atoms into few words.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::iter;

use serde::Serialize;

use super::atoms::{Set, complement, without};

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

/// Some names, and the atoms that they leave to be spelt out.
struct Cover {
    names: Vec<usize>,
    rest: Set,
    words: Vec<Word>,
    cost: usize,
}

/// One way to describe a set.
struct Phrase {
    /// The included names that reach outside the set.
    bases: Vec<usize>,
    include: Cover,
    except: Cover,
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
            // A poor description can run to a million CIDRs, so long ones are tried only if all else fails.
            let mut limits = iter::successors(Some(256_usize), |limit| limit.checked_mul(16));
            let description = limits.find_map(|limit| self.shortest(set, limit)).unwrap_or_default();
            self.known.insert(set.clone(), description);
        }
        self.known[set].clone()
    }

    /// Starts from a plain list, and takes in names that hold too much for as long as that shortens it.
    fn shortest(&self, set: &Set, limit: usize) -> Option<Description> {
        let mut best = self.phrase(set, Vec::new(), limit);
        while let Some(shorter) = self.shorter(set, best.as_ref(), limit) {
            best = Some(shorter);
        }
        let Phrase { bases, mut include, except, .. } = best?;
        include.names.extend(bases);
        Some(Description { include: self.words(include), except: self.words(except) })
    }

    /// The best phrase with one base more than `last`, if it is better.
    fn shorter(&self, set: &Set, last: Option<&Phrase>, limit: usize) -> Option<Phrase> {
        let (bases, unnamed, mut limit) =
            last.map_or((&[][..], set, limit), |last| (&last.bases[..], &last.include.rest, last.cost));
        let mut best = None;
        for (index, name) in self.names.iter().enumerate() {
            let may_help = !name.set.is_disjoint(unnamed) || bases.is_empty() && set.is_subset(&name.set);
            if limit > bases.len() + name.words.len() + 1
                && may_help
                && !name.set.is_subset(set)
                && let Some(phrase) = self.phrase(set, [bases, &[index]].concat(), limit)
            {
                limit = phrase.cost;
                best = Some(phrase);
            }
        }
        best
    }

    /// Describes `set` as `bases`, less their excess and plus what they miss, at a cost below `limit`.
    fn phrase(&self, set: &Set, bases: Vec<usize>, limit: usize) -> Option<Phrase> {
        let (held, base_cost) = (self.union(&bases), self.cost(&bases));
        let except = self.cover(&without(&held, set), &complement(set), limit.checked_sub(base_cost)?)?;
        let allowed = &(set | &held) | &self.union(&except.names);
        let include = self.cover(&without(set, &held), &allowed, limit - base_cost - except.cost)?;
        Some(Phrase { cost: base_cost + include.cost + except.cost, bases, include, except })
    }

    fn union(&self, names: &[usize]) -> Set {
        let mut union = Set::new();
        names.iter().for_each(|&name| union.union_with(&self.names[name].set));
        union
    }

    fn cost(&self, names: &[usize]) -> usize {
        names.iter().map(|&name| self.names[name].words.len()).sum()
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
            let rest = without(needed, &self.union(&others));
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

    /// Spells out `rest` to complete a cover. At a cost of `limit` or more, its words may be cut short.
    fn completed(&self, names: Vec<usize>, rest: Set, limit: usize) -> Option<Cover> {
        let words = if rest.is_clear() { Vec::new() } else { (self.spell)(&rest, limit)? };
        let cost = self.cost(&names) + words.iter().map(|word| word.cost).sum::<usize>();
        Some(Cover { names, rest, words, cost })
    }

    fn words(&self, mut cover: Cover) -> Vec<String> {
        cover.names.sort_unstable();
        let named = cover.names.iter().flat_map(|&name| self.names[name].words.iter().cloned());
        named.chain(cover.words.into_iter().map(|word| word.text)).collect()
    }
}
