//! What the agent says of itself, to `status` and to Prometheus.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use rolewall_policy::{Direction, Lifeline, Reason, Series};
use serde::{Deserialize, Serialize};

use crate::backend::{FlowTable, Meter, Placement, loss_name, topic_name};
use crate::reconcile::Compiled;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub node: Option<String>,
    /// The kernel holds the policy on every uplink.
    pub enforcing: bool,
    /// Some policy is in Enforce mode, and some is in Audit mode.
    pub dropping: bool,
    pub auditing: bool,
    /// The cluster has no policy.
    pub idle: bool,
    pub paused: bool,
    /// This is `uninstall --stay`, and it is done.
    pub uninstalled: bool,
    pub revision: String,
    pub policies: Vec<String>,
    pub roles: Vec<RoleReport>,
    pub interfaces: Vec<Placement>,
    /// Why the newest input from a source is not in force.
    pub rejected: BTreeMap<Culprit, String>,
    pub rejections: BTreeMap<Culprit, u64>,
    /// The lifelines that the newest change would cut, and those that the Audit policies would.
    pub lockouts: BTreeSet<Lifeline>,
    pub audited_lockouts: BTreeSet<Lifeline>,
    pub warnings: Vec<String>,
    pub updates: u64,
    pub applies: u64,
    pub repairs: u64,
    pub last_apply_seconds: f64,
    pub counters: Vec<CounterReport>,
    /// By resource.
    pub watches: BTreeMap<String, WatchReport>,
    pub flow_tables: Vec<FlowTable>,
    pub lost_events: Vec<LostEvents>,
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
pub enum Culprit {
    Policy,
    Nodes,
    Kernel,
    /// The state folder.
    State,
}

impl Culprit {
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
    /// They had a reason to be dropped, and passed.
    pub audited: bool,
    pub packets: u64,
    pub bytes: u64,
    /// How many of the packets were from nodes, to the cluster's own ports, if it has any of those.
    pub member_packets: Option<u64>,
}

#[derive(Clone, Default)]
struct Posted {
    report: Report,
    in_force: Option<Compiled>,
    unread_events: u64,
    /// Why the state is not saved, and each file that could not be read.
    saving_error: Option<String>,
    unreadable_state: Vec<String>,
    state_errors: u64,
    watches: BTreeMap<String, WatchReport>,
    flow_tables: Vec<FlowTable>,
}

/// Where the agent's parts leave their state, so that no reader ever holds them up.
#[derive(Clone)]
pub struct Board {
    posted: Arc<Mutex<Posted>>,
    meter: Meter,
}

impl Board {
    pub fn new(meter: Meter) -> Self {
        Self { posted: Arc::default(), meter }
    }

    fn posted(&self) -> MutexGuard<'_, Posted> {
        self.posted.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn post(&self, report: Report, in_force: Option<Compiled>) {
        let mut posted = self.posted();
        (posted.report, posted.in_force) = (report, in_force);
    }

    pub fn in_force(&self) -> Option<Compiled> {
        self.posted().in_force.clone()
    }

    /// They left the kernel, but the agent or a monitor was too slow for them.
    pub fn note_unread_events(&self, count: u64) {
        self.posted().unread_events += count;
    }

    pub fn note_saving(&self, outcome: Result<()>) {
        let (mut posted, message) = (self.posted(), outcome.err().map(|error| format!("{error:#}")));
        if let Some(message) = message.as_ref().filter(|_| message != posted.saving_error) {
            tracing::error!("a reboot would bring back an older state: {message}");
            posted.state_errors += 1;
        }
        posted.saving_error = message;
    }

    pub fn note_unreadable_state(&self, error: &anyhow::Error) {
        tracing::error!("{error:#}");
        let mut posted = self.posted();
        posted.unreadable_state.push(format!("{error:#}"));
        posted.state_errors += 1;
    }

    /// A watch starts as down, which is no error.
    pub fn note_watch(&self, resource: &str, up: bool) {
        let note =
            |watch: &mut WatchReport| *watch = WatchReport { up, errors: watch.errors + u64::from(!up) };
        self.posted().watches.entry(resource.into()).and_modify(note).or_default();
    }

    /// Never ends. A walk of full tables takes a second, which no scrape or change should wait for.
    pub fn tend_flow_tables(&self) {
        for round in 1.. {
            match self.meter.tend_flow_tables() {
                Ok(tables) => self.posted().flow_tables = tables,
                Err(error) => tracing::warn!("{error:#}"),
            }
            // More often at first, when the tables have yet to be made.
            std::thread::sleep(Duration::from_secs(u64::min(round, 30)));
        }
    }

    pub fn is_ready(&self) -> bool {
        let report = &self.posted().report;
        report.enforcing || report.idle || report.uninstalled
    }

    /// With the counters as they are in the kernel now.
    pub fn read(&self) -> Result<Report> {
        let Posted {
            report,
            in_force,
            unread_events,
            saving_error,
            unreadable_state,
            state_errors,
            watches,
            flow_tables,
        } = self.posted().clone();
        let mut report = Report { watches, flow_tables, ..report };
        report.rejected.extend(saving_error.map(|message| (Culprit::State, message)));
        report.rejections.insert(Culprit::State, state_errors);
        report.warnings.extend(unreadable_state);
        let Some(Compiled { plan, .. }) = in_force else { return Ok(report) };
        for role in &plan.roles {
            report.roles.push(RoleReport { name: role.name.clone(), held: role.held, members: role.members });
        }
        let counts = self.meter.read(&plan.series)?;
        let lost =
            counts.lost.iter().map(|&(topic, loss, count)| (topic_name(topic), loss_name(loss), count));
        for (kind, cause, count) in lost.chain([("any", "reader", unread_events)]) {
            report.lost_events.push(LostEvents { kind: kind.into(), cause: cause.into(), count });
        }
        let counted: Vec<_> = plan.series.iter().zip(counts.series).skip(Series::UNCOUNTED + 1).collect();
        let (from_members, whole): (Vec<_>, Vec<_>) =
            counted.into_iter().partition(|(series, _)| series.is_from_member);
        let as_whole =
            |(part, count): (&Series, _)| (Series { is_from_member: false, ..part.clone() }, count);
        let from_members: HashMap<_, _> = from_members.into_iter().map(as_whole).collect();
        for (series, counter) in whole {
            let part = series.drops().then(|| from_members.get(series).copied()).flatten();
            report.counters.push(CounterReport {
                policy: series.policy.clone(),
                rule: series.rule.clone(),
                direction: series.direction,
                reason: series.reason,
                audited: series.is_audited,
                packets: counter.packets + part.unwrap_or_default().packets,
                bytes: counter.bytes + part.unwrap_or_default().bytes,
                member_packets: part.map(|part| part.packets),
            });
        }
        Ok(report)
    }
}
