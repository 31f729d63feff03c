//! The tables, as one value of a map.

use aya_ebpf::btf_maps::{Array, ArrayOfMaps};
use aya_ebpf::macros::btf_map;
use bytemuck::Pod;
use rolewall_datapath::layout::{BLOCK_MARGIN, Header};
use rolewall_datapath::tables::Tables;

use crate::maps::OFFSET_MASK;

/// Holds the current block. The agent makes this map itself, with the block's true size.
#[btf_map]
static TABLES: ArrayOfMaps<Array<u64, 1>, 1> = ArrayOfMaps::new();

/// One generation of tables. A packet keeps the one that it started with.
pub struct Block {
    start: *const u8,
    mask: u32,
}

impl Block {
    #[inline(always)]
    pub fn current() -> Option<Self> {
        // A constant `&0` would be merged with the mask, which is 0 until the agent sets it.
        let first = 0;
        Some(Self { start: TABLES.get_value_ptr_mut(0, &first)?.cast(), mask: OFFSET_MASK.load() })
    }
}

impl Tables for Block {
    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: every block starts with a header, and nothing writes to an installed block.
        unsafe { &*self.start.cast() }
    }

    #[inline(always)]
    fn at<T: Pod>(&self, offset: u32) -> &T {
        const { assert!(size_of::<T>() <= BLOCK_MARGIN) };
        // SAFETY: the mask and the margin keep the record inside the block, and any bytes are a valid `T`.
        unsafe { &*self.start.add((offset & self.mask) as usize).cast() }
    }
}
