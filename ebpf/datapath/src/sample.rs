//! Telling the agent of packets, at a rate that no flood can raise.
//!
//! Each topic has two allowances. The first is for any packet. The second is kept for packets unlike
//! those lately sampled, so that one busy flow cannot hide the others.

use bytemuck::{Pod, Zeroable};

pub use crate::layout::Topic;
use crate::layout::{Address, PackedOutcome, digest};
use crate::limiter::Allowance;
use crate::packet::Packet;

/// For how long a sample stands for others like it.
pub const MEMORY_SECONDS: u32 = 10;
/// How many recent samples are remembered.
pub const MEMORY_SIZE: usize = 16_384;
/// The size of the ring of samples, which has room for every allowance's burst at once.
pub const RING_BYTES: usize = 512 << 10;
pub const SECOND: u64 = 1_000_000_000;

/// Why a packet gave no sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// A similar packet was sampled recently.
    Repeat,
    Overflow,
}

/// A rate in samples a second. A burst may take two seconds' worth.
#[derive(Clone, Copy)]
pub struct Rate(pub u64);

impl Rate {
    pub const fn burst(self) -> u64 {
        2 * self.0
    }
}

impl Topic {
    pub const ALL: [Self; 3] = [Self::Log, Self::Audit, Self::Drop];

    /// The topic's two rates: the first for any packet, and the second for new kinds of packet.
    pub const fn rates(self) -> [Rate; 2] {
        match self {
            Self::Log => [Rate(10), Rate(20)],
            Self::Audit => [Rate(100), Rate(1000)],
            Self::Drop => [Rate(100), Rate(200)],
        }
    }

    /// The slot of the counter of lost samples. These counters come before all others.
    pub const fn loss_slot(self, loss: Loss) -> u32 {
        2 * self as u32 + loss as u32
    }
}

pub const LOSS_SLOTS: u32 = 2 * Topic::ALL.len() as u32;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Sample {
    pub source: Address,
    pub destination: Address,
    pub source_port: u16,
    pub destination_port: u16,
    pub protocol: u8,
    /// A [`crate::packet::Kind`].
    pub kind: u8,
    /// A [`Topic`].
    pub topic: u8,
    pub flags: u8,
    /// The slot of the counter of the packet's outcome.
    pub slot: u32,
    /// The index of the link that the packet arrived on or left by.
    pub link: u32,
}

impl Sample {
    pub const IS_IPV6: u8 = 1;
    pub const IS_EGRESS: u8 = 2;
    pub const IS_MALFORMED: u8 = 4;
    /// The packet leaves a pod, and was filtered by the rules of the node that it is for.
    pub const IS_TO_NODE: u8 = 8;

    #[inline(always)]
    pub fn new(packet: &Packet, topic: Topic, flags: u8, slot: u32, link: u32) -> Self {
        Self {
            source: packet.source,
            destination: packet.destination,
            source_port: packet.source_port,
            destination_port: packet.destination_port,
            protocol: packet.protocol,
            kind: packet.kind as u8,
            topic: topic as u8,
            flags: flags | u8::from(packet.is_ipv6),
            slot,
            link,
        }
    }

    /// A hash that is equal for a topic's packets between the same addresses, to the same protocol and port.
    #[inline(always)]
    fn likeness(&self) -> u64 {
        let port_class =
            u64::from(self.topic) << 24 | u64::from(self.protocol) << 16 | u64::from(self.destination_port);
        digest(0, self.source, self.destination, port_class)
    }
}

/// A recent sample's likeness, and the time in nanoseconds until which it counts as recent.
pub type Memory = [u64; 2];
/// For each of a topic's rates, when its allowance will be whole again, in nanoseconds.
pub type TokenBucket = [u64; 2];

/// The clock, maps and ring that sampling needs. Cores that race for the same [`Memory`] or [`TokenBucket`]
/// cost no more than a sample each.
pub trait Sampler {
    fn nanoseconds(&self) -> u64;
    fn with_state<R>(
        &self,
        topic: Topic,
        place: u32,
        act: impl FnOnce(&mut TokenBucket, &mut Memory) -> R,
    ) -> Option<R>;
    /// Sends the sample to the agent, and returns whether there was room for it.
    fn send(&self, sample: &Sample) -> bool;
    fn count_loss(&self, slot: u32);
    /// Keeps the packets of thinned outcomes from being sampled for the next few milliseconds.
    fn pause(&self);
}

#[inline(always)]
pub fn take(packet: &Packet, outcome: PackedOutcome, flags: u8, link: u32, sampler: &impl Sampler) {
    let (mut sample, now) =
        (Sample::new(packet, Topic::Log, flags, outcome.slot(), link), sampler.nanoseconds());
    // The calls are spelt out, so that each rate is a constant.
    take_for(Topic::Log, &mut sample, outcome, now, sampler);
    take_for(Topic::Audit, &mut sample, outcome, now, sampler);
    take_for(Topic::Drop, &mut sample, outcome, now, sampler);
}

#[inline(always)]
fn take_for(topic: Topic, sample: &mut Sample, outcome: PackedOutcome, now: u64, sampler: &impl Sampler) {
    if !outcome.is_sampled_for(topic) {
        return;
    }
    sample.topic = topic as u8;
    // Otherwise the compiler keeps a second copy of each field on the stack, of which a program has only 512 bytes.
    let sample = &*core::hint::black_box(sample);
    let likeness = sample.likeness();
    let place = (likeness >> (u64::BITS - MEMORY_SIZE.ilog2())) as u32;
    let loss = sampler.with_state(topic, place, |[any, new], memory| {
        let ([any_rate, new_rate], is_recent) = (topic.rates(), memory[0] == likeness && now < memory[1]);
        if (spend(any, any_rate, now) || !is_recent && spend(new, new_rate, now)) && sampler.send(sample) {
            *memory = [likeness, now + u64::from(MEMORY_SECONDS) * SECOND];
            return None;
        }
        Some(if is_recent { Loss::Repeat } else { Loss::Overflow })
    });
    match loss.flatten() {
        Some(_) if outcome.is_thinned() => sampler.pause(),
        Some(loss) => sampler.count_loss(topic.loss_slot(loss)),
        None => {}
    }
}

#[inline(always)]
fn spend(whole_at: &mut u64, rate: Rate, now: u64) -> bool {
    let price = SECOND / rate.0;
    Allowance { price, period: price * rate.burst() }.spend(whole_at, now)
}
