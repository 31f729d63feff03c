//! A listing of the example's ruleset, so that a change to any rule shows in a review.
//!
//! After a change that is meant, run the unit tier with `UPDATE_EXPECT=1`.

use super::base_chains::BaseChains;
use super::builder::{Ruleset, Salt};
use super::decision::lower;
use super::members::MemberSets;
use super::sampling::counter_name;
use super::tracking::Tracking;
use crate::dataplane::coverage::Coverage;
use crate::dataplane::nftables::expressions::{Expr, Field, Source};
use crate::model::example;

#[test]
fn the_ruleset_of_the_example_is_as_listed() {
    let (desired, salt) = (example::desired(), Salt::default());
    let plan = &desired.plan;
    let counters: Vec<_> = plan.outcomes.iter().map(counter_name).collect();
    let mut decision = Ruleset::new(salt);
    let members = MemberSets::default();
    let chains: Vec<_> = (0..plan.stages.len())
        .map(|stage| lower(&mut decision, &desired, stage, &counters, &members))
        .collect();
    let tracking =
        Tracking { timeouts: &desired.timeouts, overlay_ports: &desired.overlay_ports, finds_sockets: true };
    let coverage = Coverage { links: vec![example::LINK_INDEX], ..Coverage::default() };
    let base_chains = BaseChains::ruleset(&desired, &coverage, tracking, (&chains, &members), salt);
    let rulesets = [base_chains, decision, tracking.ruleset(salt)];
    let listing = rulesets.iter().flat_map(lines).collect::<Vec<_>>().join("\n") + "\n";
    expect_test::expect_file!["example.txt"].assert_eq(&with_numbers_for_digests(listing));
}

fn lines(ruleset: &Ruleset) -> Vec<String> {
    let mut lines = Vec::new();
    for chain in &ruleset.chains {
        let hook = chain.hook.map(|(hook, priority)| format!(" at {hook:?} {priority}"));
        lines.push(format!("chain {}{}", chain.name, hook.unwrap_or_default()));
        let rules = chain.rules.iter().map(|rule| rule.0.iter().map(expression).collect::<Vec<_>>());
        lines.extend(rules.map(|expressions| format!("  {}", expressions.join(" "))));
    }
    for (name, set) in ruleset.sets.iter().chain(&ruleset.lasting_sets) {
        let key: Vec<_> = set.key.iter().map(field).collect();
        lines.push(format!("set {name} of {}, {:?}", key.join(" . "), set.kind));
        lines.extend(
            set.elements.iter().map(|element| format!("  {} {:?}", hex(&element.key), element.value)),
        );
    }
    lines
}

fn expression(expression: &Expr) -> String {
    match expression {
        Expr::Load { field: loaded, .. } => field(loaded),
        Expr::Compare { operator, value } => {
            format!("{} {}", ["==", "!=", "<", "<=", ">", ">="][*operator as usize], hex(value))
        }
        Expr::Mask(mask) => format!("& {}", hex(mask)),
        Expr::Lookup { set, inverted } => format!("{}@{set}", if *inverted { "!= " } else { "" }),
        Expr::Verdict(verdict) => format!("{verdict:?}"),
        other => format!("{other:?}"),
    }
}

fn field(Field { source, length, .. }: &Field) -> String {
    match source {
        Source::Payload { header, offset } => {
            format!("{}[{offset}+{length}]", ["link", "network", "transport"][*header as usize])
        }
        other => format!("{other:?}"),
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// One changed element would otherwise rename its set, and each chain that leads to the set.
fn with_numbers_for_digests(mut listing: String) -> String {
    for number in 1.. {
        let mut suffixes = listing.split('_').filter_map(|rest| rest.get(..32));
        let Some(digest) = suffixes.find(|text| u128::from_str_radix(text, 16).is_ok()) else { break };
        listing = listing.replace(&format!("_{digest}"), &format!("_{number}"));
    }
    listing
}
