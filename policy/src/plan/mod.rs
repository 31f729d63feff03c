//! What one node enforces, and the compiler that works it out. Backends only translate a plan.

mod builder;
mod compile;
mod hook;
mod outcome;
mod rules;
mod stages;

pub use self::compile::{CompileError, Compiler, compile};
pub use self::hook::Hook;
pub use self::outcome::{Outcome, OutcomeId, Reason};
pub use self::rules::{AddressGroup, Addresses, Clause, ClauseSet, Delivery, Rules};
pub use self::stages::{Plan, Stage};
