//! The maps that hold the datapath's flows, and the values that the agent sets.

#![expect(unsafe_code, reason = "map values are reached through raw pointers")]

use aya_ebpf::Global;
use aya_ebpf::bindings::{BPF_ANY, BPF_F_MMAPABLE};
use aya_ebpf::btf_maps::{Array, LruHashMap};
use aya_ebpf::macros::btf_map;
use rolewall_datapath::flow::State;
use rolewall_datapath::flow_filter::{CELLS, Epochs, FlowFilter, LINE};
use rolewall_datapath::layout::{Flow, FlowKey, ticks};
use rolewall_datapath::sample::Sampler;

/// The agent sets this switch for good when it is about to detach all the programs.
#[btf_map]
static IS_OFF: Array<u32, 1> = Array::new();

/// The time, in ticks, when the agent's next sign of life is overdue. While it is 0, none is expected.
#[btf_map]
static LEASE: Array<u32, 1> = Array::new();

/// Keeps an offset within the block's capacity, which is a power of two.
#[unsafe(no_mangle)]
pub static OFFSET_MASK: Global<u32> = Global::new(0);

#[btf_map]
static FILTER: Array<[u8; LINE], { CELLS / LINE }, { BPF_F_MMAPABLE as usize }> = Array::new();
#[btf_map]
static EPOCHS: Array<Epochs, 1> = Array::new();
/// The exact table. The agent gives it the size that the node needs.
#[btf_map]
static FLOWS: LruHashMap<FlowKey, Flow, 1> = LruHashMap::new();

#[inline(always)]
pub fn is_off() -> bool {
    IS_OFF.get(0).is_some_and(|&is_off| is_off != 0)
}

pub struct Maps;

impl FlowFilter for Maps {
    #[inline(always)]
    fn epochs(&self) -> Epochs {
        EPOCHS.get(0).copied().unwrap_or_default()
    }

    #[inline(always)]
    fn cell(&self, index: u32) -> u8 {
        FILTER.get(index / LINE as u32).map_or(0, |line| line[index as usize % LINE])
    }

    #[inline(always)]
    fn set_cell(&self, index: u32, epoch: u8) {
        // SAFETY: the line stays mapped while the program runs. Cores that race store the same epoch.
        let Some(line) = FILTER.get_ptr_mut(index / LINE as u32).map(|line| unsafe { &mut *line }) else {
            return;
        };
        // Writing only once an epoch keeps the line in every core's cache.
        if line[index as usize % LINE] != epoch {
            line[index as usize % LINE] = epoch;
        }
    }
}

impl State for Maps {
    #[inline(always)]
    fn now(&self) -> u32 {
        ticks(self.nanoseconds())
    }

    #[inline(always)]
    fn is_unattended(&self) -> bool {
        LEASE.get(0).is_some_and(|&ends| ends != 0 && ends < self.now())
    }

    #[inline(always)]
    fn with<R>(&self, key: &FlowKey, change: impl FnOnce(&mut Flow) -> Option<R>) -> Option<R> {
        // SAFETY: the flow stays mapped while the program runs. Cores that race store the same expiry.
        change(unsafe { &mut *FLOWS.get_ptr_mut(key)? })
    }

    #[inline(always)]
    fn insert(&self, key: &FlowKey, flow: Flow) {
        // An insertion only fails if no flow can be evicted just now. The flow's next packet tries again.
        let _ = FLOWS.insert(key, flow, BPF_ANY.into());
    }

    #[inline(always)]
    fn remove(&self, key: &FlowKey) {
        // A removal can only fail because the flow is not there.
        let _ = FLOWS.remove(key);
    }
}
