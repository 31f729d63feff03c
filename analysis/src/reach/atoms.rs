//! The pieces of a key space that no rule or name tells apart.

use std::collections::BTreeSet;
use std::iter;

use fixedbitset::FixedBitSet;
use rolewall_policy::net::{Key, Partition, Range, RangeSet};

/// Some atoms, by their numbers.
pub type Set = FixedBitSet;

pub fn both(one: &Set, other: &Set) -> Set {
    let mut both = one.clone();
    both.intersect_with(other);
    both
}

pub fn without(one: &Set, other: &Set) -> Set {
    let mut rest = one.clone();
    rest.difference_with(other);
    rest
}

pub fn complement(set: &Set) -> Set {
    let mut others = set.clone();
    others.toggle_range(..);
    others
}

/// The atoms of a key space, numbered in the order of their first keys.
pub struct Atoms<K> {
    /// The runs of keys, each with its atom. They cover the space, in order.
    runs: Vec<(Range<K>, usize)>,
    /// The first run of each atom.
    first_run: Vec<usize>,
    /// For each run, the next run of the same atom.
    next_run: Vec<Option<usize>>,
}

impl<K: Key> Atoms<K> {
    /// Each of `layers` is a whole number of the atoms.
    pub fn new<'a>(layers: impl ExactSizeIterator<Item = &'a RangeSet<K>>) -> Self
    where
        K: 'a,
    {
        let partition = Partition::of_layers(layers);
        let runs: Vec<_> = partition.within(Range::ALL).collect();
        let (mut first_run, mut next_run) = (vec![None; partition.classes().len()], vec![None; runs.len()]);
        for (run, &(_, atom)) in runs.iter().enumerate().rev() {
            next_run[run] = first_run[atom].replace(run);
        }
        Self { runs, first_run: first_run.into_iter().flatten().collect(), next_run }
    }

    pub fn count(&self) -> usize {
        self.first_run.len()
    }

    pub fn none(&self) -> Set {
        Set::with_capacity(self.count())
    }

    pub fn runs(&self) -> &[(Range<K>, usize)] {
        &self.runs
    }

    /// The atom that holds `key`.
    pub fn of(&self, key: K) -> usize {
        self.runs[self.runs.partition_point(|(run, _)| run.last < key)].1
    }

    /// `ranges` must make up a whole number of atoms, so that an atom's first key tells whether they hold it.
    pub fn set(&self, ranges: impl IntoIterator<Item = Range<K>>) -> Set {
        let mut set = self.none();
        for range in ranges {
            let start = self.first_run.partition_point(|&run| self.runs[run].0.first < range.first);
            let end = self.first_run.partition_point(|&run| self.runs[run].0.first <= range.last);
            set.insert_range(start..end);
        }
        set
    }

    pub fn ranges(&self, set: &Set) -> impl Iterator<Item = Range<K>> {
        // A range starts and ends where a run inside meets one outside, so the smaller side shows all edges.
        let fewer = if 2 * set.count_ones(..) <= self.count() { set.clone() } else { complement(set) };
        let edges = self.runs_of(&fewer).flat_map(|run| [run, run + 1]);
        let mut start = None;
        iter::once(0).chain(edges).chain([self.runs.len()]).filter_map(move |edge| {
            if self.runs.get(edge).is_some_and(|&(_, atom)| set[atom]) {
                start.get_or_insert(self.runs[edge].0.first);
                return None;
            }
            Some(Range { first: start.take()?, last: self.runs[edge - 1].0.last })
        })
    }

    /// The runs of the atoms in `set`, in order.
    fn runs_of(&self, set: &Set) -> impl Iterator<Item = usize> + use<'_, K> {
        let mut waiting: BTreeSet<_> = set.ones().map(|atom| self.first_run[atom]).collect();
        iter::from_fn(move || waiting.pop_first().inspect(|&run| waiting.extend(self.next_run[run])))
    }
}

#[cfg(test)]
mod tests {
    use rolewall_policy::net::ProtoPort;

    use super::*;

    fn key(port: u16) -> ProtoPort {
        ProtoPort { protocol: 0, port }
    }

    fn ranges(pairs: &[(u16, u16)]) -> RangeSet<ProtoPort> {
        pairs.iter().map(|&(first, last)| Range { first: key(first), last: key(last) }).collect()
    }

    #[test]
    fn each_set_of_atoms_becomes_its_spans_and_back() {
        let rest = Range { first: key(256), last: ProtoPort::MAX };
        let to_the_end = ranges(&[(0, 9), (200, 255)]).union(&[rest].into_iter().collect());
        let layers = [to_the_end, ranges(&[(5, 20), (30, 30), (199, 210)]), ranges(&[(31, 31)])];
        let atoms = Atoms::new(layers.iter());
        assert_eq!(atoms.count(), 5);
        for bits in 0..1 << atoms.count() {
            let set = Set::with_capacity_and_blocks(atoms.count(), [bits]);
            let pieces = (0..=255).map(key).map(Range::one).chain([rest]);
            let expected: RangeSet<_> = pieces.filter(|piece| set[atoms.of(piece.first)]).collect();
            assert_eq!(atoms.ranges(&set).collect::<Vec<_>>(), expected.iter().collect::<Vec<_>>());
            assert_eq!(atoms.set(expected.iter()), set);
        }
    }
}
