//! Telling the log, the metrics, the saved state and the cluster what the loop has taken and refused.

use std::collections::BTreeSet;

use anyhow::Result;
use rolewall_analysis::lockout::Lockout;
use rolewall_policy::api::{Lifeline, Mode};
use rolewall_sources::kubernetes::Refusal;
use rolewall_sources::policies::PolicyMissing;
use tracing::{error, info};

use super::Reconciler;
use crate::model::{ErrorSource, Report};
use crate::store::Saved;

impl Reconciler {
    pub(super) fn note_what_is_in_force(&mut self) {
        let Some(compiled) = self.inputs.compiled() else { return };
        let policies = &compiled.policies;
        let is_revised = self.report.revision != policies.revision;
        self.report.node = self.inputs.node().map(|node| node.name.clone());
        if is_revised && !policies.is_empty() {
            let state = if policies.set.has(Mode::Enforce) { "enforcing" } else { "auditing" };
            info!(revision = policies.revision, node = self.report.node, "{state}");
        }
        self.report.revision.clone_from(&policies.revision);
        self.report.policies = policies.set.policy_names().into();
        (self.report.dropping, self.report.auditing) =
            (policies.set.has(Mode::Enforce), policies.set.has(Mode::Audit));

        self.in_force = self.kernel.applied.as_ref().map(|_| compiled.clone());
        if let Some(applied) = self.kernel.applied.as_ref() {
            let saved = Saved::new(compiled, self.inputs.node(), applied, &self.sinks.options);
            let refusal = self.inputs.guard.refusal().cloned();
            self.saver.save(Saved { refusal, nftables_only: !self.kernel.uses_ebpf(), ..saved });
        }
        if is_revised || self.has_rolled_back || self.kernel.refused.is_some() {
            self.sinks.store.end_trial();
        }
    }

    pub(super) fn accept<T>(&mut self, source: ErrorSource, outcome: Result<T>) -> Option<T> {
        if source == ErrorSource::Policy {
            self.report.policy_missing = outcome.as_ref().is_err_and(|error| error.is::<PolicyMissing>());
        }
        match &outcome {
            Ok(_) => {
                self.report.rejected.remove(&source);
                self.announced.remove(&source);
            }
            Err(error) => {
                self.announce(source, error);
                self.report.rejected.insert(source, format!("{error:#}"));
            }
        }
        outcome.ok()
    }

    /// Logs and counts a refusal, and sends an Event if it is news.
    pub(super) fn announce(&mut self, source: ErrorSource, error: &anyhow::Error) {
        let message = format!("{error:#}");
        for line in message.lines() {
            error!(source = source.name(), "keeping the last good state: {line}");
        }
        *self.report.rejections.entry(source).or_default() += 1;
        if self.announced.get(&source) != Some(&message) {
            self.announced.insert(source, message.clone());
            self.sinks
                .refusals
                .send_replace(Refusal { message, is_policy_missing: error.is::<PolicyMissing>() });
        }
    }

    pub(super) fn post(&self) {
        let (kernel, findings) = (&self.kernel, &self.inputs.guard.findings);
        let lifelines = |cuts: &[Lockout]| cuts.iter().map(|cut| cut.lifeline).collect::<BTreeSet<_>>();
        let report = Report {
            // A cluster whose only policy is refused has one all the same.
            idle: self.report.idle && !self.report.rejected.contains_key(&ErrorSource::Policy),
            enforcing: kernel.is_intact && kernel.named_backend_runs().is_ok() && !kernel.is_blind(),
            interfaces: kernel.placements.clone(),
            applies: kernel.applies,
            last_apply_seconds: kernel.last_apply_seconds,
            lockouts: lifelines(&findings.refused)
                .into_iter()
                .chain(self.has_rolled_back.then_some(Lifeline::Api))
                .collect(),
            audited_lockouts: lifelines(&findings.would_refuse),
            warnings: self.inputs.warnings().cloned().collect(),
            ..self.report.clone()
        };
        self.sinks.status.post(report, self.in_force.clone());
    }
}
