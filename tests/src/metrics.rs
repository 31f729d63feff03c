//! Reading what `/metrics` serves.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    pub packets: u64,
    pub bytes: u64,
}

/// By `rule` for allowed packets, `rule/reason` for dropped ones and `rule~reason` for audited ones.
/// Zeros are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counts(pub BTreeMap<String, Count>);

impl Counts {
    pub fn add(&mut self, series: &str, packets: u64, bytes: u64) {
        if (packets, bytes) != (0, 0) {
            let count = self.0.entry(series.into()).or_default();
            *count = Count { packets: count.packets + packets, bytes: count.bytes + bytes };
        }
    }

    pub fn since(&self, earlier: &Self) -> Self {
        let mut counts = Self::default();
        for (series, now) in &self.0 {
            let then = earlier.0.get(series).copied().unwrap_or_default();
            counts.add(series, now.packets - then.packets, now.bytes - then.bytes);
        }
        counts
    }

    pub fn packets(&self, series: &str) -> u64 {
        self.0.get(series).map_or(0, |count| count.packets)
    }

    pub fn drops(&self) -> Vec<(&str, u64)> {
        self.marked('/')
    }

    pub fn audits(&self) -> Vec<(&str, u64)> {
        self.marked('~')
    }

    fn marked(&self, mark: char) -> Vec<(&str, u64)> {
        self.0
            .iter()
            .filter(|(series, _)| series.contains(mark))
            .map(|(series, count)| (&**series, count.packets))
            .collect()
    }
}

/// By name and labels, as they are written.
pub struct Metrics(pub BTreeMap<String, f64>);

impl Metrics {
    pub fn parse(text: &str) -> Self {
        let samples =
            text.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').expect(line));
        Self(samples.map(|(series, value)| (series.into(), value.parse().expect(value))).collect())
    }

    #[track_caller]
    pub fn get(&self, series: &str) -> f64 {
        *self.0.get(series).unwrap_or_else(|| panic!("there is no {series} in {:#?}", self.0))
    }

    pub fn counts(&self) -> Counts {
        let mut counts = Counts::default();
        for (series, &value) in self.0.iter().filter(|(series, _)| !series.starts_with("rolewall_member")) {
            let label = |name| Some(series.split_once(&format!("{name}=\""))?.1.split_once('"')?.0);
            let Some(rule) = label("rule") else { continue };
            let mark = if series.starts_with("rolewall_audited") { '~' } else { '/' };
            let key = label("reason").map_or(rule.into(), |reason| format!("{rule}{mark}{reason}"));
            match series.contains("_packets_total{") {
                true => counts.add(&key, value as u64, 0),
                false => counts.add(&key, 0, value as u64),
            }
        }
        counts
    }
}
