//! Putting a desired state in the kernel whole or not at all, and remembering what it was last given.

use std::time::Instant;

use anyhow::{Result, anyhow};
use rolewall_control::report::{Backend, ErrorSource, Placement};
use tracing::{debug, error, info, warn};

use super::events::ApplyResult;
use crate::dataplane::{Attempt, Enforcer};
use crate::model::{Desired, Rejection};

pub struct Kernel {
    pub enforcer: Enforcer,
    pub applied: Option<Desired>,
    /// Whether the last apply succeeded.
    pub is_intact: bool,
    pub placements: Vec<Placement>,
    pub applies: u64,
    pub last_apply_seconds: f64,
    /// Whether a driver may have reset its link in the last apply.
    pub has_reset_a_link: bool,
    /// The fingerprint of the policies that the kernel last refused.
    refused: Option<String>,
}

impl Kernel {
    pub fn new(enforcer: Enforcer) -> Self {
        Self {
            enforcer,
            applied: None,
            is_intact: false,
            placements: Vec::new(),
            applies: 0,
            last_apply_seconds: 0.0,
            has_reset_a_link: false,
            refused: None,
        }
    }

    /// If this fails on a node that had no policy, it leaves none. Otherwise it goes back to `saved`.
    pub fn start(&mut self, desired: Desired, saved: Option<Desired>) -> ApplyResult {
        let was_installed = self.enforcer.is_installed().unwrap_or(true) || self.enforcer.has_programs();
        let is_in_kernel =
            |saved: &Desired| self.enforcer.has_fingerprint(&saved.fingerprint.policies).unwrap_or(false);
        let saved = saved.filter(is_in_kernel);
        let Err(error) = self.apply(desired, Attempt::First).and_then(|()| self.named_backend_runs()) else {
            return self.success();
        };
        let undone = match saved {
            _ if !was_installed => self.remove(),
            Some(saved) if self.applied.is_none() => self.apply(saved, Attempt::First),
            _ => Ok(()),
        };
        undone.unwrap_or_else(|error| warn!("{error:#}"));
        self.failure(&error)
    }

    /// If this fails, it puts the last plan back, on the links as they are now.
    pub fn replace(&mut self, desired: Desired) -> ApplyResult {
        let was_refused = self.refused.as_ref() == Some(&desired.fingerprint.policies);
        let attempt = if was_refused { Attempt::AfterRefusal } else { Attempt::First };
        let Err(error) = self.apply(desired.clone(), attempt) else {
            self.refused.take_if(|_| was_refused);
            return self.success();
        };
        self.refused = Some(desired.fingerprint.policies.clone());
        if let Some(Desired { plan, without_members, enforcing, is_monitored, fingerprint, .. }) =
            self.applied.clone()
        {
            let earlier =
                Desired { plan, without_members, enforcing, is_monitored, fingerprint, ..desired.clone() };
            if earlier != desired {
                let undone = self.apply(earlier, Attempt::First);
                undone.unwrap_or_else(|error| error!("cannot put the last good policy back: {error:#}"));
            }
        }
        self.failure(&error)
    }

    /// Returns whether the kernel could be brought to `desired` by a change of the workloads' members alone.
    pub fn change_members(&mut self, desired: &Desired) -> bool {
        let is_of_members = self.applied.as_ref().is_some_and(|old| old.differs_only_in_members(desired));
        if !self.is_intact || !is_of_members {
            return false;
        }
        let started = Instant::now();
        let changed = self.enforcer.change_members(desired);
        let has_changed = changed.inspect_err(|error| debug!("{error:#}")).unwrap_or(false);
        if has_changed {
            self.note_applied(desired.clone(), started);
        }
        has_changed
    }

    fn note_applied(&mut self, desired: Desired, started: Instant) {
        self.applies += 1;
        self.last_apply_seconds = started.elapsed().as_secs_f64();
        self.applied = Some(desired);
    }

    fn success(&mut self) -> ApplyResult {
        let shortfall = self.named_backend_runs().err().or_else(|| self.enforcer.temporary_failure());
        shortfall.map_or(ApplyResult::Done, |error| {
            ApplyResult::Degraded(Rejection::new(ErrorSource::Kernel, &error))
        })
    }

    pub fn failure(&self, error: &anyhow::Error) -> ApplyResult {
        ApplyResult::Failed {
            rejection: Rejection::new(ErrorSource::Kernel, error),
            is_undone: self.is_intact,
        }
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
            warn!("no uplink was found, so only what is addressed to the node is filtered; see --interface");
        }
        self.placements = placements;
        self.is_intact = true;
        let held = desired.plan.roles.iter().filter(|role| role.held).map(|role| role.name.as_str());
        let roles = held.collect::<Vec<_>>().join(",");
        info!(roles, milliseconds = started.elapsed().as_millis() as u64, "applied");
        self.note_applied(desired, started);
        self.has_reset_a_link = self.enforcer.wait_for_carrier();
        self.renew_lease();
        Ok(())
    }

    pub fn remove(&mut self) -> Result<()> {
        self.is_intact = false;
        self.applied = None;
        self.placements.clear();
        let removed = self.enforcer.remove();
        self.has_reset_a_link = self.enforcer.wait_for_carrier();
        removed
    }

    pub fn renew_lease(&self) {
        if self.is_intact {
            self.enforcer.renew_lease().unwrap_or_else(|error| warn!("{error:#}"));
        }
    }

    pub fn uses_ebpf(&self) -> bool {
        self.placements.iter().any(|placement| placement.backend != Backend::Nftables)
    }

    /// Whether every uplink has a backend that sees all its traffic, and the one that `--backend` names.
    pub fn covers_every_uplink(&self) -> bool {
        self.is_intact && self.placements.iter().all(|placement| !placement.failed && !placement.blind)
    }

    fn named_backend_runs(&self) -> Result<()> {
        let Some(Placement { name, reason, .. }) = self.placements.iter().find(|placement| placement.failed)
        else {
            return Ok(());
        };
        Err(anyhow!("the backend cannot run on {name:?} ({reason}); use --backend auto"))
    }
}
