//! Lowering a stage's rules to maps: by source, then by protocol and port, then, where it matters, by
//! destination.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use rolewall_policy::net::{Partition, ProtoPort, Range, RangeSet};
use rolewall_policy::plan::{Addresses, Clause, ClauseSet, Delivery, Hook, Limit, OutcomeId, Rules};

use super::base_chains::admit_chain;
use super::builder::Ruleset;
use super::cache::{allowed_chain, priorities};
use super::dispatch::{Dispatcher, Outcomes, SOURCE_KEYS, Target};
use super::limits::excess_tests;
use super::linear::Linear;
use super::links::is_named;
use super::members::MemberSets;
use super::pods::prelude_chain;
use super::ports::Destination;
use crate::dataplane::nftables::expressions::{
    CT_STATUS, DESTINATION_TYPE_ON_LINK, Family, IPV4, LOCAL, Name, NftRule, STATUS_DNAT, Verdict, rule,
};
use crate::model::Desired;

/// Clauses are split into tiers, tried in turn, once their maps would hold more elements than this.
const MAX_ELEMENTS_IN_A_TIER: usize = 50_000;
/// They are also split once they would need more chains with maps than this.
const MAX_CHAINS_IN_A_TIER: usize = 256;
/// The kernel finds a set by searching a list, so thousands take minutes to make. Once there are this many,
/// the remaining clauses are tried one by one.
const MAX_SETS: usize = 1500;
type Ports = RangeSet<ProtoPort>;

/// The chains that choose between clauses by destination, by all that they depend on in those clauses.
type DestinationChains = HashMap<Vec<(Addresses, OutcomeId, Option<Limit>)>, Name>;

/// Returns the chain that accepts or drops each packet that the stage at `position` is about. `counters` has a name
/// for each of the plan's outcomes.
pub fn lower(
    ruleset: &mut Ruleset,
    Desired { without_members: plan, overlay_ports, .. }: &Desired,
    position: usize,
    counters: &[Name],
    members: &MemberSets,
) -> Name {
    let (stage, outcomes) = (&plan.stages[position], &plan.outcomes);
    let purpose = if stage.hook == Hook::Spoofed { "spoofed" } else { stage.hook.direction().name() };
    let admit = admit_chain(stage.hook);
    ruleset.awaited_chains.extend(admit.clone());
    let (priorities, allowed) = (&priorities(stage, outcomes), &allowed_chain(stage));
    ruleset.awaited_chains.extend((!priorities.is_empty()).then(|| allowed.clone()));
    let settings = Settings {
        outcomes: Outcomes { all: outcomes, counters, priorities, allowed, admit: admit.as_ref() },
        destination: Destination::NOW,
        hook: stage.hook,
        overlay_ports,
        position,
        members,
    };
    let decide = |ruleset: &mut Ruleset, rules: &Rules| settings.decide(ruleset, rules);
    if stage.hook == Hook::PodToService {
        let chain = Settings { destination: Destination::BEFORE_NAT, ..settings }
            .decide_matches(ruleset, &stage.rules);
        return ruleset.hashed_chain("service", chain);
    }
    if stage.hook.is_for_other_nodes() {
        let chain = settings.decide_for_nodes(ruleset, &stage.rules, prelude_chain(stage));
        return ruleset.hashed_chain("to_nodes", chain);
    }
    // Most rules are for the node itself. Asking that once spares each of them a map of destinations.
    let Some(own) = stage.rules.local_addresses() else {
        let chain = decide(ruleset, &stage.rules);
        return ruleset.hashed_chain(purpose, chain);
    };
    let local = decide(ruleset, &stage.rules.for_delivery(Delivery::Local));
    let transit = decide(ruleset, &stage.rules.for_delivery(Delivery::Transit));
    let chain = [end_unless_local(ruleset, own, transit), local].concat();
    ruleset.hashed_chain(purpose, chain)
}

/// Returns rules that take each packet through `transit`, which ends it, unless it is addressed to the node itself.
fn end_unless_local(ruleset: &mut Ruleset, own: &RangeSet<IpAddr>, transit: Vec<NftRule>) -> Vec<NftRule> {
    // NAT may lead to loopback, but a neighbour must not reach a loopback address directly.
    // nft: ip daddr 127.0.0.0/8 ct status dnat return
    let to_loopback = rule().family(&IPV4).masked(IPV4.destination, [0xff, 0, 0, 0], [127, 0, 0, 0]);
    let to_loopback = to_loopback.has(CT_STATUS, STATUS_DNAT).then(Verdict::Return);
    let transit = ruleset.hashed_chain("transit", [vec![to_loopback], transit].concat());
    // An address may have come while no agent was looking.
    // nft: ip daddr != OWN fib daddr . iif type != local jump transit_…
    let is_foreign = ruleset.not_among(|family| family.destination, own);
    is_foreign.map(|test| test.is_not(DESTINATION_TYPE_ON_LINK, LOCAL).jump(&transit)).into()
}

/// What is the same for all the rules of a stage.
#[derive(Clone, Copy)]
struct Settings<'a> {
    outcomes: Outcomes<'a>,
    destination: Destination,
    hook: Hook,
    overlay_ports: &'a BTreeSet<u16>,
    /// The stage's position in the plan.
    position: usize,
    members: &'a MemberSets,
}

impl<'a> Settings<'a> {
    /// Returns rules that end each packet.
    fn decide(self, ruleset: &mut Ruleset, rules: &Rules) -> Vec<NftRule> {
        let others = self.of(ruleset, rules).chain();
        let by_class =
            self.by_class(ruleset, rules, |ports| ports, |lowering, ports| lowering.chain_for(ports));
        if by_class.is_empty() {
            return others;
        }
        // nft: ip saddr @members_… jump members_…
        let by_class = ruleset.hashed_chain("members", by_class);
        self.members.is_member(None).into_iter().map(|test| test.jump(&by_class)).chain(others).collect()
    }

    /// Returns rules that end each packet for another node. Nodes are many, and of few kinds. So the destination comes
    /// first, and each kind has its own rules.
    fn decide_for_nodes(self, ruleset: &mut Ruleset, rules: &Rules, prelude: Name) -> Vec<NftRule> {
        let kinds = rules.classify_addresses(0..rules.clauses.len(), |clause| &clause.to).map(|clauses| {
            clauses.minimum()?;
            let chain = self.decide(ruleset, &rules.for_destinations(&clauses));
            Some(Target::Chain(ruleset.hashed_chain("node", chain)))
        });
        let nodes = kinds.within(Range::ALL).filter(|&(_, kind)| kinds.classes()[kind].is_some());
        let nodes = nodes.map(|(range, _)| range).collect();
        let destination = |family: &Family| family.destination;
        // nft: ip daddr != NODES return
        // nft: jump PRELUDE
        let mut chain =
            Vec::from(ruleset.not_among(destination, &nodes).map(|test| test.then(Verdict::Return)));
        chain.push(rule().jump(&prelude));
        ruleset.awaited_chains.insert(prelude);
        chain.extend(self.of(ruleset, rules).dispatcher().by_address(&kinds, destination, SOURCE_KEYS));
        chain
    }

    /// Returns rules that end each packet but those whose outcome is the stage's `otherwise`. Those leave the chain
    /// for good, so a class's rules must cover every port.
    fn decide_matches(self, ruleset: &mut Ruleset, rules: &Rules) -> Vec<NftRule> {
        let others = self.of(ruleset, rules).matches();
        [self.by_class(ruleset, rules, |_| RangeSet::all(), |lowering, _| lowering.matches()), others]
            .concat()
    }

    /// Returns rules that send a workload's pod to what `lower` makes of the rules for its class. `widen` is given the
    /// ports on which the class has rules of its own, and says which ports to lower.
    fn by_class(
        self,
        ruleset: &mut Ruleset,
        rules: &Rules,
        widen: fn(Ports) -> Ports,
        lower: fn(&mut Lowering<'_>, &Ports) -> Vec<NftRule>,
    ) -> Vec<NftRule> {
        // A member's outcomes are not cached, since the cache would outlast the pod.
        let priorities = &BTreeMap::new();
        let settings = Settings { outcomes: Outcomes { priorities, ..self.outcomes }, ..self };
        let (mut chain, mut shared) = (Vec::new(), DestinationChains::new());
        for (class, holds) in self.members.classes_at(self.position) {
            let ports = rules.ports_for_members(holds);
            if ports.is_empty() {
                continue;
            }
            let ports = widen(ports);
            let rules = rules.for_source(holds, &ports);
            let mut lowering = Lowering { destination_chains: shared, ..settings.of(ruleset, &rules) };
            let of_class = lower(&mut lowering, &ports);
            shared = lowering.destination_chains;
            // nft: ip saddr @members_…_CLASS goto class_…
            let of_class = ruleset.hashed_chain("class", of_class);
            chain.extend(self.members.is_member(Some(class)).map(|test| test.goto(&of_class)));
        }
        chain
    }

    fn of(self, ruleset: &'a mut Ruleset, rules: &'a Rules) -> Lowering<'a> {
        Lowering { ruleset, rules, settings: self, destination_chains: HashMap::new() }
    }
}

struct Lowering<'a> {
    ruleset: &'a mut Ruleset,
    rules: &'a Rules,
    settings: Settings<'a>,
    destination_chains: DestinationChains,
}

impl Lowering<'_> {
    fn dispatcher(&mut self) -> Dispatcher<'_> {
        let has_chains_by_destination = !self.destination_chains.is_empty();
        Dispatcher { ruleset: self.ruleset, outcomes: self.settings.outcomes, has_chains_by_destination }
    }

    fn by_port(&mut self, targets: &Partition<ProtoPort, Option<Target>>) -> Vec<NftRule> {
        let destination = self.settings.destination;
        self.dispatcher().by_port(destination, targets)
    }

    fn chain(&mut self) -> Vec<NftRule> {
        let otherwise = self.rules.otherwise;
        [self.matches(), self.dispatcher().conclude(otherwise)].concat()
    }

    /// Returns rules that end each packet to one of `ports`.
    fn chain_for(&mut self, ports: &Ports) -> Vec<NftRule> {
        let otherwise = Target::Outcome(self.rules.otherwise);
        let unmatched = self
            .rules
            .fallbacks
            .iter()
            .filter(|(_, outcome)| *outcome != self.rules.otherwise)
            .fold(ports.clone(), |rest, (settled, _)| rest.without(settled));
        let unmatched = Partition::of_layers([&unmatched].into_iter())
            .map(|layers| layers.minimum().map(|_| otherwise.clone()));
        [self.matches(), self.by_port(&unmatched)].concat()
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

    /// Returns the rules that end each packet which `clause` matches.
    fn conclude_clause(&mut self, clause: &Clause) -> Vec<NftRule> {
        let mut chain = Vec::new();
        if let Some(Limit { rate, excess }) = clause.limit {
            let Settings { outcomes, overlay_ports, .. } = self.settings;
            // nft: OVER_THE_LIMIT counter name EXCESS goto ENDING
            let ending = rule().count(&outcomes.counters[excess]).then(self.dispatcher().ending(excess));
            let tests = excess_tests(self.ruleset, rate, &outcomes.all[excess], overlay_ports);
            chain.extend(tests.into_iter().map(|test| test.and(&ending)));
        }
        [chain, self.dispatcher().conclude(clause.outcome)].concat()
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
        self.dispatcher().by_address(&sources, |family| family.source, SOURCE_KEYS)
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
        let clauses = candidates.iter().map(|&clause| &rules.clauses[clause]);
        let choices = clauses.map(|clause| (clause.to.clone(), clause.outcome, clause.limit)).collect();
        if let Some(chain) = self.destination_chains.get(&choices) {
            return Some(Target::Chain(chain.clone()));
        }
        let destinations = rules
            .classify_addresses(candidates.iter().copied(), |clause| &clause.to)
            .map(|clauses| Some(self.target(&rules.clauses[clauses.minimum()?])));
        let address = self.settings.destination.address;
        let chain = self.dispatcher().by_address(&destinations, address, 0);
        let chain = self.ruleset.hashed_chain("to", chain);
        self.destination_chains.insert(choices, chain.clone());
        Some(Target::Chain(chain))
    }
}
