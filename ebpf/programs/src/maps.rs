//! The maps that hold the datapath's flows, and the values that the agent sets.

#![expect(unsafe_code, reason = "map values are reached through raw pointers")]

use aya_ebpf::Global;
use aya_ebpf::bindings::{BPF_ANY, BPF_F_NO_PREALLOC};
use aya_ebpf::btf_maps::{Array, HashMap, LruHashMap};
use aya_ebpf::helpers::generated::bpf_jiffies64;
use aya_ebpf::macros::btf_map;
use rolewall_datapath::flow::{FlowTable, State};
use rolewall_datapath::layout::{Flow, FlowKey, PORT_MARK_ENTRIES, PortMarks, ticks};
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
static OPENED: LruHashMap<FlowKey, Flow, 131_072> = LruHashMap::new();
#[btf_map]
static SETTLED: HashMap<FlowKey, Flow, 262_144, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();
#[btf_map]
static RESERVED: HashMap<FlowKey, Flow, 32_768, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();
#[btf_map]
static ADMITTED: LruHashMap<FlowKey, Flow, 65_536> = LruHashMap::new();
#[btf_map]
static PORT_MARKS: Array<PortMarks, PORT_MARK_ENTRIES> = Array::new();
#[btf_map]
static DIGESTS: Array<u64, DIGEST_PLACES> = Array::new();
const DIGEST_PLACES: usize = 1 << 15;

#[inline(always)]
pub fn is_off() -> bool {
    IS_OFF.get(0).is_some_and(|&is_off| is_off != 0)
}

pub struct Maps;

/// The maps differ in type, and the verifier wants each call to name one of them.
macro_rules! on_table {
    ($table:expr, $method:ident($($argument:expr),*)) => {
        match $table {
            FlowTable::Opened => OPENED.$method($($argument),*),
            FlowTable::Settled => SETTLED.$method($($argument),*),
            FlowTable::Reserved => RESERVED.$method($($argument),*),
            FlowTable::Admitted => ADMITTED.$method($($argument),*),
        }
    };
}

impl State for Maps {
    #[inline(always)]
    fn now(&self) -> u32 {
        ticks(self.nanoseconds())
    }

    /// The verifier turns this helper into one load. There are 100 to 1,000 jiffies in a second.
    #[inline(always)]
    fn moment(&self) -> u64 {
        // SAFETY: the helper takes no arguments.
        (unsafe { bpf_jiffies64() }) >> 8
    }

    #[inline(always)]
    fn with<R>(
        &self,
        table: FlowTable,
        key: &FlowKey,
        change: impl FnOnce(&mut Flow) -> Option<R>,
    ) -> Option<R> {
        let flow = on_table!(table, get_ptr_mut(key))?;
        // SAFETY: the flow stays mapped while the program runs. Cores that race store the same expiry.
        change(unsafe { &mut *flow })
    }

    #[inline(always)]
    fn insert(&self, table: FlowTable, key: &FlowKey, flow: Flow) -> bool {
        on_table!(table, insert(key, flow, BPF_ANY.into())).is_ok()
    }

    #[inline(always)]
    fn remove(&self, table: FlowTable, key: &FlowKey) {
        // A removal can only fail because the flow is not there.
        let _ = on_table!(table, remove(key));
    }

    #[inline(always)]
    fn is_unattended(&self) -> bool {
        LEASE.get(0).is_some_and(|&ends| ends != 0 && ends < self.now())
    }

    #[inline(always)]
    fn repeats(&self, digest: u64) -> bool {
        let Some(last) = DIGESTS.get_ptr_mut((digest >> (u64::BITS - DIGEST_PLACES.ilog2())) as u32) else {
            return false;
        };
        // SAFETY: the value stays mapped while the program runs. A core that loses a race only looks again.
        let last = unsafe { &mut *last };
        *last == digest || {
            *last = digest;
            false
        }
    }

    #[inline(always)]
    fn is_marked(&self, port_mark: u32) -> bool {
        PORT_MARKS.get(port_mark / 8).is_some_and(|marks| marks[port_mark as usize % 8] != 0)
    }

    #[inline(always)]
    fn mark(&self, port_mark: u32) {
        if let Some(marks) = PORT_MARKS.get_ptr_mut(port_mark / 8) {
            // SAFETY: the index is in bounds, and a mark is only ever set.
            unsafe { (*marks)[port_mark as usize % 8] = 1 };
        }
    }
}
