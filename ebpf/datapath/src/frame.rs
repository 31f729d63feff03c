//! Reads the link layer, to tell whether a frame carries IP and whether it is the node's.

use bytemuck::Pod;

use crate::layout::{Address, Link};
use crate::packet::{self, Bytes, Packet, Parsed};

pub const IPV4: u16 = 0x0800;
pub const IPV6: u16 = 0x86dd;
const VLAN: u16 = 0x8100;
const SERVICE_VLAN: u16 = 0x88a8;
/// The kernel strips any number of priority tags, so a longer stack cannot be passed unread.
const MAX_TAGS: usize = 8;

pub trait Frame: Bytes {
    const IS_XDP: bool = false;

    /// The ethertype, on a link that has no header to read it from.
    fn bare_ethertype(&self) -> u16;

    /// Whether IPsec has decrypted the frame. That is slow to find out, so unless it `must_know`, a program
    /// may say no for as long as it has seen no IPsec.
    fn was_decrypted(&self, _must_know: bool) -> bool {
        false
    }

    /// Whether a frame that is about to leave was written whole by a program, and so has skipped netfilter.
    fn is_from_packet_socket(&self) -> bool {
        false
    }

    /// The link that a forwarded frame arrived by, or else 0.
    fn arrived_by(&self) -> u32 {
        0
    }

    /// The id in the frame's outer VLAN tag, or 0 if it has none. XDP cannot tell.
    fn vlan_id(&self) -> Option<u16> {
        None
    }

    fn priority(&self) -> u32 {
        0
    }

    /// Tags the frame, and returns whether it could. XDP has nowhere to put a tag.
    fn tag(&self, _tag: u32) -> bool {
        false
    }

    /// Removes a tag, and returns whether the frame had it.
    fn take_tag(&self, _tag: u32) -> bool {
        false
    }

    /// Whether the frame's network namespace would route `address` on to another machine or a pod.
    fn is_routed_on(&self, _address: Address, _is_ipv6: bool) -> bool {
        true
    }

    /// Parses the frame if it has the link's hardware address, and then nothing but plain TCP or UDP.
    fn parse_plain<const IS_IPV6: bool>(&self, _link: &Link) -> Option<Packet> {
        None
    }

    /// Parses the IP and transport headers. The programs make this a function of its own, which the verifier
    /// then follows only once.
    fn parse(&self, offset: u32, is_ipv6: bool, is_quoted: bool, packet: &mut Packet) -> Parsed {
        packet::parse(self, offset, is_ipv6, is_quoted, packet)
    }

    /// Returns `flag`. The programs hide its value from the verifier, which then follows the code after this once, and
    /// not once for each value.
    fn forget(&self, flag: bool) -> bool {
        flag
    }
}

impl Bytes for [u8] {
    fn read<T: Pod>(&self, offset: u32) -> Option<T> {
        let bytes = self.get(offset as usize..)?.get(..size_of::<T>())?;
        Some(bytemuck::pod_read_unaligned(bytes))
    }

    fn coalesced_length(&self) -> Option<u32> {
        None
    }
}

impl Frame for [u8] {
    fn tag(&self, _tag: u32) -> bool {
        true
    }

    fn bare_ethertype(&self) -> u16 {
        if self.first().is_some_and(|byte| byte >> 4 == 6) { IPV6 } else { IPV4 }
    }
}

/// Which of a frame's hardware addresses would be the node's.
#[derive(Clone, Copy)]
pub enum MacField {
    Destination = 0,
    Source = 3,
}

pub enum Payload {
    Ip { offset: u32, is_ipv6: bool },
    NotIp,
    TooManyTags,
}

/// Whether an Ethernet header has the link's hardware address at that `end`.
#[inline(always)]
pub fn has_mac(header: &[u16; 7], link: &Link, end: MacField) -> bool {
    let differs = |word: usize| header[end as usize + word] ^ link.mac[word];
    differs(0) | differs(1) | differs(2) == 0
}

/// Returns what the frame carries, and whether it has the node's hardware address.
#[inline(always)]
pub fn open(frame: &(impl Frame + ?Sized), link: &Link, end: MacField) -> (Payload, bool) {
    let mut offset = link.header_length;
    let (mut ethertype, has_own_mac) = if link.has(Link::IS_BARE) {
        (frame.bare_ethertype(), true)
    } else {
        let Some(header) = frame.read::<[u16; 7]>(0) else { return (Payload::NotIp, false) };
        (u16::from_be(header[6]), has_mac(&header, link, end) || !link.has(Link::HAS_MAC))
    };
    for _ in 0..=MAX_TAGS {
        match ethertype {
            IPV4 | IPV6 => return (Payload::Ip { offset, is_ipv6: ethertype == IPV6 }, has_own_mac),
            VLAN | SERVICE_VLAN => {}
            _ => return (Payload::NotIp, has_own_mac),
        }
        let Some([_, inner]) = frame.read::<[u16; 2]>(offset) else { return (Payload::NotIp, has_own_mac) };
        ethertype = u16::from_be(inner);
        offset = offset.wrapping_add(4);
    }
    (Payload::TooManyTags, has_own_mac)
}
