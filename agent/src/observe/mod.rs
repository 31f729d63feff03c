//! Handing sampled packets to the log, to monitors, and to the tally that `suggest` reads.

mod record;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rolewall_datapath::sample::{Loss, Topic};
use rolewall_policy::{Direction, Door, Evidence, Part, Sighting, Tally, observe};

pub use self::record::{Record, Verdict};
use crate::backend::{Samples, loss_name, topic_name};
use crate::reconcile::Compiled;
use crate::report::Board;
use crate::state::{Audited, Store};

const INTERVAL: Duration = Duration::from_millis(100);
/// How many readings pass between looks at whether the tally has new kinds of packet to be saved.
const READINGS_TO_A_SAVE: usize = 10;
/// What was missed before the last two of these is forgotten, so that one scan is not held against it for good.
const WINDOW: Duration = Duration::from_secs(600);
/// How far a monitor may fall behind before it misses packets.
const BACKLOG: usize = 4096;

#[derive(Clone)]
pub struct Observer(Arc<Shared>);

struct Shared {
    board: Board,
    store: Store,
    reader: Mutex<Reader>,
    monitors: AtomicUsize,
    is_held: AtomicUsize,
    /// How many new kinds of packet the kernel had missed when this window began, and the one before it.
    missed_before: Mutex<Option<[u64; 2]>>,
}

struct Reader {
    samples: Samples,
    tally: Tally,
    /// An earlier agent's tally, until there is a plan to sort it by.
    saved: Option<Vec<(Sighting, u64)>>,
    monitors: Vec<SyncSender<Record>>,
    /// What was in force at the last reading, and may have sampled some of this one's packets.
    earlier: Option<Compiled>,
}

/// Takes one from a count when it is dropped.
pub struct Lease(Observer, fn(&Shared) -> &AtomicUsize);

impl Drop for Lease {
    fn drop(&mut self) {
        self.1(&self.0.0).fetch_sub(1, Ordering::SeqCst);
    }
}

impl Observer {
    pub fn new(samples: Samples, board: Board, store: Store) -> Self {
        let saved = store.read_or_set_aside(|audited: Audited| Ok(audited.samples));
        let saved = saved.inspect_err(|error| board.note_unreadable_state(error)).ok().flatten();
        let reader = Reader { samples, saved, tally: Tally::default(), monitors: Vec::new(), earlier: None };
        Self(Arc::new(Shared {
            board,
            store,
            reader: reader.into(),
            monitors: 0.into(),
            is_held: 0.into(),
            missed_before: None.into(),
        }))
    }

    /// Never ends.
    pub fn run(&self) {
        let (mut saved_kinds, mut window_ends) = (0, Instant::now());
        loop {
            for _ in 0..READINGS_TO_A_SAVE {
                std::thread::sleep(INTERVAL);
                if self.0.is_held.load(Ordering::SeqCst) == 0 {
                    drop(self.read());
                }
                if window_ends <= Instant::now()
                    && self.0.board.in_force().is_some()
                    && let Ok(missed) = self.missed()
                {
                    let mut before = self.0.missed_before.lock().unwrap_or_else(PoisonError::into_inner);
                    (*before, window_ends) =
                        (Some([missed, before.map_or(missed, |[last, _]| last)]), Instant::now() + WINDOW);
                }
            }
            let samples: Vec<_> = self.reader().tally.samples().collect();
            let kinds = samples.len();
            // A full disk is reported where the policy is saved.
            if kinds != saved_kinds
                && self.0.board.in_force().is_some()
                && self.0.store.write(&Audited { samples }).is_ok()
            {
                saved_kinds = kinds;
            }
        }
    }

    /// Leaves samples unread while the kernel may be ahead of the board.
    pub fn hold(&self) -> Lease {
        self.lease(|shared| &shared.is_held)
    }

    pub fn is_monitored(&self) -> bool {
        self.0.monitors.load(Ordering::SeqCst) > 0
    }

    /// The drops and audited packets from now on.
    pub fn monitor(&self) -> (Receiver<Record>, Lease) {
        let (sender, records) = mpsc::sync_channel(BACKLOG);
        self.read().monitors.push(sender);
        (records, self.lease(|shared| &shared.monitors))
    }

    pub fn evidence(&self) -> Result<Evidence> {
        let Compiled { policies, nodes, identity, plan, .. } =
            self.0.board.in_force().context("no policy is in force")?;
        let (samples, overflow): (Vec<_>, _) = {
            let tally = &self.read().tally;
            (tally.samples().collect(), tally.overflow())
        };
        let (missed, before) =
            (self.missed()?, *self.0.missed_before.lock().unwrap_or_else(PoisonError::into_inner));
        Ok(Evidence {
            missed: overflow + missed.saturating_sub(before.map_or(missed, |[_, before]| before)),
            node: self.0.board.read()?.node,
            policies: policies.sources.to_vec(),
            observations: observe(samples, &policies.set, &nodes, &identity, &plan),
        })
    }

    fn missed(&self) -> Result<u64> {
        let labels = (topic_name(Topic::Audit), loss_name(Loss::Overflow));
        let lost = self.0.board.read()?.lost_events;
        Ok(lost.iter().filter(|lost| (&*lost.kind, &*lost.cause) == labels).map(|lost| lost.count).sum())
    }

    fn lease(&self, count: fn(&Shared) -> &AtomicUsize) -> Lease {
        count(&self.0).fetch_add(1, Ordering::SeqCst);
        Lease(self.clone(), count)
    }

    fn reader(&self) -> MutexGuard<'_, Reader> {
        self.0.reader.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Brings the reader up to date.
    fn read(&self) -> MutexGuard<'_, Reader> {
        let mut reader = self.reader();
        match self.0.board.in_force().map(|in_force| reader.read(in_force)) {
            Some(Ok(unread)) => self.0.board.note_unread_events(unread),
            Some(Err(error)) => tracing::debug!("{error:#}"),
            None => {}
        }
        reader
    }
}

impl Reader {
    /// Returns how many packets someone has missed.
    fn read(&mut self, in_force: Compiled) -> Result<u64> {
        let (samples, mut unread) = self.samples.drain()?;
        let earlier = self.earlier.replace(in_force.clone());
        if earlier.as_ref().is_some_and(|earlier| earlier.policies.revision != in_force.policies.revision) {
            self.tally = tally_of(self.tally.samples(), &in_force);
        }
        if let Some(saved) = self.saved.take() {
            self.tally = tally_of(saved, &in_force);
        }
        let (mut last, mut turn) = (None, 0);
        for (topic, packet) in samples {
            turn = if last.replace((topic, packet)) == Some((topic, packet)) { turn + 1 } else { 0 };
            let mut plans = [&in_force].into_iter().chain(&earlier);
            let Some(record) = plans.find_map(|compiled| Record::new(topic, &packet, turn, compiled)) else {
                unread += 1;
                continue;
            };
            match topic {
                Topic::Log => {
                    record.log();
                    continue;
                }
                Topic::Audit => self.tally.note(&packet, &record.peer),
                Topic::Drop => {}
            }
            self.monitors.retain(|monitor| {
                let sent = monitor.try_send(record.clone());
                unread += u64::from(matches!(sent, Err(TrySendError::Full(_))));
                !matches!(sent, Err(TrySendError::Disconnected(_)))
            });
        }
        Ok(unread)
    }
}

/// Keeps what is still audited as it enters or leaves, which makes room for the rest.
fn tally_of(
    samples: impl IntoIterator<Item = (Sighting, u64)>,
    Compiled { policies, nodes, plan, .. }: &Compiled,
) -> Tally {
    let mut tally = Tally::default();
    for (packet, count) in samples.into_iter().filter(|(packet, _)| packet.part != Part::Malformed) {
        let door = if packet.direction == Direction::Ingress { Door::Ingress } else { Door::Egress };
        let outcomes = plan.judge(door, Some(packet.source), Some(packet.destination), packet.service);
        if outcomes.iter().any(|series| series.is_audited) {
            tally.note_many(&packet, &policies.set.whois(packet.peer(), nodes), count);
        }
    }
    tally
}
