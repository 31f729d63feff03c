//! Tests of the example's ruleset.

use super::base_chains::BaseChains;
use super::builder::{Ruleset, Salt};
use super::decision::lower;
use super::members::MemberSets;
use super::sampling::counter_name;
use super::tracking::Tracking;
use crate::dataplane::coverage::Coverage;
use crate::dataplane::nftables::expressions::{Element, Expr, Field, Name, Source, Value, Verdict};
use crate::model::example;

/// The listing makes a change to any rule show in a review. After a change that is meant, run the unit tier with
/// `UPDATE_EXPECT=1`.
#[test]
fn the_ruleset_of_the_example_is_as_listed() {
    let listing = rulesets().iter().flat_map(lines).collect::<Vec<_>>().join("\n") + "\n";
    expect_test::expect_file!["example.txt"].assert_eq(&with_numbers_for_digests(listing));
}

#[test]
fn older_kernels_have_few_paths_to_validate() {
    let rulesets = rulesets();
    let base_chains =
        rulesets.iter().flat_map(|ruleset| &ruleset.chains).filter(|chain| chain.hook.is_some());
    let paths: usize = base_chains.map(|chain| paths_from(&chain.name, &rulesets)).sum();
    // Nearly all of them start at an address in the map of sources, which two base chains lead to.
    assert!(paths < 50_000, "there are {paths} paths, so another rule leads to a large chain");
}

/// Counts the paths that start at a chain. Each element of a verdict map is the start of one.
fn paths_from(name: &Name, rulesets: &[Ruleset]) -> usize {
    let chain = rulesets.iter().flat_map(|ruleset| &ruleset.chains).find(|chain| chain.name == *name);
    let onward = |expression: &Expr| match expression {
        Expr::Verdict(Verdict::Jump(next) | Verdict::Goto(next)) => paths_from(next, rulesets),
        Expr::VerdictByMap(map) => {
            let (_, map) =
                rulesets.iter().flat_map(|ruleset| &ruleset.sets).find(|(name, _)| name == map).unwrap();
            let paths = |Element { value, .. }: &Element| match value {
                Value::Jump(next) => paths_from(next, rulesets),
                _ => 0,
            };
            map.elements.iter().map(paths).sum()
        }
        _ => 0,
    };
    1 + chain.iter().flat_map(|chain| &chain.rules).flat_map(|rule| &rule.0).map(onward).sum::<usize>()
}

fn rulesets() -> [Ruleset; 3] {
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
    [base_chains, decision, tracking.ruleset(salt)]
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
