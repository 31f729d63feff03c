//! Finds the rule behind each of the kernel's samples, and hands the sample to whoever it is for.

use std::sync::mpsc::{SyncSender, TrySendError};

use anyhow::Result;
use rolewall_analysis::suggest::AuditStore;
use rolewall_datapath::sample::Topic;
use rolewall_policy::net::{Direction, Part, SampledPacket};
use rolewall_policy::plan::Hook;

use super::record::Record;
use crate::dataplane::Samples;
use crate::model::Compiled;

pub struct Reader {
    samples: Samples,
    pub audit_store: AuditStore,
    /// An earlier agent's audited packets, held until there is a plan to sort them by.
    saved: Option<Vec<(SampledPacket, u64)>>,
    pub monitors: Vec<SyncSender<Record>>,
    /// The plan that was in force at the last reading, which may have sampled some of the next one's packets.
    earlier: Option<Compiled>,
}

impl Reader {
    pub fn new(samples: Samples, saved: Option<Vec<(SampledPacket, u64)>>) -> Self {
        Self { samples, audit_store: AuditStore::default(), saved, monitors: Vec::new(), earlier: None }
    }

    /// Hands out the new samples, and returns how many packets someone has missed.
    pub fn read(&mut self, in_force: Compiled) -> Result<u64> {
        let (samples, mut unread) = self.samples.drain()?;
        let earlier = self.earlier.replace(in_force.clone());
        if earlier.as_ref().is_some_and(|earlier| earlier.policies.revision != in_force.policies.revision) {
            self.audit_store = still_audited(self.audit_store.samples(), &in_force);
        }
        if let Some(saved) = self.saved.take() {
            self.audit_store = still_audited(saved, &in_force);
        }
        let (mut last, mut turn) = (None, 0);
        for (topic, packet) in samples {
            turn = if last == Some((topic, packet)) { turn + 1 } else { 0 };
            last = Some((topic, packet));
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
                Topic::Audit => self.audit_store.note(&packet, &record.peer),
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
fn still_audited(
    samples: impl IntoIterator<Item = (SampledPacket, u64)>,
    Compiled { policies, nodes, plan, .. }: &Compiled,
) -> AuditStore {
    let mut audit_store = AuditStore::default();
    for (packet, count) in samples.into_iter().filter(|(packet, _)| packet.part != Part::Malformed) {
        let hook = if packet.direction == Direction::Ingress { Hook::Ingress } else { Hook::Egress };
        let outcomes = plan.evaluate(hook, Some(packet.source), Some(packet.destination), packet.proto_port);
        if outcomes.iter().any(|outcome| outcome.is_audited) {
            audit_store.note_many(&packet, &policies.set.whois(packet.peer(), nodes), count);
        }
    }
    audit_store
}
