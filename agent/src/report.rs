//! What the agent says of itself, to `status` and to Prometheus.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use rolewall_policy::Plan;
use serde::{Deserialize, Serialize};

use crate::backend::{self, Placement};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub node: Option<String>,
    /// The kernel holds the policy on every uplink.
    pub enforcing: bool,
    pub paused: bool,
    pub revision: String,
    pub policies: Vec<String>,
    pub roles: Vec<RoleReport>,
    pub interfaces: Vec<Placement>,
    /// Why the newest input from a source is not in force.
    pub rejected: BTreeMap<Culprit, String>,
    pub rejections: BTreeMap<Culprit, u64>,
    pub applies: u64,
    pub repairs: u64,
    pub last_apply_seconds: f64,
    pub counters: Vec<CounterReport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Culprit {
    Policy,
    Nodes,
    Kernel,
}

impl Culprit {
    pub const ALL: [Self; 3] = [Self::Policy, Self::Nodes, Self::Kernel];

    pub fn name(self) -> &'static str {
        match self {
            Self::Policy => "policy",
            Self::Nodes => "nodes",
            Self::Kernel => "kernel",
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
pub struct CounterReport {
    pub policy: String,
    pub rule: String,
    pub direction: String,
    /// Why the packets were dropped, or `None` if they were allowed.
    pub reason: Option<String>,
    pub packets: u64,
    pub bytes: u64,
}

/// Where the reconcile loop leaves its state, so that no reader ever holds it up.
#[derive(Clone)]
pub struct Board {
    posted: Arc<Mutex<(Report, Option<Arc<Plan>>)>>,
    pin_dir: PathBuf,
}

impl Board {
    pub fn new(pin_dir: PathBuf) -> Self {
        Self { posted: Arc::default(), pin_dir }
    }

    pub fn post(&self, report: Report, plan: Option<Arc<Plan>>) {
        *self.posted.lock().unwrap_or_else(PoisonError::into_inner) = (report, plan);
    }

    pub fn is_enforcing(&self) -> bool {
        self.posted.lock().unwrap_or_else(PoisonError::into_inner).0.enforcing
    }

    /// With the counters as they are in the kernel now.
    pub fn read(&self) -> Result<Report> {
        let (mut report, plan) = self.posted.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let Some(plan) = plan else { return Ok(report) };
        for role in &plan.roles {
            report.roles.push(RoleReport { name: role.name.clone(), held: role.held, members: role.members });
        }
        for (series, counter) in plan.series.iter().zip(backend::counters(&self.pin_dir, &plan.series)?) {
            report.counters.push(CounterReport {
                policy: series.policy.clone(),
                rule: series.rule.clone(),
                direction: series.direction.name().into(),
                reason: series.reason.map(|reason| reason.name().into()),
                packets: counter.packets,
                bytes: counter.bytes,
            });
        }
        Ok(report)
    }
}
