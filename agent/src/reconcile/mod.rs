//! The one loop that changes the kernel.

mod inputs;

use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use rolewall_policy::{Diagnostics, Mode};
use tokio::sync::watch;
use tracing::{error, info, warn};

pub use self::inputs::{Compiled, Inputs};
use crate::backend::{Desired, Enforcer, Health, Placement};
use crate::observe::Observer;
use crate::report::{Board, Culprit, Report};
use crate::sources::links::Change;
use crate::sources::{Mailbox, Nodes, Update};

/// How often we check that the kernel still holds what we put there. tcx hooks send no events.
const INSPECTION: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(3);
/// How often we read conntrack's timeouts again.
const HOUSEKEEPING: Duration = Duration::from_secs(60);

pub enum Event {
    /// There is something in the mailbox.
    Inputs,
    Links(Change),
    /// Removes enforcement until the agent is restarted, and answers when it has.
    Pause(Sender<Result<()>>),
    /// A monitor has come or gone. The sender is dropped once the kernel samples drops, or does not.
    Monitors(Sender<()>),
}

pub struct Reconciler {
    inputs: Inputs,
    enforcer: Enforcer,
    board: Board,
    refusals: watch::Sender<String>,
    report: Report,
    applied: Option<Desired>,
    in_force: Option<Compiled>,
    observer: Observer,
    /// While it is so, a plan that compiles does not clear the rejection.
    has_unreadable_policy: bool,
    /// When to apply again though nothing has changed.
    retry: Option<Instant>,
    next_inspection: Instant,
    next_housekeeping: Instant,
}

impl Reconciler {
    /// Each new reason for refusing a policy is sent to `refusals`.
    pub fn new(
        inputs: Inputs,
        enforcer: Enforcer,
        board: Board,
        observer: Observer,
        refusals: watch::Sender<String>,
    ) -> Self {
        Self {
            inputs,
            enforcer,
            board,
            refusals,
            report: Report {
                rejections: Culprit::ALL.map(|culprit| (culprit, 0)).into(),
                ..Report::default()
            },
            applied: None,
            in_force: None,
            observer,
            has_unreadable_policy: false,
            retry: None,
            next_inspection: Instant::now(),
            next_housekeeping: Instant::now() + HOUSEKEEPING,
        }
    }

    /// Only ends if it cannot start. With `may_wait`, a policy that does not compile is no such case.
    pub fn run(mut self, mailbox: &Mailbox, events: &Receiver<Event>, may_wait: bool) -> Result<()> {
        loop {
            let first = events.recv_timeout(self.next_inspection.saturating_duration_since(Instant::now()));
            let (mut has_news, mut has_new_routes, mut waiting) = (false, false, Vec::new());
            for event in first.into_iter().chain(events.try_iter()) {
                has_news = true;
                match event {
                    Event::Inputs => self.take(mailbox.take()),
                    Event::Links(change) => has_new_routes |= change == Change::DefaultRoutes,
                    Event::Pause(answer) => drop(answer.send(self.pause())),
                    Event::Monitors(done) => waiting.push(done),
                }
            }
            let is_due = self.keep_time();
            if !self.report.paused && (has_news || is_due) {
                let _turn = self.observer.hold();
                self.reconcile(has_new_routes || self.retry.is_some(), may_wait)?;
                self.post();
            }
        }
    }

    fn take(&mut self, update: Update) {
        self.report.updates += 1;
        if let Some(policies) = update.policies {
            let policies = self.accept(Culprit::Policy, policies);
            policies.iter().for_each(|policies| log_warnings(&policies.warnings));
            self.has_unreadable_policy = policies.is_none();
            let stand_in = update.last_accepted.filter(|_| self.inputs.policies().is_none());
            self.inputs.offer_policies(policies.or(stand_in));
        }
        // `kubectl get nodes` prints an empty list when its request is refused.
        let is_credible = |nodes: Nodes| {
            ensure!(!nodes.list.is_empty() || !self.inputs.has_nodes(), "the list of Nodes has become empty");
            Ok(nodes)
        };
        let nodes = update.nodes.map(|nodes| nodes.and_then(is_credible));
        if let Some(nodes) = nodes.and_then(|nodes| self.accept(Culprit::Nodes, nodes)) {
            log_warnings(&nodes.warnings);
            self.inputs.set_nodes(nodes.list);
        }
    }

    /// Does what is done by the clock. Returns whether it is time to reconcile.
    fn keep_time(&mut self) -> bool {
        let now = Instant::now();
        if now < self.next_inspection {
            return false;
        }
        self.next_inspection = now + INSPECTION;
        if self.report.paused {
            return false;
        }
        self.enforcer.sweep().unwrap_or_else(|error| warn!("{error:#}"));
        if self.retry.is_none() && self.applied.is_some() {
            self.inspect();
        }
        let is_housekeeping = now >= self.next_housekeeping;
        if is_housekeeping {
            self.next_housekeeping = now + HOUSEKEEPING;
        }
        is_housekeeping
            || self.inputs.has_expired()
            || self.retry.is_some_and(|retry| retry <= Instant::now())
    }

    fn inspect(&mut self) {
        match self.enforcer.health() {
            Ok(Health::Whole) => return,
            Ok(Health::Damaged(what)) if self.links_are_as_applied() => {
                warn!("repairing: {what}");
                self.report.repairs += 1;
                self.report.enforcing = false;
                self.post();
            }
            // An uplink that has gone is no damage, and its hooks cannot be inspected.
            Ok(_) | Err(_) => {}
        }
        self.retry = Some(Instant::now());
    }

    fn links_are_as_applied(&mut self) -> bool {
        self.inputs.read_links(false).is_ok()
            && self.inputs.desired(false).map(|desired| desired.uplinks).as_ref()
                == self.applied.as_ref().map(|applied| &applied.uplinks)
    }

    fn reconcile(&mut self, with_routes: bool, may_wait: bool) -> Result<()> {
        let links = self.inputs.read_links(with_routes);
        match self.inputs.compile() {
            Some(Err(error)) if !may_wait && self.report.applies == 0 => return Err(error),
            Some(compiled) if !self.has_unreadable_policy => drop(self.accept(Culprit::Policy, compiled)),
            _ => {}
        }
        let is_retry = self.retry.take().is_some();
        let outcome = match self.inputs.desired(self.observer.is_monitored()) {
            Some(desired) if self.report.applies == 0 => Ok(self.start(desired)?),
            Some(desired) if is_retry || self.applied.as_ref() != Some(&desired) => {
                self.apply_or_undo(desired)
            }
            None if self.inputs.policies().is_some() && !self.report.idle => self.go_idle(),
            _ => Ok(()),
        };
        if outcome.is_ok() {
            self.describe_inputs();
        }
        let outcome = outcome.and(links).and_then(|()| named_backend_runs(&self.report.interfaces));
        if self.accept(Culprit::Kernel, outcome).is_none() {
            self.retry = Some(Instant::now() + RETRY);
        }
        Ok(())
    }

    /// If it fails on a node that had no policy, it leaves none.
    fn start(&mut self, desired: Desired) -> Result<()> {
        let was_installed = self.enforcer.is_installed()?;
        let outcome = self.apply(desired).and_then(|()| named_backend_runs(&self.report.interfaces));
        if outcome.is_err() && !was_installed {
            self.enforcer.remove().unwrap_or_else(|error| warn!("{error:#}"));
        }
        outcome
    }

    fn apply_or_undo(&mut self, desired: Desired) -> Result<()> {
        let outcome = self.apply(desired.clone());
        if let (Err(_), Some(last_good)) = (&outcome, &self.applied) {
            let undone = self.apply(Desired {
                plan: last_good.plan.clone(),
                is_monitored: last_good.is_monitored,
                ..desired
            });
            undone.unwrap_or_else(|error| error!("cannot put the last good policy back: {error:#}"));
        }
        outcome
    }

    fn go_idle(&mut self) -> Result<()> {
        info!("the cluster has no policy, so nothing is enforced");
        self.remove()?;
        self.report.idle = true;
        Ok(())
    }

    fn apply(&mut self, desired: Desired) -> Result<()> {
        let started = Instant::now();
        (self.report.enforcing, self.report.idle) = (false, false);
        let placements = self.enforcer.apply(&desired)?;
        for Placement { name, backend, reason, .. } in
            placements.iter().filter(|new| !self.report.interfaces.contains(new))
        {
            info!(interface = name, backend = backend.name(), reason, "uplink");
        }
        if placements.is_empty() && (self.applied.is_none() || !self.report.interfaces.is_empty()) {
            warn!("no uplink was found, so only what is addressed to the node is judged; see --interface");
        }
        self.report.enforcing = named_backend_runs(&placements).is_ok();
        self.report.interfaces = placements;
        self.report.applies += 1;
        self.report.last_apply_seconds = started.elapsed().as_secs_f64();
        let held = desired.plan.roles.iter().filter(|role| role.held).map(|role| role.name.as_str());
        let roles = held.collect::<Vec<_>>().join(",");
        info!(roles, milliseconds = started.elapsed().as_millis() as u64, "applied");
        self.applied = Some(desired);
        Ok(())
    }

    fn describe_inputs(&mut self) {
        let Some(policies) = self.inputs.policies() else { return };
        self.report.node = self.inputs.node().map(|node| node.name.clone());
        if self.report.revision != policies.revision && !policies.is_empty() {
            info!(revision = policies.revision, node = self.report.node, "enforcing");
        }
        self.report.revision.clone_from(&policies.revision);
        self.report.policies = policies.set.policy_names().into();
        (self.report.dropping, self.report.auditing) =
            (policies.set.has(Mode::Enforce), policies.set.has(Mode::Audit));
        self.in_force = self.inputs.compiled().filter(|_| self.applied.is_some()).cloned();
    }

    fn accept<T>(&mut self, culprit: Culprit, outcome: Result<T>) -> Option<T> {
        match &outcome {
            Ok(_) => drop(self.report.rejected.remove(&culprit)),
            Err(error) => {
                let message = format!("{error:#}");
                for line in message.lines() {
                    error!(source = culprit.name(), "keeping the last good state: {line}");
                }
                *self.report.rejections.entry(culprit).or_default() += 1;
                if self.report.rejected.insert(culprit, message.clone()).as_ref() != Some(&message) {
                    self.refusals.send_replace(message);
                }
            }
        }
        outcome.ok()
    }

    fn pause(&mut self) -> Result<()> {
        warn!("paused by `rolewall uninstall`: nothing is enforced until the agent is restarted");
        (self.report.paused, self.report.idle) = (true, false);
        self.remove()
    }

    fn remove(&mut self) -> Result<()> {
        (self.report.enforcing, self.applied, self.in_force) = (false, None, None);
        self.report.interfaces.clear();
        self.post();
        self.enforcer.remove()
    }

    fn post(&self) {
        // A cluster whose only policy is refused has one all the same.
        let idle = self.report.idle && !self.report.rejected.contains_key(&Culprit::Policy);
        self.board.post(Report { idle, ..self.report.clone() }, self.in_force.clone());
    }
}

fn named_backend_runs(placements: &[Placement]) -> Result<()> {
    let Some(Placement { name, reason, .. }) = placements.iter().find(|placement| placement.failed) else {
        return Ok(());
    };
    Err(anyhow!("the backend cannot run on {name:?} ({reason}); use --backend auto"))
}

fn log_warnings(warnings: &Diagnostics) {
    warnings.iter().for_each(|warning| warn!("{warning}"));
}
