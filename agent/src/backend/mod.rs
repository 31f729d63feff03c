//! Lowering the desired state into the kernel. Start at [`Enforcer::apply`].

mod ebpf;
mod enforcer;
mod existing;
mod lifetimes;
mod nftables;
mod placement;
mod samples;

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use rolewall_datapath::layout::{Counter, Lifetimes};
use rolewall_datapath::sample::{Loss, Topic};
use rolewall_policy::{Plan, Reason, Series};
use serde::{Deserialize, Serialize};

pub use self::enforcer::Enforcer;
pub use self::lifetimes::lifetimes;
pub use self::placement::{Choice, Placement};
pub use self::samples::Samples;
use crate::uplinks::Uplinks;

/// All that the kernel should hold.
#[derive(Clone, PartialEq)]
pub struct Desired {
    pub plan: Arc<Plan>,
    pub uplinks: Uplinks,
    pub own_addresses: Vec<IpAddr>,
    pub lifetimes: Lifetimes,
    /// Whether anyone is watching the drops.
    pub is_monitored: bool,
}

impl Desired {
    /// What the packets of `series` are sampled for.
    fn topics(&self, series: &Series) -> impl Iterator<Item = Topic> + use<> {
        let is_wanted = [series.logs, series.is_audited, series.drops() && self.is_monitored];
        Topic::ALL.into_iter().filter(move |&topic| is_wanted[topic as usize])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Whole,
    /// Another tool's program has come or gone.
    Outdated,
    Damaged(&'static str),
}

/// What eBPF has judged and counted before nftables sees it.
#[derive(Default)]
struct Coverage {
    /// An interface's index, and the hardware address that the frames are sent to.
    links: Vec<(u32, Option<[u8; 6]>)>,
    beside_ingress_program: bool,
    /// The interfaces on which it judges and counts what leaves.
    exits: Vec<u32>,
}

/// On all backends together.
pub struct Counts {
    /// One for each series that was asked for.
    pub series: Vec<Counter>,
    /// Packets that gave no sample.
    pub lost: Vec<(Topic, Loss, u64)>,
}

pub fn counts(pin_dir: &Path, series: &[Series]) -> Result<Counts> {
    let mut counts = nftables::Nftables::open()?.counts(series)?;
    if let Some(counters) = ebpf::Counters::open(&ebpf::Pins(pin_dir.into()))? {
        for (total, series) in counts.series.iter_mut().zip(series) {
            *total = *total + counters.read(series)?;
        }
        for (topic, loss, total) in &mut counts.lost {
            *total += counters.read_slot(topic.loss_slot(*loss))?.packets;
        }
    }
    Ok(counts)
}

/// Every way to lose a sample.
fn losses() -> impl Iterator<Item = (Topic, Loss)> {
    Topic::ALL.into_iter().flat_map(|topic| [(topic, Loss::Repeat), (topic, Loss::Overflow)])
}

pub fn topic_name(topic: Topic) -> &'static str {
    match topic {
        Topic::Log => "log",
        Topic::Audit => "audit",
        Topic::Drop => "drop",
    }
}

pub fn loss_name(loss: Loss) -> &'static str {
    match loss {
        Loss::Repeat => "repeat",
        Loss::Overflow => "overflow",
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FlowTable {
    pub name: String,
    pub flows: u64,
    pub capacity: u64,
}

/// Clears expired flows out of the eBPF tables, and says how full each table is, conntrack's too.
pub fn tend_flow_tables(pin_dir: &Path) -> Result<Vec<FlowTable>> {
    let pins = ebpf::Pins(pin_dir.into());
    let mut tables = if ebpf::Flows::exist(&pins) { ebpf::Flows::open(&pins)?.tend()? } else { Vec::new() };
    let usage = lifetimes::conntrack_setting("count").zip(lifetimes::conntrack_setting("max"));
    tables.extend(usage.map(|(flows, capacity)| FlowTable {
        name: "conntrack".into(),
        flows: flows.into(),
        capacity: capacity.into(),
    }));
    Ok(tables)
}

/// Ties a series to its counters in the kernel, across policies and versions of the agent.
fn series_key(series: &Series) -> u64 {
    let labels =
        [&*series.policy, &series.rule, series.direction.name(), series.reason.map_or("", Reason::name)];
    xxhash_rust::xxh3::xxh3_64(labels.join("\0").as_bytes())
        ^ u64::from(series.is_from_member)
        ^ u64::from(series.is_audited) << 1
}
