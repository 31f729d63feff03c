//! The entry points. All they do is connect a hook to the datapath.

use aya_ebpf::bindings::tcx_action_base::{TCX_DROP, TCX_NEXT};
use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};
use rolewall_datapath::filter;
use rolewall_datapath::frame::Frame;

use crate::Block;
use crate::frames::{TcFrame, XdpFrame};
use crate::maps::{Maps, is_off};

/// The XDP program for kernels before 5.18, which have no multi-buffer XDP.
#[xdp]
#[inline(always)]
pub fn rolewall_xdp(context: XdpContext) -> u32 {
    if passes(&XdpFrame::<false>::new(&context), context.ingress_ifindex() as u32) {
        XDP_PASS
    } else {
        XDP_DROP
    }
}

#[xdp(frags)]
#[inline(always)]
pub fn rolewall_xdp_mb(context: XdpContext) -> u32 {
    if passes(&XdpFrame::<true>::new(&context), context.ingress_ifindex() as u32) {
        XDP_PASS
    } else {
        XDP_DROP
    }
}

/// The tcx return codes are also clsact's "unspecified" and "shot": what we pass goes on to the
/// next program under either.
#[classifier]
#[inline(always)]
pub fn rolewall_in(context: TcContext) -> i32 {
    let frame = TcFrame::new(&context);
    if passes(&frame, frame.link_index()) { TCX_NEXT } else { TCX_DROP }
}

#[classifier]
#[inline(always)]
pub fn rolewall_out(context: TcContext) -> i32 {
    let frame = TcFrame::new(&context);
    match Block::current() {
        Some(tables) if !is_off() && !filter::egress(&frame, frame.link_index(), &tables, &Maps) => TCX_DROP,
        _ => TCX_NEXT,
    }
}

#[inline(always)]
fn passes(frame: &impl Frame, link_index: u32) -> bool {
    // The agent installs the tables before it attaches a program.
    let Some(tables) = Block::current() else { return false };
    is_off() || filter::ingress(frame, link_index, &tables, &Maps)
}

/// The verifier refuses a program in which this can be reached.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {}
}

#[expect(unsafe_code, reason = "the loader finds the licence by its section")]
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
