//! The chains by whose names a later agent knows what the table holds. No packet enters them, and one counts only
//! while it has a rule.

use crate::dataplane::nftables::expressions::{DESTINATION_PORT, Name, rule};
use crate::dataplane::nftables::ruleset::Ruleset;
use crate::model::Desired;

/// The table names this many enforcing policies, for an agent that has lost its saved state.
const MAX_NAMED_POLICIES: usize = 64;
/// The rules in force carry this fingerprint. Change it with any change to what the sets of flows hold.
pub const FLOW_SETS_VERSION: &str = "flow_sets_2";

pub fn chain(digest: &str) -> Name {
    format!("holds_{digest}").into()
}

pub fn of_policy_name(policy: &str) -> String {
    format!("enforcing_{:016x}", xxhash_rust::xxh3::xxh3_64(policy.as_bytes()))
}

/// Adds the fingerprints that no change of members touches.
pub fn add_lasting(ruleset: &mut Ruleset, desired: &Desired) {
    let enforcing = desired.enforcing.iter().take(MAX_NAMED_POLICIES).map(|name| of_policy_name(name));
    for digest in enforcing.chain([desired.fingerprint.policies.clone(), FLOW_SETS_VERSION.into()]) {
        add(ruleset, &digest);
    }
}

/// The plan's fingerprint, which changes with its members.
pub fn of_plan(desired: &Desired) -> Ruleset {
    let mut ruleset = Ruleset::default();
    add(&mut ruleset, &desired.fingerprint.plan);
    ruleset
}

/// The rule only tests the payload. `nft -j` warns of an empty rule, and one with a verdict or a `meta` test would
/// make the kernel check the whole table again.
fn add(ruleset: &mut Ruleset, digest: &str) {
    ruleset.named_chain(&chain(digest), vec![rule().is(DESTINATION_PORT, [0, 0])]);
}
