//! What the state machine is told, and what it asks for.

use std::net::SocketAddr;
use std::sync::Arc;

use rolewall_sources::policies::Policies;

use crate::dataplane::Health;
use crate::model::{Compiled, Rejection};

pub enum Event {
    /// The source has sent valid policies. `invalid` says why some of them are at earlier versions.
    Policies { policies: Arc<Policies>, invalid: Option<Rejection> },
    /// The source's policies cannot be read.
    PoliciesUnreadable(Rejection),
    /// The Nodes are known, and they, this machine's addresses or the clock may have changed the plan.
    MembershipChanged,
    /// Something outside the plan may have changed, such as a link.
    HostChanged,
    /// What a look at the kernel has found.
    Inspected(Health),
    /// The kernel has lost what an earlier agent left in it.
    KernelEmptied,
    /// Nothing is to be applied any more.
    Paused,
    /// The events before this one only take note. This one starts the work that is due.
    Tick,

    /// The answer to [`Action::Compile`].
    Compiled(Box<Compilation>),
    /// The answer to [`Action::FindServer`]: an address at which the API server has just answered.
    ServerFound(Option<SocketAddr>),
    /// The answer to [`Action::Apply`].
    Applied(ApplyResult),
    /// The answer to [`Action::Probe`]: whether a connection could be made.
    Probed(bool),
}

/// An action that has an answer is always the last of its step.
pub enum Action {
    /// Compile the policies, and put them to the lock-out guard as a change from `active`.
    Compile { policies: Arc<Policies>, active: Option<Compiled> },
    /// Find an address to probe. If there is one, note on the disk that a rollback may be needed.
    FindServer { active: Option<Compiled> },
    /// Put a plan in the kernel, or with `None` remove everything.
    Apply(Option<Compiled>, ApplyKind),
    /// Try to connect to the API server.
    Probe(SocketAddr),
    /// This plan is in force to stay, so report it and save it.
    Commit(Compiled),
    /// Log and count a rejection.
    Announce(Rejection),
    /// Log and count damage that is about to be repaired.
    NoteDamage(&'static str),
    /// The agent cannot start.
    Exit(Rejection),
}

pub enum ApplyKind {
    /// This agent's first plan. If it fails, the kernel goes back to `saved`, or to having no policy.
    First {
        saved: Option<Box<Compiled>>,
    },
    /// Only if the kernel should now hold something else than it was last given.
    IfChanged,
    Repair,
}

/// A change of roles that would cut a lifeline has both fields: the policies are compiled for the old roles.
#[derive(Clone)]
pub struct Compilation {
    pub compiled: Option<Compiled>,
    pub rejection: Option<Rejection>,
}

pub enum ApplyResult {
    Done,
    /// The kernel was last given the same, or has needed only the workloads' members changed.
    Unchanged,
    /// The plan is in force, but something has failed that is worth another try.
    Degraded(Rejection),
    /// The plan is not in force. If it `is_undone`, the one before it is.
    Failed {
        rejection: Rejection,
        is_undone: bool,
    },
}
