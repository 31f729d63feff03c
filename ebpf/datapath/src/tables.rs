//! Looking a packet up in one generation of tables.

use core::mem::offset_of;

use bytemuck::Pod;

use crate::frame::Frame;
use crate::layout::{
    Address, AddressTrie, Class, Entry, Header, Link, Node, PackedOutcome, Rules, lowest_bit_hash,
};
use crate::packet::Packet;

pub trait Tables {
    /// Whether the verifier has room for the filter's extra copies. See [`crate::ingress::filter`].
    const HAS_FAST_PATH: bool = true;

    fn header(&self) -> &Header;

    /// The record at a byte offset, which the agent has aligned for it.
    fn at<T: Pod>(&self, offset: u32) -> &T;

    #[inline(always)]
    fn link(&self, index: u32) -> &Link {
        self.at(find_link(self, index).0)
    }

    /// The link that a frame really belongs to, which is a VLAN if it is tagged for one.
    #[inline(always)]
    fn link_of(&self, frame: &(impl Frame + ?Sized), index: u32) -> &Link {
        let mut link = find_link(self, index);
        let vlans = self.at::<Link>(link.0).vlans;
        if vlans != 0
            && let Some(id) = frame.vlan_id()
        {
            link = *self.at(vlans + u32::from(id) * size_of::<Entry>() as u32);
        }
        self.at(link.0)
    }

    #[inline(always)]
    fn find(&self, trie: &AddressTrie, address: Address, is_ipv6: bool) -> Entry {
        let mut entry = trie.ipv4;
        if is_ipv6 {
            entry = search::<64>(self, trie.ipv6, address.high);
            if entry.0 & Entry::LOW_HALF == 0 {
                return entry;
            }
            entry.0 ^= Entry::LOW_HALF | Entry::NODE;
        }
        search::<64>(self, entry, address.low)
    }

    #[inline(always)]
    fn is_primary(&self, address: Address, is_ipv6: bool) -> bool {
        let primary = &self.header().primary_addresses[usize::from(is_ipv6)];
        (address.high ^ primary.high) | (address.low ^ primary.low) == 0
    }

    #[inline(always)]
    fn is_own(&self, address: Address, is_ipv6: bool) -> bool {
        self.find(&self.header().own, address, is_ipv6) == Entry::YES
    }

    #[inline(always)]
    fn is_known(&self, address: Address, is_ipv6: bool) -> bool {
        self.is_primary(address, is_ipv6) || self.find(&self.header().known, address, is_ipv6) == Entry::YES
    }

    /// The outcome of the first clause that matches the packet's protocol, port, source and destination.
    /// `link` is a [`Link::ports`].
    #[inline(always)]
    fn outcome(&self, rules: &Rules, link: u32, packet: &Packet) -> PackedOutcome {
        let ports = *self.at(rules.ports + link + u32::from(packet.protocol) * size_of::<Entry>() as u32);
        let port_class = search::<16>(self, ports, packet.destination_port.into()).0;
        let class: &Class = self.at(port_class);
        if class.summary == 0 {
            return class.fallback;
        }
        let source = self.find(&rules.sources, packet.source, packet.is_ipv6).0;
        let destination = if class.needs_destination == 0 {
            port_class
        } else if self.is_primary(packet.destination, packet.is_ipv6) {
            rules.primary_destinations[usize::from(packet.is_ipv6)].0
        } else {
            self.find(&rules.destinations, packet.destination, packet.is_ipv6).0
        };

        let lowest_bit = |word| u32::from(self.header().lowest_bit[lowest_bit_hash(word)]);
        let outcome_of = |clause| *self.at(rules.outcomes + clause * size_of::<PackedOutcome>() as u32);
        let first =
            class.first_word & self.at::<Class>(source).first_word & self.at::<Class>(destination).first_word;
        if first != 0 {
            return outcome_of(lowest_bit(first));
        }
        let common = |at| {
            self.at::<u64>(port_class + at) & self.at::<u64>(source + at) & self.at::<u64>(destination + at)
        };
        // Only words in which all three have a clause are read, and the first is nearly always a hit.
        let mut words = common(0) & !1;
        for _ in 0..u64::BITS {
            if words == 0 {
                break;
            }
            let word = lowest_bit(words);
            let clauses = common(offset_of!(Class, first_word) as u32 + word * 8);
            if clauses != 0 {
                return outcome_of(word * u64::BITS + lowest_bit(clauses));
            }
            words &= words - 1;
        }
        class.fallback
    }
}

/// Every link is reached by an offset, as the verifier would follow the rest of the filter once for each kind of pointer.
#[inline(always)]
fn find_link(tables: &(impl Tables + ?Sized), index: u32) -> Entry {
    let header = tables.header();
    if index == header.first_link_index {
        header.first_link
    } else {
        search::<32>(tables, header.links, index.into())
    }
}

#[inline(always)]
fn search<const KEY_BITS: u32>(tables: &(impl Tables + ?Sized), mut entry: Entry, key: u64) -> Entry {
    for _ in 0..const { Node::greatest_depth(KEY_BITS) } {
        if entry.0 & Entry::NODE == 0 {
            break;
        }
        let offset = entry.0 - Entry::NODE;
        let node: &Node = tables.at(offset);
        let distance = key.wrapping_sub(node.first);
        entry = if distance > node.span {
            node.outside
        } else {
            let bucket = distance.wrapping_shr(node.shift) as u32;
            *tables.at(offset + size_of::<Node>() as u32 + bucket * size_of::<Entry>() as u32)
        };
    }
    entry
}

/// A block in ordinary memory, for running the packet path on the host.
impl Tables for [u64] {
    fn header(&self) -> &Header {
        self.at(0)
    }

    fn at<T: Pod>(&self, offset: u32) -> &T {
        bytemuck::from_bytes(&bytemuck::cast_slice(self)[offset as usize..][..size_of::<T>()])
    }
}
