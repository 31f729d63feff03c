//! What the agent says of itself, to `status` and to Prometheus.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rolewall_policy::api::Lifeline;
use rolewall_policy::net::Direction;
use rolewall_policy::plan::Reason;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub node: Option<String>,
    /// The kernel holds the policy on every uplink.
    pub enforcing: bool,
    /// Whether some policy is in Enforce mode, and whether some policy is in Audit mode.
    pub dropping: bool,
    pub auditing: bool,
    /// The cluster has no policy.
    pub idle: bool,
    /// A policy or its file has disappeared, and the node keeps the last good one.
    pub policy_missing: bool,
    pub paused: bool,
    /// The process is `uninstall --stay`, and it has removed everything.
    pub uninstalled: bool,
    /// Whether the next boot will restore the policy before the network is up. If not,
    /// `boot_problem` says why.
    pub boot_covered: bool,
    pub boot_problem: Option<String>,
    pub revision: String,
    pub policies: Vec<String>,
    pub roles: Vec<RoleReport>,
    pub interfaces: Vec<Placement>,
    /// Why the newest input from a source is not in force.
    pub rejected: BTreeMap<ErrorSource, String>,
    pub rejections: BTreeMap<ErrorSource, u64>,
    /// The lifelines that the newest change would cut, and those that the Audit policies would.
    pub lockouts: BTreeSet<Lifeline>,
    pub audited_lockouts: BTreeSet<Lifeline>,
    pub warnings: Vec<String>,
    pub updates: u64,
    pub applies: u64,
    pub repairs: u64,
    pub last_apply_seconds: f64,
    pub counters: Vec<CounterReport>,
    /// The state of each watch of the cluster, by resource.
    pub watches: BTreeMap<String, WatchReport>,
    pub flow_tables: Vec<FlowTableUsage>,
    /// The packets whose flows found no room in one of nftables' sets.
    pub flow_overflows: u64,
    pub lost_events: Vec<LostEvents>,
    pub lost_log_lines: u64,
    /// The digest of the version of each of a cluster's policies that the node should hold, by its name.
    #[serde(skip)]
    pub wanted: BTreeMap<String, String>,
    pub rollout: RolloutState,
    /// The ports with the most sampled drops of late, and how many each has had.
    pub top_dropped_ports: Vec<(String, u64)>,
}

/// Packets that the log, `monitor` or `suggest` did not get.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LostEvents {
    pub kind: String,
    pub cause: String,
    pub count: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WatchReport {
    pub up: bool,
    pub errors: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ErrorSource {
    Policy,
    Nodes,
    Kernel,
    /// The state folder.
    State,
}

impl ErrorSource {
    pub const ALL: [Self; 4] = [Self::Policy, Self::Nodes, Self::Kernel, Self::State];

    pub fn name(self) -> &'static str {
        match self {
            Self::Policy => "policy",
            Self::Nodes => "nodes",
            Self::Kernel => "kernel",
            Self::State => "state",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RoleReport {
    pub name: String,
    pub held: bool,
    pub members: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CounterReport {
    pub policy: Arc<str>,
    pub rule: Arc<str>,
    pub direction: Direction,
    /// Why the packets were dropped, or `None` if they were allowed.
    pub reason: Option<Reason>,
    /// The packets had a reason to be dropped, and passed.
    pub audited: bool,
    pub packets: u64,
    pub bytes: u64,
    /// How many of the packets were from nodes to the cluster's own ports, if the rule drops on
    /// any such port.
    pub member_packets: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FlowTableUsage {
    pub name: String,
    pub flows: u64,
    pub capacity: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Xdp,
    Tc,
    Nftables,
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Xdp => "xdp",
            Self::Tc => "tc",
            Self::Nftables => "nftables",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub name: String,
    pub backend: Backend,
    pub reason: String,
    /// The backend that was chosen cannot run here, and another stands in for it.
    pub fallback: bool,
    /// The backend that cannot run here is one that `--backend` has named.
    pub failed: bool,
    /// Some of the link's traffic goes past the backend unseen.
    pub blind: bool,
}

impl Placement {
    pub fn new(name: &str, backend: Backend, reason: String) -> Self {
        Self { name: name.into(), backend, reason, fallback: false, failed: false, blind: false }
    }
}

/// The state of the rollouts that have not finished, with the worst last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RolloutState {
    #[default]
    None,
    UnderWay,
    /// One has halted, or has been aborted.
    Stopped,
}
