//! Reading the named counters.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use rolewall_datapath::layout::Counter;
use rolewall_policy::Series;

use super::sampling::loss_counter;
use super::syntax::Name;
use super::table::Table;
use crate::backend::counts::{Counts, losses, series_key};

/// It remembers each reading, so that counts go on from there if our table is deleted.
#[derive(Clone, Default)]
pub struct Reader(Arc<Mutex<HashMap<String, Counter>>>);

impl Reader {
    pub fn read(&self, series: &[Series]) -> Result<Counts> {
        let found =
            Table::open().and_then(|table| table.counters()).context("cannot read the nftables counters")?;
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = std::mem::take(&mut *last);
        let mut count = |name: Name| {
            let count = found.get(&name).or(earlier.get(&*name)).copied().unwrap_or_default();
            last.extend((count.packets > 0).then(|| (name.to_string(), count)));
            count
        };
        Ok(Counts {
            series: series.iter().map(counter_name).map(&mut count).collect(),
            lost: losses()
                .map(|(topic, loss)| (topic, loss, count(loss_counter(topic, loss)).packets))
                .collect(),
        })
    }

    pub(super) fn last_count(&self, name: &str) -> Counter {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(name).copied().unwrap_or_default()
    }
}

/// Readable in `nft list`, and the same for a series in every generation, so that it keeps its count.
pub fn counter_name(series: &Series) -> Name {
    let outcome =
        if series.is_audited { "audited" } else { series.reason.map_or("allowed", |reason| reason.name()) };
    let words = outcome.chars().chain(['_']).chain(series.rule.chars().take(32));
    let words: String = words.map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect();
    format!("{words}_{:016x}", series_key(series)).into()
}
