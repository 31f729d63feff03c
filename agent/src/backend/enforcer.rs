//! Changing eBPF and nftables in an order that leaves no gap.

use std::path::Path;

use anyhow::Result;

use super::ebpf::{Ebpf, Pins};
use super::nftables::Nftables;
use super::placement::{Choice, Placement, Placer};
use super::{Desired, Health, existing};

pub struct Enforcer {
    nftables: Nftables,
    ebpf: Ebpf,
    placer: Placer,
}

impl Enforcer {
    /// Changes nothing yet.
    pub fn open(pin_dir: &Path, choice: Choice) -> Result<Self> {
        let ebpf = Ebpf::open(Pins(pin_dir.into()))?;
        Ok(Self { nftables: Nftables::open()?, ebpf, placer: Placer::new(choice) })
    }

    pub fn is_installed(&self) -> Result<bool> {
        self.nftables.is_enforcing()
    }

    /// eBPF and nftables each switch in one step. Between the two, a packet passes if both states
    /// allow it and is dropped if neither does. After an error, apply the last good state again.
    pub fn apply(&mut self, desired: &Desired) -> Result<Vec<Placement>> {
        let was_installed = self.is_installed()?;
        // This is the step that may be refused for its size, so it comes before anything is in force.
        let prepared = self.nftables.prepare(desired)?;
        let (placements, coverage) = self.placer.place(&mut self.ebpf, desired);
        if !was_installed {
            self.nftables.adopt(desired, &existing::find(&desired.own_addresses)?)?;
        }
        self.nftables.switch(prepared, desired, &coverage)?;
        self.ebpf.tidy(&desired.plan.series)?;
        Ok(placements)
    }

    pub fn health(&mut self) -> Result<Health> {
        match self.nftables.is_whole()? {
            true => self.ebpf.health(),
            false => Ok(Health::Damaged("rules were taken from our nftables table, or added to it")),
        }
    }

    /// To be called a few times a second.
    pub fn sweep(&mut self) -> Result<()> {
        self.nftables.sweep()
    }

    /// Goes on after an error, since this is what an operator reaches for in an emergency.
    pub fn remove(&mut self) -> Result<()> {
        let removed = self.ebpf.remove();
        self.nftables.remove().and(removed)
    }
}
