//! Changing eBPF and nftables in an order that leaves no gap.

use std::collections::BTreeSet;

use anyhow::Result;
use rolewall_control::report::Placement;
use rolewall_policy::api::Mode;

use super::coverage::Coverage;
use super::ebpf::Ebpf;
use super::failure::error_number;
use super::health::Health;
use super::meter::Meter;
use super::nftables::{Nftables, Prepared, open_flows, untracked_flows};
use super::placement::BackendSelector;
use crate::host::{Origin, udp_server_ports, wait_for_carrier};
use crate::model::{Choice, Desired};

/// A `nft flush ruleset` in the middle of an apply takes away what the next transaction refers to, and the
/// apply starts again. A missing kernel module gives the same error, so there is a limit.
const MAX_INTERRUPTIONS: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    First,
    /// These policies were refused before, so eBPF is only switched after a dry run of nftables.
    AfterRefusal,
}

pub struct Enforcer {
    nftables: Nftables,
    ebpf: Ebpf,
    selector: BackendSelector,
}

impl Enforcer {
    /// Opens both backends, and changes nothing in the kernel yet.
    pub fn open(meter: &Meter, choice: Choice, wants_to_own_table: bool) -> Result<Self> {
        let ebpf = Ebpf::open(meter.pins.clone())?;
        let nftables = Nftables::open(meter.nftables.clone(), wants_to_own_table)?;
        let selector = BackendSelector::new(choice);
        Ok(Self { nftables, ebpf, selector })
    }

    pub fn is_installed(&self) -> Result<bool> {
        self.nftables.is_installed()
    }

    /// Whether the kernel keeps other programs from changing our nftables table.
    pub fn owns_table(&self) -> bool {
        self.nftables.is_owned()
    }

    /// Whether what is installed has a policy in Enforce mode.
    pub fn is_dropping(&self) -> Result<bool> {
        self.nftables.has(Mode::Enforce)
    }

    /// Whether one of these policies is in Enforce mode in what is installed.
    pub fn enforces_one_of(&self, policies: &[String]) -> Result<bool> {
        self.nftables.enforces_one_of(policies)
    }

    /// Why nftables stands in for eBPF after the last apply, if another try may well succeed.
    pub fn temporary_failure(&mut self) -> Option<anyhow::Error> {
        self.selector.temporary_failure.take()
    }

    /// Waits for the links whose XDP program has changed since the last call, and returns
    /// whether there were any.
    pub fn wait_for_carrier(&mut self) -> bool {
        let links = self.ebpf.take_reset_links();
        wait_for_carrier(&links);
        !links.is_empty()
    }

    /// Whether an earlier agent has left eBPF programs.
    pub fn has_programs(&self) -> bool {
        self.ebpf.has_programs()
    }

    /// Whether what is in force was applied with `part` as one part of its fingerprint.
    pub fn has_fingerprint(&self, part: &str) -> Result<bool> {
        self.nftables.has_fingerprint(part)
    }

    /// eBPF and nftables each switch in one step. Between the two, a packet passes if both states
    /// allow it and is dropped if neither does. After an error, apply the last good state again.
    pub fn apply(&mut self, desired: &Desired, attempt: Attempt) -> Result<Vec<Placement>> {
        for _ in 0..MAX_INTERRUPTIONS {
            match self.try_apply(desired, attempt) {
                Err(error) if error_number(&error) == Some(libc::ENOENT) => tracing::debug!("{error:#}"),
                result => return result,
            }
        }
        self.try_apply(desired, attempt)
    }

    fn try_apply(&mut self, desired: &Desired, attempt: Attempt) -> Result<Vec<Placement>> {
        self.ebpf.pin_again().unwrap_or_else(|error| tracing::warn!("{error:#}"));
        self.ebpf.cancel_lease().unwrap_or_else(|error| tracing::warn!("{error:#}"));
        // Another release's rules may leave work to its programs that ours do not do, so they go first.
        if self.ebpf.has_other_layout() && self.is_installed()? {
            let prepared = self.prepare_nftables(desired)?;
            self.nftables.switch(prepared, desired, &Coverage::default())?;
        }
        // A change of Nodes reaches the uplinks first. Little of nftables changes with it.
        let is_of_nodes = self.has_fingerprint(&desired.fingerprint.policies)?
            && !self.has_fingerprint(&desired.fingerprint.plan)?;
        let early = (is_of_nodes && attempt == Attempt::First)
            .then(|| self.selector.place(&mut self.ebpf, desired))
            .transpose()?;
        // Preparing nftables may be refused for its size, so it comes before a new policy is in force.
        let mut prepared = self.prepare_nftables(desired)?;
        if attempt == Attempt::AfterRefusal {
            self.nftables.dry_run(&mut prepared, desired)?;
        }
        let (placements, coverage) =
            early.map_or_else(|| self.selector.place(&mut self.ebpf, desired), Ok)?;
        if self.ebpf.is_unfinished() {
            self.ebpf.finish(desired, &open_flows(&desired.own_addresses)?)?;
        }
        self.nftables.switch(prepared, desired, &coverage)?;
        self.ebpf.tidy(&desired.plan.outcomes)?;
        Ok(placements)
    }

    /// Changes the workloads' members, which must be all that differs from the last apply. Unless this returns
    /// `true`, apply the state in full.
    pub fn change_members(&mut self, desired: &Desired) -> Result<bool> {
        Ok(self.nftables.change_members(desired)? && self.ebpf.change_members(desired)?)
    }

    /// Sets of flows that the rules in force do not use know nothing of the flows that are open.
    fn prepare_nftables(&mut self, desired: &Desired) -> Result<Prepared> {
        let (was_installed, was_tracking) = (self.is_installed()?, self.nftables.uses_our_flow_sets()?);
        let prepared = self.nftables.prepare(desired)?;
        if !was_installed || !was_tracking {
            let mut flows = open_flows(&desired.own_addresses)?;
            let mut udp_servers = BTreeSet::new();
            if was_installed {
                flows.extend(untracked_flows(Origin::Peer)?);
            } else {
                udp_servers = udp_server_ports()?;
            }
            self.nftables.adopt(&prepared, desired, &flows, &udp_servers)?;
        }
        Ok(prepared)
    }

    /// Checks that the kernel still holds what was applied. `with_hooks` makes that take ten times as long.
    pub fn health(&mut self, with_hooks: bool) -> Result<Health> {
        match self.nftables.is_intact()? {
            true if self.selector.has_reached_its_turn() => Ok(Health::Outdated),
            true if with_hooks => self.ebpf.health(),
            true => Ok(Health::Intact),
            false => Ok(Health::Damaged("our nftables table was changed or deleted")),
        }
    }

    /// Renews the eBPF programs' lease. Call it about twice a second, while the last apply has succeeded.
    pub fn renew_lease(&self) -> Result<()> {
        self.ebpf.renew_lease()
    }

    /// Deletes earlier generations of nftables rules. Call it at least twice a second.
    pub fn sweep(&mut self) -> Result<()> {
        self.nftables.sweep()
    }

    /// Removes both backends. It goes on after an error, since an operator reaches for this in an emergency.
    pub fn remove(&mut self) -> Result<()> {
        self.selector.stop_waiting();
        let removed = self.ebpf.remove();
        self.nftables.remove().and(removed)
    }
}
