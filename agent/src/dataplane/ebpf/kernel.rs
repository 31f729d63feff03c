//! What depends on the kernel's version: which build of the programs it gets, and what limits their maps.

use std::sync::LazyLock;
use std::{fs, io};

use rolewall_datapath::layout::{BLOCK_MARGIN, BLOCK_PAGE, PAGED_BLOCK_SLOTS};

use super::sys::RawArray;

/// The oldest kernel that the main build is tested on. Older ones get the build that is tested on 5.10,
/// whatever their vendors have added: no probe can tell what a verifier will make of a program.
const MAIN_BUILD_SINCE: Version = (6, 1);
/// From this version on, maps are charged to the cgroup and not to RLIMIT_MEMLOCK.
const CGROUP_ACCOUNTING_SINCE: Version = (5, 11);

type Version = (u32, u32);

static VERSION: LazyLock<Option<Version>> = LazyLock::new(|| {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").ok()?;
    let mut numbers = release.split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
});

/// The compat build runs on any kernel, so it is also for one whose version is unknown.
fn needs_compat_build() -> bool {
    VERSION.is_none_or(|version| version < MAIN_BUILD_SINCE)
}

/// The programs for this kernel.
pub fn object() -> &'static [u8] {
    if needs_compat_build() {
        aya::include_bytes_aligned!(env!("ROLEWALL_PROGRAMS_COMPAT"))
    } else {
        aya::include_bytes_aligned!(env!("ROLEWALL_PROGRAMS"))
    }
}

/// A map that holds `block` as the programs of [`object`] read it.
pub fn block_map(block: &[u8], capacity: usize) -> io::Result<RawArray> {
    let page = if needs_compat_build() { BLOCK_PAGE } else { capacity };
    let size = page + BLOCK_MARGIN;
    let with_margin = |start: usize| &block[start..block.len().min(start + size)];
    let pages: Vec<_> = (0..block.len()).step_by(page).map(with_margin).collect();
    RawArray::of_values((capacity / page) as u32, size, &pages)
}

/// How many places the programs of [`object`] have for the block in force.
pub fn table_slots() -> u32 {
    if needs_compat_build() { PAGED_BLOCK_SLOTS as u32 } else { 1 }
}

pub fn counts_maps_as_locked_memory() -> bool {
    VERSION.is_some_and(|version| version < CGROUP_ACCOUNTING_SINCE)
}
