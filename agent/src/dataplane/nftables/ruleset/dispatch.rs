//! The rules and maps that send a packet to an outcome or a chain, by its address or its port.
//!
//! Outcomes are counted through a map of counters and not through a chain for each rule. Otherwise
//! older kernels would have a path to validate for each address times each port.
//!
//! A large map of addresses is cut into pieces. When a Node comes or goes, the next generation shares
//! with the last one every piece but the one that holds that Node.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use rolewall_policy::net::{Key, Partition, ProtoPort, Range};
use rolewall_policy::plan::{Outcome, OutcomeId};
use xxhash_rust::xxh3::xxh3_64;

use super::builder::{Interval, Ruleset};
use super::ports::Destination;
use super::sampling::ending_chain;
use crate::dataplane::nftables::expressions::{
    FAMILIES, Family, Field, Name, NftRule, PROTOCOL, Value, Verdict, bits, rule,
};

/// Up to this many counters or chains get a rule each, whose sets other chains can share.
const MAX_SEPARATE_RULES: usize = 2;
/// A search among ranges costs the kernel four times as much as a hash of one key. So narrow ranges are
/// listed key by key, up to this many keys for each range of a map, or this many in all for sources.
const KEYS_FOR_A_RANGE: usize = 4;
pub const SOURCE_KEYS: usize = 1024;
/// How many ranges a piece of a large map has. Most pieces have two or three times the minimum.
const PIECE: RangeInclusive<usize> = 128..=1024;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Target {
    Outcome(OutcomeId),
    Chain(Name),
}

type Run = (Interval, Target);

/// The plan's outcomes, and how a stage ends a packet with each.
#[derive(Clone, Copy)]
pub struct Outcomes<'a> {
    pub all: &'a [Outcome],
    pub counters: &'a [Name],
    /// The outcomes that are not counted here, but given a priority and sent to the chain `allowed`.
    pub priorities: &'a BTreeMap<OutcomeId, u32>,
    pub allowed: &'a Name,
    /// The chain that a passing packet jumps to before it is counted.
    pub admit: Option<&'a Name>,
}

pub struct Dispatcher<'a> {
    pub ruleset: &'a mut Ruleset,
    pub outcomes: Outcomes<'a>,
    pub has_chains_by_destination: bool,
}

impl Dispatcher<'_> {
    /// Returns the rules that give every packet this outcome.
    pub fn conclude(&mut self, id: OutcomeId) -> Vec<NftRule> {
        if let Some(&priority) = self.outcomes.priorities.get(&id) {
            // nft: meta priority set PRIORITY goto allowed
            return vec![rule().set_priority(priority).goto(self.outcomes.allowed)];
        }
        let admit =
            self.outcomes.admit.filter(|_| !self.outcomes.all[id].drops()).map(|admit| rule().jump(admit));
        // nft: counter name OUTCOME accept|goto ENDING
        admit.into_iter().chain([rule().count(&self.outcomes.counters[id]).then(self.ending(id))]).collect()
    }

    pub fn by_address(
        &mut self,
        targets: &Partition<IpAddr, Option<Target>>,
        side: fn(&Family) -> Field,
        spare_keys: usize,
    ) -> Vec<NftRule> {
        let mut chain = Vec::new();
        for family in FAMILIES {
            let (guard, field) = (rule().family(family), side(family));
            let all = || runs(targets, family.addresses, bits);
            let is_large = all().nth(*PIECE.end()).is_some();
            if is_large {
                let pieces = self.pieces(&guard, field, all());
                chain.extend(self.dispatch(&guard, field, pieces));
            } else {
                chain.extend(self.dispatch_by_key(&guard, field, all().collect(), spare_keys));
            }
        }
        chain
    }

    /// Puts the runs in chains of their own, and returns the range of each. A hash of its last address
    /// decides where a piece ends, so a new run moves no later piece's bounds.
    fn pieces(&mut self, guard: &NftRule, field: Field, runs: impl Iterator<Item = Run>) -> Vec<Run> {
        let (mut pieces, mut piece, mut runs) = (Vec::new(), Vec::<Run>::new(), runs.peekable());
        while let Some(run @ ((_, last), _)) = runs.next() {
            piece.push(run);
            let may_end = xxh3_64(&last.to_le_bytes()).is_multiple_of(2 * *PIECE.start() as u64);
            if may_end && PIECE.contains(&piece.len()) || piece.len() == *PIECE.end() || runs.peek().is_none()
            {
                let ((first, _), _) = piece[0];
                let chain = self.dispatch(guard, field, std::mem::take(&mut piece));
                pieces.push(((first, last), Target::Chain(self.ruleset.hashed_chain("among", chain))));
            }
        }
        pieces
    }

    pub fn by_port(
        &mut self,
        destination: Destination,
        targets: &Partition<ProtoPort, Option<Target>>,
    ) -> Vec<NftRule> {
        let mut chain = Vec::new();
        let mut split = Vec::new();
        for (protocol, field, window) in destination.port_fields() {
            if targets.within(window).nth(1).is_some() {
                split.push(protocol);
                let runs = runs(targets, window, |proto_port| proto_port.port.into()).collect();
                chain.extend(self.dispatch_by_key(&rule().protocol(protocol), field, runs, 0));
            }
        }
        let whole = (0..=u8::MAX).filter(|protocol| !split.contains(protocol)).flat_map(|protocol| {
            runs(targets, Range::one(ProtoPort { protocol, port: 0 }), |proto_port| {
                proto_port.protocol.into()
            })
        });
        chain.extend(self.dispatch(&rule(), PROTOCOL, whole.collect()));
        chain
    }

    /// Works as [`Self::dispatch`] does, but lists the narrowest runs first, key by key.
    fn dispatch_by_key(
        &mut self,
        guard: &NftRule,
        field: Field,
        runs: Vec<Run>,
        spare_keys: usize,
    ) -> Vec<NftRule> {
        // Older kernels validate each path through verdict maps, and chains by destination make many.
        let jumps = |(_, target): &Run| matches!(target, Target::Chain(_));
        if self.has_chains_by_destination && runs.iter().any(jumps) {
            return self.dispatch(guard, field, runs);
        }
        let room = (KEYS_FOR_A_RANGE * runs.len() + spare_keys) as u128;
        let widest = widest_that_fits(runs.iter().map(|&((first, last), _)| last - first), room);
        let (narrow, wide): (Vec<_>, _) =
            runs.into_iter().partition(|&((first, last), _)| Some(last - first) <= widest);
        let keys = |((first, last), target): Run| (first..=last).map(move |key| ((key, key), target.clone()));
        let narrow = narrow.into_iter().flat_map(keys).collect();
        [self.dispatch(guard, field, narrow), self.dispatch(guard, field, wide)].concat()
    }

    /// Returns rules that send a packet which passes `guard` to the target for its value of `field`.
    fn dispatch(&mut self, guard: &NftRule, field: Field, runs: Vec<Run>) -> Vec<NftRule> {
        let (mut cached, mut passing, mut passed_on) = (Vec::new(), Vec::new(), Vec::new());
        let mut by_ending = BTreeMap::<_, Vec<_>>::new();
        for (interval, target) in runs {
            match target {
                Target::Outcome(id) if self.outcomes.priorities.contains_key(&id) => {
                    cached.push((interval, self.outcomes.priorities[&id]));
                }
                Target::Outcome(id) => {
                    passing.extend((!self.outcomes.all[id].drops()).then_some(interval));
                    by_ending
                        .entry(self.ending(id))
                        .or_default()
                        .push((interval, self.outcomes.counters[id].clone()));
                }
                Target::Chain(chain) => passed_on.push((interval, chain)),
            }
        }
        // nft: GUARD FIELD VALUES meta priority set PRIORITY goto allowed
        // or:  GUARD meta priority set FIELD map @map_… goto allowed
        let directly = |test: NftRule, priority: &u32| test.set_priority(*priority);
        let by_map = |test: NftRule, field, map: &Name| test.set_priority_by(&[field], map);
        let tagging = self.select(field, cached, directly, Value::Priority, by_map);
        let mut chain: Vec<_> = tagging.into_iter().map(|rule| rule.goto(self.outcomes.allowed)).collect();
        if let Some(admit) = self.outcomes.admit.filter(|_| !passing.is_empty()) {
            // nft: GUARD FIELD PASSING jump admit|admit_out
            chain.push(self.ruleset.within(field, &passing).jump(admit));
        }
        for (ending, counters) in by_ending {
            // nft: GUARD FIELD VALUES counter name COUNTER accept|goto ENDING
            // or:  GUARD counter name FIELD map @map_… accept|goto ENDING
            let counting = self.select(field, counters, NftRule::count, Value::Counter, NftRule::count_by);
            chain.extend(counting.into_iter().map(|rule| rule.then(ending.clone())));
        }
        // nft: GUARD FIELD VALUES jump CHAIN
        // or:  GUARD FIELD vmap @map_…
        chain.extend(self.select(field, passed_on, NftRule::jump, Value::Jump, NftRule::verdict_by));
        chain.iter().map(|rule| guard.clone().and(rule)).collect()
    }

    pub fn ending(&mut self, id: OutcomeId) -> Verdict {
        let chain = ending_chain(&self.outcomes.all[id]);
        self.ruleset.awaited_chains.extend(chain.clone());
        chain.map_or(Verdict::Accept, Verdict::Goto)
    }

    /// Applies each range's counter, chain or priority: by a rule for each if they are few, or else by one map.
    fn select<T: Ord>(
        &mut self,
        field: Field,
        entries: Vec<(Interval, T)>,
        directly: fn(NftRule, &T) -> NftRule,
        value: fn(T) -> Value,
        by_map: fn(NftRule, Field, &Name) -> NftRule,
    ) -> Vec<NftRule> {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for (interval, name) in &entries {
            by_name.entry(name).or_default().push(*interval);
            if by_name.len() > MAX_SEPARATE_RULES {
                break;
            }
        }
        if by_name.len() <= MAX_SEPARATE_RULES {
            return by_name
                .iter()
                .map(|(name, intervals)| directly(self.ruleset.within(field, intervals), name))
                .collect();
        }
        let map = self.ruleset.intervals(
            "map",
            field,
            entries.into_iter().map(|(interval, name)| (interval, value(name))),
        );
        vec![by_map(rule(), field, &map)]
    }
}

/// Returns the greatest width in `ranges` such that all ranges up to that width hold at most `room` keys
/// between them. A width is a range's last key minus its first.
fn widest_that_fits(ranges: impl Iterator<Item = u128>, mut room: u128) -> Option<u128> {
    let mut ranges: Vec<_> = ranges.collect();
    ranges.sort_unstable();
    let fits = |alike: &&[u128]| {
        let keys = alike[0].saturating_add(1).saturating_mul(alike.len() as u128);
        room.checked_sub(keys).map(|left| room = left).is_some()
    };
    ranges.chunk_by(u128::eq).take_while(fits).last().map(|alike| alike[0])
}

fn runs<K: Key>(
    targets: &Partition<K, Option<Target>>,
    window: Range<K>,
    bits: impl Fn(K) -> u128,
) -> impl Iterator<Item = Run> {
    let run = move |(range, class): (Range<K>, usize)| {
        Some(((bits(range.first), bits(range.last)), targets.classes()[class].clone()?))
    };
    targets.within(window).filter_map(run)
}
