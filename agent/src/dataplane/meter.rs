//! Reading the counters and the flow tables of all backends together.

use std::path::Path;

use anyhow::Result;
use rolewall_policy::plan::Outcome;

use super::counts::{Counts, outcome_key};
use super::ebpf::{Counters, Flows, Pins};
use super::nftables::CounterReader;
use crate::host::conntrack_setting;
use crate::model::FlowTableUsage;

/// A reader of counters and flow tables, which needs nothing of the thread that changes the kernel.
#[derive(Clone)]
pub struct Meter {
    pub pins: Pins,
    pub nftables: CounterReader,
}

impl Meter {
    pub fn new(pin_dir: &Path) -> Self {
        Self { pins: Pins(pin_dir.into()), nftables: CounterReader::default() }
    }

    pub fn take_over_pins(&self, old_pin_dir: &Path) -> Result<()> {
        self.pins.move_from(&Pins(old_pin_dir.into()))
    }

    pub fn read(&self, outcomes: &[Outcome]) -> Result<Counts> {
        let keys: Vec<_> = outcomes.iter().map(outcome_key).collect();
        let mut counts = self.nftables.read(&keys)?;
        for counters in Counters::all(&self.pins)? {
            counters.add_to(&mut counts, &keys)?;
        }
        Ok(counts)
    }

    /// Clears expired flows out of the eBPF tables, and says how full each table is, conntrack's too.
    pub fn tend_flow_tables(&self) -> Result<Vec<FlowTableUsage>> {
        let mut tables = if Flows::exist(&self.pins) { Flows::open(&self.pins)?.tend()? } else { Vec::new() };
        let usage = conntrack_setting("count").zip(conntrack_setting("max"));
        tables.extend(usage.map(|(flows, capacity)| FlowTableUsage {
            name: "conntrack".into(),
            flows: flows.into(),
            capacity: capacity.into(),
        }));
        Ok(tables)
    }
}
