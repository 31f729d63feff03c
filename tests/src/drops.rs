//! Seeing that a firewall has had a packet, so that silence on a slow machine is not taken for a drop.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use aya::maps::{Map, MapData, PerCpuArray};

use crate::host::{Host, WeakHost};
use crate::metrics::Metrics;
use crate::{AGENT_PORT, wait_until};

thread_local! {
    /// The hosts of this thread's lab on which an agent has been started, each with its folder of pins.
    static GUARDED: RefCell<Vec<(WeakHost, PathBuf)>> = RefCell::default();
}

/// A test calls this itself only for an agent that it starts in a way of its own.
pub fn note_guarded(host: &Host, pin_dir: &Path) {
    GUARDED.with_borrow_mut(|guarded| {
        if !guarded.iter().any(|(known, pins)| known.is(host) && pins == pin_dir) {
            guarded.push((host.downgrade(), pin_dir.into()));
        }
    });
}

/// Runs `attempt`, which says whether a packet got through. If it did not, this waits until one of the lab's
/// firewalls has counted another drop.
#[track_caller]
pub(crate) fn gets_through(attempt: impl FnOnce() -> bool) -> bool {
    let before = drops();
    let got_through = attempt();
    wait_until("the packet that did not arrive is counted as dropped", || got_through || drops() != before);
    got_through
}

fn drops() -> Vec<u64> {
    let guarded = GUARDED.with_borrow(Vec::clone);
    let of_host = |(host, pin_dir): (WeakHost, PathBuf)| {
        let host = host.upgrade()?;
        Some(reported_drops(&host).unwrap_or_else(|| nftables_packets(&host) + ebpf_packets(&pin_dir)))
    };
    guarded.into_iter().filter_map(of_host).collect()
}

/// What the host's agent reports, if one runs and knows the policy in the kernel.
fn reported_drops(host: &Host) -> Option<u64> {
    let (_, text) = host.http_get(AGENT_PORT, "/metrics").filter(|(_, text)| text.contains("rule=\""))?;
    Some(Metrics::parse(&text).counts().drops().iter().map(|(_, packets)| packets).sum())
}

/// With no agent to name the kernel's counters, all of them are added up.
fn nftables_packets(host: &Host) -> u64 {
    let listing = host.sh("nft list counters");
    let counts = listing.split("packets ").skip(1);
    counts.map(|rest| rest.split(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

fn ebpf_packets(pin_dir: &Path) -> u64 {
    let pins = std::fs::read_dir(pin_dir).into_iter().flatten().map(|pin| pin.unwrap().path());
    let mut packets = 0;
    for pin in pins.filter(|pin| pin.to_string_lossy().contains("rolewall_counters_")) {
        let map = Map::from_map_data(MapData::from_pin(pin).unwrap()).unwrap();
        let counters: PerCpuArray<_, [u64; 2]> = map.try_into().unwrap();
        packets += counters
            .iter()
            .map(|cores| cores.unwrap().iter().map(|[packets, _]| packets).sum::<u64>())
            .sum::<u64>();
    }
    packets
}
