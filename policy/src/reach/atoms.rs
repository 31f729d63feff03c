//! The pieces of a key space that no rule or name tells apart.

use fixedbitset::FixedBitSet;

use crate::partition::Partition;
use crate::span::{Key, Span, Spans};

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

pub struct Atoms<K> {
    /// They cover the space, in order. Each has its atom.
    runs: Vec<(Span<K>, usize)>,
    /// For each atom, its first run and its last.
    extents: Vec<(usize, usize)>,
}

impl<K: Key> Atoms<K> {
    /// Each of `layers` is a whole number of the atoms.
    pub fn new<'a>(layers: impl ExactSizeIterator<Item = &'a Spans<K>>) -> Self
    where
        K: 'a,
    {
        let partition = Partition::of_layers(layers);
        let runs: Vec<_> = partition.within(Span::ALL).collect();
        let mut extents = vec![(usize::MAX, 0); partition.classes().len()];
        for (index, &(_, atom)) in runs.iter().enumerate() {
            extents[atom] = (extents[atom].0.min(index), index);
        }
        Self { runs, extents }
    }

    pub fn count(&self) -> usize {
        self.extents.len()
    }

    pub fn none(&self) -> Set {
        Set::with_capacity(self.count())
    }

    pub fn runs(&self) -> &[(Span<K>, usize)] {
        &self.runs
    }

    /// The atoms that `spans` touch, some more than once.
    pub fn touched(&self, spans: impl IntoIterator<Item = Span<K>>) -> impl Iterator<Item = usize> {
        spans.into_iter().flat_map(|span| {
            let start = self.runs.partition_point(|(run, _)| run.last < span.first);
            self.runs[start..].iter().take_while(move |(run, _)| run.first <= span.last).map(|run| run.1)
        })
    }

    pub fn set(&self, spans: impl IntoIterator<Item = Span<K>>) -> Set {
        let mut set = self.none();
        set.extend(self.touched(spans));
        set
    }

    pub fn spans(&self, set: &Set) -> impl Iterator<Item = Span<K>> {
        let extent = set.ones().map(|atom| self.extents[atom]).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        let runs = extent.map(|(first, last)| &self.runs[first..=last]).unwrap_or_default();
        let stretches = runs.chunk_by(|one, next| set[one.1] == set[next.1]);
        let inside = stretches.filter(|runs| set[runs[0].1]);
        inside.map(|runs| Span { first: runs[0].0.first, last: runs[runs.len() - 1].0.last })
    }
}
