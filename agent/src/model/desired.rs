//! All that the kernel should hold.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use rolewall_datapath::layout::Timeouts;
use rolewall_datapath::sample::Topic;
use rolewall_policy::net::{Range, RangeSet};
use rolewall_policy::plan::{Outcome, Plan};
use serde::{Deserialize, Serialize};

use super::backend::Choice;
use super::turn::Turn;
use super::uplinks::Uplinks;

#[derive(Clone, PartialEq)]
pub struct Desired {
    pub plan: Arc<Plan>,
    /// The plan with no addresses in its workloads' groups.
    pub without_members: Arc<Plan>,
    /// The names of the policies in Enforce mode.
    pub enforcing: Vec<String>,
    pub uplinks: Uplinks,
    pub own_addresses: Vec<IpAddr>,
    pub timeouts: Timeouts,
    /// The UDP ports of the node's VXLAN and Geneve links.
    pub overlay_ports: BTreeSet<u16>,
    /// What the Node's label chooses, in place of `--backend`.
    pub labelled_backend: Option<Choice>,
    pub turn: Turn,
    /// Whether anyone is watching the drops.
    pub is_monitored: bool,
    pub fingerprint: Fingerprint,
}

/// Digests that go into the kernel with the rules, by which a later agent knows them.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "[String; 2]", into = "[String; 2]")]
pub struct Fingerprint {
    pub policies: String,
    pub plan: String,
}

impl Fingerprint {
    const POLICIES_PREFIX: &str = "policy_";

    pub fn new(revision: &str, plan_digest: u64) -> Self {
        Self {
            policies: format!("{}{revision}", Self::POLICIES_PREFIX),
            plan: format!("plan_{plan_digest:016x}"),
        }
    }

    pub fn revision(&self) -> &str {
        self.policies.trim_start_matches(Self::POLICIES_PREFIX)
    }
}

impl From<[String; 2]> for Fingerprint {
    fn from([policies, plan]: [String; 2]) -> Self {
        Self { policies, plan }
    }
}

impl From<Fingerprint> for [String; 2] {
    fn from(Fingerprint { policies, plan }: Fingerprint) -> Self {
        [policies, plan]
    }
}

impl Desired {
    pub fn differs_only_in_members(&self, other: &Self) -> bool {
        let fingerprint = Fingerprint { plan: other.fingerprint.plan.clone(), ..self.fingerprint.clone() };
        Self { plan: other.plan.clone(), fingerprint, ..self.clone() } == *other
    }

    pub fn own_ranges(&self) -> RangeSet<IpAddr> {
        self.own_addresses.iter().copied().map(Range::one).collect()
    }

    /// Whether a few samples of the packets of `outcome` will do, because they are only for `rolewall drops`.
    pub fn thins(&self, outcome: &Outcome) -> bool {
        outcome.drops() && !outcome.logs && !self.is_monitored
    }
}

/// What the packets of `outcome` are sampled for.
pub fn topics(outcome: &Outcome) -> impl Iterator<Item = Topic> {
    Topic::ALL.into_iter().filter(|&topic| has_topic(outcome, topic))
}

pub fn has_topic(outcome: &Outcome, topic: Topic) -> bool {
    match topic {
        Topic::Log => outcome.logs,
        Topic::Audit => outcome.is_audited,
        Topic::Drop => outcome.drops(),
    }
}
