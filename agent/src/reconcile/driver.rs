//! Turning what happens into the state machine's events, and running its actions.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use rolewall_control::report::ErrorSource;
use rolewall_policy::api::Mode;
use rolewall_sources::kubernetes::ApiAddress;
use rolewall_sources::policies::PolicyMissing;
use rolewall_sources::update::{Mailbox, Nodes, ObjectList, PolicyUpdate, Update};
use tracing::{info, warn};

use super::events::{Action, ApplyKind, ApplyResult, Event};
use super::kernel::Kernel;
use super::machine::Machine;
use super::planner::Planner;
use super::probe;
use super::revisions::Origin;
use super::sinks::Sinks;
use crate::dataplane::{Enforcer, Health};
use crate::host::{Change, heap};
use crate::model::{Compiled, Desired, Rejection};
use crate::store::Saved;
use crate::telemetry::Observer;

/// How long a kernel that already enforces waits for the source's policies before it gets the saved ones.
const SOURCE_TIMEOUT: Duration = Duration::from_secs(3);
/// The loop wakes this often while our table can be damaged, and for a while after it has had work.
const FAST_TICK: Duration = Duration::from_millis(20);
const SLOW_TICK: Duration = Duration::from_millis(500);
const BUSY_AFTER_WORK: Duration = Duration::from_secs(3);

/// What other threads send to the loop.
pub enum Message {
    /// There is something in the mailbox.
    Update,
    Links(Change),
    /// Removes enforcement until the agent is restarted, and answers when it has.
    Pause(Sender<Result<()>>),
    /// A monitor has come or gone. The sender is dropped once the kernel samples drops, or no longer does.
    Monitors(Sender<()>),
}

struct Timer {
    interval: Duration,
    due: Instant,
}

impl Timer {
    fn every(interval: Duration) -> Self {
        Self { interval, due: Instant::now() + interval }
    }

    fn has_fired(&mut self) -> bool {
        let now = Instant::now();
        let has_fired = self.due <= now;
        if has_fired {
            self.due = now + self.interval;
        }
        has_fired
    }
}

pub struct Driver {
    machine: Machine,
    planner: Planner,
    kernel: Kernel,
    sinks: Sinks,
    observer: Observer,
    /// `None` if the policies come from files.
    api_address: Option<ApiAddress>,
    /// Why the links could not be read this time.
    links_error: Option<anyhow::Error>,
    last_work: Instant,
    table_check: Timer,
    /// A check of the eBPF hooks takes ten times as long as one of the table.
    hook_check: Timer,
    lease_renewal: Timer,
    heap_trim: Timer,
    /// Conntrack's timeouts and the listeners that the guard goes by can change with no event.
    resync: Timer,
}

impl Driver {
    pub fn new(
        planner: Planner,
        enforcer: Enforcer,
        sinks: Sinks,
        observer: Observer,
        api_address: Option<ApiAddress>,
    ) -> Self {
        Self {
            machine: Machine::new(api_address.is_some()),
            planner,
            kernel: Kernel::new(enforcer),
            sinks,
            observer,
            api_address,
            links_error: None,
            last_work: Instant::now(),
            table_check: Timer::every(FAST_TICK),
            hook_check: Timer::every(Duration::from_millis(100)),
            lease_renewal: Timer::every(SLOW_TICK),
            heap_trim: Timer::every(Duration::from_secs(1)),
            resync: Timer::every(Duration::from_secs(60)),
        }
    }

    /// A state whose saving failed or was cut short may be older than what the kernel holds.
    pub fn resume(&mut self, saved: Saved, compiled: Compiled) -> Result<()> {
        let enforcer = &self.kernel.enforcer;
        let replaces_kernel = !enforcer.is_installed()? || self.sinks.store.was_probing();
        let has_current_nodes = replaces_kernel || enforcer.has_fingerprint(&saved.fingerprint.plan)?;
        let origin = if self.sinks.store.was_unsettled() && enforcer.is_installed()? {
            // The source will most likely send what the kernel holds.
            Origin::SavedAndWaiting(Instant::now() + SOURCE_TIMEOUT)
        } else if replaces_kernel {
            Origin::Saved
        } else if enforcer.has_fingerprint(&saved.fingerprint.policies)? {
            Origin::SavedAndWaiting(Instant::now() + SOURCE_TIMEOUT)
        } else {
            Origin::SavedAndOutdated
        };
        self.planner.guard.remember(saved.refusal);
        self.planner.resume(compiled.cluster.clone(), saved.node);
        self.machine.resume(compiled, origin);
        if has_current_nodes {
            self.dispatch(Event::MembershipChanged)?;
        }
        Ok(())
    }

    /// Only ends if the agent cannot start.
    pub fn run(mut self, mailbox: &Mailbox, messages: &Receiver<Message>) -> Result<()> {
        self.finish_first_rollback()?;
        loop {
            self.sinks.status.liveness.note_progress(Instant::now());
            let first = messages.recv_timeout(self.time_to_sleep());
            let batch: Vec<_> = first.into_iter().chain(messages.try_iter()).collect();
            let has_messages = !batch.is_empty();
            let mut has_new_routes = false;
            let mut waiting_monitors = Vec::new();
            for message in batch {
                match message {
                    Message::Update => self.take(mailbox.take())?,
                    Message::Links(change) => has_new_routes |= change == Change::Routes,
                    Message::Pause(answer) => drop(answer.send(self.pause())),
                    Message::Monitors(done) => waiting_monitors.push(done),
                }
            }
            if has_messages {
                self.dispatch(Event::HostChanged)?;
            }
            if self.table_check.has_fired() && !self.machine.is_paused() {
                self.run_timers()?;
            }
            if has_messages || self.machine.is_due(Instant::now()) {
                self.reconcile(has_new_routes || self.machine.is_repair_due(Instant::now()))?;
            }
        }
    }

    fn time_to_sleep(&self) -> Duration {
        let is_safe = self.kernel.is_intact && self.kernel.enforcer.owns_table() || self.sinks.report.idle;
        match is_safe && self.last_work.elapsed() > BUSY_AFTER_WORK {
            true => SLOW_TICK,
            false => self.table_check.due.saturating_duration_since(Instant::now()),
        }
    }

    fn take(&mut self, update: Update) -> Result<()> {
        self.sinks.report.updates += 1;
        update.api_servers.into_iter().for_each(|servers| self.planner.set_api_servers(servers));
        update.wanted.into_iter().for_each(|wanted| self.sinks.report.wanted = wanted);
        self.sinks.report.rollout = update.rollout.unwrap_or(self.sinks.report.rollout);
        match update.policies.map(|policies| self.keep_unknown_policy(policies?)) {
            Some(Ok(PolicyUpdate { policies, invalid })) => {
                policies.warnings.iter().for_each(|warning| warn!("{warning}"));
                self.dispatch(Event::Policies {
                    policies: policies.into(),
                    invalid: invalid.map(Rejection::from),
                })?;
            }
            Some(Err(error)) => {
                self.dispatch(Event::PoliciesUnreadable(Rejection::new(ErrorSource::Policy, &error)))?
            }
            None => {}
        }
        match update.nodes.map(|nodes| self.keep_known_nodes(nodes?)) {
            Some(Ok(nodes)) => {
                nodes.warnings.iter().for_each(|warning| warn!("{warning}"));
                self.planner.set_nodes(nodes.list);
                self.sinks.nodes_rejection = None;
                self.dispatch(Event::MembershipChanged)?;
            }
            Some(Err(error)) => {
                let rejection = Rejection::new(ErrorSource::Nodes, &error);
                self.sinks.nodes_rejection = Some(rejection.clone());
                self.sinks.announce(rejection);
            }
            None => {}
        }
        update.objects.map_or(Ok(()), |objects| self.take_objects(objects))
    }

    fn take_objects(&mut self, objects: Result<ObjectList>) -> Result<()> {
        self.sinks.objects_rejection =
            objects.as_ref().err().map(|error| Rejection::new(ErrorSource::Nodes, error));
        self.sinks.objects_rejection.clone().into_iter().for_each(|rejection| self.sinks.announce(rejection));
        let Ok(objects) = objects else { return Ok(()) };
        if self.planner.set_objects(objects, self.machine.active()) {
            self.dispatch(Event::MembershipChanged)?;
        }
        Ok(())
    }

    /// An agent that has lost its saved state does not know the policy in the kernel, and must keep it
    /// all the same.
    fn keep_unknown_policy(&self, update: PolicyUpdate) -> Result<PolicyUpdate> {
        let (enforcer, policies) = (&self.kernel.enforcer, &update.policies);
        if self.machine.active().is_none()
            && !policies.set.has(Mode::Enforce)
            && enforcer.is_dropping()?
            && !enforcer.enforces_one_of(policies.set.policy_names())?
        {
            // The policy may only have been left out.
            if let Some(invalid) = update.invalid {
                bail!(invalid.message);
            }
            let fix = "apply it again, or run `rolewall uninstall`";
            bail!(PolicyMissing(format!("the policy in the kernel has disappeared; {fix}")));
        }
        Ok(update)
    }

    /// `kubectl get nodes` prints an empty list when its request is refused.
    fn keep_known_nodes(&self, nodes: Nodes) -> Result<Nodes> {
        let is_empty = nodes.list.is_empty() && nodes.were_asked_for;
        ensure!(!is_empty || !self.planner.has_nodes(), "the list of Nodes has become empty");
        Ok(nodes)
    }

    fn run_timers(&mut self) -> Result<()> {
        if self.kernel.is_intact {
            let health = self.inspect();
            self.dispatch(Event::Inspected(health))?;
        } else if self.machine.holds_back_saved() && self.kernel.enforcer.is_installed().is_ok_and(|is| !is) {
            self.dispatch(Event::KernelEmptied)?;
        }
        if self.lease_renewal.has_fired() {
            self.kernel.renew_lease();
        }
        if self.heap_trim.has_fired() {
            heap::trim();
        }
        if !self.machine.is_due(Instant::now()) {
            self.kernel.enforcer.sweep().unwrap_or_else(|error| warn!("{error:#}"));
        }
        let is_resync = self.resync.has_fired();
        if is_resync {
            self.dispatch(Event::HostChanged)?;
        }
        let has_lockouts = self.machine.rejections().any(|rejection| !rejection.lockouts.is_empty());
        if is_resync && has_lockouts || self.machine.active().is_some_and(Compiled::has_expired) {
            self.dispatch(Event::MembershipChanged)?;
        }
        Ok(())
    }

    fn inspect(&mut self) -> Health {
        match self.kernel.enforcer.health(self.hook_check.has_fired()) {
            Ok(health @ (Health::Intact | Health::Outdated)) => health,
            Ok(damage) if self.has_same_uplinks() => damage,
            // An uplink that has gone is no damage, and its hooks cannot be inspected.
            Ok(_) | Err(_) => Health::Outdated,
        }
    }

    fn has_same_uplinks(&mut self) -> bool {
        let (Some(active), Some(applied)) = (self.machine.active(), &self.kernel.applied) else {
            return false;
        };
        self.planner.network.read_again(false).is_ok()
            && self.planner.desired(active).uplinks == applied.uplinks
    }

    fn reconcile(&mut self, with_routes: bool) -> Result<()> {
        let _samples_wait = self.observer.hold();
        self.links_error = self.planner.network.read_again(with_routes).err();
        if self.planner.update_identity() && self.machine.has_nodes() {
            self.dispatch(Event::MembershipChanged)?;
        }
        self.dispatch(Event::Tick)?;
        self.publish();
        self.last_work = Instant::now();
        Ok(())
    }

    /// Gives the machine an event, and then the answer to each action, until it asks for no more.
    fn dispatch(&mut self, event: Event) -> Result<()> {
        let mut actions = VecDeque::from(self.machine.step(event, Instant::now()));
        while let Some(action) = actions.pop_front() {
            self.sinks.status.liveness.note_progress(Instant::now());
            if let Some(answer) = self.perform(action)? {
                actions.extend(self.machine.step(answer, Instant::now()));
            }
        }
        Ok(())
    }

    fn perform(&mut self, action: Action) -> Result<Option<Event>> {
        match action {
            Action::Compile { policies, active } => {
                return Ok(Some(Event::Compiled(self.planner.compile(&policies, active.as_ref()).into())));
            }
            Action::FindServer { active } => return Ok(Some(self.find_server(active.as_ref()))),
            Action::Apply(target, kind) => return Ok(Some(Event::Applied(self.apply(target, kind)))),
            Action::Probe(server) => {
                return Ok(Some(Event::Probed(probe::still_connects(server, self.kernel.has_reset_a_link))));
            }
            Action::Commit(compiled) => self.sinks.commit(compiled, &self.planner, &self.kernel),
            Action::Announce(rejection) => self.sinks.announce(rejection),
            Action::NoteDamage(what) => {
                warn!("repairing: {what}");
                self.sinks.report.repairs += 1;
                self.publish();
            }
            Action::Exit(rejection) => return Err(anyhow!(rejection.message)),
        }
        Ok(None)
    }

    fn find_server(&self, active: Option<&Compiled>) -> Event {
        // With no saved state, there is no way back to a policy that the kernel already holds.
        let can_roll_back = active.is_some() || self.kernel.enforcer.is_installed().is_ok_and(|is| !is);
        let address = self.api_address.as_ref().filter(|_| can_roll_back);
        let server = address.and_then(|address| probe::find_server(&address.get()));
        if server.is_some() {
            // A first policy that is still on trial has not been saved.
            let settled = active.map(|active| active.policies.fallback.as_ref().unwrap_or(&active.policies));
            self.sinks.store.note_probe_started(settled.is_none_or(|settled| settled.is_empty()));
        }
        Event::ServerFound(server)
    }

    fn apply(&mut self, target: Option<Compiled>, kind: ApplyKind) -> ApplyResult {
        let Some(target) = target.filter(|target| !target.policies.is_empty()) else { return self.go_idle() };
        self.sinks.report.idle = false;
        let desired = Desired { is_monitored: self.observer.is_monitored(), ..self.planner.desired(&target) };
        let result = match kind {
            ApplyKind::First { saved } => {
                let saved = saved.map(|saved| self.planner.desired(&saved));
                self.kernel.start(desired, saved)
            }
            ApplyKind::IfChanged if self.kernel.applied.as_ref() == Some(&desired) => ApplyResult::Unchanged,
            ApplyKind::IfChanged if self.kernel.change_members(&desired) => ApplyResult::Unchanged,
            ApplyKind::IfChanged | ApplyKind::Repair => self.kernel.replace(desired),
        };
        match (result, self.links_error.take()) {
            (ApplyResult::Done | ApplyResult::Unchanged, Some(error)) => {
                ApplyResult::Degraded(Rejection::new(ErrorSource::Kernel, &error))
            }
            (result, _) => result,
        }
    }

    fn go_idle(&mut self) -> ApplyResult {
        if !self.sinks.report.idle {
            info!("there is no policy, so nothing is enforced");
            if let Err(error) = self.remove() {
                return self.kernel.failure(&error);
            }
            self.sinks.report.idle = true;
        }
        ApplyResult::Done
    }

    /// An agent that was killed while it probed a node's first policy has left no saved state to go back to.
    fn finish_first_rollback(&mut self) -> Result<()> {
        let is_first = self.sinks.store.was_probing_first_policy() && self.machine.active().is_none();
        if is_first && self.api_address.as_ref().is_some_and(|address| probe::is_out_of_reach(&address.get()))
        {
            warn!("rolled back: the API server is out of reach under the node's first policy");
            self.remove()?;
        }
        Ok(())
    }

    fn pause(&mut self) -> Result<()> {
        warn!("paused by `rolewall uninstall`: nothing is enforced until the agent is restarted");
        self.dispatch(Event::Paused)?;
        self.sinks.report.idle = false;
        let removed = self.remove();
        self.publish();
        removed
    }

    fn remove(&mut self) -> Result<()> {
        self.sinks.forget_policy();
        self.kernel.remove()
    }

    fn publish(&mut self) {
        self.sinks.publish(&self.machine, &self.planner, &self.kernel);
    }
}
