//! Judging the kernel's samples again, and handing each to whoever it is for.

use std::sync::mpsc::{SyncSender, TrySendError};

use anyhow::Result;
use rolewall_analysis::suggest::Tally;
use rolewall_datapath::sample::Topic;
use rolewall_policy::net::{Direction, Part, Sighting};
use rolewall_policy::plan::Door;

use super::record::Record;
use crate::dataplane::Samples;
use crate::model::Compiled;

pub struct Reader {
    samples: Samples,
    pub tally: Tally,
    /// An earlier agent's tally, until there is a plan to sort it by.
    saved: Option<Vec<(Sighting, u64)>>,
    pub monitors: Vec<SyncSender<Record>>,
    /// What was in force at the last reading, and may have sampled some of this one's packets.
    earlier: Option<Compiled>,
}

impl Reader {
    pub fn new(samples: Samples, saved: Option<Vec<(Sighting, u64)>>) -> Self {
        Self { samples, tally: Tally::default(), saved, monitors: Vec::new(), earlier: None }
    }

    /// Returns how many packets someone has missed.
    pub fn read(&mut self, in_force: Compiled) -> Result<u64> {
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
