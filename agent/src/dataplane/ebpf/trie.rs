//! Writing records and tries into a block.

use std::net::IpAddr;

use bytemuck::Pod;
use rolewall_datapath::layout::{AddressTrie, Entry, Node};
use rolewall_policy::net::{ALL_IPV4, ALL_IPV6, Range};

/// A root of up to 4 KiB settles most small tries in one step.
const MIN_ROOT_BITS: u32 = 10;
const MAX_BITS: u32 = 19;
/// With more runs than this, each step of a search misses the cache, and a wider node saves steps.
const MAX_CACHED_RUNS: usize = 1 << 15;

/// Where a run of keys starts, and what they lead to. It lasts until the next one starts.
pub type Run = (u64, Entry);

/// A block that is being written. It is held in 64-bit words, which keeps every record aligned.
#[derive(Clone, Default)]
pub struct Writer(pub Vec<u64>);

impl Writer {
    /// Appends a record, or the rest of the one before it.
    pub fn push<T: Pod>(&mut self, values: &[T]) -> Entry {
        let (start, bytes) = (self.0.len(), bytemuck::cast_slice::<_, u8>(values));
        self.0.resize(start + bytes.len().div_ceil(8), 0);
        bytemuck::cast_slice_mut(&mut self.0[start..])[..bytes.len()].copy_from_slice(bytes);
        Entry((start * 8) as u32)
    }

    pub fn overwrite_start<T: Pod>(&mut self, value: &T) {
        bytemuck::cast_slice_mut(&mut self.0)[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(value));
    }

    /// Writes a trie of the keys up to `last`. The first run starts at 0.
    pub fn trie(&mut self, runs: impl IntoIterator<Item = Run>, last: u64) -> Entry {
        self.trie_with_root(runs, last, MIN_ROOT_BITS)
    }

    fn trie_with_root(&mut self, runs: impl IntoIterator<Item = Run>, last: u64, least_bits: u32) -> Entry {
        let mut tidy: Vec<Run> = Vec::new();
        for (first, entry) in runs {
            tidy.pop_if(|empty| empty.0 == first);
            if tidy.last().is_none_or(|before| before.1 != entry) {
                tidy.push((first, entry));
            }
        }
        self.node(&tidy, Range { first: 0, last }, 0, least_bits)
    }

    pub fn address_trie<I>(&mut self, runs_within: impl Fn(Range<IpAddr>) -> I) -> AddressTrie
    where
        I: Iterator<Item = (IpAddr, Entry)>,
    {
        let bits = |(address, entry)| match address {
            IpAddr::V4(address) => (address.to_bits().into(), entry),
            IpAddr::V6(address) => (address.to_bits(), entry),
        };
        let ipv4 = runs_within(ALL_IPV4).map(bits).map(|(first, entry): (u128, _)| (first as u64, entry));
        let ipv6: Vec<_> = runs_within(ALL_IPV6).map(bits).collect();
        AddressTrie { ipv4: self.trie(ipv4, u32::MAX.into()), ipv6: self.ipv6_trie(&ipv6) }
    }

    /// Writes a trie of the addresses' high halves. A /64 that is not all alike gets a trie of low halves.
    fn ipv6_trie(&mut self, runs: &[(u128, Entry)]) -> Entry {
        let high_half = |&(first, _): &(u128, Entry)| (first >> 64) as u64;
        let (mut by_high_half, mut carried) = (Vec::new(), Entry::NO);
        for runs in runs.chunk_by(|a, b| high_half(a) == high_half(b)) {
            let low_halves = runs.iter().map(|&(first, entry)| (first as u64, entry));
            // There may be thousands of these tries, so each is no larger than its runs need.
            let low_halves = [(0, carried)].into_iter().chain(low_halves);
            let mut entry = self.trie_with_root(low_halves, u64::MAX, Node::least_bits(0));
            if entry.0 & Entry::NODE != 0 {
                entry.0 ^= Entry::NODE | Entry::LOW_HALF;
            }
            carried = runs[runs.len() - 1].1;
            by_high_half.push((high_half(&runs[0]), entry));
            by_high_half.extend(high_half(&runs[0]).checked_add(1).map(|next| (next, carried)));
        }
        self.trie(by_high_half, u64::MAX)
    }

    /// Writes the subtree for the keys in `window`. `runs` are the runs that overlap it.
    fn node(&mut self, runs: &[Run], window: Range<u64>, depth: u32, least_bits: u32) -> Entry {
        let [head, .., tail] = *runs else { return runs[0].1 };
        let outside = if runs[1].0 - window.first > window.last - tail.0 { head.1 } else { tail.1 };
        let first = if head.1 == outside { runs[1].0 } else { window.first };
        let last = if tail.1 == outside { tail.0 - 1 } else { window.last };

        let buckets_for_a_run = if runs.len() > MAX_CACHED_RUNS { 8 } else { 2 };
        let bits = (buckets_for_a_run * runs.len()).ilog2().clamp(least_bits, MAX_BITS);
        // Buckets need be no finer than the edges between runs.
        let edges = runs.iter().map(|run| run.0).filter(|&edge| first < edge && edge <= last);
        let coarsest = edges.map(|edge| (edge - first).trailing_zeros()).min().unwrap_or(u64::BITS - 1);
        let shift = (u64::BITS - (last - first).leading_zeros()).saturating_sub(bits).max(coarsest);

        let mut rest = runs;
        let mut children = Vec::new();
        for bucket in 0..=(last - first) >> shift {
            let start = first + (bucket << shift);
            let bucket = Range { first: start, last: start.saturating_add((1 << shift) - 1).min(last) };
            rest = &rest[rest.iter().take_while(|run| run.0 <= bucket.first).count() - 1..];
            let overlapping = rest.iter().take_while(|run| run.0 <= bucket.last).count();
            children.push(self.node(&rest[..overlapping], bucket, depth + 1, Node::least_bits(depth + 1)));
        }
        let node = self.push(&[Node { first, span: last - first, shift, outside }]);
        self.push(&children);
        Entry(node.0 | Entry::NODE)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::net::Ipv6Addr;

    use bytemuck::Zeroable;
    use rolewall_datapath::layout::{Address, Header};
    use rolewall_datapath::tables::Tables;

    use super::*;

    /// Builds the IPv6 set that changes at each of `edges`, and searches on both sides of each.
    fn assert_is_found(edges: impl Iterator<Item = u128>) {
        let edges: BTreeSet<_> = edges.chain([0]).collect();
        let runs: Vec<_> = edges.into_iter().zip([Entry::NO, Entry::YES].into_iter().cycle()).collect();
        let mut writer = Writer::default();
        writer.push(&[Header::zeroed()]);
        let own = writer.address_trie(|family| match family.first {
            IpAddr::V4(_) => vec![(family.first, Entry::NO)].into_iter(),
            IpAddr::V6(_) => {
                Vec::from_iter(runs.iter().map(|&(first, entry)| (Ipv6Addr::from(first).into(), entry)))
                    .into_iter()
            }
        });
        writer.overwrite_start(&Header { own, ..Zeroable::zeroed() });

        for key in runs.iter().flat_map(|&(edge, _)| [edge.wrapping_sub(1), edge, edge.wrapping_add(1)]) {
            let expected = runs[runs.partition_point(|run| run.0 <= key) - 1].1 == Entry::YES;
            let address = Address { high: (key >> 64) as u64, low: key as u64 };
            assert_eq!(writer.0.is_own(address, true), expected, "{key:#x}");
        }
        assert!(size_of_val(&writer.0[..]) < (64 << 10) + 512 * runs.len(), "the block grows too fast");
    }

    #[test]
    fn keys_that_nest_at_every_bit_stay_within_the_search() {
        for centre in [0, u128::MAX, u128::MAX / 3, 1 << 64] {
            assert_is_found((0..128).flat_map(|bit| {
                [centre ^ 1 << bit, centre.wrapping_add(1 << bit), centre.wrapping_sub(1 << bit)]
            }));
        }
    }

    #[test]
    fn many_scattered_keys_are_found() {
        let scatter = |number: u128| number.wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
        assert_is_found((0..100_000).flat_map(|number| [scatter(number), scatter(number).wrapping_add(1)]));
        assert_is_found((0..100_000).map(|number| scatter(number) >> (number % 128)));
    }
}
