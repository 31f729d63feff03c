//! The lock-out guard: whether a plan cuts what the cluster or its operator cannot do without.
//!
//! What is known of a machine gives its [`requirements`]. A [`check`] finds those that a plan fails, and each
//! [`violation`] is put into words. The guard only ever evaluates a plan, and never changes one.

mod check;
mod connections;
mod facts;
mod guard;
mod links;
mod machines;
mod offline;
mod requirements;
mod violation;

pub use self::facts::Facts;
pub use self::guard::{Findings, Lockout, guard, plan_for_guard};
pub(crate) use self::links::on_all;
pub use self::links::{Links, OwnLink, Routes};
pub use self::offline::lifeline_warnings;
pub use self::requirements::example_pods;
