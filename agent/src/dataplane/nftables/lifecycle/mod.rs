//! Putting a ruleset in force, seeing that it stays, and deleting the ones before it.

mod backend;
mod counters;
mod drift;
mod fingerprints;
mod gc;
mod transaction;
mod untracked;

pub use self::backend::{Nftables, Prepared};
pub use self::counters::CounterReader;
pub use self::untracked::{open_flows, set_usage, untracked_flows};
