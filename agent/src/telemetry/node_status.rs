//! Publishing this node's state as its `NodeStatus`, whenever that changes and as a heartbeat.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, anyhow};
use rolewall_analysis::traffic::Cut;
use rolewall_control::report::{ErrorSource, Report};
use rolewall_policy::net::{ProtoPort, SSH_PORT};
use rolewall_sources::kubernetes::{Api, NodeMode, NodeState};
use rolewall_sources::node_policies::Feedback;
use rolewall_sources::selection::choice_in;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use super::status_store::StatusStore;
use super::traffic;
use crate::model::Compiled;

const HEARTBEAT: Duration = Duration::from_secs(30);
/// A rollout must soon notice a node that its edit has cut off.
const HEARTBEAT_IN_A_ROLLOUT: Duration = Duration::from_secs(5);
/// A node that cannot report for this long leaves its wave by itself.
const CUT_OFF_AFTER: Duration = Duration::from_secs(30);
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(3);
const MAX_LISTED: usize = 5;
const MAX_REFUSAL_BYTES: usize = 600;

/// What takes some work to find out about a revision, and so is found out once.
#[derive(Default)]
struct Revision {
    compiled: Option<Compiled>,
    digests: BTreeMap<String, String>,
    cuts: Vec<String>,
    cuts_ssh: bool,
}

/// Never ends. `pod` is the name of the agent's pod, if it has one.
pub async fn publish(
    api: &Api,
    status: &StatusStore,
    pod: Option<String>,
    feedback: watch::Sender<Feedback>,
) {
    let pod = pod.map(|name| format!("{}/{name}", api.client().default_namespace())).unwrap_or_default();
    let (mut revision, mut published, mut last_error) = (Revision::default(), None, None);
    let mut last_success = Instant::now();
    status.changed().await;
    loop {
        let (report, in_force) = status.last_posted();
        revision.follow(in_force, status).await;
        let is_settled =
            revision.compiled.as_ref().is_none_or(|compiled| compiled.policies.fallback.is_none());
        let heartbeat = if is_settled { HEARTBEAT } else { HEARTBEAT_IN_A_ROLLOUT };
        let state = NodeState {
            pod: pod.clone(),
            heartbeat_seconds: heartbeat.as_secs() as i64,
            ..state(&report, &revision)
        };

        let mut due = last_success + heartbeat;
        if published.as_ref() != Some(&state) || due <= Instant::now() {
            let node = feedback.borrow().node.clone();
            let written = timeout(WRITE_TIMEOUT, state.publish(api, &node)).await;
            let error = written
                .unwrap_or_else(|_| Err(anyhow!("the API server does not answer")))
                .err()
                .map(|error| format!("{error:#}"));
            if error.is_none() {
                (published, last_success) = (Some(state), Instant::now());
            } else if error != last_error {
                tracing::warn!("cannot publish this node's status: {}", error.as_deref().unwrap_or_default());
            }
            due = Instant::now() + if error.is_none() { heartbeat } else { RETRY };
            let is_cut_off = error.is_some() && last_success.elapsed() > CUT_OFF_AFTER;
            feedback
                .send_if_modified(|told| std::mem::replace(&mut told.is_cut_off, is_cut_off) != is_cut_off);
            last_error = error;
        }
        let _ = timeout_at(due, status.changed()).await;
    }
}

impl Revision {
    async fn follow(&mut self, in_force: Option<Compiled>, status: &StatusStore) {
        let before = std::mem::replace(&mut self.compiled, in_force.clone());
        let Some(now) = in_force else {
            *self = Self::default();
            return;
        };
        let is_new = before.as_ref().is_none_or(|before| before.policies.revision != now.policies.revision);
        if is_new {
            let versions = choice_in(&now.policies.sources).into_iter();
            self.digests = versions.map(|(name, version)| (name, version.digest_text())).collect();
        }
        if now.policies.fallback.is_none() {
            (self.cuts, self.cuts_ssh) = (Vec::new(), false);
        } else if is_new {
            let status = status.clone();
            let found = tokio::task::spawn_blocking(move || {
                // An agent that has just started compares with the settled policy, or else flows
                // that were cut long ago would count against the policy on trial.
                let before = before.or_else(|| {
                    Compiled::new(now.policies.fallback.as_ref()?, &now.cluster, &now.identity).ok()
                });
                traffic::cuts(before.as_ref(), &now, &status)
            })
            .await;
            self.note_cuts(found.map_err(Into::into).flatten());
        }
    }

    /// A policy on trial may reach a node in several steps, so the cuts add up until all is settled.
    fn note_cuts(&mut self, found: Result<Vec<Cut>>) {
        match found {
            Ok(cuts) => {
                self.cuts_ssh |= cuts.iter().any(|cut| cut.port == ProtoPort::tcp(SSH_PORT));
                self.cuts.extend(cuts.iter().take(MAX_LISTED).map(ToString::to_string));
            }
            Err(error) => self.cuts.push(format!("flows that cannot be listed ({error:#})")),
        }
        self.cuts.truncate(MAX_LISTED);
    }
}

fn state(report: &Report, revision: &Revision) -> NodeState {
    let mode = match (report.enforcing && !report.paused, report.dropping) {
        (false, _) => NodeMode::None,
        (true, true) => NodeMode::Enforce,
        (true, false) => NodeMode::Audit,
    };
    let backends: BTreeSet<_> =
        report.interfaces.iter().map(|placement| placement.backend.name().to_owned()).collect();
    let paused = report.paused.then_some("it is paused by `rolewall uninstall`");
    let rejected = report
        .rejected
        .iter()
        .filter(|(source, _)| **source != ErrorSource::State)
        .flat_map(|(_, message)| message.lines());
    let refusals = paused.into_iter().chain(rejected).take(MAX_LISTED);
    let mut lacking = report.wanted.clone();
    lacking.retain(|name, digest| mode == NodeMode::None || revision.digests.get(name) != Some(digest));
    NodeState {
        mode,
        revision: revision
            .compiled
            .as_ref()
            .map(|compiled| compiled.policies.revision.clone())
            .unwrap_or_default(),
        policies: revision.digests.clone(),
        lacking,
        backends: backends.into_iter().collect(),
        refusals: refusals.map(|line| line[..line.floor_char_boundary(MAX_REFUSAL_BYTES)].into()).collect(),
        cuts: revision.cuts.clone(),
        cuts_ssh: revision.cuts_ssh,
        version: env!("CARGO_PKG_VERSION").into(),
        ..NodeState::default()
    }
}
