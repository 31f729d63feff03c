//! Putting a ruleset in force, seeing that it stays, and deleting the ones before it.

mod backend;
mod counters;
mod drift;
mod gc;
mod transaction;

pub use self::backend::Nftables;
pub use self::counters::CounterReader;
