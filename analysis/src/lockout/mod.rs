//! The lock-out guard: whether a plan cuts what the cluster or its operator cannot do without.
//!
//! What is known of a machine gives its [`needs`]. A [`trial`] finds those that a plan fails, and each
//! [`breach`] is put into words. The guard only ever judges a plan, and never changes one.

mod breach;
mod connections;
mod facts;
mod guard;
mod kinds;
mod machines;
mod needs;
mod offline;
mod rulebook;
mod trial;

pub use self::facts::Facts;
pub use self::guard::{Cut, Findings, guard};
pub use self::offline::lifeline_warnings;
