//! Handing sampled packets to the log, to monitors, and to the stores that `suggest` and `drops` read.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rolewall_analysis::suggest::{Evidence, observe};
use rolewall_control::record::{Drops, Record};
use rolewall_control::report::Report;
use rolewall_datapath::sample::{Loss, Topic};
use rolewall_policy::net::SampledPacket;

use super::sample_reader::Reader;
use super::status_store::StatusStore;
use crate::dataplane::{Samples, loss_name, topic_name};
use crate::model::Compiled;
use crate::store::{Audited, Store};

/// The samples are read this often while they keep coming, or someone waits for them.
const INTERVAL: Duration = Duration::from_millis(100);
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// How often the audit store is checked for new kinds of packet to save.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
/// Samples that were missed before the last two windows are forgotten, so that one scan does not make the
/// evidence look incomplete for good.
const WINDOW: Duration = Duration::from_secs(600);
/// How far a monitor may fall behind before it misses packets.
const BACKLOG: usize = 4096;

#[derive(Clone)]
pub struct Observer(Arc<Shared>);

struct Shared {
    status: StatusStore,
    store: Store,
    reader: Mutex<Reader>,
    monitors: Holders,
    holds: Holders,
    window: Mutex<Option<Window>>,
}

#[derive(Clone, Copy)]
struct Window {
    ends: Instant,
    /// How many new kinds of packet the kernel had missed when the window began.
    missed: u64,
    /// The value of `missed` for the previous window.
    forgotten: u64,
}

/// Gives out holds, and tells whether any is still alive.
#[derive(Default)]
struct Holders(Arc<()>);

pub struct Hold {
    _counted: Arc<()>,
}

impl Holders {
    fn take(&self) -> Hold {
        Hold { _counted: self.0.clone() }
    }

    fn any(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl Observer {
    pub fn new(samples: Samples, status: StatusStore, store: Store) -> Self {
        let saved = store.read_or_set_aside(|audited: Audited| Ok(audited.samples));
        let saved = saved.inspect_err(|error| status.note_unreadable_state(error)).ok().flatten();
        Self(Arc::new(Shared {
            status,
            store,
            reader: Reader::new(samples, saved).into(),
            monitors: Holders::default(),
            holds: Holders::default(),
            window: Mutex::default(),
        }))
    }

    /// Reads the samples and saves the audit store, and never returns.
    pub fn run(&self) {
        let mut saved_kinds = 0;
        loop {
            let save_at = Instant::now() + SAVE_INTERVAL;
            while Instant::now() < save_at {
                let is_busy =
                    self.is_monitored() || lock(&self.0.reader).has_had_samples_within(IDLE_INTERVAL);
                std::thread::sleep(if is_busy { INTERVAL } else { IDLE_INTERVAL });
                if !self.0.holds.any() {
                    drop(self.read());
                }
                self.advance_window();
            }
            let top_ports = lock(&self.0.reader).drop_store.top_ports();
            self.0.status.note_top_dropped_ports(top_ports);
            let samples: Vec<_> = lock(&self.0.reader).audit_store.samples().collect();
            let kinds = samples.len();
            // A failed write is ignored here, since a full disk is reported where the policy is saved.
            if kinds != saved_kinds
                && self.0.status.in_force().is_some()
                && self.0.store.write(&Audited { samples }).is_ok()
            {
                saved_kinds = kinds;
            }
        }
    }

    /// The samples thread reads nothing while this hold lives, since the kernel may be ahead of the [`StatusStore`].
    pub fn hold(&self) -> Hold {
        drop(self.read());
        self.0.holds.take()
    }

    pub fn is_monitored(&self) -> bool {
        self.0.monitors.any()
    }

    /// Subscribes to the drops and audited packets from now on.
    pub fn monitor(&self) -> (Receiver<Record>, Hold) {
        let (sender, records) = mpsc::sync_channel(BACKLOG);
        self.read().monitors.push(sender);
        (records, self.0.monitors.take())
    }

    pub fn drops(&self, since: Duration) -> Vec<Drops> {
        self.read().drop_store.recent(since).cloned().collect()
    }

    /// Each kind of audited packet with its count, and how many packets found no room.
    pub fn audited(&self) -> (Vec<(SampledPacket, u64)>, u64) {
        let audit_store = &self.read().audit_store;
        (audit_store.samples().collect(), audit_store.overflow())
    }

    pub fn evidence(&self) -> Result<Evidence> {
        let Compiled { policies, cluster, identity, plan, .. } =
            self.0.status.in_force().context("no policy is in force")?;
        let (samples, overflow) = self.audited();
        let (report, window) = (self.0.status.read()?, *lock(&self.0.window));
        let missed_lately = window.map_or(0, |window| missed_kinds(&report).saturating_sub(window.forgotten));
        Ok(Evidence {
            missed: overflow + missed_lately,
            node: report.node,
            policies: policies.sources.to_vec(),
            observations: observe(samples, &policies.set, &cluster, &identity, &plan),
        })
    }

    /// Starts the next window if it is time. The first starts once a policy is in force.
    fn advance_window(&self) {
        let last = *lock(&self.0.window);
        if last.is_none_or(|last| last.ends <= Instant::now())
            && self.0.status.in_force().is_some()
            && let Ok(report) = self.0.status.read()
        {
            let missed = missed_kinds(&report);
            let forgotten = last.map_or(missed, |last| last.missed);
            *lock(&self.0.window) = Some(Window { ends: Instant::now() + WINDOW, missed, forgotten });
        }
    }

    /// Brings the reader up to date.
    fn read(&self) -> MutexGuard<'_, Reader> {
        let mut reader = lock(&self.0.reader);
        match self.0.status.in_force().map(|in_force| reader.read(in_force)) {
            Some(Ok(unread)) => self.0.status.note_unread_events(unread),
            Some(Err(error)) => tracing::debug!("{error:#}"),
            None => {}
        }
        reader
    }
}

/// Counts the audited packets of a new kind that gave no sample.
fn missed_kinds(report: &Report) -> u64 {
    let labels = (topic_name(Topic::Audit), loss_name(Loss::Overflow));
    let of_new_kinds = report.lost_events.iter().filter(|lost| (&*lost.kind, &*lost.cause) == labels);
    of_new_kinds.map(|lost| lost.count).sum()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
