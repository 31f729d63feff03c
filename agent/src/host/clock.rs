//! The clock that eBPF programs read.

use std::time::Duration;

use anyhow::Result;
use nix::time::{ClockId, clock_gettime};
use rolewall_datapath::layout::ticks;

/// The kernel's monotonic clock, in [`ticks`]. In a time namespace, our own is ahead of it or behind.
pub fn kernel_time() -> Result<u32> {
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    let offset = offsets
        .lines()
        .find_map(|line| line.strip_prefix("monotonic")?.split_whitespace().next()?.parse().ok());
    let own = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?).as_nanos() as u64;
    Ok(ticks(own.saturating_add_signed(-offset.unwrap_or(0_i64) * 1_000_000_000)))
}
