//! The one loop that changes the kernel.

mod guard;
mod inputs;
mod kernel;
mod probe;
mod reporting;
mod rollback;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rolewall_policy::api::Mode;
use rolewall_policy::diagnostic::Diagnostics;
use rolewall_sources::kubernetes::{ApiAddress, events};
use rolewall_sources::policies::{Policies, PolicyMissing};
use rolewall_sources::update::{Mailbox, Nodes, Update};
use tokio::sync::watch;
use tracing::{info, warn};

pub use self::inputs::Inputs;
use self::kernel::Kernel;
use crate::dataplane::{Enforcer, Health};
use crate::host::{Change, heap};
use crate::model::{Compiled, Desired, ErrorSource, Fingerprint, Report};
use crate::store::{Options, Saved, Saver, Store};
use crate::telemetry::{Observer, StatusStore};

/// How often we check that the kernel still holds our nftables table. The hooks, which send no events,
/// are checked at every fifth time.
const INSPECTION: Duration = Duration::from_millis(20);
const HOOK_INSPECTION: Duration = Duration::from_millis(100);
/// How often we show the eBPF programs that we are alive.
const LEASE_RENEWAL: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(3);
/// A prune, or the CRD's deletion, removes policies one by one, and what is left in between must not be enforced.
const REMOVAL_DELAY: Duration = Duration::from_secs(1);
/// How long a kernel that enforces waits for the cluster's policies, which an upgrade may have changed, before
/// it gets the saved ones.
const SOURCE_TIMEOUT: Duration = Duration::from_secs(3);
/// How often we read conntrack's timeouts again, and think again about what the guard has refused.
const HOUSEKEEPING: Duration = Duration::from_secs(60);
/// How often we give back the memory that changes, lists and scrapes have used.
const TRIMMING: Duration = Duration::from_secs(1);

pub enum Event {
    /// There is something in the mailbox.
    Inputs,
    Links(Change),
    /// Removes enforcement until the agent is restarted, and answers when it has.
    Pause(Sender<Result<()>>),
    /// A monitor has come or gone. The sender is dropped once the kernel samples drops, or does not.
    Monitors(Sender<()>),
}

/// Whom the loop tells of what it does.
pub struct Sinks {
    pub status: StatusStore,
    pub observer: Observer,
    /// Gets each new reason for refusing a policy.
    pub refusals: watch::Sender<events::Refusal>,
    pub store: Store,
    pub options: Options,
}

pub struct Reconciler {
    inputs: Inputs,
    kernel: Kernel,
    sinks: Sinks,
    saver: Saver,
    /// `None` with files.
    api_address: Option<ApiAddress>,
    report: Report,
    /// The last Event about each source, until it is good again.
    announced: BTreeMap<ErrorSource, String>,
    in_force: Option<Compiled>,
    /// The newest policies are unreadable or were rolled back, so a plan that compiles clears no rejection.
    has_lost_newest: bool,
    has_rolled_back: bool,
    /// Policies from which an enforcing one has gone, and when they are taken if no others follow.
    shrunk: Option<(Arc<Policies>, Instant)>,
    /// Until when nothing is applied, unless policies come.
    awaits_source: Option<Instant>,
    /// When to apply again though nothing has changed.
    retry: Option<Instant>,
    /// When each of these is next due.
    inspection: Instant,
    hook_inspection: Instant,
    lease_renewal: Instant,
    housekeeping: Instant,
    trimming: Instant,
}

impl Reconciler {
    pub fn new(inputs: Inputs, enforcer: Enforcer, sinks: Sinks, api_address: Option<ApiAddress>) -> Self {
        let (now, status) = (Instant::now(), sinks.status.clone());
        Self {
            inputs,
            kernel: Kernel::new(enforcer),
            saver: Saver::start(sinks.store.clone(), move |saved| status.note_saving(saved)),
            sinks,
            api_address,
            report: Report {
                rejections: ErrorSource::ALL.map(|source| (source, 0)).into(),
                ..Report::default()
            },
            announced: BTreeMap::new(),
            in_force: None,
            has_lost_newest: false,
            has_rolled_back: false,
            shrunk: None,
            awaits_source: None,
            retry: Some(now),
            inspection: now,
            hook_inspection: now,
            lease_renewal: now,
            housekeeping: now + HOUSEKEEPING,
            trimming: now + TRIMMING,
        }
    }

    /// A state whose saving failed or was cut short may be older than what the kernel holds.
    pub fn resume(&mut self, saved: Saved, compiled: Compiled) -> Result<()> {
        let enforcer = &self.kernel.enforcer;
        let stands = !enforcer.is_installed()? || self.sinks.store.is_on_trial();
        let Fingerprint { policies, plan } = &saved.fingerprint;
        self.awaits_source = (!stands).then(|| Instant::now() + SOURCE_TIMEOUT);
        self.inputs.guard.remember(saved.refusal);
        self.inputs.resume(
            compiled,
            saved.node,
            [stands || enforcer.has_fingerprint(policies)?, stands || enforcer.has_fingerprint(plan)?],
        );
        Ok(())
    }

    /// Only ends if it cannot start.
    pub fn run(mut self, mailbox: &Mailbox, events: &Receiver<Event>) -> Result<()> {
        self.end_first_trial()?;
        loop {
            let first = events.recv_timeout(self.inspection.saturating_duration_since(Instant::now()));
            let (mut has_news, mut link_changes, mut waiting) = (false, Vec::new(), Vec::new());
            for event in first.into_iter().chain(events.try_iter()) {
                has_news = true;
                match event {
                    Event::Inputs => self.take(mailbox.take()),
                    Event::Links(change) => link_changes.push(change),
                    Event::Pause(answer) => drop(answer.send(self.pause())),
                    Event::Monitors(done) => waiting.push(done),
                }
            }
            let is_due = self.keep_time();
            self.awaits_source.take_if(|end| *end <= Instant::now());
            if !self.report.paused && self.awaits_source.is_none() && (has_news || is_due) {
                let _turn = self.sinks.observer.hold();
                self.reconcile(link_changes.contains(&Change::Routes))?;
                self.post();
            }
        }
    }

    fn take(&mut self, update: Update) {
        self.report.updates += 1;
        self.inputs.guard.api_servers = update.api_servers.or(self.inputs.guard.api_servers.take());
        if let Some(policies) = update.policies {
            let policies = policies.and_then(|policies| self.unless_only_the_kernel_has_one(policies));
            let policies = self.accept(ErrorSource::Policy, policies);
            policies.iter().for_each(|policies| log_warnings(&policies.warnings));
            (self.has_lost_newest, self.has_rolled_back) = (policies.is_none(), false);
            let stand_in = update.last_accepted.filter(|_| !self.inputs.has_taken_policies());
            let mut offered = policies.or(stand_in).map(Arc::new);
            let is_shrunk = |offered: &mut Arc<Policies>| {
                let in_force = self.in_force.as_ref().map(|in_force| &in_force.policies);
                in_force.is_some_and(|old| offered.lacks_some_of(old) && offered.may_replace(old).is_ok())
            };
            self.shrunk = offered.take_if(is_shrunk).map(|shrunk| (shrunk, Instant::now() + REMOVAL_DELAY));
            self.awaits_source = None;
            self.inputs.offer_policies(offered);
        }
        // `kubectl get nodes` prints an empty list when its request is refused.
        let is_credible = |nodes: Nodes| {
            let is_empty = nodes.list.is_empty() && nodes.were_asked_for;
            ensure!(!is_empty || !self.inputs.has_nodes(), "the list of Nodes has become empty");
            Ok(nodes)
        };
        let nodes = update.nodes.map(|nodes| nodes.and_then(is_credible));
        if let Some(nodes) = nodes.and_then(|nodes| self.accept(ErrorSource::Nodes, nodes)) {
            log_warnings(&nodes.warnings);
            self.inputs.set_nodes(nodes.list);
        }
    }

    /// An agent that has lost its saved state does not know the policy in the kernel, and must keep it
    /// all the same.
    fn unless_only_the_kernel_has_one(&self, policies: Policies) -> Result<Policies> {
        let is_unknown = self.inputs.compiled().is_none();
        let enforcer = &self.kernel.enforcer;
        if is_unknown
            && !policies.set.has(Mode::Enforce)
            && enforcer.is_dropping()?
            && !enforcer.enforces_one_of(policies.set.policy_names())?
        {
            let fix = "apply it again, or run `rolewall uninstall`";
            bail!(PolicyMissing(format!("the policy in the kernel has disappeared; {fix}")));
        }
        Ok(policies)
    }

    /// Does what is done by the clock. Returns whether it is time to reconcile.
    fn keep_time(&mut self) -> bool {
        let now = Instant::now();
        let is_due = |next: &mut Instant, interval| (*next <= now).then(|| *next = now + interval).is_some();
        if !is_due(&mut self.inspection, INSPECTION) || self.report.paused {
            return false;
        }
        if self.kernel.is_intact {
            let with_hooks = is_due(&mut self.hook_inspection, HOOK_INSPECTION);
            self.inspect(with_hooks);
        } else if self.inputs.holds_back() && self.kernel.enforcer.is_installed().is_ok_and(|is| !is) {
            self.inputs.settle_for_saved();
            self.retry = Some(now);
        }
        if self.kernel.enforcer.has_reached_its_turn() {
            self.retry.get_or_insert(now);
        }
        let shrunk = self.shrunk.take_if(|(_, due)| *due <= now);
        let has_new_policies = shrunk.map(|(shrunk, _)| self.inputs.offer_policies(Some(shrunk))).is_some();
        let is_retry = self.retry.is_some_and(|retry| retry <= Instant::now());
        if is_due(&mut self.lease_renewal, LEASE_RENEWAL) {
            self.kernel.renew_lease();
        }
        if is_due(&mut self.trimming, TRIMMING) {
            heap::trim();
        }
        if !is_retry {
            self.kernel.enforcer.sweep().unwrap_or_else(|error| warn!("{error:#}"));
        }
        let is_housekeeping = is_due(&mut self.housekeeping, HOUSEKEEPING);
        if is_housekeeping {
            self.inputs.reconsider();
        }
        is_retry || has_new_policies || is_housekeeping || self.inputs.has_expired()
    }

    fn inspect(&mut self, with_hooks: bool) {
        match self.kernel.enforcer.health(with_hooks) {
            Ok(Health::Intact) => return,
            Ok(Health::Damaged(what)) if self.links_are_as_applied() => {
                warn!("repairing: {what}");
                self.report.repairs += 1;
                self.kernel.is_intact = false;
                self.post();
            }
            // An uplink that has gone is no damage, and its hooks cannot be inspected.
            Ok(_) | Err(_) => {}
        }
        self.retry = Some(Instant::now());
    }

    fn links_are_as_applied(&mut self) -> bool {
        self.inputs.network.read_again(false).is_ok()
            && self.inputs.desired().map(|desired| desired.uplinks).as_ref()
                == self.kernel.applied.as_ref().map(|applied| &applied.uplinks)
    }

    fn reconcile(&mut self, has_new_routes: bool) -> Result<()> {
        let is_retry = self.retry.take().is_some();
        let links = self.inputs.network.read_again(has_new_routes || is_retry);
        let earlier = self.inputs.last_good().cloned();
        let compiled = self.inputs.compile();
        let is_compiled = compiled.is_some();
        match compiled {
            Some(Err(error)) if self.api_address.is_none() && self.inputs.last_good().is_none() => {
                return Err(error);
            }
            Some(compiled) if !self.has_lost_newest => drop(self.accept(ErrorSource::Policy, compiled)),
            // `status` goes on saying why the newest policies are lost.
            Some(Err(error)) => self.announce(ErrorSource::Policy, &error),
            _ => {}
        }

        let probe = self.probe_before(earlier.as_ref())?;
        let mut outcome = self.converge(is_retry, earlier.as_ref())?;
        if outcome.is_err() {
            self.put_off(earlier)?;
        } else if let Some(probe) = probe.filter(|probe| !self.still_connects(probe)) {
            outcome = self.roll_back(earlier, &probe)?;
        }
        self.kernel.enforcer.wait_for_carrier();
        self.kernel.renew_lease();
        if is_compiled {
            self.inputs.log_new_warnings();
        }
        if outcome.is_ok() {
            self.note_what_is_in_force();
        }
        let outcome = outcome.and(links).and_then(|()| self.kernel.named_backend_runs());
        if self.accept(ErrorSource::Kernel, outcome).is_none() {
            self.retry = Some(Instant::now() + RETRY);
        }
        Ok(())
    }

    /// Makes the kernel hold what the inputs come to. The outer error is one that the agent cannot start with.
    fn converge(&mut self, is_retry: bool, earlier: Option<&Compiled>) -> Result<Result<()>> {
        let is_monitored = self.sinks.observer.is_monitored();
        let Some(desired) = self.inputs.desired().map(|desired| Desired { is_monitored, ..desired }) else {
            if self.inputs.compiled().is_none() || self.report.idle {
                return Ok(Ok(()));
            }
            info!("there is no policy, so nothing is enforced");
            return Ok(self.remove().inspect(|()| self.report.idle = true));
        };
        self.report.idle = false;
        if self.kernel.applies == 0 {
            let (network, enforcer) = (&mut self.inputs.network, &self.kernel.enforcer);
            let earlier = earlier
                .filter(|earlier| enforcer.has_fingerprint(&earlier.fingerprint.policies).unwrap_or(false));
            return self.kernel.start(desired, || Some(network.desired(earlier?, None))).map(Ok);
        }
        let is_news = is_retry || self.kernel.applied.as_ref() != Some(&desired);
        Ok(if is_news { self.kernel.apply_or_undo(desired) } else { Ok(()) })
    }

    fn pause(&mut self) -> Result<()> {
        warn!("paused by `rolewall uninstall`: nothing is enforced until the agent is restarted");
        (self.report.paused, self.report.idle) = (true, false);
        self.remove()
    }

    fn remove(&mut self) -> Result<()> {
        (self.kernel.is_intact, self.in_force) = (false, None);
        self.post();
        self.saver.clear();
        let removed = self.kernel.remove();
        self.post();
        removed
    }
}

fn log_warnings(warnings: &Diagnostics) {
    warnings.iter().for_each(|warning| warn!("{warning}"));
}
