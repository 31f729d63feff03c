//! How many new flows a rule's `limit` admits from each source.

use std::fmt;
use std::str::FromStr;

use crate::limits::MAX_RATE;

pub const PERIODS: [(&str, u32); 3] = [("second", 1), ("minute", 60), ("hour", 3600)];

/// So many flows in so many seconds, which may all come at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    pub flows: u32,
    pub seconds: u32,
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (flows, period) = text.split_once('/').unwrap_or_default();
        let flows = flows.trim().parse().ok().filter(|flows| (1..=MAX_RATE).contains(flows));
        let period = PERIODS.iter().find(|(name, _)| period.trim().eq_ignore_ascii_case(name));
        flows.zip(period).map(|(flows, &(_, seconds))| Self { flows, seconds }).ok_or_else(|| {
            format!(
                "{text:?} is not a rate; write it like 10/second, 3/minute or 100/hour, from 1 to {MAX_RATE}"
            )
        })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let period = PERIODS.iter().find(|&&(_, seconds)| seconds == self.seconds);
        write!(f, "{}/{}", self.flows, period.map_or("", |(name, _)| name))
    }
}
