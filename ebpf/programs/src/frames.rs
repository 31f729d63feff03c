//! Reading a frame's bytes at each hook.

#![expect(unsafe_code, reason = "packet memory and helpers are reached through raw pointers")]

use aya_ebpf::bindings::{__sk_buff, bpf_xfrm_state, xdp_md};
use aya_ebpf::helpers::generated::{bpf_skb_get_xfrm_state, bpf_skb_load_bytes, bpf_xdp_load_bytes};
use aya_ebpf::programs::{TcContext, XdpContext};
use bytemuck::Pod;
use core::cell::UnsafeCell;
use core::ffi::{c_long, c_void};
use core::hint::black_box;
use core::mem::MaybeUninit;
use rolewall_datapath::frame::{Frame, IPV4, IPV6, MacField, has_mac};
use rolewall_datapath::layout::{Address, COUNTED_IN, Link, TAG_BITS};
use rolewall_datapath::packet::{self, Bytes, Packet, Parsed, TCP, UDP};

use crate::{Argument, pass_mut, receive_mut};

/// The verifier needs a bound on each offset. Only an ICMP error of over 32 KiB could quote
/// headers that lie past this one. The bound is a mask, because a comparison would give each
/// path a range of its own to be verified with.
const OFFSET_MASK: u32 = 0x7fff;
/// Where IP starts in an Ethernet frame with no tag.
const IP: u32 = 14;
const AF_PACKET: u32 = 17;

pub struct XdpFrame<'a, const MULTI_BUFFER: bool>(&'a XdpContext, FirstBuffer);

impl<'a, const MULTI_BUFFER: bool> XdpFrame<'a, MULTI_BUFFER> {
    #[inline(always)]
    pub fn new(context: &'a XdpContext) -> Self {
        Self(context, FirstBuffer::new(context.data(), context.data_end()))
    }
}

impl<const MULTI_BUFFER: bool> Bytes for XdpFrame<'_, MULTI_BUFFER> {
    #[inline(always)]
    fn read<T: Pod>(&self, offset: u32) -> Option<T> {
        self.1.read(offset, |to, length| match MULTI_BUFFER {
            // SAFETY: `to` has room for `length` bytes.
            true => unsafe { bpf_xdp_load_bytes(self.0.ctx, offset, to, length) },
            false => -1,
        })
    }

    fn coalesced_length(&self) -> Option<u32> {
        None
    }
}

impl<const MULTI_BUFFER: bool> Frame for XdpFrame<'_, MULTI_BUFFER> {
    const IS_XDP: bool = true;

    #[inline(always)]
    fn forget(&self, flag: bool) -> bool {
        forget_flag(flag)
    }

    #[inline(always)]
    fn parse_plain<const IS_IPV6: bool>(&self, link: &Link) -> Option<Packet> {
        self.1.parse_plain::<IS_IPV6>(link)
    }

    #[inline(always)]
    fn parse(&self, offset: u32, is_ipv6: bool, is_quoted: bool, packet: &mut Packet) -> Parsed {
        if !is_quoted && self.1.try_plain(offset, is_ipv6, packet) {
            return Parsed::Complete;
        }
        let parse = if MULTI_BUFFER { parse_xdp_mb } else { parse_xdp };
        // SAFETY: the context is the running program's.
        let call = |packet| unsafe { parse(self.0.ctx, offset, is_ipv6, is_quoted, packet) };
        pass_mut(packet, call).unwrap_or(Parsed::Malformed)
    }

    #[inline(always)]
    fn is_routed_on(&self, address: Address, is_ipv6: bool) -> bool {
        // SAFETY: the context is the running program's.
        unsafe { crate::routes::is_routed_xdp(self.0.ctx, address.high, address.low, is_ipv6) }
    }

    /// XDP is only attached to Ethernet links.
    fn bare_ethertype(&self) -> u16 {
        0
    }
}

static HAS_SEEN_IPSEC: Latch = Latch(UnsafeCell::new(false));

/// A flag that is only ever set. The target has no atomic load or store.
struct Latch(UnsafeCell<bool>);

// SAFETY: cores that race store the same byte.
unsafe impl Sync for Latch {}

impl Latch {
    #[inline(always)]
    fn get(&self) -> bool {
        // SAFETY: the pointer is to a static's own byte.
        unsafe { self.0.get().read_volatile() }
    }

    #[inline(always)]
    fn set(&self) {
        // SAFETY: as above.
        unsafe { self.0.get().write_volatile(true) }
    }
}

pub struct TcFrame<'a>(&'a TcContext, FirstBuffer);

impl<'a> TcFrame<'a> {
    #[inline(always)]
    pub fn new(context: &'a TcContext) -> Self {
        Self(context, FirstBuffer::new(context.data(), context.data_end()))
    }

    #[inline(always)]
    fn fields(&self) -> &__sk_buff {
        // SAFETY: the kernel's context is valid for as long as the program runs.
        unsafe { &*self.0.skb.skb }
    }

    #[inline(always)]
    fn write_tag(&self, tag: u32, in_priority_too: bool) {
        // SAFETY: the context is the running program's, and tc programs may write both fields. The writes are
        // volatile, as the verifier refuses one store to either field by a computed offset.
        unsafe {
            (&raw mut (*self.0.skb.skb).tc_index).write_volatile(self.fields().tc_index & !TAG_BITS | tag);
            if in_priority_too {
                (&raw mut (*self.0.skb.skb).priority).write_volatile(tag);
            }
        }
    }

    #[inline(always)]
    pub fn link_index(&self) -> u32 {
        self.fields().ifindex
    }
}

impl Bytes for TcFrame<'_> {
    #[inline(always)]
    fn read<T: Pod>(&self, offset: u32) -> Option<T> {
        // SAFETY: `to` has room for `length` bytes.
        let copy = |to, length| unsafe { bpf_skb_load_bytes(self.0.skb.skb.cast(), offset, to, length) };
        self.1.read(offset, copy)
    }

    #[inline(always)]
    fn coalesced_length(&self) -> Option<u32> {
        (self.fields().gso_size != 0).then_some(self.fields().len)
    }
}

impl Frame for TcFrame<'_> {
    #[inline(always)]
    fn forget(&self, flag: bool) -> bool {
        forget_flag(flag)
    }

    #[inline(always)]
    fn parse_plain<const IS_IPV6: bool>(&self, link: &Link) -> Option<Packet> {
        self.1.parse_plain::<IS_IPV6>(link).filter(|packet| !packet.is_ipsec())
    }

    #[inline(always)]
    fn arrived_by(&self) -> u32 {
        self.fields().ingress_ifindex
    }

    #[inline(always)]
    fn vlan_id(&self) -> Option<u16> {
        Some((self.fields().vlan_tci * self.fields().vlan_present) as u16 & 0xfff)
    }

    #[inline(always)]
    fn priority(&self) -> u32 {
        self.fields().priority
    }

    #[inline(always)]
    fn parse(&self, offset: u32, is_ipv6: bool, is_quoted: bool, packet: &mut Packet) -> Parsed {
        // SAFETY: the context is the running program's.
        let call = |packet| unsafe { parse_tc(self.0.skb.skb, offset, is_ipv6, is_quoted, packet) };
        let parsed = match !is_quoted && self.1.try_plain(offset, is_ipv6, packet) {
            true => Parsed::Complete,
            false => pass_mut(packet, call).unwrap_or(Parsed::Malformed),
        };
        if packet.is_ipsec() && !HAS_SEEN_IPSEC.get() {
            HAS_SEEN_IPSEC.set();
        }
        parsed
    }

    #[inline(always)]
    fn was_decrypted(&self, must_know: bool) -> bool {
        let mut state = MaybeUninit::<bpf_xfrm_state>::uninit();
        let size = size_of::<bpf_xfrm_state>() as u32;
        // SAFETY: the helper only writes `state`, which is of the size given.
        let mut has_state =
            || unsafe { bpf_skb_get_xfrm_state(self.0.skb.skb, 0, state.as_mut_ptr(), size, 0) == 0 };
        (must_know || HAS_SEEN_IPSEC.get()) && has_state()
    }

    #[inline(always)]
    fn bare_ethertype(&self) -> u16 {
        u16::from_be(self.fields().protocol as u16)
    }

    #[inline(always)]
    fn is_from_packet_socket(&self) -> bool {
        // SAFETY: the field is null, or a socket whose family programs may read.
        unsafe { self.fields().__bindgen_anon_2.sk.as_ref() }.is_some_and(|socket| socket.family == AF_PACKET)
    }

    #[inline(always)]
    fn is_routed_on(&self, address: Address, is_ipv6: bool) -> bool {
        // SAFETY: the context is the running program's.
        unsafe { crate::routes::is_routed_tc(self.0.skb.skb, address.high, address.low, is_ipv6) }
    }

    /// CNIs have claimed every bit of the mark, so the tag goes in the priority, which nftables can read. VLANs
    /// reset that, so it goes in `tc_index` too. The priority of a frame that leaves may choose its queue.
    #[inline(always)]
    fn tag(&self, tag: u32) -> bool {
        self.write_tag(tag, tag == COUNTED_IN);
        true
    }

    #[inline(always)]
    fn take_tag(&self, tag: u32) -> bool {
        let is_in_priority = tag == COUNTED_IN && self.fields().priority == tag;
        let had_tag = is_in_priority || self.fields().tc_index & TAG_BITS == tag;
        if had_tag {
            self.write_tag(0, is_in_priority);
        }
        had_tag
    }
}

/// Makes the parser a global function. The verifier checks one by itself, and not again for each
/// path that leads to it or from it, which keeps older kernels well within their limit of steps.
macro_rules! parser {
    ($name:ident, $raw:ty, $context:ty, $frame:ty) => {
        /// # Safety
        /// `context` must be the running program's, and `packet` made for this call.
        #[unsafe(no_mangle)]
        #[inline(never)]
        pub unsafe extern "C" fn $name(
            context: *mut $raw,
            offset: u32,
            is_ipv6: bool,
            is_quoted: bool,
            packet: Argument,
        ) -> Parsed {
            // SAFETY: the caller vouches for `packet`.
            let Some(packet) = (unsafe { receive_mut(packet) }) else { return Parsed::Malformed };
            packet::parse(&<$frame>::new(&<$context>::new(context)), offset, is_ipv6, is_quoted, packet)
        }
    };
}

parser!(parse_xdp, xdp_md, XdpContext, XdpFrame<'_, false>);
parser!(parse_xdp_mb, xdp_md, XdpContext, XdpFrame<'_, true>);
parser!(parse_tc, __sk_buff, TcContext, TcFrame<'_>);

/// Does nothing. The verifier takes a global function to change all that it is given, so it forgets which way the
/// parser went, and follows the rest of the filter once and not for each way.
///
/// # Safety
/// `packet` must have been made for this call.
#[unsafe(no_mangle)]
#[inline(never)]
pub unsafe extern "C" fn forget_contents(packet: Argument) -> bool {
    black_box(packet);
    black_box(true)
}

/// The verifier knows nothing of what a global function returns.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn forget_flag(flag: bool) -> bool {
    black_box(flag)
}

/// The part of a frame that can be read in place.
struct FirstBuffer {
    start: *const u8,
    end: *const u8,
}

impl FirstBuffer {
    /// The context declares both pointers as 32 bits, and the kernel widens them. `black_box` hides the
    /// declared width from the compiler.
    #[inline(always)]
    fn new(start: usize, end: usize) -> Self {
        Self { start: black_box(start as *const u8), end: black_box(end as *const u8) }
    }

    /// Runs the parser with every offset known, on nearly every packet: TCP or UDP straight after the
    /// Ethernet and IP headers. Returns whether it was such a packet, and whole.
    #[inline(always)]
    fn try_plain(&self, offset: u32, is_ipv6: bool, packet: &mut Packet) -> bool {
        let is_complete = offset == IP
            && if is_ipv6 { self.parse_start::<true>(packet) } else { self.parse_start::<false>(packet) };
        match is_complete {
            // SAFETY: the argument is made for this call.
            true => pass_mut(packet, |packet| unsafe { forget_contents(packet) }).unwrap_or(false),
            false => {
                *packet = Packet::default();
                false
            }
        }
    }

    #[inline(always)]
    fn parse_plain<const IS_IPV6: bool>(&self, link: &Link) -> Option<Packet> {
        let (start, mut packet) = (self.start::<IS_IPV6>()?, Packet::default());
        let header: [u16; 7] = start.read(0)?;
        let is_plain = header[6] == if IS_IPV6 { IPV6 } else { IPV4 }.to_be()
            && link.has(Link::HAS_MAC)
            && has_mac(&header, link, MacField::Destination)
            && self.parse_start::<IS_IPV6>(&mut packet);
        is_plain.then_some(packet)
    }

    #[inline(always)]
    fn start<const IS_IPV6: bool>(&self) -> Option<Start<IS_IPV6>> {
        (self.start.wrapping_add(Start::<IS_IPV6>::LENGTH) <= self.end).then_some(Start(self.start))
    }

    #[inline(always)]
    fn parse_start<const IS_IPV6: bool>(&self, packet: &mut Packet) -> bool {
        let Some(start) = self.start::<IS_IPV6>() else { return false };
        let is_whole = || start.read(IP + 6).is_some_and(|fragment: u16| fragment & 0x3fff_u16.to_be() == 0);
        (IS_IPV6 || start.read(IP) == Some(0x45_u8) && is_whole())
            && matches!(start.read(IP + if IS_IPV6 { 6 } else { 9 }), Some(TCP | UDP))
            && packet::parse(&start, IP, IS_IPV6, false, packet) == Parsed::Complete
    }

    /// Reads a value in place, or has the kernel `copy` it if it lies beyond this buffer.
    #[inline(always)]
    fn read<T: Pod>(&self, offset: u32, copy: impl FnOnce(*mut c_void, u32) -> c_long) -> Option<T> {
        let place = self.start.wrapping_add((offset & OFFSET_MASK) as usize);
        if place.wrapping_add(size_of::<T>()) <= self.end {
            // SAFETY: the value lies within the packet. An unaligned read would compile to a load for each
            // byte; the verifier refuses these loads on a machine that cannot do them misaligned.
            return Some(unsafe { place.cast::<T>().read() });
        }
        let mut value = T::zeroed();
        (copy((&raw mut value).cast(), size_of::<T>() as u32) == 0).then_some(value)
    }
}

/// A frame's first bytes, which are known to be there.
struct Start<const IS_IPV6: bool>(*const u8);

impl<const IS_IPV6: bool> Start<IS_IPV6> {
    /// The frame's length up to the end of a TCP header with no options.
    const LENGTH: usize = IP as usize + if IS_IPV6 { 60 } else { 40 };
}

impl<const IS_IPV6: bool> Bytes for Start<IS_IPV6> {
    #[inline(always)]
    fn read<T: Pod>(&self, offset: u32) -> Option<T> {
        // SAFETY: the value lies within the packet, and is loaded as in `FirstBuffer::read`.
        let read = || unsafe { self.0.add(offset as usize).cast::<T>().read() };
        (offset as usize + size_of::<T>() <= Self::LENGTH).then(read)
    }

    fn coalesced_length(&self) -> Option<u32> {
        None
    }
}
