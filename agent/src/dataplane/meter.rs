//! Reading the counters and the flow tables of all backends together.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use rolewall_control::report::FlowTableUsage;
use rolewall_datapath::layout::Timeouts;
use rolewall_policy::plan::Outcome;

use super::counts::{Counts, outcome_key};
use super::ebpf::{Counters, Flows, Pins};
use super::nftables::{CounterReader, open_flows, set_usage};
use crate::host::{conntrack_setting, links, machine_addresses, timeouts};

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
        if let Some(counters) = Counters::open(&self.pins)? {
            counters.add_to(&mut counts, &keys)?;
        }
        Ok(counts)
    }

    /// Lets eBPF's filter forget the flows that have ended. Call it once in [`Self::epoch`], and no more often.
    pub fn forget_dead_flows(&self) -> Result<()> {
        if !Flows::exist(&self.pins) {
            return Ok(());
        }
        let own = machine_addresses(&links::links()?);
        Flows::open(&self.pins)?.start_epoch(&open_flows(&own)?, &own)
    }

    /// An epoch is as long as a flow of datagrams can be idle, so the filter keeps one even if conntrack is flushed.
    pub fn epoch() -> Duration {
        let Timeouts { tcp_transient, udp, sctp, icmp, other, .. } = timeouts();
        Duration::from_secs([udp, sctp, icmp, other].into_iter().fold(tcp_transient, u32::max).into())
    }

    /// Says how full our tables are, and conntrack's.
    pub fn flow_tables(&self) -> Result<Vec<FlowTableUsage>> {
        let mut tables =
            if Flows::exist(&self.pins) { Flows::open(&self.pins)?.usage()? } else { Vec::new() };
        tables.extend(set_usage()?);
        let usage = conntrack_setting("count").zip(conntrack_setting("max"));
        tables.extend(usage.map(|(flows, capacity)| FlowTableUsage {
            name: "conntrack".into(),
            flows: flows.into(),
            capacity: capacity.into(),
        }));
        Ok(tables)
    }
}
