//! The programs for Linux 6.1 and later. This file and `block.rs` hold all that `compat.rs` does in
//! another way.

#![no_std]
#![no_main]
#![expect(unsafe_code, reason = "helpers, map values and a global function's arguments are raw")]

mod block;
mod frames;
mod hooks;
mod maps;
mod routes;
mod stats;

use aya_ebpf::helpers::generated::bpf_ktime_get_coarse_ns;
use rolewall_datapath::packet::Packet;

use crate::block::Block;

/// How a global function is given a packet.
type Argument = *const Packet;

#[inline(always)]
fn pass<R>(packet: &Packet, call: impl FnOnce(Argument) -> R) -> Option<R> {
    Some(call(packet))
}

#[inline(always)]
fn pass_mut<R>(packet: &mut Packet, call: impl FnOnce(Argument) -> R) -> Option<R> {
    Some(call(&raw mut *packet))
}

/// # Safety
/// `argument` must be from a `pass_mut` that is still running.
#[inline(always)]
unsafe fn receive_mut<'a>(argument: Argument) -> Option<&'a mut Packet> {
    // SAFETY: the caller vouches for `argument`.
    unsafe { argument.cast_mut().as_mut() }
}

/// # Safety
/// `argument` must be from a `pass` that is still running.
#[inline(always)]
unsafe fn receive<'a>(argument: Argument) -> Option<&'a Packet> {
    // SAFETY: the caller vouches for `argument`.
    unsafe { argument.as_ref() }
}

#[inline(always)]
fn nanoseconds() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_coarse_ns() }
}
