//! The two revisions of the policies that the state machine holds: the one in force, and the newest.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rolewall_sources::policies::Policies;

use super::backoff::Backoff;
use crate::model::{Compiled, Rejection};

/// Each try of a policy that cuts the API server cuts it again for some seconds, so tries become rare.
const RETRY: Backoff = Backoff::new(Duration::from_secs(3), Duration::from_secs(300));

/// The last revision that the kernel took, and that was not rolled back. It goes on following the Nodes.
pub struct Active {
    pub compiled: Compiled,
    pub origin: Origin,
    /// Whether it must be compiled again.
    pub is_stale: bool,
    /// Why it is not compiled for the roles that the node should now have.
    pub rejection: Option<Rejection>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Source,
    Saved,
    /// It was saved, and the kernel still enforces it. An upgrade may have changed both what it means and
    /// what the source holds, so it is not applied again until the source answers, or until this time.
    SavedAndWaiting(Instant),
    /// It was saved, and the kernel holds a newer one. It only serves the guard to compare with.
    SavedAndOutdated,
}

impl Active {
    pub fn may_be_applied(&self) -> bool {
        matches!(self.origin, Origin::Source | Origin::Saved)
    }
}

/// The newest revision from the source, until it becomes the active one.
pub struct Candidate {
    pub policies: Arc<Policies>,
    pub state: State,
    /// Why its last try failed. This stays during the next try, so that `status` does not flicker.
    pub rejection: Option<Rejection>,
    pub retry: Backoff,
    pub was_rolled_back: bool,
}

impl Candidate {
    pub fn new(policies: Arc<Policies>, state: State) -> Self {
        Self { policies, state, rejection: None, retry: RETRY, was_rolled_back: false }
    }

    pub fn is_due(&self, now: Instant) -> bool {
        matches!(self.state, State::Pending(due) | State::Failed(due) | State::RolledBack(due) if due <= now)
    }
}

/// A candidate's state. A time says when it is next tried.
#[derive(Clone)]
pub enum State {
    Pending(Instant),
    Compiling,
    /// It does not compile here, it cuts a lifeline, or it lacks the last enforcing policy.
    Refused,
    FindingServer(Compiled),
    /// With an address, it is probed next.
    Applying(Compiled, Option<SocketAddr>),
    /// The kernel would not take it.
    Failed(Instant),
    Probing(Compiled, SocketAddr),
    /// The probe has failed, and the active revision is being put back.
    RollingBack(Compiled, SocketAddr),
    /// The active revision is back. A second probe tells whether the candidate was at fault.
    ProbingAgain(Compiled, SocketAddr),
    RolledBack(Instant),
}
