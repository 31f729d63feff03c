//! Lowering the desired state into the kernel. Start at [`Enforcer::apply`].

mod ebpf;
mod enforcer;
mod existing;
mod lifetimes;
mod nftables;
mod placement;

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use rolewall_datapath::layout::{Counter, Lifetimes};
use rolewall_policy::{Plan, Reason, Series};
use serde::{Deserialize, Serialize};

pub use self::enforcer::Enforcer;
pub use self::lifetimes::lifetimes;
pub use self::placement::{Choice, Placement};
use crate::uplinks::Uplinks;

/// All that the kernel should hold.
#[derive(Clone, PartialEq)]
pub struct Desired {
    pub plan: Arc<Plan>,
    pub uplinks: Uplinks,
    pub own_addresses: Vec<IpAddr>,
    pub lifetimes: Lifetimes,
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
}

/// What each of `series` has counted, on all backends together.
pub fn counters(pin_dir: &Path, series: &[Series]) -> Result<Vec<Counter>> {
    let mut totals = nftables::Nftables::open()?.counters(series)?;
    if let Some(counters) = ebpf::Counters::open(&ebpf::Pins(pin_dir.into()))? {
        for (total, series) in totals.iter_mut().zip(series) {
            for part in counters.read(series)? {
                total.packets += part.packets;
                total.bytes += part.bytes;
            }
        }
    }
    Ok(totals)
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
    xxhash_rust::xxh3::xxh3_64(labels.join("\0").as_bytes()) ^ u64::from(series.is_from_member)
}
