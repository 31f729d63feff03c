//! Reading the programs' ring of samples.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, RingBuf};
use rolewall_datapath::sample::Sample;

use super::pins::Pins;

pub const MAP: (&str, &str) = ("SAMPLES", "samples_v1");

pub struct Ring {
    pins: Pins,
    /// The open ring and its pin's inode, which shows when a change of backend has made the ring anew.
    open: Option<(u64, RingBuf<MapData>)>,
}

impl Ring {
    pub fn new(pins: Pins) -> Self {
        Self { pins, open: None }
    }

    pub fn drain(&mut self, samples: &mut Vec<Sample>) -> Result<()> {
        let path = self.pins.path(MAP.1);
        let inode = path.metadata().ok().map(|pin| pin.ino());
        self.open.take_if(|(open, _)| Some(*open) != inode);
        if let (Some(inode), None) = (inode, &self.open) {
            let map =
                MapData::from_pin(path).and_then(Map::from_map_data).context("cannot open the samples")?;
            self.open = Some((inode, map.try_into()?));
        }
        let Some((_, ring)) = &mut self.open else { return Ok(()) };
        while let Some(record) = ring.next() {
            samples.extend(bytemuck::try_pod_read_unaligned::<Sample>(&record));
        }
        Ok(())
    }
}
