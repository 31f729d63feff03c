//! What one node enforces, and the compiler that works it out. Backends only translate a plan.
//!
//! A packet is judged by who really sent it, but masquerade gives a pod its node's address. So a node lets the
//! Nodes' addresses in wherever a rule admits pods (`receiver.rs`), and applies the other nodes' rules to what its
//! own pods and processes send to them (`sender.rs`).

mod builder;
mod compile;
mod groups;
mod hook;
mod link_classes;
mod members;
mod openings;
mod outcome;
mod receiver;
mod rules;
mod sender;
mod stages;

pub use self::compile::{CompileError, Compiler, compile};
pub use self::link_classes::LinkClasses;
pub use self::members::MemberClass;
pub use self::openings::{Opening, Publisher};
pub use self::outcome::{Outcome, OutcomeId, Reason};
pub use self::rules::{AddressGroup, Addresses, Clause, ClauseSet, Delivery, Limit, Rules};
pub use self::stages::{LOOPBACK, Plan, RoleSummary, Scope, Stage};
pub use crate::net::Hook;
