//! What is applied: putting a state in the kernel whole or not at all, and seeing that it stays.

use std::time::Instant;

use anyhow::{Result, anyhow};
use tracing::{error, info, warn};

use crate::dataplane::{Attempt, Enforcer};
use crate::model::{Backend, Desired, Placement};

pub struct Kernel {
    pub enforcer: Enforcer,
    pub applied: Option<Desired>,
    /// Whether the last apply succeeded, and no damage has been seen since.
    pub is_intact: bool,
    pub placements: Vec<Placement>,
    pub applies: u64,
    pub last_apply_seconds: f64,
    /// The stamp of the policies that it last refused.
    pub refused: Option<String>,
}

impl Kernel {
    pub fn new(enforcer: Enforcer) -> Self {
        let (applied, is_intact, placements, applies, last_apply_seconds, refused) = Default::default();
        Self { enforcer, applied, is_intact, placements, applies, last_apply_seconds, refused }
    }

    /// If it fails on a node that had no policy, it leaves none. Otherwise it goes back to `earlier`.
    pub fn start(&mut self, desired: Desired, earlier: impl FnOnce() -> Option<Desired>) -> Result<()> {
        let was_installed = self.enforcer.is_installed()? || self.enforcer.has_programs();
        let outcome = self.apply(desired, Attempt::First).and_then(|()| self.named_backend_runs());
        let undone = match &outcome {
            Err(_) if !was_installed => self.remove(),
            Err(_) if self.applied.is_none() => {
                earlier().map_or(Ok(()), |earlier| self.apply(earlier, Attempt::First))
            }
            _ => Ok(()),
        };
        undone.unwrap_or_else(|error| warn!("{error:#}"));
        outcome
    }

    pub fn apply_or_undo(&mut self, desired: Desired) -> Result<()> {
        let was_refused = self.refused.as_ref() == Some(&desired.fingerprint.policies);
        let outcome =
            self.apply(desired.clone(), if was_refused { Attempt::AfterRefusal } else { Attempt::First });
        match outcome {
            Ok(()) => drop(self.refused.take_if(|refused| *refused == desired.fingerprint.policies)),
            Err(_) => self.refused = Some(desired.fingerprint.policies.clone()),
        }
        if let (Err(_), Some(last_good)) = (&outcome, self.applied.clone()) {
            let Desired { plan, enforcing, is_monitored, fingerprint, .. } = last_good;
            let undone =
                self.apply(Desired { plan, enforcing, is_monitored, fingerprint, ..desired }, Attempt::First);
            undone.unwrap_or_else(|error| error!("cannot put the last good policy back: {error:#}"));
        }
        outcome
    }

    fn apply(&mut self, desired: Desired, attempt: Attempt) -> Result<()> {
        let started = Instant::now();
        self.is_intact = false;
        let placements = self.enforcer.apply(&desired, attempt)?;
        for Placement { name, backend, reason, fallback, blind, .. } in
            placements.iter().filter(|new| !self.placements.contains(new))
        {
            match *fallback || *blind {
                true => warn!(interface = name, backend = backend.name(), reason, "uplink"),
                false => info!(interface = name, backend = backend.name(), reason, "uplink"),
            }
        }
        if placements.is_empty() && (self.applied.is_none() || !self.placements.is_empty()) {
            warn!("no uplink was found, so only what is addressed to the node is judged; see --interface");
        }
        self.placements = placements;
        self.is_intact = true;
        self.applies += 1;
        self.last_apply_seconds = started.elapsed().as_secs_f64();
        let held = desired.plan.roles.iter().filter(|role| role.held).map(|role| role.name.as_str());
        let roles = held.collect::<Vec<_>>().join(",");
        info!(roles, milliseconds = started.elapsed().as_millis() as u64, "applied");
        self.applied = Some(desired);
        Ok(())
    }

    pub fn remove(&mut self) -> Result<()> {
        (self.is_intact, self.applied, self.placements) = (false, None, Vec::new());
        self.enforcer.remove()
    }

    pub fn renew_lease(&self) {
        if self.is_intact {
            self.enforcer.renew_lease().unwrap_or_else(|error| warn!("{error:#}"));
        }
    }

    pub fn uses_ebpf(&self) -> bool {
        self.placements.iter().any(|placement| placement.backend != Backend::Nftables)
    }

    pub fn is_blind(&self) -> bool {
        self.placements.iter().any(|placement| placement.blind)
    }

    pub fn named_backend_runs(&self) -> Result<()> {
        let Some(Placement { name, reason, .. }) = self.placements.iter().find(|placement| placement.failed)
        else {
            return Ok(());
        };
        Err(anyhow!("the backend cannot run on {name:?} ({reason}); use --backend auto"))
    }
}
