//! Telling the programs that an agent is keeping their tables current.

use anyhow::{Context, Result};

use super::pins::Pins;
use crate::host::kernel_time;

pub const MAP: (&str, &str) = ("LEASE", "lease");
/// A lease lasts out the present tick, and this many more.
const TICKS: u32 = 2;

pub fn renew(pins: &Pins) -> Result<()> {
    store(pins, kernel_time()? + TICKS)
}

pub fn cancel(pins: &Pins) -> Result<()> {
    store(pins, 0)
}

fn store(pins: &Pins, ends: u32) -> Result<()> {
    let Some(mut lease) = pins.open_word(MAP.1)? else { return Ok(()) };
    lease.set(0, ends, 0).context("cannot write the programs' lease")
}
