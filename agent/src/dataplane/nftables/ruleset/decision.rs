//! Lowering a stage's rules to maps: by source, then by protocol and port, then, where it matters, by
//! destination.
//!
//! The last step counts through a map of counters and not through a chain for each rule. Older
//! kernels validate every path through verdict maps on each commit, and there would be one for each
//! address times each port.
//!
//! A large map of addresses is cut into pieces. When a Node comes or goes, the next generation shares
//! with the last one every piece but the one that holds that Node.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use rolewall_policy::net::{Key, Partition, ProtoPort, Range, RangeSet};
use rolewall_policy::plan::{
    Addresses, Clause, ClauseSet, Delivery, Hook, Limit, Outcome, OutcomeId, Rules, Stage,
};
use xxhash_rust::xxh3::xxh3_64;

use super::base_chains::admit_chain;
use super::builder::{Interval, Ruleset};
use super::cache::{allowed_chain, priorities};
use super::limits::excess_tests;
use super::linear::Linear;
use super::links::is_named;
use super::pods::prelude_chain;
use super::ports::Destination;
use super::sampling::ending_chain;
use crate::dataplane::nftables::expressions::{
    CT_STATUS, DESTINATION_TYPE_ON_LINK, FAMILIES, Family, Field, IPV4, LOCAL, Name, NftRule, PROTOCOL,
    STATUS_DNAT, Value, Verdict, bits, rule,
};

/// Clauses are split into tiers, tried in turn, once their maps would hold more elements than this.
const MAX_ELEMENTS_IN_A_TIER: usize = 50_000;
/// They are also split once they would need more chains with maps than this.
const MAX_CHAINS_IN_A_TIER: usize = 256;
/// The kernel finds a set by searching a list, so thousands take minutes to make. Once there are this many,
/// the remaining clauses are tried one by one.
const MAX_SETS: usize = 1500;
/// Up to this many counters or chains get a rule each, whose sets other chains can share.
const MAX_SEPARATE_RULES: usize = 2;
/// A search among ranges costs the kernel four times as much as a hash of one key. So narrow ranges are
/// listed key by key, up to this many keys for each range of a map, or this many in all for sources.
const KEYS_FOR_A_RANGE: usize = 4;
const SOURCE_KEYS: usize = 1024;
/// How many ranges a piece of a large map has. Most pieces have two or three times the minimum.
const PIECE: RangeInclusive<usize> = 128..=1024;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Target {
    Outcome(OutcomeId),
    Chain(Name),
}

type Run = (Interval, Target);

/// Returns the chain that accepts or drops each packet that the stage is about. `counters` has a name for each of `outcomes`.
pub fn lower(
    ruleset: &mut Ruleset,
    stage: &Stage,
    outcomes: &[Outcome],
    counters: &[Name],
    overlay_ports: &BTreeSet<u16>,
) -> Name {
    let purpose = if stage.hook == Hook::Spoofed { "spoofed" } else { stage.hook.direction().name() };
    let admit = admit_chain(stage.hook);
    ruleset.awaited_chains.extend(admit.clone());
    let (priorities, allowed) = (&priorities(stage, outcomes), &allowed_chain(stage));
    ruleset.awaited_chains.extend((!priorities.is_empty()).then(|| allowed.clone()));
    let lowering = Settings {
        outcomes,
        counters,
        priorities,
        allowed,
        admit: admit.as_ref(),
        destination: Destination::NOW,
        hook: stage.hook,
        overlay_ports,
    };
    let decide = |ruleset: &mut Ruleset, rules: &Rules| lowering.of(ruleset, rules).chain();
    if stage.hook == Hook::PodToService {
        let chain =
            Settings { destination: Destination::BEFORE_NAT, ..lowering }.of(ruleset, &stage.rules).matches();
        return ruleset.hashed_chain("service", chain);
    }
    // Nodes are many, and of few kinds. So the destination comes first, and each kind has its own rules.
    if stage.hook.is_for_other_nodes() {
        let (rules, prelude) = (&stage.rules, prelude_chain(stage));
        ruleset.awaited_chains.insert(prelude.clone());
        let kinds = rules.classify_addresses(0..rules.clauses.len(), |clause| &clause.to).map(|clauses| {
            clauses.minimum()?;
            // nft: jump PRELUDE
            let chain =
                [vec![rule().jump(&prelude)], decide(ruleset, &rules.for_destinations(&clauses))].concat();
            Some(Target::Chain(ruleset.hashed_chain("node", chain)))
        });
        let chain = lowering.of(ruleset, rules).by_address(&kinds, |family| family.destination, SOURCE_KEYS);
        return ruleset.hashed_chain("to_nodes", chain);
    }
    // Most rules are for the node itself. Asking that once spares each of them a map of destinations.
    let Some(own) = stage.rules.local_addresses() else {
        let chain = decide(ruleset, &stage.rules);
        return ruleset.hashed_chain(purpose, chain);
    };
    let local = decide(ruleset, &stage.rules.for_delivery(Delivery::Local));
    let local = ruleset.hashed_chain("local", local);
    // nft: ip daddr OWN goto local_…, and the same for the other tests of `is_local`
    let mut chain: Vec<_> = is_local(ruleset, own).into_iter().map(|test| test.goto(&local)).collect();
    chain.extend(decide(ruleset, &stage.rules.for_delivery(Delivery::Transit)));
    ruleset.hashed_chain(purpose, chain)
}

/// Returns tests of which one passes for a packet that is addressed to the node itself.
fn is_local(ruleset: &mut Ruleset, own: &RangeSet<IpAddr>) -> Vec<NftRule> {
    let mut tests = ruleset.among(|family| family.destination, own);
    // An address may have come while no agent was looking.
    // nft: fib daddr . iif type local
    tests.push(rule().is(DESTINATION_TYPE_ON_LINK, LOCAL));
    // NAT may lead to loopback, but a neighbour must not reach a loopback address directly.
    // nft: ip daddr 127.0.0.0/8 ct status dnat
    let to_loopback = rule().family(&IPV4).masked(IPV4.destination, [0xff, 0, 0, 0], [127, 0, 0, 0]);
    tests.push(to_loopback.has(CT_STATUS, STATUS_DNAT));
    tests
}

/// What is the same for all the rules of a stage.
#[derive(Clone, Copy)]
struct Settings<'a> {
    outcomes: &'a [Outcome],
    counters: &'a [Name],
    /// The outcomes that are not counted here, but given a priority and sent to the chain `allowed`.
    priorities: &'a BTreeMap<OutcomeId, u32>,
    allowed: &'a Name,
    /// The chain that a passing packet jumps to before it is counted.
    admit: Option<&'a Name>,
    destination: Destination,
    hook: Hook,
    overlay_ports: &'a BTreeSet<u16>,
}

impl<'a> Settings<'a> {
    fn of(self, ruleset: &'a mut Ruleset, rules: &'a Rules) -> Lowering<'a> {
        Lowering { ruleset, rules, settings: self, destination_chains: HashMap::new() }
    }
}

struct Lowering<'a> {
    ruleset: &'a mut Ruleset,
    rules: &'a Rules,
    settings: Settings<'a>,
    destination_chains: HashMap<Vec<usize>, Name>,
}

impl Lowering<'_> {
    fn chain(mut self) -> Vec<NftRule> {
        [self.matches(), self.conclude(self.rules.otherwise)].concat()
    }

    /// Returns rules that end each packet but those whose outcome is the stage's `otherwise`.
    fn matches(&mut self) -> Vec<NftRule> {
        let rules = self.rules;
        let (mut chain, mut start) = (Vec::new(), 0);
        // Each run of clauses that are for the same links is a tier of its own.
        for run in rules.clauses.chunk_by(|one, next| one.links == next.links) {
            let tier = self.tier(start..start + run.len());
            if let Some(globs) = &run[0].links {
                // nft: iifname|oifname NAME jump on_links_…
                let tier = self.ruleset.hashed_chain("on_links", tier);
                chain.extend(is_named(globs, self.settings.hook).into_iter().map(|test| test.jump(&tier)));
            } else {
                chain.extend(tier);
            }
            start += run.len();
        }
        let fallbacks = Partition::of_layers(rules.fallbacks.iter().map(|(ports, _)| ports)).map(|layers| {
            let outcome = rules.fallbacks[layers.minimum()?].1;
            (outcome != rules.otherwise).then_some(Target::Outcome(outcome))
        });
        chain.extend(self.by_port(&fallbacks));
        chain
    }

    /// Returns the rules that give every packet this outcome.
    fn conclude(&mut self, id: OutcomeId) -> Vec<NftRule> {
        if let Some(&priority) = self.settings.priorities.get(&id) {
            // nft: meta priority set PRIORITY goto allowed
            return vec![rule().set_priority(priority).goto(self.settings.allowed)];
        }
        let admit = self
            .settings
            .admit
            .filter(|_| !self.settings.outcomes[id].drops())
            .map(|admit| rule().jump(admit));
        // nft: counter name OUTCOME accept|goto ENDING
        admit.into_iter().chain([rule().count(&self.settings.counters[id]).then(self.ending(id))]).collect()
    }

    /// Returns the rules that end each packet which `clause` matches.
    fn conclude_clause(&mut self, clause: &Clause) -> Vec<NftRule> {
        let mut chain = Vec::new();
        if let Some(Limit { rate, excess }) = clause.limit {
            let Settings { outcomes, counters, overlay_ports, .. } = self.settings;
            // nft: OVER_THE_LIMIT counter name EXCESS goto ENDING
            let ending = rule().count(&counters[excess]).then(self.ending(excess));
            let tests = excess_tests(self.ruleset, rate, &outcomes[excess], overlay_ports);
            chain.extend(tests.into_iter().map(|test| test.and(&ending)));
        }
        [chain, self.conclude(clause.outcome)].concat()
    }

    fn target(&mut self, clause: &Clause) -> Target {
        if clause.limit.is_none() {
            return Target::Outcome(clause.outcome);
        }
        let chain = self.conclude_clause(clause);
        Target::Chain(self.ruleset.hashed_chain("limit", chain))
    }

    fn tier(&mut self, clauses: std::ops::Range<usize>) -> Vec<NftRule> {
        if self.ruleset.set_count() >= MAX_SETS {
            let (mut linear, rules) = (Linear::new(self.rules, self.settings.destination), self.rules);
            let lower = |clause: &Clause| {
                let conclusion = self.conclude_clause(clause);
                linear.clause(self.ruleset, clause, conclusion)
            };
            return rules.clauses[clauses].iter().flat_map(lower).collect();
        }
        let sources = self.rules.classify_addresses(clauses.clone(), |clause| &clause.from);
        let ports_of = |clause: usize| self.rules.clauses[clause].ports.len();
        let elements: usize = sources.classes().iter().flat_map(ClauseSet::ones).map(ports_of).sum();
        // Another tier repeats the addresses, so it must save more than they cost.
        let is_too_large = elements > MAX_ELEMENTS_IN_A_TIER.max(2 * sources.within(Range::ALL).count());
        if clauses.len() > 1 && (is_too_large || self.needs_too_many_maps(&sources)) {
            let middle = clauses.start.midpoint(clauses.end);
            return [self.tier(clauses.start..middle), self.tier(middle..clauses.end)].concat();
        }
        let sources = sources.map(|clauses| self.source_chain(&clauses));
        self.by_address(&sources, |family| family.source, SOURCE_KEYS)
    }

    fn needs_too_many_maps(&self, sources: &Partition<IpAddr, ClauseSet>) -> bool {
        let has_destinations = |clause: &usize| self.rules.clauses[*clause].to != Addresses::Any;
        let (mut by_port, mut by_destination) = (0, HashSet::new());
        sources.classes().iter().any(|clauses| {
            let port_ranges: usize =
                clauses.ones().map(|clause| self.rules.clauses[clause].ports.len()).sum();
            by_port += usize::from(port_ranges > 1);
            if clauses.ones().any(|clause| has_destinations(&clause)) {
                let candidates = self.candidates_by_port(clauses);
                let lists = candidates.classes().iter();
                by_destination
                    .extend(lists.filter(|list| list.first().is_some_and(has_destinations)).cloned());
            }
            by_port + by_destination.len() > MAX_CHAINS_IN_A_TIER
        })
    }

    /// Lists, for each protocol and port, those of `clauses` that some destination may choose.
    fn candidates_by_port(&self, clauses: &ClauseSet) -> Partition<ProtoPort, Vec<usize>> {
        let (all, clauses) = (&self.rules.clauses, Vec::from_iter(clauses.ones()));
        Partition::of_layers(clauses.iter().map(|&clause| &all[clause].ports)).map(|layers| {
            let mut candidates = Vec::new();
            for clause in layers.ones().map(|layer| clauses[layer]) {
                candidates.push(clause);
                if all[clause].to == Addresses::Any {
                    break;
                }
            }
            candidates
        })
    }

    fn source_chain(&mut self, clauses: &ClauseSet) -> Option<Target> {
        clauses.minimum()?;
        let ports = self.candidates_by_port(clauses).map(|candidates| self.first_match(candidates));
        let chain = self.by_port(&ports);
        Some(Target::Chain(self.ruleset.hashed_chain("from", chain)))
    }

    /// Decides between clauses that all match the source, the protocol and the port.
    fn first_match(&mut self, candidates: Vec<usize>) -> Option<Target> {
        let rules = self.rules;
        let first = &rules.clauses[*candidates.first()?];
        if first.to == Addresses::Any {
            return Some(self.target(first));
        }
        if let Some(chain) = self.destination_chains.get(&candidates) {
            return Some(Target::Chain(chain.clone()));
        }
        let destinations = rules
            .classify_addresses(candidates.iter().copied(), |clause| &clause.to)
            .map(|clauses| Some(self.target(&rules.clauses[clauses.minimum()?])));
        let chain = self.by_address(&destinations, self.settings.destination.address, 0);
        let chain = self.ruleset.hashed_chain("to", chain);
        self.destination_chains.insert(candidates, chain.clone());
        Some(Target::Chain(chain))
    }

    fn by_address(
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

    fn by_port(&mut self, targets: &Partition<ProtoPort, Option<Target>>) -> Vec<NftRule> {
        let mut chain = Vec::new();
        let mut split = Vec::new();
        for (protocol, field, window) in self.settings.destination.port_fields() {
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

    /// Returns rules that send a packet which passes `guard` to the target for its value of `field`.
    fn dispatch(&mut self, guard: &NftRule, field: Field, runs: Vec<Run>) -> Vec<NftRule> {
        let (mut cached, mut passing, mut passed_on) = (Vec::new(), Vec::new(), Vec::new());
        let mut by_ending = BTreeMap::<_, Vec<_>>::new();
        for (interval, target) in runs {
            match target {
                Target::Outcome(id) if self.settings.priorities.contains_key(&id) => {
                    cached.push((interval, self.settings.priorities[&id]));
                }
                Target::Outcome(id) => {
                    passing.extend((!self.settings.outcomes[id].drops()).then_some(interval));
                    by_ending
                        .entry(self.ending(id))
                        .or_default()
                        .push((interval, self.settings.counters[id].clone()));
                }
                Target::Chain(chain) => passed_on.push((interval, chain)),
            }
        }
        // nft: GUARD FIELD VALUES meta priority set PRIORITY goto allowed
        // or:  GUARD meta priority set FIELD map @map_… goto allowed
        let directly = |test: NftRule, priority: &u32| test.set_priority(*priority);
        let by_map = |test: NftRule, field, map: &Name| test.set_priority_by(&[field], map);
        let tagging = self.select(field, cached, directly, Value::Priority, by_map);
        let mut chain: Vec<_> = tagging.into_iter().map(|rule| rule.goto(self.settings.allowed)).collect();
        if let Some(admit) = self.settings.admit.filter(|_| !passing.is_empty()) {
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

    fn ending(&mut self, id: OutcomeId) -> Verdict {
        let chain = ending_chain(&self.settings.outcomes[id]);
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
