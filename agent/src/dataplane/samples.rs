//! The packets that eBPF and nftables have sampled.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use anyhow::Result;
use nix::net::if_::if_indextoname;
use rolewall_datapath::layout::Address;
use rolewall_datapath::packet::{ICMP, ICMPV6, Kind};
use rolewall_datapath::sample::{Sample, Topic};
use rolewall_policy::net::{Direction, LinkName, Part, ProtoPort, SampledPacket};
use rolewall_policy::plan::{Hook, Outcome, Plan};

use super::ebpf::Ring;
use super::meter::Meter;
use super::nftables::{Log, Nftables};
use crate::model::has_topic;

/// A packet, what became of it, and what it was sampled for.
pub struct Sampled {
    pub topic: Topic,
    pub packet: SampledPacket,
    pub outcome: Outcome,
}

pub struct Samples {
    ring: Ring,
    log: Option<Log>,
    /// The plan that was in force at the last reading, which may have sampled some of the next one's packets.
    earlier: Option<Arc<Plan>>,
}

impl Samples {
    /// Opens the samples, or returns `None` if another process has them. A node has one reader of samples,
    /// whatever folders it is given, so this is also the lock that keeps two agents apart.
    pub fn open(meter: &Meter) -> Result<Option<Self>> {
        // A lack of privilege and a held lock give the same error below, so privilege is tested first.
        Nftables::open(meter.nftables.clone(), false)?.is_installed()?;
        let log = match Log::open() {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::EBUSY)) => return Ok(None),
            log => log.inspect_err(|error| {
                tracing::warn!("nftables can give no samples; load nfnetlink_log: {error}")
            }),
        };
        Ok(Some(Self { ring: Ring::new(meter.pins.clone()), log: log.ok(), earlier: None }))
    }

    /// Returns the samples since the last call, and how many were lost or are of an outcome that `plan` lacks.
    pub fn drain(&mut self, plan: &Arc<Plan>) -> Result<(Vec<Sampled>, u64)> {
        let earlier = self.earlier.replace(plan.clone());
        let of_ring = |(sample, outcome): (Sample, _)| {
            (sample, (sample.flags & Sample::IS_TO_NODE != 0).then_some(Hook::PodToOtherNode), outcome)
        };
        let mut samples: Vec<_> = self.ring.drain(plan)?.into_iter().map(of_ring).collect();
        let mut logged = Vec::new();
        let lost = self.log.as_mut().map_or(Ok(0), |log| log.drain(&mut logged))?;
        for alike in
            logged.chunk_by(|(one, _), (next, _)| bytemuck::bytes_of(one) == bytemuck::bytes_of(next))
        {
            for (turn, (sample, hooks)) in alike.iter().enumerate() {
                let at = |&hook| {
                    let mut plans = [plan].into_iter().chain(&earlier);
                    Some((
                        *sample,
                        hook,
                        Some(plans.find_map(|plan| logged_outcome(plan, sample, hook, turn))?),
                    ))
                };
                samples.push(hooks.iter().find_map(at).unwrap_or((*sample, None, None)));
            }
        }
        let read = |(sample, hook, outcome): &(Sample, Option<Hook>, Option<&Outcome>)| {
            let topic = topic(sample)?;
            let outcome = outcome.filter(|outcome| has_topic(outcome, topic))?.clone();
            Some(Sampled { topic, packet: packet(sample, *hook), outcome })
        };
        let known: Vec<_> = samples.iter().filter_map(read).collect();
        let unknown = (samples.len() - known.len()) as u64;
        Ok((known, lost + unknown))
    }
}

/// nflog cannot name an outcome, as that would take a chain for each, so its packet is evaluated again. A packet
/// that two stages log is sampled twice in a row, and `turn` tells those apart.
fn logged_outcome<'a>(
    plan: &'a Plan,
    sample: &Sample,
    hook: Option<Hook>,
    turn: usize,
) -> Option<&'a Outcome> {
    let (topic, packet) = (topic(sample)?, packet(sample, hook));
    let outcomes = plan.outcomes_of(&packet);
    // A packet that its clause allows was sampled for being past that clause's limit.
    let excesses = outcomes.iter().filter_map(|(stage, _)| {
        let ends = [Some(packet.source), Some(packet.destination)];
        let limit = stage.rules.first_match(ends, packet.proto_port, packet.link.as_deref())?.limit?;
        Some(&plan.outcomes[limit.excess])
    });
    let outcomes = outcomes.iter().map(|&(_, outcome)| outcome).chain(excesses);
    outcomes.filter(|outcome| has_topic(outcome, topic)).cycle().nth(turn % 2)
}

fn link_name(index: u32) -> Option<LinkName> {
    if_indextoname(index).ok()?.to_str().ok()?.try_into().ok().filter(|name: &LinkName| !name.is_empty())
}

fn topic(sample: &Sample) -> Option<Topic> {
    Topic::ALL.get(usize::from(sample.topic)).copied()
}

fn packet(sample: &Sample, hook: Option<Hook>) -> SampledPacket {
    let has = |flag| sample.flags & flag != 0;
    let is = |kinds: &[Kind]| kinds.iter().any(|&kind| kind as u8 == sample.kind);
    let address = |Address { high, low }| match has(Sample::IS_IPV6) {
        true => IpAddr::from(Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low))),
        false => Ipv4Addr::from_bits(low as u32).into(),
    };
    SampledPacket {
        hook,
        link: link_name(sample.link),
        direction: if has(Sample::IS_EGRESS) && hook.is_none() {
            Direction::Egress
        } else {
            Direction::Ingress
        },
        source: address(sample.source),
        destination: address(sample.destination),
        source_port: if matches!(sample.protocol, ICMP | ICMPV6) { 0 } else { sample.source_port },
        proto_port: ProtoPort { protocol: sample.protocol, port: sample.destination_port },
        part: match () {
            () if has(Sample::IS_MALFORMED) => Part::Malformed,
            () if is(&[Kind::Syn, Kind::Query]) => Part::Request,
            () if is(&[Kind::Reset, Kind::Answer, Kind::Error]) => Part::Response,
            () => Part::Either,
        },
    }
}
