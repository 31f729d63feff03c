//! What can become of a packet. Each outcome has a counter.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::api::{Action, Mode};
use crate::net::Direction;
use crate::resolve::Rule;

/// An index into a plan's outcomes.
pub type OutcomeId = usize;

/// What becomes of a packet, and by which rule. Each outcome has its own counter.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Outcome {
    pub policy: Arc<str>,
    pub rule: Arc<str>,
    pub direction: Direction,
    /// Why the packets are dropped or audited, or `None` if they are allowed.
    pub reason: Option<Reason>,
    /// The packets pass, though they have a reason to be dropped.
    pub is_audited: bool,
    /// Whether the outcome counts only drops from nodes on the cluster's own ports, which are counted apart.
    pub is_from_member: bool,
    pub logs: bool,
}

impl Outcome {
    /// The outcome of a packet that passes and is counted nowhere.
    pub const UNCOUNTED: OutcomeId = 0;

    pub fn allows(&self) -> bool {
        self.reason.is_none()
    }

    pub fn drops(&self) -> bool {
        !self.allows() && !self.is_audited
    }

    /// Whether the packets are dropped if the policies up to `mode` are enforced.
    pub fn stops(&self, mode: Mode) -> bool {
        if mode == Mode::Enforce { self.drops() } else { !self.allows() }
    }

    /// The rule's name, after its policy's and a slash if it has one.
    pub fn full_name(&self) -> String {
        let slash = if self.policy.is_empty() { "" } else { "/" };
        format!("{}{slash}{}", self.policy, self.rule)
    }

    pub fn uncounted() -> Self {
        Self {
            policy: "".into(),
            rule: "default".into(),
            direction: Direction::Ingress,
            reason: None,
            is_audited: false,
            is_from_member: false,
            logs: false,
        }
    }

    /// The outcome of a packet that `rule` allows.
    pub fn of(rule: &Rule) -> Self {
        Self {
            policy: rule.policy.clone(),
            rule: rule.name.clone(),
            direction: rule.direction,
            reason: None,
            is_audited: false,
            is_from_member: false,
            logs: rule.logs,
        }
    }

    /// A drop that is only charged to a rule is no match of it, and so is not logged.
    pub fn dropped(self, reason: Reason, mode: Mode) -> Self {
        let logs = self.logs && reason == Reason::Denied;
        Self { reason: Some(reason), is_audited: mode == Mode::Audit, logs, ..self }
    }

    /// A rule has the same outcomes in either mode and after it expires, so that they keep their counts.
    pub fn all_of(rule: &Rule) -> impl Iterator<Item = Self> {
        let (allowed, reason) = match (rule.action, rule.direction) {
            (Action::Deny, _) => (None, Some(Reason::Denied)),
            (Action::Allow, Direction::Ingress) => (Some(Self::of(rule)), Some(Reason::SourceNotAllowed)),
            (Action::Allow, Direction::Egress) => (Some(Self::of(rule)), None),
        };
        let reasons = reason.into_iter().chain(rule.limit.map(|_| Reason::RateLimited));
        let dropped =
            move |reason| [Mode::Enforce, Mode::Audit].map(|mode| Self::of(rule).dropped(reason, mode));
        allowed.into_iter().chain(reasons.flat_map(dropped))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    Denied,
    SourceNotAllowed,
    NoRule,
    Malformed,
    Spoofed,
    RateLimited,
}

impl Reason {
    pub const ALL: [Self; 6] = [
        Self::Denied,
        Self::SourceNotAllowed,
        Self::NoRule,
        Self::Malformed,
        Self::Spoofed,
        Self::RateLimited,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Denied => "denied",
            Self::SourceNotAllowed => "source-not-allowed",
            Self::NoRule => "no-rule",
            Self::Malformed => "malformed",
            Self::Spoofed => "spoofed",
            Self::RateLimited => "rate-limited",
        }
    }
}
