//! The counters, the samples and the limits, behind the datapath's traits.

#![expect(unsafe_code, reason = "map values are reached through raw pointers")]

use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use aya_ebpf::btf_maps::{Array, PerCpuArray, RingBuf};
use aya_ebpf::helpers::generated::bpf_jiffies64;
use aya_ebpf::macros::btf_map;
use rolewall_datapath::layout::{COUNTER_SLOTS, Counter, PackedOutcome};
use rolewall_datapath::limiter::{self, Allowance, Buckets, LINES, Line};
use rolewall_datapath::packet::Packet;
use rolewall_datapath::recorder::Stats;
use rolewall_datapath::sample::{self, MEMORY_SIZE, Memory, RING_BYTES, Sample, Sampler, TokenBucket, Topic};

use crate::maps::Maps;
use crate::{Argument, pass, receive};

#[btf_map]
static COUNTERS: PerCpuArray<Counter, COUNTER_SLOTS> = PerCpuArray::new();
#[btf_map]
static SAMPLES: RingBuf<Sample, RING_BYTES> = RingBuf::new();
#[btf_map]
static BUCKETS: Array<TokenBucket, { Topic::ALL.len() }> = Array::new();
#[btf_map]
static MEMORIES: Array<Memory, MEMORY_SIZE> = Array::new();

#[btf_map]
static LIMITS: Array<Line, LINES> = Array::new();

/// The kernel's tick in which thinned outcomes are not sampled. The verifier makes reading it a plain load.
#[btf_map]
static PAUSED_IN: Array<u64, 1> = Array::new();

#[inline(always)]
fn jiffies() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_jiffies64() }
}

impl Stats for Maps {
    #[inline(always)]
    fn is_paused(&self) -> bool {
        PAUSED_IN.get(0).is_some_and(|&tick| tick == jiffies())
    }

    #[inline(always)]
    fn count(&self, slot: u32, length: u32) {
        if let Some(counter) = COUNTERS.get_ptr_mut(slot) {
            // SAFETY: the value is this core's, and the hooks run with soft interrupts off.
            let counter = unsafe { &mut *counter };
            counter.packets += 1;
            counter.bytes += u64::from(length);
        }
    }

    #[inline(always)]
    fn sample(&self, packet: &Packet, outcome: PackedOutcome, flags: u8, link: u32) {
        // SAFETY: the argument is made for this call.
        let call = |packet| unsafe { take_sample(packet, bytemuck::cast(outcome), flags, link) };
        core::hint::black_box(pass(packet, call).unwrap_or(0));
    }

    #[inline(always)]
    fn is_within(&self, packet: &Packet, id: u32, Allowance { price, period }: Allowance) -> bool {
        // SAFETY: the argument is made for this call.
        pass(packet, |packet| unsafe { apply_limit(packet, id, price, period) }).unwrap_or(false)
    }
}

/// Limiting is a global function, so the verifier checks it once.
///
/// # Safety
/// `packet` must have been made for this call.
#[unsafe(no_mangle)]
#[inline(never)]
pub unsafe extern "C" fn apply_limit(packet: Argument, id: u32, price: u64, period: u64) -> bool {
    // SAFETY: the caller vouches for `packet`.
    let Some(packet) = (unsafe { receive(packet) }) else { return false };
    limiter::admits(packet, id, Allowance { price, period }, crate::nanoseconds(), &Maps)
}

impl Buckets for Maps {
    #[inline(always)]
    fn with_line(&self, index: u32, act: impl FnOnce(&mut Line) -> bool) -> bool {
        // SAFETY: the line stays mapped while the program runs, and any bytes are valid in it.
        LIMITS.get_ptr_mut(index).is_some_and(|line| act(unsafe { &mut *line }))
    }
}

/// Sampling is a global function, so the verifier checks it once. Such a function must return a number.
///
/// # Safety
/// `packet` must have been made for this call.
#[unsafe(no_mangle)]
#[inline(never)]
pub unsafe extern "C" fn take_sample(packet: Argument, outcome: u32, flags: u8, link: u32) -> u32 {
    // SAFETY: the caller vouches for `packet`.
    if let Some(packet) = unsafe { receive(packet) } {
        sample::take(packet, bytemuck::cast(outcome), flags, link, &Maps);
    }
    core::hint::black_box(0)
}

impl Sampler for Maps {
    #[inline(always)]
    fn nanoseconds(&self) -> u64 {
        crate::nanoseconds()
    }

    #[inline(always)]
    fn with_state<R>(
        &self,
        topic: Topic,
        place: u32,
        act: impl FnOnce(&mut TokenBucket, &mut Memory) -> R,
    ) -> Option<R> {
        let (buckets, memory) = (BUCKETS.get_ptr_mut(topic as u32)?, MEMORIES.get_ptr_mut(place)?);
        // SAFETY: both values stay mapped while the program runs, and any bytes are valid in them.
        Some(unsafe { act(&mut *buckets, &mut *memory) })
    }

    /// The agent looks for samples by itself, so one wakes nobody.
    #[inline(always)]
    fn send(&self, sample: &Sample) -> bool {
        SAMPLES.output(sample, BPF_RB_NO_WAKEUP.into()).is_ok()
    }

    #[inline(always)]
    fn count_loss(&self, slot: u32) {
        self.count(slot, 0);
    }

    #[inline(always)]
    fn pause(&self) {
        // SAFETY: the value stays mapped while the program runs. Cores that race store the same tick.
        PAUSED_IN.get_ptr_mut(0).into_iter().for_each(|tick| unsafe { *tick = jiffies() });
    }
}
