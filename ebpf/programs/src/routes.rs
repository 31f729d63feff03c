//! Asking the kernel's routing tables about an address.

#![expect(unsafe_code, reason = "the helper takes raw pointers")]

use aya_ebpf::bindings::{
    __sk_buff, BPF_FIB_LKUP_RET_FWD_DISABLED, BPF_FIB_LKUP_RET_NOT_FWDED, bpf_fib_lookup, xdp_md,
};
use aya_ebpf::helpers::generated;
use core::ffi::c_void;

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;

/// Makes the lookup a global function, so that its buffer takes none of the caller's stack.
macro_rules! lookup {
    ($name:ident, $context:ty, $link:ident) => {
        /// # Safety
        /// `context` must be the running program's.
        #[unsafe(no_mangle)]
        #[inline(never)]
        pub unsafe extern "C" fn $name(context: *mut $context, high: u64, low: u64, is_ipv6: bool) -> bool {
            // SAFETY: the caller vouches for `context`.
            unsafe { is_routed_on(context.cast(), (*context).$link, high, low, is_ipv6) }
        }
    };
}

lookup!(is_routed_xdp, xdp_md, ingress_ifindex);
lookup!(is_routed_tc, __sk_buff, ifindex);

/// The kernel gives a local address the same answer as one with no route. Where forwarding is off, as in most
/// pods, it does not look at all.
#[inline(always)]
unsafe fn is_routed_on(context: *mut c_void, link_index: u32, high: u64, low: u64, is_ipv6: bool) -> bool {
    // SAFETY: all the struct's fields are numbers.
    let mut query: bpf_fib_lookup = unsafe { core::mem::zeroed() };
    query.ifindex = link_index;
    query.family = if is_ipv6 { AF_INET6 } else { AF_INET };
    query.__bindgen_anon_4.ipv6_dst = match is_ipv6 {
        true => bytemuck::cast([high.to_be(), low.to_be()]),
        false => [(low as u32).to_be(), 0, 0, 0],
    };
    let size = size_of::<bpf_fib_lookup>() as i32;
    // SAFETY: the helper only writes `query`, which is of the size given.
    let answer = unsafe { generated::bpf_fib_lookup(context, &raw mut query, size, 0) };
    !matches!(answer as u32, BPF_FIB_LKUP_RET_NOT_FWDED | BPF_FIB_LKUP_RET_FWD_DISABLED)
}
