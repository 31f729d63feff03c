//! A stage's rules as maps: by source, then by service, then, where it matters, by destination.
//!
//! The last step counts through a map of counters and not through a chain for each rule. Older
//! kernels validate every path through verdict maps on each commit, and there would be one for each
//! address times each port.
//!
//! A large map of addresses is cut into pieces. When a Node comes or goes, the next generation shares
//! all the pieces but its own with the last.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use rolewall_policy::net::{Key, Partition, Service, Span, Spans, WITH_PORTS, WITH_TYPES};
use rolewall_policy::plan::{Addresses, ClauseSet, Delivery, Rules, Series, SeriesId, Stage};
use xxhash_rust::xxh3::xxh3_64;

use super::base_chains::admit_chain;
use super::builder::{Range, Section};
use super::sampling::ending_chain;
use crate::dataplane::nftables::expressions::{
    CT_STATUS, DESTINATION_PORT, DESTINATION_TYPE_ON_LINK, FAMILIES, Family, Field, IPV4, IPV6, LOCAL, Name,
    PROTOCOL, Rule, STATUS_DNAT, Value, Verdict, bits, rule,
};

/// Clauses are split into tiers, tried in turn, once their maps would hold more elements than this.
const MOST_ELEMENTS_IN_A_TIER: usize = 50_000;
/// Up to this many outcomes get a rule each, whose sets other chains can share.
const MOST_SEPARATE_RULES: usize = 2;
/// A search among ranges costs the kernel four times as much as a hash of one key. So narrow ranges are
/// listed key by key, up to this many keys for each range of a map, or this many in all for sources.
const KEYS_FOR_A_RANGE: usize = 4;
const SOURCE_KEYS: usize = 1024;
/// How many ranges a piece of a large map has. Most have two or three times the least.
const PIECE: RangeInclusive<usize> = 128..=1024;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Target {
    Outcome(SeriesId),
    Chain(Name),
}

type Run = (Range, Target);

/// Returns the chain that accepts or drops every packet. `counters` has one for each of `series`.
pub fn lower(section: &mut Section, stage: &Stage, series: &[Series], counters: &[Name]) -> Name {
    let (purpose, admit) = (stage.door.direction().name(), admit_chain(stage.door));
    section.awaited_chains.extend(admit.clone());
    let decide = |section: &mut Section, rules: &Rules| {
        let admit = admit.clone();
        Lowering { section, rules, series, counters, admit, destination_chains: HashMap::new() }.chain()
    };
    // Most rules are for the node itself. Asking that once spares each of them a map of destinations.
    let Some(own) = stage.rules.local_addresses() else {
        let chain = decide(section, &stage.rules);
        return section.new_chain(purpose, chain);
    };
    let local = decide(section, &stage.rules.for_delivery(Delivery::Local));
    let local = section.new_chain("local", local);
    let mut chain: Vec<_> = is_local(section, own).into_iter().map(|test| test.goto(&local)).collect();
    chain.extend(decide(section, &stage.rules.for_delivery(Delivery::Transit)));
    section.new_chain(purpose, chain)
}

/// Tests of which one passes for a packet that is addressed to the node itself.
fn is_local(section: &mut Section, own: &Spans<IpAddr>) -> Vec<Rule> {
    let mut tests = section.among(|family| family.destination, own);
    // fib daddr . iif type local: an address that came while no agent was looking.
    tests.push(rule().is(DESTINATION_TYPE_ON_LINK, LOCAL));
    // ip daddr 127.0.0.0/8 ct status dnat: NAT may lead to loopback, and a neighbour may not dial it.
    let to_loopback = rule().family(&IPV4).masked(IPV4.destination, [0xff, 0, 0, 0], [127, 0, 0, 0]);
    tests.push(to_loopback.has(CT_STATUS, STATUS_DNAT));
    tests
}

struct Lowering<'a> {
    section: &'a mut Section,
    rules: &'a Rules,
    series: &'a [Series],
    counters: &'a [Name],
    /// What passes jumps there before it is counted.
    admit: Option<Name>,
    destination_chains: HashMap<Vec<usize>, Name>,
}

impl Lowering<'_> {
    fn chain(mut self) -> Vec<Rule> {
        let rules = self.rules;
        let mut chain = self.tier(0..rules.clauses.len());
        let fallbacks =
            Partition::of_layers(rules.fallbacks.iter().map(|(services, _)| services)).map(|layers| {
                let series = rules.fallbacks[layers.minimum()?].1;
                (series != rules.otherwise).then_some(Target::Outcome(series))
            });
        chain.extend(self.by_service(&fallbacks));
        if !self.series[rules.otherwise].drops() {
            chain.extend(self.admit.iter().map(|admit| rule().jump(admit)));
        }
        chain.push(rule().count(&self.counters[rules.otherwise]).then(self.ending(rules.otherwise)));
        chain
    }

    fn tier(&mut self, clauses: std::ops::Range<usize>) -> Vec<Rule> {
        let sources = self.rules.classify_addresses(clauses.clone(), |clause| &clause.from);
        let services_of = |clause: usize| self.rules.clauses[clause].services.len();
        let elements: usize = sources.classes().iter().flat_map(ClauseSet::ones).map(services_of).sum();
        // Another tier repeats the addresses, so it must save more than they cost.
        if clauses.len() > 1 && elements > MOST_ELEMENTS_IN_A_TIER.max(2 * sources.within(Span::ALL).count())
        {
            let middle = clauses.start.midpoint(clauses.end);
            return [self.tier(clauses.start..middle), self.tier(middle..clauses.end)].concat();
        }
        let sources = sources.map(|clauses| self.source_chain(&clauses));
        self.by_address(&sources, |family| family.source, SOURCE_KEYS)
    }

    fn source_chain(&mut self, clauses: &ClauseSet) -> Option<Target> {
        let clauses: Vec<_> = clauses.ones().collect();
        if clauses.is_empty() {
            return None;
        }
        let rules = self.rules;
        let services = Partition::of_layers(clauses.iter().map(|&clause| &rules.clauses[clause].services));
        let services = services.map(|layers| self.first_match(layers.ones().map(|layer| clauses[layer])));
        let chain = self.by_service(&services);
        Some(Target::Chain(self.section.new_chain("from", chain)))
    }

    /// Decides between clauses that all hold the source and the service.
    fn first_match(&mut self, clauses: impl Iterator<Item = usize>) -> Option<Target> {
        let rules = self.rules;
        let mut candidates = Vec::new();
        for clause in clauses {
            let takes_all = rules.clauses[clause].to == Addresses::Any;
            if takes_all && candidates.is_empty() {
                return Some(Target::Outcome(rules.clauses[clause].series));
            }
            candidates.push(clause);
            if takes_all {
                break;
            }
        }
        if candidates.is_empty() {
            return None;
        }
        if let Some(chain) = self.destination_chains.get(&candidates) {
            return Some(Target::Chain(chain.clone()));
        }
        let destinations = rules
            .classify_addresses(candidates.iter().copied(), |clause| &clause.to)
            .map(|clauses| Some(Target::Outcome(rules.clauses[clauses.minimum()?].series)));
        let chain = self.by_address(&destinations, |family| family.destination, 0);
        let chain = self.section.new_chain("to", chain);
        self.destination_chains.insert(candidates, chain.clone());
        Some(Target::Chain(chain))
    }

    fn by_address(
        &mut self,
        targets: &Partition<IpAddr, Option<Target>>,
        side: fn(&Family) -> Field,
        spare_keys: usize,
    ) -> Vec<Rule> {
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

    /// Puts the runs in chains of their own, and returns the range of each. A piece ends where its
    /// last address says so, so a new run moves no later piece's bounds.
    fn pieces(&mut self, guard: &Rule, field: Field, runs: impl Iterator<Item = Run>) -> Vec<Run> {
        let (mut pieces, mut piece, mut runs) = (Vec::new(), Vec::<Run>::new(), runs.peekable());
        while let Some(run @ ((_, last), _)) = runs.next() {
            piece.push(run);
            let may_end = xxh3_64(&last.to_le_bytes()).is_multiple_of(2 * *PIECE.start() as u64);
            if may_end && PIECE.contains(&piece.len()) || piece.len() == *PIECE.end() || runs.peek().is_none()
            {
                let ((first, _), _) = piece[0];
                let chain = self.dispatch(guard, field, std::mem::take(&mut piece));
                pieces.push(((first, last), Target::Chain(self.section.new_chain("among", chain))));
            }
        }
        pieces
    }

    fn by_service(&mut self, targets: &Partition<Service, Option<Target>>) -> Vec<Rule> {
        let mut chain = Vec::new();
        let mut split = Vec::new();
        let ports = WITH_PORTS.map(|protocol| (protocol, DESTINATION_PORT, u16::MAX));
        let types =
            WITH_TYPES.map(|p| (p, if p == IPV4.icmp { IPV4.icmp_type } else { IPV6.icmp_type }, 255));
        for (protocol, field, last) in ports.into_iter().chain(types) {
            let window = Span { last: Service { protocol, port: last }, ..Service::all_of(protocol) };
            if targets.within(window).nth(1).is_some() {
                split.push(protocol);
                let runs = runs(targets, window, |service| service.port.into()).collect();
                chain.extend(self.dispatch_by_key(&rule().protocol(protocol), field, runs, 0));
            }
        }
        let whole = (0..=u8::MAX).filter(|protocol| !split.contains(protocol)).flat_map(|protocol| {
            runs(targets, Span::one(Service { protocol, port: 0 }), |service| service.protocol.into())
        });
        chain.extend(self.dispatch(&rule(), PROTOCOL, whole.collect()));
        chain
    }

    /// The same as [`Self::dispatch`], but the narrowest runs come first, key by key.
    fn dispatch_by_key(
        &mut self,
        guard: &Rule,
        field: Field,
        runs: Vec<Run>,
        spare_keys: usize,
    ) -> Vec<Rule> {
        // Older kernels validate each path through verdict maps, and chains by destination make many.
        let jumps = |(_, target): &Run| matches!(target, Target::Chain(_));
        if !self.destination_chains.is_empty() && runs.iter().any(jumps) {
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

    /// Rules that send a packet which passes `guard` to the target for its value of `field`.
    fn dispatch(&mut self, guard: &Rule, field: Field, runs: Vec<Run>) -> Vec<Rule> {
        let (mut passing, mut by_ending, mut passed_on) =
            (Vec::new(), BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (range, target) in runs {
            match target {
                Target::Outcome(id) => {
                    passing.extend((!self.series[id].drops()).then_some(range));
                    by_ending.entry(self.ending(id)).or_default().push((range, self.counters[id].clone()));
                }
                Target::Chain(chain) => passed_on.push((range, chain)),
            }
        }
        let mut chain = Vec::new();
        if let Some(admit) = self.admit.as_ref().filter(|_| !passing.is_empty()) {
            chain.push(self.section.within(field, &passing).jump(admit));
        }
        for (ending, counters) in by_ending {
            let counting = self.select(field, counters, Rule::count, Value::Counter, Rule::count_by);
            chain.extend(counting.into_iter().map(|rule| rule.then(ending.clone())));
        }
        chain.extend(self.select(field, passed_on, Rule::jump, Value::Jump, Rule::verdict_by));
        chain.iter().map(|rule| guard.clone().and(rule)).collect()
    }

    fn ending(&mut self, id: SeriesId) -> Verdict {
        let chain = ending_chain(&self.series[id]);
        self.section.awaited_chains.extend(chain.clone());
        chain.map_or(Verdict::Accept, Verdict::Goto)
    }

    /// Applies each range's named counter or chain: by a rule for each name if they are few, or
    /// else by one map.
    fn select(
        &mut self,
        field: Field,
        entries: Vec<(Range, Name)>,
        directly: fn(Rule, &Name) -> Rule,
        value: fn(Name) -> Value,
        by_map: fn(Rule, Field, &Name) -> Rule,
    ) -> Vec<Rule> {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for (range, name) in &entries {
            by_name.entry(name).or_default().push(*range);
            if by_name.len() > MOST_SEPARATE_RULES {
                break;
            }
        }
        if by_name.len() <= MOST_SEPARATE_RULES {
            return by_name
                .iter()
                .map(|(name, ranges)| directly(self.section.within(field, ranges), name))
                .collect();
        }
        let map =
            self.section.ranges("map", field, entries.into_iter().map(|(range, name)| (range, value(name))));
        vec![by_map(rule(), field, &map)]
    }
}

/// The greatest of `spans` such that it and all lesser ones hold no more than `room` keys.
fn widest_that_fits(spans: impl Iterator<Item = u128>, mut room: u128) -> Option<u128> {
    let mut spans: Vec<_> = spans.collect();
    spans.sort_unstable();
    let fits = |alike: &&[u128]| {
        let keys = alike[0].saturating_add(1).saturating_mul(alike.len() as u128);
        room.checked_sub(keys).map(|left| room = left).is_some()
    };
    spans.chunk_by(u128::eq).take_while(fits).last().map(|alike| alike[0])
}

fn runs<K: Key>(
    targets: &Partition<K, Option<Target>>,
    window: Span<K>,
    bits: impl Fn(K) -> u128,
) -> impl Iterator<Item = Run> {
    let run = move |(span, class): (Span<K>, usize)| {
        Some(((bits(span.first), bits(span.last)), targets.classes()[class].clone()?))
    };
    targets.within(window).filter_map(run)
}
