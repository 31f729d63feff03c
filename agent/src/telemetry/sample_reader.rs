//! Handing each of the kernel's samples to whoever it is for.

use std::sync::mpsc::{SyncSender, TrySendError};
use std::time::{Duration, Instant};

use anyhow::Result;
use rolewall_analysis::suggest::AuditStore;
use rolewall_control::record::Record;
use rolewall_datapath::sample::Topic;
use rolewall_policy::net::{Part, SampledPacket};

use super::drop_store::DropStore;
use super::record::{log, record_of};
use crate::dataplane::Samples;
use crate::model::Compiled;

pub struct Reader {
    samples: Samples,
    pub audit_store: AuditStore,
    pub drop_store: DropStore,
    /// An earlier agent's audited packets, held until there is a plan to sort them by.
    saved: Option<Vec<(SampledPacket, u64)>>,
    pub monitors: Vec<SyncSender<Record>>,
    /// The revision that was in force at the last reading.
    revision: Option<String>,
    last_sample: Option<Instant>,
}

impl Reader {
    pub fn new(samples: Samples, saved: Option<Vec<(SampledPacket, u64)>>) -> Self {
        Self {
            samples,
            audit_store: AuditStore::default(),
            drop_store: DropStore::default(),
            saved,
            monitors: Vec::new(),
            revision: None,
            last_sample: None,
        }
    }

    pub fn has_had_samples_within(&self, time: Duration) -> bool {
        self.last_sample.is_some_and(|last| last.elapsed() < time)
    }

    /// Hands out the new samples, and returns how many packets someone has missed.
    pub fn read(&mut self, in_force: Compiled) -> Result<u64> {
        let (samples, mut unread) = self.samples.drain(&in_force.plan)?;
        let revision = &in_force.policies.revision;
        if self.revision.replace(revision.clone()).is_some_and(|earlier| earlier != *revision) {
            self.audit_store = still_audited(self.audit_store.samples(), &in_force);
        }
        if let Some(saved) = self.saved.take() {
            self.audit_store = still_audited(saved, &in_force);
        }
        // Nobody waits for a drop unless a monitor does, and a node on the internet has drops all the time.
        if samples.iter().any(|sample| sample.topic != Topic::Drop) {
            self.last_sample = Some(Instant::now());
        }
        for sample in samples {
            let record = record_of(&sample, &in_force);
            match sample.topic {
                Topic::Log => {
                    log(&record);
                    continue;
                }
                Topic::Audit => self.audit_store.note(&sample.packet, &record.peer),
                Topic::Drop => self.drop_store.note(&record),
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
fn still_audited(
    samples: impl IntoIterator<Item = (SampledPacket, u64)>,
    Compiled { policies, cluster, plan, .. }: &Compiled,
) -> AuditStore {
    let mut audit_store = AuditStore::default();
    for (packet, count) in samples.into_iter().filter(|(packet, _)| packet.part != Part::Malformed) {
        if plan.first_outcomes_of(&packet).iter().any(|(_, outcome)| outcome.is_audited) {
            audit_store.note_many(&packet, &policies.set.whois(packet.peer(), cluster), count);
        }
    }
    audit_store
}
