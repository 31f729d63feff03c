//! One row of a matrix or a diff.

use rolewall_policy::net::{Direction, Rate};
use serde::Serialize;

use super::vocabulary::Description;

pub const EVERY_NODE: &str = "every node";

/// Some traffic, at some nodes.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Reach {
    /// The change is `None` in a matrix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change: Option<Change>,
    pub on: Description,
    #[serde(flatten)]
    pub way: Way,
    pub from: Description,
    pub to: Description,
    pub ports: Description,
    /// The globs of the links, unless the row is for all of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interfaces: Option<Description>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<String>,
    /// The limit before a change of it, if there was one.
    #[serde(rename = "oldLimit", skip_serializing_if = "Option::is_none")]
    pub old_limit: Option<String>,
}

/// What a row says of its traffic.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kind {
    pub change: Option<Change>,
    pub way: Way,
    pub limit: Option<Rate>,
    pub old_limit: Option<Rate>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Change {
    Opens,
    Closes,
    /// The traffic passes before and after, but under another limit.
    ChangesLimit,
    /// The traffic would open if the Audit policies were enforced too.
    WouldOpen,
    WouldClose,
    WouldChangeLimit,
}

impl Change {
    /// The same change, as one that waits for the Audit policies to be enforced.
    pub fn audited(self) -> Self {
        match self {
            Self::Opens | Self::WouldOpen => Self::WouldOpen,
            Self::Closes | Self::WouldClose => Self::WouldClose,
            Self::ChangesLimit | Self::WouldChangeLimit => Self::WouldChangeLimit,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Way {
    pub direction: Direction,
    pub only: Option<Only>,
}

/// The part of ingress that a row is about, where `forwardOnly` makes the parts differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Only {
    /// Packets that the node passes on.
    Forwarded,
    /// Packets for the node's own sockets.
    Local,
}

impl Way {
    pub const INGRESS: Self = Self { direction: Direction::Ingress, only: None };
    pub const FORWARDED: Self = Self { only: Some(Only::Forwarded), ..Self::INGRESS };
    pub const LOCAL: Self = Self { only: Some(Only::Local), ..Self::INGRESS };
    pub const EGRESS: Self = Self { direction: Direction::Egress, only: None };
}
