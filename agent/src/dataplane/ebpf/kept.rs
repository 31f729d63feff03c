//! Keeping the loaded programs for the next agent of the same release. Some drivers reset their link
//! whenever its XDP program is swapped.

use std::path::PathBuf;

use anyhow::Result;
use aya::maps::MapInfo;
use xxhash_rust::xxh3::Xxh3;

use super::hook::{BpfHook, Side};
use super::pins::Pins;

/// The prefix of the mark that says what the pinned programs were made of: a digest, and their
/// tables' capacity.
const MARK_PREFIX: &str = "loaded_";
/// Each program's name in the object, its pin, and its hook.
const PROGRAMS: [(&str, &str, BpfHook); 4] = [
    ("rolewall_in", "program_ingress", BpfHook::Tc(Side::Ingress)),
    ("rolewall_out", "program_egress", BpfHook::Tc(Side::Egress)),
    ("rolewall_xdp", "program_driver", BpfHook::Xdp),
    ("rolewall_xdp_mb", "program_driver_frags", BpfHook::Xdp),
];

/// A digest of an object file and the very maps that its programs use, or `None` if a map is not pinned.
pub fn digest<'a>(pins: &Pins, object: &[u8], maps: impl Iterator<Item = &'a str>) -> Option<u64> {
    let mut digest = Xxh3::new();
    digest.update(object);
    for pin in maps {
        digest.update(&MapInfo::from_pin(pins.path(pin)).ok()?.id().to_ne_bytes());
    }
    Some(digest.digest())
}

/// The capacity of the pinned programs' tables, if they were made of what `digest` stands for.
pub fn capacity(pins: &Pins, digest: u64) -> Result<Option<usize>> {
    let start = mark_start(digest);
    Ok(pins.names()?.iter().find_map(|name| name.strip_prefix(&start)?.parse().ok()))
}

pub fn mark(pins: &Pins, digest: u64, capacity: usize) -> Result<()> {
    pins.mark(&format!("{}{capacity}", mark_start(digest)))
}

pub fn path(pins: &Pins, program: &str) -> Option<PathBuf> {
    PROGRAMS.iter().find(|(name, ..)| *name == program).map(|(_, pin, _)| pins.path(pin))
}

/// Unpins the programs of the hooks that `is_kept` refuses. What is attached runs on.
pub fn retain(pins: &Pins, is_kept: impl Fn(BpfHook) -> bool) -> Result<()> {
    PROGRAMS.iter().filter(|&&(.., hook)| !is_kept(hook)).try_for_each(|(_, pin, _)| pins.remove(pin))
}

/// The mark goes first, so that it never vouches for programs that were made of something else.
pub fn forget_all(pins: &Pins) -> Result<()> {
    pins.names()?
        .iter()
        .filter(|name| name.starts_with(MARK_PREFIX))
        .try_for_each(|mark| pins.remove(mark))?;
    retain(pins, |_| false)
}

fn mark_start(digest: u64) -> String {
    format!("{MARK_PREFIX}{digest:016x}_")
}
