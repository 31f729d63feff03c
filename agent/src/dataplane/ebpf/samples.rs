//! Reading the programs' ring of samples.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, RingBuf};
use rolewall_datapath::sample::Sample;
use rolewall_policy::plan::{Outcome, Plan};

use super::counters::Counters;
use super::pins::Pins;

pub const MAP: (&str, &str) = ("SAMPLES", "samples_v2");

pub struct Ring {
    pins: Pins,
    /// The open ring and its pin's inode, which shows when a change of backend has made the ring anew.
    open: Option<(u64, RingBuf<MapData>)>,
}

impl Ring {
    pub fn new(pins: Pins) -> Self {
        Self { pins, open: None }
    }

    /// The waiting samples, each with its outcome if `plan` still has that.
    pub fn drain<'a>(&mut self, plan: &'a Plan) -> Result<Vec<(Sample, Option<&'a Outcome>)>> {
        let path = self.pins.path(MAP.1);
        let inode = path.metadata().ok().map(|pin| pin.ino());
        self.open.take_if(|(open, _)| Some(*open) != inode);
        if let (Some(inode), None) = (inode, &self.open) {
            let map =
                MapData::from_pin(path).and_then(Map::from_map_data).context("cannot open the samples")?;
            self.open = Some((inode, map.try_into()?));
        }
        let mut samples = Vec::new();
        while let Some(record) = self.open.as_mut().and_then(|(_, ring)| ring.next()) {
            samples.extend(bytemuck::try_pod_read_unaligned::<Sample>(&record));
        }
        if samples.is_empty() {
            return Ok(Vec::new());
        }
        let by_slot = Counters::by_slot(&self.pins, &plan.outcomes)?;
        Ok(samples.into_iter().map(|sample| (sample, by_slot.get(&sample.slot).copied())).collect())
    }
}
