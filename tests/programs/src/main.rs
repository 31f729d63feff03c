//! The benchmark's floors, and a stand-in for a CNI that translates addresses in tc.

#![no_std]
#![no_main]

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, TC_ACT_OK, TC_ACT_REDIRECT, TC_ACT_SHOT};
use aya_ebpf::btf_maps::{Array, HashMap};
use aya_ebpf::macros::{btf_map, classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};

#[xdp]
pub fn xdp_drop_all(_: XdpContext) -> u32 {
    XDP_DROP
}

#[xdp]
pub fn xdp_pass_all(_: XdpContext) -> u32 {
    XDP_PASS
}

#[classifier]
pub fn tc_drop_all(_: TcContext) -> i32 {
    TC_ACT_SHOT
}

#[classifier]
pub fn tc_pass_all(_: TcContext) -> i32 {
    TC_ACT_OK
}

/// From an address and port to an address, a port and the link to redirect to, or 0. Addresses and
/// ports are in network order.
#[btf_map]
static TRANSLATIONS: HashMap<[u32; 2], [u32; 3], 64> = HashMap::new();
/// How many TCP and UDP packets over IPv4 have arrived at the translator.
#[btf_map]
static SEEN: Array<u64, 1> = Array::new();

const IP: usize = 14;
const TRANSPORT: usize = IP + 20;

/// Like Cilium's programs, both end the chain whatever the packet.
#[classifier]
pub fn translate_in(context: TcContext) -> i32 {
    translate(&context, true).unwrap_or(TC_ACT_OK)
}

#[classifier]
pub fn translate_out(context: TcContext) -> i32 {
    translate(&context, false).unwrap_or(TC_ACT_OK)
}

#[expect(unsafe_code, reason = "map values and helpers are reached through raw pointers")]
#[inline(always)]
fn translate(context: &TcContext, is_arriving: bool) -> Option<i32> {
    let (checksum, flags) = match (context.load::<[u8; 3]>(IP - 2).ok()?, context.load::<u8>(IP + 9).ok()?) {
        ([8, 0, 0x45], 6) => (TRANSPORT + 16, 0),
        ([8, 0, 0x45], 17) => (TRANSPORT + 6, u64::from(BPF_F_MARK_MANGLED_0)),
        _ => return None,
    };
    let (address_at, port_at) = if is_arriving { (IP + 16, TRANSPORT + 2) } else { (IP + 12, TRANSPORT) };
    // SAFETY: the value lives as long as the map. A lost update would not matter.
    unsafe { *SEEN.get_ptr_mut(0)? += u64::from(is_arriving) };

    let (address, port): (u32, u16) = (context.load(address_at).ok()?, context.load(port_at).ok()?);
    // SAFETY: entries are never removed.
    let [new_address, new_port, link] = unsafe { *TRANSLATIONS.get_ptr([address, port.into()])? };
    let pseudo = flags | u64::from(BPF_F_PSEUDO_HDR);
    context.l3_csum_replace(IP + 10, address.into(), new_address.into(), 4).ok()?;
    context.l4_csum_replace(checksum, address.into(), new_address.into(), pseudo | 4).ok()?;
    context.l4_csum_replace(checksum, port.into(), new_port.into(), flags | 2).ok()?;
    context.store(address_at, &new_address, 0).ok()?;
    context.store(port_at, &(new_port as u16), 0).ok()?;
    // SAFETY: the helper takes no parameters through the null pointer.
    let redirect =
        || unsafe { aya_ebpf::helpers::generated::bpf_redirect_neigh(link, core::ptr::null_mut(), 0, 0) };
    (link != 0 && redirect() == TC_ACT_REDIRECT.into()).then_some(TC_ACT_REDIRECT)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}
