//! The programs for kernels from 5.10 to 6.0. This file stands in for `main.rs`.

#![no_std]
#![no_main]
#![expect(unsafe_code, reason = "helpers and map values are raw")]

mod frames;
mod hooks;
mod maps;
mod paged_block;
mod routes;
mod stats;

use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::helpers::generated::bpf_ktime_get_ns;
use aya_ebpf::macros::btf_map;
use rolewall_datapath::packet::Packet;

use crate::paged_block::Block;

/// Before Linux 5.12 a global function takes no pointer but the context. So a packet is copied to
/// `SCRATCH`, and the function is given its index there.
type Argument = u32;

/// The hooks run with soft interrupts off, so a core's value has one user at a time.
#[btf_map]
static SCRATCH: PerCpuArray<Packet, 1> = PerCpuArray::new();

#[inline(always)]
fn pass<R>(packet: &Packet, call: impl FnOnce(Argument) -> R) -> Option<R> {
    // SAFETY: the value is this core's.
    unsafe { SCRATCH.get_ptr_mut(0)?.write(*packet) };
    Some(call(0))
}

#[inline(always)]
fn pass_mut<R>(packet: &mut Packet, call: impl FnOnce(Argument) -> R) -> Option<R> {
    let result = pass(packet, call)?;
    *packet = *SCRATCH.get(0)?;
    // Kept in registers, each field that has been tested would give the verifier more paths to follow.
    core::hint::black_box(packet);
    Some(result)
}

/// # Safety
/// `argument` must be from a `pass_mut` that is still running.
#[inline(always)]
unsafe fn receive_mut<'a>(argument: Argument) -> Option<&'a mut Packet> {
    // SAFETY: the value is this core's, and the caller vouches that a packet was written to it.
    SCRATCH.get_ptr_mut(argument).map(|packet| unsafe { &mut *packet })
}

/// # Safety
/// `argument` must be from a `pass` that is still running.
#[inline(always)]
unsafe fn receive<'a>(argument: Argument) -> Option<&'a Packet> {
    SCRATCH.get(argument)
}

/// Reads the precise clock, because the coarse one, which is quicker, only came in Linux 5.11.
#[inline(always)]
fn nanoseconds() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}
