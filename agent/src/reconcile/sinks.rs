//! Telling the log, the metrics, the saved state and the cluster what the loop has taken and refused.

use std::collections::BTreeMap;
use std::sync::Arc;

use rolewall_control::report::{ErrorSource, Report};
use rolewall_policy::api::Mode;
use rolewall_sources::kubernetes::Refusal;
use rolewall_sources::node_policies::Feedback;
use rolewall_sources::objects::Interest;
use rolewall_sources::update::Invalid;
use tokio::sync::watch;
use tracing::{error, info};

use super::kernel::Kernel;
use super::machine::Machine;
use super::planner::Planner;
use crate::model::{Compiled, Fingerprint, Rejection};
use crate::store::{Options, Saved, Saver, Store};
use crate::telemetry::{HostFacts, StatusStore};

pub struct Sinks {
    pub status: StatusStore,
    pub store: Store,
    saver: Saver,
    options: Options,
    /// Each new reason for keeping the last good policy goes here, to become an Event.
    refusals: watch::Sender<Refusal>,
    /// The last Event about each source, until that source is good again.
    announced: BTreeMap<ErrorSource, String>,
    /// The counts and the facts that only the loop knows. [`Self::publish`] adds the rest.
    pub report: Report,
    /// Why the newest list of Nodes is not used.
    pub nodes_rejection: Option<Rejection>,
    pub objects_rejection: Option<Rejection>,
    /// What the source of objects must go on following.
    interest: watch::Sender<Interest>,
    /// What the source of a cluster's policies falls back on.
    feedback: watch::Sender<Feedback>,
    /// The plan that the kernel holds, as of the last commit.
    in_force: Option<Compiled>,
}

impl Sinks {
    pub fn new(
        status: StatusStore,
        store: Store,
        options: Options,
        refusals: watch::Sender<Refusal>,
        interest: watch::Sender<Interest>,
        feedback: watch::Sender<Feedback>,
    ) -> Self {
        let saving_status = status.clone();
        let (saver, work) = Saver::new(store.clone(), move |saved| saving_status.note_saving(saved));
        status.liveness.spawn("saver", work);
        Self {
            status,
            store,
            saver,
            options,
            refusals,
            announced: BTreeMap::new(),
            report: Report {
                rejections: ErrorSource::ALL.map(|source| (source, 0)).into(),
                ..Report::default()
            },
            nodes_rejection: None,
            objects_rejection: None,
            interest,
            feedback,
            in_force: None,
        }
    }

    pub fn commit(&mut self, compiled: Compiled, planner: &Planner, kernel: &Kernel) {
        let policies = &compiled.policies;
        self.report.node = planner.node().map(|node| node.name.clone());
        if self.report.revision != policies.revision && !policies.is_empty() {
            let state = if policies.set.has(Mode::Enforce) { "enforcing" } else { "auditing" };
            info!(revision = policies.revision, node = self.report.node, "{state}");
        }
        self.report.revision.clone_from(&policies.revision);
        self.report.policies = policies.set.policy_names().into();
        self.report.dropping = policies.set.has(Mode::Enforce);
        self.report.auditing = policies.set.has(Mode::Audit);

        // An edit on trial or in a rollout is not saved, so that a restart or a boot goes back even with no API server
        // to say so.
        let settled = policies.fallback.as_ref().unwrap_or(policies);
        self.tell_source(|feedback| {
            (feedback.in_force, feedback.kept) = (policies.sources.clone(), settled.sources.clone())
        });
        if policies.fallback.is_some() {
            self.store.note_unsettled(settled.is_empty());
        }
        if let Some(applied) = &kernel.applied {
            let mut saved = Saved {
                refusal: planner.guard.refusal().cloned(),
                nftables_only: !kernel.uses_ebpf(),
                ..Saved::new(&compiled, planner.node(), applied, &self.options)
            };
            if policies.fallback.is_some() {
                (saved.policies, saved.fingerprint) =
                    (settled.sources.clone(), Fingerprint::new(&settled.revision, 0));
            }
            if !settled.is_empty() {
                self.saver.save(saved);
            }
            self.in_force = Some(compiled.clone());
        }
        if policies.fallback.is_none() {
            self.store.note_probe_ended();
        }
    }

    fn tell_source(&self, change: impl FnOnce(&mut Feedback)) {
        self.feedback.send_if_modified(|feedback| {
            let before = feedback.clone();
            change(feedback);
            *feedback != before
        });
    }

    /// To be called before all is removed from the kernel, so that no reboot brings it back.
    pub fn forget_policy(&mut self) {
        self.in_force = None;
        self.status.post(Report { enforcing: false, ..self.report.clone() }, None);
        self.saver.clear();
    }

    /// Logs and counts a rejection, and sends an Event if it is not the same as the last.
    pub fn announce(&mut self, rejection: Rejection) {
        let Rejection { source, message, policy, is_policy_missing, .. } = rejection;
        for line in message.lines() {
            error!(source = source.name(), "keeping the last good state: {line}");
        }
        *self.report.rejections.entry(source).or_default() += 1;
        if self.announced.insert(source, message.clone()).as_ref() != Some(&message) {
            self.refusals.send_replace(Refusal { message, policy, is_policy_missing });
        }
    }

    pub fn publish(&mut self, machine: &Machine, planner: &Planner, kernel: &Kernel) {
        let rejections = || machine.rejections().chain(&self.nodes_rejection).chain(&self.objects_rejection);
        let mut rejected = BTreeMap::<_, String>::new();
        for Rejection { source, message, .. } in rejections() {
            let all = rejected.entry(*source).or_insert_with(|| message.clone());
            if !all.contains(message) {
                *all += &format!("\n{message}");
            }
        }
        self.announced.retain(|source, _| rejected.contains_key(source));
        let would_refuse = &planner.guard.findings.would_refuse;
        self.report.paused = machine.is_paused();
        let report = Report {
            // A cluster whose only policy is refused has one all the same.
            idle: self.report.idle && !rejected.contains_key(&ErrorSource::Policy),
            enforcing: kernel.covers_every_uplink() && !machine.is_damaged(),
            policy_missing: rejections().any(|rejection| rejection.is_policy_missing),
            interfaces: kernel.placements.clone(),
            applies: kernel.applies,
            last_apply_seconds: kernel.last_apply_seconds,
            lockouts: rejections().flat_map(|rejection| &rejection.lockouts).copied().collect(),
            audited_lockouts: would_refuse.iter().map(|lockout| lockout.lifeline).collect(),
            warnings: planner.warnings().cloned().collect(),
            rejected,
            ..self.report.clone()
        };
        // Samples are named by the newest pods.
        let with_newest_pods = |mut in_force: Compiled| {
            Arc::make_mut(&mut in_force.cluster).objects = planner.cluster().objects.clone();
            in_force
        };
        self.status.note_host(HostFacts {
            identity: planner.identity().clone(),
            uplinks: planner.network.uplinks(),
        });
        self.tell_source(|feedback| {
            feedback.node = planner.node_name();
            feedback.refused = machine.refused().map(|(revision, Rejection { message, policy, .. })| {
                (revision.into(), Invalid { message: message.clone(), policy: policy.clone() })
            });
        });
        self.status.post(report, self.in_force.clone().map(with_newest_pods));
        self.interest.send_modify(|interest| {
            interest.node = planner.node_name();
            interest.of_policies_in_force =
                machine.active_policies().map(|policies| policies.set.kinds()).unwrap_or_default();
        });
    }
}
