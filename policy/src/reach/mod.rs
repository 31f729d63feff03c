//! Who may reach what in effect, and how a change moves that. It reads compiled plans, not rules.
//!
//! Addresses and services are cut once into [`atoms`], so that every set is a bit set. For each
//! service, [`drops`] finds the [`pairs`] of addresses that a node drops. What one plan drops and
//! another does not becomes rows, whose sets a [`vocabulary`] puts into words.

mod addresses;
mod atoms;
mod diff;
mod drops;
mod matrix;
mod pairs;
mod ports;
mod receivers;
mod side;
mod space;
mod vocabulary;
mod witnesses;

use serde::Serialize;

pub use self::diff::diff;
pub use self::matrix::matrix;
pub use self::vocabulary::Description;
pub(crate) use self::witnesses::Witnesses;
use crate::series::Direction;

const EVERY_NODE: &str = "every node";

/// Some traffic, at some nodes.
#[derive(Clone, Debug, Serialize)]
pub struct Reach {
    /// `None` in a matrix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change: Option<Change>,
    pub on: Description,
    #[serde(flatten)]
    pub way: Way,
    pub from: Description,
    pub to: Description,
    pub ports: Description,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Change {
    Opens,
    Closes,
    /// If the Audit policies were enforced too.
    WouldOpen,
    WouldClose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Way {
    pub direction: Direction,
    pub only: Option<Only>,
}

/// The part of ingress that a row is about, where `forwardOnly` tells them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Only {
    /// What the node passes on.
    Forwarded,
    /// What is for its own sockets.
    Local,
}

impl Way {
    const INGRESS: Self = Self { direction: Direction::Ingress, only: None };
    const FORWARDED: Self = Self { only: Some(Only::Forwarded), ..Self::INGRESS };
    const LOCAL: Self = Self { only: Some(Only::Local), ..Self::INGRESS };
    const EGRESS: Self = Self { direction: Direction::Egress, only: None };
}
