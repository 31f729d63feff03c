//! The counts that every backend keeps, and what they are called.

use rolewall_datapath::layout::Counter;
use rolewall_datapath::sample::{Loss, Topic};
use rolewall_policy::plan::{Outcome, Reason};

pub struct Counts {
    /// One counter for each outcome that was asked for.
    pub outcomes: Vec<Counter>,
    /// Packets that gave no sample.
    pub lost: Vec<(Topic, Loss, u64)>,
    /// Packets whose flows found no room in one of nftables' sets.
    pub flow_overflows: u64,
}

/// Every way to lose a sample.
pub fn losses() -> impl Iterator<Item = (Topic, Loss)> {
    Topic::ALL.into_iter().flat_map(|topic| [(topic, Loss::Repeat), (topic, Loss::Overflow)])
}

/// The key that ties an outcome to its counters in the kernel, across policies and versions of the agent.
pub fn outcome_key(outcome: &Outcome) -> u64 {
    let labels =
        [&*outcome.policy, &outcome.rule, outcome.direction.name(), outcome.reason.map_or("", Reason::name)];
    xxhash_rust::xxh3::xxh3_64(labels.join("\0").as_bytes())
        ^ u64::from(outcome.is_from_member)
        ^ u64::from(outcome.is_audited) << 1
}

pub fn topic_name(topic: Topic) -> &'static str {
    match topic {
        Topic::Log => "log",
        Topic::Audit => "audit",
        Topic::Drop => "drop",
    }
}

pub fn loss_name(loss: Loss) -> &'static str {
    match loss {
        Loss::Repeat => "repeat",
        Loss::Overflow => "overflow",
    }
}
