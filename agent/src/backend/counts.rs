//! What the kernel has counted, on all backends together.

use std::path::Path;

use anyhow::Result;
use rolewall_datapath::layout::Counter;
use rolewall_datapath::sample::{Loss, Topic};
use rolewall_policy::{Reason, Series};
use serde::{Deserialize, Serialize};

use super::ebpf::{Counters, Flows, Pins};
use super::lifetimes::conntrack_setting;
use super::nftables;

pub struct Counts {
    /// One for each series that was asked for.
    pub series: Vec<Counter>,
    /// Packets that gave no sample.
    pub lost: Vec<(Topic, Loss, u64)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FlowTable {
    pub name: String,
    pub flows: u64,
    pub capacity: u64,
}

/// It needs nothing of the thread that changes the kernel.
#[derive(Clone)]
pub struct Meter {
    pub(super) pins: Pins,
    pub(super) nftables: nftables::Reader,
}

impl Meter {
    pub fn new(pin_dir: &Path) -> Self {
        Self { pins: Pins(pin_dir.into()), nftables: nftables::Reader::default() }
    }

    pub fn take_over_pins(&self, old_pin_dir: &Path) -> Result<()> {
        self.pins.move_from(&Pins(old_pin_dir.into()))
    }

    pub fn read(&self, series: &[Series]) -> Result<Counts> {
        let keys: Vec<_> = series.iter().map(series_key).collect();
        let mut counts = self.nftables.read(&keys)?;
        for counters in Counters::all(&self.pins)? {
            counters.add_to(&mut counts, &keys)?;
        }
        Ok(counts)
    }

    /// Clears expired flows out of the eBPF tables, and says how full each table is, conntrack's too.
    pub fn tend_flow_tables(&self) -> Result<Vec<FlowTable>> {
        let mut tables = if Flows::exist(&self.pins) { Flows::open(&self.pins)?.tend()? } else { Vec::new() };
        let usage = conntrack_setting("count").zip(conntrack_setting("max"));
        tables.extend(usage.map(|(flows, capacity)| FlowTable {
            name: "conntrack".into(),
            flows: flows.into(),
            capacity: capacity.into(),
        }));
        Ok(tables)
    }
}

/// Every way to lose a sample.
pub fn losses() -> impl Iterator<Item = (Topic, Loss)> {
    Topic::ALL.into_iter().flat_map(|topic| [(topic, Loss::Repeat), (topic, Loss::Overflow)])
}

/// Ties a series to its counters in the kernel, across policies and versions of the agent.
pub fn series_key(series: &Series) -> u64 {
    let labels =
        [&*series.policy, &series.rule, series.direction.name(), series.reason.map_or("", Reason::name)];
    xxhash_rust::xxh3::xxh3_64(labels.join("\0").as_bytes())
        ^ u64::from(series.is_from_member)
        ^ u64::from(series.is_audited) << 1
}
