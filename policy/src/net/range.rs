//! Sets of addresses or ports, held as sorted ranges.

/// A totally ordered space in which every value but the ends has two neighbours.
pub trait Key: Copy + Ord {
    const MIN: Self;
    const MAX: Self;

    fn next(self) -> Option<Self>;
    fn previous(self) -> Option<Self>;

    /// A value that sorts as the key does, and is quick to compare.
    fn rank(self) -> impl Ord {
        self
    }
}

/// A range that includes both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Range<K> {
    pub first: K,
    pub last: K,
}

impl<K: Key> Range<K> {
    pub const ALL: Self = Self { first: K::MIN, last: K::MAX };

    pub fn one(key: K) -> Self {
        Self { first: key, last: key }
    }

    pub fn keys(self) -> impl Iterator<Item = K> {
        std::iter::successors(Some(self.first), |key| key.next()).take_while(move |&key| key <= self.last)
    }

    /// The part of the range that lies in `window`, which must overlap it.
    pub fn clipped(self, window: Self) -> Self {
        Self { first: self.first.max(window.first), last: self.last.min(window.last) }
    }
}

/// Sorted ranges that neither overlap nor touch, so equal sets compare equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RangeSet<K>(Vec<Range<K>>);

impl<K> Default for RangeSet<K> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<K: Key> RangeSet<K> {
    pub fn all() -> Self {
        Self(vec![Range::ALL])
    }

    pub fn of_keys(keys: impl IntoIterator<Item = K>) -> Self {
        keys.into_iter().map(Range::one).collect()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Range<K>> {
        self.0.iter().copied()
    }

    /// The first key of each range and the first key after it, in order.
    pub fn edges(&self) -> impl Iterator<Item = K> {
        self.iter().flat_map(|range| [Some(range.first), range.last.next()]).flatten()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, key: K) -> bool {
        self.covers(Range::one(key))
    }

    pub fn covers(&self, range: Range<K>) -> bool {
        self.within(range).next() == Some(range)
    }

    /// The parts of the set that lie in `window`.
    pub fn within(&self, window: Range<K>) -> impl Iterator<Item = Range<K>> {
        let start = self.0.partition_point(|range| range.last < window.first);
        let overlapping = self.0[start..].iter().take_while(move |range| range.first <= window.last);
        overlapping.map(move |range| range.clipped(window))
    }

    pub fn union(&self, other: &Self) -> Self {
        self.iter().chain(other.iter()).collect()
    }

    pub fn intersection(&self, other: &Self) -> Self {
        let (fewer, more) = if self.len() <= other.len() { (self, other) } else { (other, self) };
        Self(fewer.iter().flat_map(|range| more.within(range)).collect())
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let (fewer, more) = if self.len() <= other.len() { (self, other) } else { (other, self) };
        fewer.iter().any(|range| more.within(range).next().is_some())
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut kept = Vec::new();
        for range in self.iter() {
            let mut rest = Some(range.first);
            for hole in other.within(range) {
                if let (Some(first), Some(last)) = (rest, hole.first.previous())
                    && first <= last
                {
                    kept.push(Range { first, last });
                }
                rest = hole.last.next();
            }
            kept.extend(rest.filter(|&first| first <= range.last).map(|first| Range { first, ..range }));
        }
        Self(kept)
    }
}

impl<K: Key> FromIterator<Range<K>> for RangeSet<K> {
    fn from_iter<I: IntoIterator<Item = Range<K>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().collect();
        ranges.sort_by_key(|range| range.first.rank());
        ranges.dedup_by(|later, earlier| {
            let joins = earlier.last.next().is_none_or(|after| later.first <= after);
            if joins {
                earlier.last = earlier.last.max(later.last);
            }
            joins
        });
        ranges.shrink_to_fit();
        Self(ranges)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    impl Key for u8 {
        const MIN: Self = 0;
        const MAX: Self = 255;

        fn next(self) -> Option<Self> {
            self.checked_add(1)
        }

        fn previous(self) -> Option<Self> {
            self.checked_sub(1)
        }
    }

    pub fn ranges(pairs: &[(u8, u8)]) -> RangeSet<u8> {
        pairs.iter().map(|&(first, last)| Range { first, last }).collect()
    }

    #[test]
    fn overlapping_and_touching_spans_merge() {
        let set = ranges(&[(9, 255), (0, 3), (4, 5), (20, 30), (7, 7)]);
        assert_eq!(set.iter().map(|s| (s.first, s.last)).collect::<Vec<_>>(), [(0, 5), (7, 7), (9, 255)]);
    }

    #[test]
    fn subtraction_is_right_at_the_ends_of_the_space() {
        let all = ranges(&[(0, 255)]);
        assert_eq!(all.without(&ranges(&[(0, 0), (10, 19), (255, 255)])), ranges(&[(1, 9), (20, 254)]));
        assert!(all.without(&all).is_empty());
        assert_eq!(ranges(&[(5, 9), (20, 29)]).without(&ranges(&[(8, 21)])), ranges(&[(5, 7), (22, 29)]));
    }
}
