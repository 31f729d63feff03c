//! Splitting a key space into classes of keys that every rule treats alike.

use std::cmp::Reverse;
use std::collections::binary_heap::{BinaryHeap, PeekMut};
use std::hash::Hash;

use fixedbitset::FixedBitSet;

use super::range::{Key, Range, RangeSet};

pub type IndexSet<T> = indexmap::IndexSet<T, foldhash::fast::RandomState>;

/// Gives every key a class. Classes are distinct, and neighbouring runs differ in class.
#[derive(Debug)]
pub struct Partition<K, C> {
    /// Where each run starts, and its class. The first starts at `K::MIN`.
    runs: Vec<(K, u32)>,
    classes: IndexSet<C>,
}

impl<K: Key> Partition<K, FixedBitSet> {
    /// A key's class is the set of `layers` that hold it, by position.
    pub fn of_layers<'a>(layers: impl ExactSizeIterator<Item = &'a RangeSet<K>>) -> Self
    where
        K: 'a,
    {
        let mut inside = FixedBitSet::with_capacity(layers.len());
        let (mut edges, lengths): (Vec<_>, Vec<_>) =
            layers.map(|ranges| (ranges.edges(), ranges.len())).unzip();
        let most_runs = 2 * lengths.iter().sum::<usize>() + 1;
        let mut partition = Self { runs: Vec::with_capacity(most_runs), classes: IndexSet::default() };

        // The queue holds each layer's next edge, the least first.
        let mut next_edge = |layer: usize| edges[layer].next().map(|key| Reverse((key.rank(), layer, key)));
        let mut queue: BinaryHeap<_> = (0..inside.len()).filter_map(&mut next_edge).collect();
        let mut start = K::MIN;
        while let Some(mut least) = queue.peek_mut() {
            let Reverse((_, layer, key)) = *least;
            if key != start {
                partition.start_run(std::mem::replace(&mut start, key), &inside);
            }
            inside.toggle(layer);
            match next_edge(layer) {
                Some(edge) => *least = edge,
                None => drop(PeekMut::pop(least)),
            }
        }
        partition.start_run(start, &inside);
        partition
    }

    fn start_run(&mut self, key: K, class: &FixedBitSet) {
        let known = self.classes.get_index_of(class);
        self.runs.push((key, known.unwrap_or_else(|| self.classes.insert_full(class.clone()).0) as u32));
    }
}

impl<K: Key, C: Hash + Eq> Partition<K, C> {
    pub fn classes(&self) -> &IndexSet<C> {
        &self.classes
    }

    /// The index of the class of `key`.
    pub fn class_of(&self, key: K) -> usize {
        self.runs[self.runs.partition_point(|&(first, _)| first <= key) - 1].1 as usize
    }

    /// The runs that lie in `window`, each with the index of its class.
    pub fn within(&self, window: Range<K>) -> impl Iterator<Item = (Range<K>, usize)> {
        let start = self.runs.partition_point(|&(first, _)| first <= window.first) - 1;
        (start..self.runs.len()).map_while(move |index| {
            let (first, class) = self.runs[index];
            let next = self
                .runs
                .get(index + 1)
                .map(|&(next, _)| next)
                .filter(|next| next.rank() <= window.last.rank());
            let last = next.and_then(K::previous).unwrap_or(window.last);
            let first = if index == start { window.first } else { first };
            (first.rank() <= window.last.rank()).then_some((Range { first, last }, class as usize))
        })
    }

    /// Renames the classes, joining those that become equal.
    pub fn map<D: Hash + Eq>(self, mut rename: impl FnMut(C) -> D) -> Partition<K, D> {
        let mut classes = IndexSet::default();
        let renamed: Vec<_> =
            self.classes.into_iter().map(|old| classes.insert_full(rename(old)).0 as u32).collect();
        let mut runs: Vec<_> =
            self.runs.into_iter().map(|(first, class)| (first, renamed[class as usize])).collect();
        runs.dedup_by_key(|&mut (_, class)| class);
        Partition { runs, classes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::range::tests::ranges;

    #[test]
    fn each_key_is_classed_by_the_layers_that_hold_it() {
        let layers = [ranges(&[(0, 9), (200, 255)]), ranges(&[(5, 20)]), ranges(&[])];
        let partition = Partition::of_layers(layers.iter());
        for key in 0..=255 {
            let class = partition.class_of(key);
            let expected: Vec<_> = (0..3).filter(|&layer| layers[layer].contains(key)).collect();
            assert_eq!(partition.classes()[class].ones().collect::<Vec<_>>(), expected, "key {key}");
        }
    }

    #[test]
    fn renaming_joins_neighbours() {
        let layers = [ranges(&[(1, 9)]), ranges(&[(5, 20)])];
        let partition = Partition::of_layers(layers.iter()).map(|layers| layers.is_clear());
        let runs: Vec<_> = partition.within(Range::ALL).map(|(range, _)| (range.first, range.last)).collect();
        assert_eq!(runs, [(0, 0), (1, 20), (21, 255)]);
    }
}
