//! Limiting the new flows from each source, in a table that no flood can grow.
//!
//! A source's bucket lies in one line of the table, chosen by a secret hash. A new source takes the place of the
//! fullest bucket there, whose loss gives away least. So a flood of spoofed sources, which each send once, neither
//! frees a busy source nor uses up another's allowance.

use crate::flow::State;
use crate::layout::{Address, FlowKey, digest};
use crate::packet::{Kind, Packet};

pub const LINES: usize = 1 << 14;

/// Four buckets fill a cache line.
pub type Line = [Bucket; 4];

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Bucket {
    /// A hash of the rule, the protocol and the source.
    owner: u64,
    whole_at: u64,
}

/// An allowance that refills steadily. Both times are in nanoseconds.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Allowance {
    /// How long one token takes to come back.
    pub price: u64,
    /// How long all the tokens take.
    pub period: u64,
}

impl Allowance {
    /// Takes a token if there is one. `whole_at` is when all will be back.
    #[inline(always)]
    pub fn spend(self, whole_at: &mut u64, now: u64) -> bool {
        let later = (*whole_at).max(now) + self.price;
        let has_room = later <= now + self.period;
        if has_room {
            *whole_at = later;
        }
        has_room
    }
}

/// Cores that race for one bucket let in no more than a flow each.
pub trait Buckets: State {
    fn with_line(&self, index: u32, act: impl FnOnce(&mut Line) -> bool) -> bool;
}

/// A bit of a limit's `id`, for packets that leave.
pub const IS_EGRESS: u32 = 1 << 30;
/// A bit of a limit's `id`. XDP and tc both see a packet, so each has buckets of its own.
pub const IS_XDP: u32 = 1 << 31;

/// Whether the packet is of an open flow, or its source may open another. `id` tells one limit from the others.
#[inline(always)]
pub fn admits(packet: &Packet, id: u32, allowance: Allowance, now: u64, state: &impl Buckets) -> bool {
    if packet.kind != Kind::Syn {
        let key = if id & IS_EGRESS == 0 { FlowKey::receiving(packet) } else { FlowKey::sending(packet) };
        if state.with(&key, |flow| Some(flow.expires)).is_some_and(|expires| expires >= state.now()) {
            return true;
        }
    }
    let limit = Address { high: allowance.price, low: id.into() };
    let owner = digest(state.epochs().seed.into(), packet.source, limit, packet.protocol.into());
    state.with_line((owner >> (u64::BITS - LINES.ilog2())) as u32, |line| {
        if let Some(own) = line.iter_mut().find(|bucket| bucket.owner == owner) {
            return allowance.spend(&mut own.whole_at, now);
        }
        if let Some(fullest) = line.iter_mut().min_by_key(|bucket| bucket.whole_at) {
            *fullest = Bucket { owner, whole_at: now + allowance.price };
        }
        true
    })
}
