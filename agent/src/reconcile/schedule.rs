//! When the kernel is next given the active plan.

use std::time::{Duration, Instant};

use super::backoff::Backoff;
use super::events::{Action, ApplyKind, ApplyResult};
use crate::dataplane::Health;
use crate::model::{Compiled, Rejection};

const AFTER_FAILURE: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(10));
/// Another tool may insist on running first too, and the two must not spend a core on taking turns.
const AFTER_OVERTAKING: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(30));
/// A program that overtakes ours later than this after a repair has not done so in answer to it.
const CALM: Duration = Duration::from_secs(2);

pub struct Schedule {
    /// Whether this agent has put a policy in the kernel yet.
    pub has_started: bool,
    /// Whether the kernel may now need something else than it was last given.
    pub is_stale: bool,
    repair: Option<Repair>,
    /// Why the active plan is not fully in force.
    pub rejection: Option<Rejection>,
    after_failure: Backoff,
    after_overtaking: Backoff,
    last_apply: Option<Instant>,
}

/// An apply that is needed even though nothing has changed.
#[derive(Clone, Copy)]
struct Repair {
    due: Instant,
    is_for_damage: bool,
}

impl Schedule {
    pub fn new() -> Self {
        Self {
            has_started: false,
            is_stale: true,
            repair: None,
            rejection: None,
            after_failure: AFTER_FAILURE,
            after_overtaking: AFTER_OVERTAKING,
            last_apply: None,
        }
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.is_stale || self.is_repair_due(now)
    }

    pub fn is_damaged(&self) -> bool {
        self.repair.is_some_and(|repair| repair.is_for_damage)
    }

    pub fn is_repair_due(&self, now: Instant) -> bool {
        self.repair.is_some_and(|repair| repair.due <= now)
    }

    pub fn note_health(&mut self, health: Health, now: Instant) -> Option<Action> {
        let (due, damage) = match health {
            Health::Intact => return None,
            Health::Outdated => (now, None),
            Health::Damaged(what) => (now, Some(what)),
            Health::Overtaken if self.is_damaged() => return None,
            Health::Overtaken => {
                if self.last_apply.is_none_or(|last| last + CALM < now) {
                    self.after_overtaking = AFTER_OVERTAKING;
                }
                (now + self.after_overtaking.fail(), Some("another tool's program has overtaken ours"))
            }
        };
        self.repair = Some(Repair { due, is_for_damage: damage.is_some() });
        damage.map(Action::NoteDamage)
    }

    /// The action that applies `target`. `saved` is what the agent started with.
    pub fn start(&mut self, target: Option<Compiled>, saved: Option<&Compiled>, now: Instant) -> Action {
        let has_policy = target.as_ref().is_some_and(|target| !target.policies.is_empty());
        let kind = if has_policy && !self.has_started {
            ApplyKind::First { saved: saved.cloned().map(Box::new) }
        } else if self.is_repair_due(now) {
            ApplyKind::Repair
        } else {
            ApplyKind::IfChanged
        };
        self.is_stale = false;
        Action::Apply(target, kind)
    }

    /// Takes note of how an apply has gone. A candidate's own failure is the candidate's to report.
    pub fn finish(&mut self, result: &ApplyResult, is_candidate: bool, now: Instant) {
        match result {
            ApplyResult::Unchanged => return,
            ApplyResult::Done => {
                self.repair = None;
                self.rejection = None;
                self.after_failure = AFTER_FAILURE;
            }
            ApplyResult::Failed { is_undone: true, .. } if is_candidate => self.repair = None,
            ApplyResult::Degraded(rejection) | ApplyResult::Failed { rejection, .. } => {
                self.repair = Some(Repair { due: now + self.after_failure.fail(), is_for_damage: false });
                self.rejection = Some(rejection.clone());
            }
        }
        self.last_apply = Some(now);
    }
}
