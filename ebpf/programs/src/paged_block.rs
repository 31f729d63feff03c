//! The tables, for older kernels.
//!
//! Before Linux 6.0 a map's value holds at most 4 MiB, so each page of the block is a value of its own.
//!
//! Linux 5.10 would follow each search again for every path that leads to it, and pass its limit of a
//! million steps. So the searches are global functions. They cannot be handed the caller's block, and find
//! it again by its digest.

use aya_ebpf::btf_maps::{Array, ArrayOfMaps};
use aya_ebpf::macros::btf_map;
use bytemuck::{Pod, Zeroable};
use rolewall_datapath::layout::{
    Address, AddressTrie, BLOCK_MARGIN, BLOCK_PAGE, Entry, Header, PAGED_BLOCK_SLOTS, PackedOutcome, Rules,
};
use rolewall_datapath::packet::Packet;
use rolewall_datapath::tables::Tables;

use crate::maps::OFFSET_MASK;
use crate::{Argument, pass, receive};

/// A new block goes into the first slot, and into the second only when the packets that started with the
/// old one are done. The agent makes this map itself, with the block's true size.
#[btf_map]
static TABLES: ArrayOfMaps<Array<u64, 1>, PAGED_BLOCK_SLOTS> = ArrayOfMaps::new();

/// Bounds an offset into the header, for the verifier.
const HEADER_MASK: usize = size_of::<Header>().next_power_of_two() - 1;

/// One generation of tables. A packet keeps the one that it started with.
pub struct Block(Pages);

impl Block {
    #[inline(always)]
    pub fn current() -> Option<Self> {
        Pages::in_slot(0).map(Self)
    }
}

impl Tables for Block {
    const HAS_FAST_PATH: bool = false;

    #[inline(always)]
    fn header(&self) -> &Header {
        self.0.header()
    }

    #[inline(always)]
    fn at<T: Pod>(&self, offset: u32) -> &T {
        self.0.at(offset)
    }

    #[inline(always)]
    fn find(&self, trie: &AddressTrie, address: Address, is_ipv6: bool) -> Entry {
        Entry(search_trie(self.header().digest, bytemuck::cast(*trie), address.high, address.low, is_ipv6))
    }

    #[inline(always)]
    fn outcome(&self, rules: &Rules, link: u32, packet: &Packet) -> PackedOutcome {
        let rules = (&raw const *rules).addr() - self.0.first.addr();
        // SAFETY: the argument is made for this call, and rules only lie in a header.
        let call =
            |packet| bytemuck::cast(unsafe { search_rules(self.header().digest, rules, link, packet) });
        pass(packet, call).unwrap_or(PackedOutcome::zeroed())
    }
}

/// Searches `trie`, which is an [`AddressTrie`], for the address, and returns an [`Entry`].
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn search_trie(digest: u32, trie: u64, high: u64, low: u64, is_ipv6: bool) -> u32 {
    let (trie, address) = (bytemuck::cast(trie), Address { high, low });
    Pages::with_digest(digest).map_or(Entry::NO, |pages| pages.find(&trie, address, is_ipv6)).0
}

/// Searches the rules for the packet, and returns a [`PackedOutcome`].
///
/// # Safety
/// `rules` must be the offset of a header's [`Rules`], and `packet` made for this call.
#[unsafe(no_mangle)]
#[inline(never)]
pub unsafe extern "C" fn search_rules(digest: u32, rules: usize, link: u32, packet: Argument) -> u32 {
    // SAFETY: the caller vouches for `packet`.
    let Some((pages, packet)) = Pages::with_digest(digest).zip(unsafe { receive(packet) }) else { return 0 };
    // SAFETY: the caller vouches for `rules`.
    let rules = unsafe { &*pages.first.add(rules & HEADER_MASK).cast() };
    bytemuck::cast(pages.outcome(rules, link, packet))
}

struct Pages {
    map: &'static Array<u64, 1>,
    first: *const u8,
    mask: u32,
}

impl Pages {
    #[inline(always)]
    fn in_slot(slot: u32) -> Option<Self> {
        let map = TABLES.get(slot)?;
        Some(Self { map, first: map.get_ptr(0)?.cast(), mask: OFFSET_MASK.load() })
    }

    #[inline(always)]
    fn with_digest(digest: u32) -> Option<Self> {
        Self::in_slot(0).filter(|newest| newest.header().digest == digest).or_else(|| Self::in_slot(1))
    }
}

impl Tables for Pages {
    #[inline(always)]
    fn header(&self) -> &Header {
        const { assert!(HEADER_MASK + size_of::<Rules>() < BLOCK_PAGE) };
        // SAFETY: every block starts with a header, and nothing writes to an installed block.
        unsafe { &*self.first.cast() }
    }

    #[inline(always)]
    fn at<T: Pod>(&self, offset: u32) -> &T {
        const { assert!(size_of::<T>() <= BLOCK_MARGIN) };
        let offset = (offset & self.mask) as usize;
        // Every offset within the capacity has a page, but the verifier cannot know that.
        let page = self.map.get_ptr((offset / BLOCK_PAGE) as u32).map_or(self.first, <*const u64>::cast);
        // SAFETY: the margin keeps the record inside the page, and any bytes are a valid `T`.
        unsafe { &*page.add(offset % BLOCK_PAGE).cast() }
    }
}
