//! Reading the named counters.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use rolewall_datapath::layout::Counter;

use crate::dataplane::counts::{Counts, losses};
use crate::dataplane::nftables::ruleset::{OVERFLOW_COUNTER, loss_counter};
use crate::dataplane::nftables::transport::Table;

/// Reads the counters, and remembers each reading, so that counts go on from there if our table is deleted.
#[derive(Clone, Default)]
pub struct CounterReader(Arc<Mutex<HashMap<u64, Counter>>>);

impl CounterReader {
    /// Reads the counts of the outcomes that have these `keys`, and of lost samples.
    pub fn read(&self, keys: &[u64]) -> Result<Counts> {
        let found = Table::open().and_then(|table| table.counters(|name, count| (key_of(name), count)));
        let found: HashMap<_, _> = found.context("cannot read the nftables counters")?.into_iter().collect();
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = std::mem::take(&mut *last);
        let mut count = |key: u64| {
            let count = found.get(&key).or_else(|| earlier.get(&key)).copied().unwrap_or_default();
            last.extend((count.packets > 0).then_some((key, count)));
            count
        };
        Ok(Counts {
            outcomes: keys.iter().copied().map(&mut count).collect(),
            lost: losses()
                .map(|(topic, loss)| (topic, loss, count(key_of(&loss_counter(topic, loss))).packets))
                .collect(),
            flow_overflows: count(key_of(OVERFLOW_COUNTER)).packets,
        })
    }

    pub(super) fn last_count(&self, name: &str) -> Counter {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&key_of(name)).copied().unwrap_or_default()
    }
}

/// Returns the key that an outcome's counter has at the end of its name. Any other name is hashed.
fn key_of(name: &str) -> u64 {
    let written = name.rsplit_once('_').and_then(|(_, key)| u64::from_str_radix(key, 16).ok());
    written.unwrap_or_else(|| xxhash_rust::xxh3::xxh3_64(name.as_bytes()))
}
