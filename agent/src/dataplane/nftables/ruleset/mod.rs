//! Turning a desired state into chains and sets. Nothing here does I/O.

mod answers;
mod base_chains;
mod beside_ebpf;
mod builder;
mod decision;
mod flow_sets;
mod links;
mod preliminaries;
mod sampling;
mod tracking;

pub use self::base_chains::{BaseChains, PREROUTING};
pub use self::builder::{Ruleset, Salt};
pub use self::decision::lower;
pub use self::preliminaries::in_mode;
pub use self::sampling::{GROUP, counter_name, loss_counter};
pub use self::tracking::Tracking;
