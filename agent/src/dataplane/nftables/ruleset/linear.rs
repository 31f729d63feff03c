//! Lowering clauses one by one, with hardly any sets. It is slow for packets, and is only for the last clauses of
//! a policy whose rules overlap so much that their maps would take the kernel minutes to make.

use std::collections::HashMap;

use rolewall_policy::plan::{Clause, Rules};

use super::builder::Ruleset;
use super::ports::Destination;
use crate::dataplane::nftables::expressions::{FAMILIES, Family, Field, NftRule, Verdict, bits, rule};

pub struct Linear<'a> {
    rules: &'a Rules,
    destination: Destination,
    /// The tests for each group of addresses, in the field that they are made for.
    groups: HashMap<(usize, Field), Vec<NftRule>>,
}

impl<'a> Linear<'a> {
    pub fn new(rules: &'a Rules, destination: Destination) -> Self {
        Self { rules, destination, groups: HashMap::new() }
    }

    /// Returns rules that take the packets that match `clause` through `conclusion`.
    pub fn clause(
        &mut self,
        ruleset: &mut Ruleset,
        clause: &Clause,
        conclusion: Vec<NftRule>,
    ) -> Vec<NftRule> {
        let (mut rest, source) = (conclusion, |family: &Family| family.source);
        for (addresses, side) in [(&clause.to, self.destination.address), (&clause.from, source)] {
            let (included, excepted) = addresses.parts();
            // nft: EXCEPTED return
            let excepted =
                self.tests(ruleset, excepted, side).into_iter().map(|test| test.then(Verdict::Return));
            let included = included.map_or_else(|| vec![rule()], |groups| self.tests(ruleset, groups, side));
            rest = jumps(ruleset, included, excepted.chain(rest).collect());
        }
        let ports = self.destination.port_tests(ruleset, &clause.ports);
        jumps(ruleset, ports, rest)
    }

    fn tests(&mut self, ruleset: &mut Ruleset, groups: &[usize], side: fn(&Family) -> Field) -> Vec<NftRule> {
        let mut tests = Vec::new();
        for (&group, family) in groups.iter().flat_map(|group| FAMILIES.map(|family| (group, family))) {
            tests.extend_from_slice(self.groups.entry((group, side(family))).or_insert_with(|| {
                let ranges = self.rules.groups[group].addresses.within(family.addresses);
                let intervals = ranges.map(|range| (bits(range.first), bits(range.last))).collect();
                ruleset.within_few_sets(&rule().family(family), side(family), intervals)
            }));
        }
        tests
    }
}

fn jumps(ruleset: &mut Ruleset, tests: Vec<NftRule>, rest: Vec<NftRule>) -> Vec<NftRule> {
    let rest = ruleset.hashed_chain("clause", rest);
    // nft: TEST jump clause_…
    tests.into_iter().map(|test| test.jump(&rest)).collect()
}
