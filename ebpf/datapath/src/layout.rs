//! The layout of the data that the agent and the programs share.
//!
//! One generation of tables is one block of memory: a [`Header`], then records that refer to each
//! other by byte offset.

use core::net::IpAddr;
use core::ops::Range;

use bytemuck::{Pod, Zeroable};

/// There are counters for two generations at the limit of rules, so a new one never borrows a live one.
pub const COUNTER_SLOTS: usize = 12_600;
/// The block is this much longer than its capacity, so that a record fits at any masked offset.
pub const BLOCK_MARGIN: usize = 64;
/// For older kernels, the block is cut into pages of this size. Each ends with a margin too, which
/// repeats the start of the next.
pub const BLOCK_PAGE: usize = 64 << 10;
/// A paged block is in force in this many slots, which the agent fills in order.
pub const PAGED_BLOCK_SLOTS: usize = 2;
/// Where Cilium's range for source NAT starts: just past the NodePorts.
pub const FIRST_TRANSLATED_PORT: u16 = 32768;
/// Where Calico moves a connection of the node's whose ports collide with one to a Service.
pub const COLLISION_PORTS: Range<u16> = 20000..30000;
/// The tags of a frame that has been counted, as it arrives and as it leaves. nftables gives the second, as a
/// priority, to each forwarded packet that it has filtered before source NAT.
pub const COUNTED_IN: u32 = 0x7200;
pub const COUNTED_OUT: u32 = 0x7300;
/// The priority that nftables gives a packet that leaves, if its flow has a conntrack helper or was expected by one.
pub const HELPED: u32 = 0x7400;
/// A tag takes these bits of `tc_index`. Cilium has flags in the others.
pub const TAG_BITS: u32 = 0xff00;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// The node's first IPv4 address and its first IPv6 address. Most packets that arrive are for one of
    /// them, and their destination then takes no search.
    pub primary_addresses: [Address; 2],
    /// Most nodes have one uplink, which is then found with no search.
    pub first_link: Entry,
    pub first_link_index: u32,
    /// A trie from interface index to [`Link`].
    pub links: Entry,
    /// Nonzero if another tool's program may rewrite packets after we have seen them leave.
    pub beside_foreign_nat: u32,
    /// Nonzero if some uplink lacks [`Link::REACHES_NFTABLES`].
    pub keeps_exact_flows: u32,
    /// The UDP ports of the node's VXLAN and Geneve links, and then zeros.
    pub overlay_ports: [u16; 6],
    /// Until this time, in [`ticks`], a pod's connection may be older than the exact table.
    pub adopts_until: u32,
    /// The set of the node's own addresses, each of which leads to [`Entry::YES`].
    pub own: AddressTrie,
    /// The node's own addresses, and all that allow rules name in `to`.
    pub known: AddressTrie,
    pub timeouts: Timeouts,
    /// The offset of the [`Limit`]s that outcomes refer to.
    pub limits: u32,
    /// Nonzero if the second stage of ingress has a limit.
    pub audits_limits: u16,
    /// Nonzero if ingress has a limit in any stage.
    pub has_limits: u16,
    /// eBPF has no instruction that finds a word's lowest set bit. See [`lowest_bit_hash`].
    pub lowest_bit: [u8; 64],
    pub ingress: Hook,
    pub egress: Hook,
    /// The other nodes' ingress rules, for the packets of pods that a CNI sends past nftables.
    pub to_nodes: Hook,
    /// A hash of the block, which tells it from other blocks.
    pub digest: u32,
}

/// A distinct number below 64 for each position of the lowest set bit, by a de Bruijn sequence.
pub const fn lowest_bit_hash(word: u64) -> usize {
    ((word & word.wrapping_neg()).wrapping_mul(0x03f7_9d71_b4cb_0a89) >> 58) as usize
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Hook {
    /// How many of the two stages are in use. What the first passes goes on to the second.
    pub stages: u32,
    pub malformed: PackedOutcome,
    pub first: Rules,
    pub second: Rules,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Rules {
    /// Tries from address to [`Class`].
    pub sources: AddressTrie,
    pub destinations: AddressTrie,
    /// What `destinations` gives for each of [`Header::primary_addresses`].
    pub primary_destinations: [Entry; 2],
    /// The offset of one [`PackedOutcome`] for each clause.
    pub outcomes: u32,
    /// The offset of a [`PortTries`] for each class of link.
    pub ports: u32,
}

/// For each protocol, a trie from port to [`Class`].
pub type PortTries = [Entry; 256];

/// A rate of new flows from each source, in nanoseconds for one flow and for a whole burst.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Limit {
    pub price: u64,
    pub period: u64,
    /// The outcome of a flow that is past the rate.
    pub excess: PackedOutcome,
    pub padding: u32,
}

/// The clauses that match an address or a port, as a bit for each in 64-bit words. The later words follow.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Class {
    /// A bit for each word that is not zero.
    pub summary: u64,
    /// In a class of ports, the outcome when no clause matches.
    pub fallback: PackedOutcome,
    /// In a class of ports, nonzero if any of its clauses looks at the destination.
    pub needs_destination: u32,
    /// The first word, which is all that most policies need.
    pub first_word: u64,
}

/// A verdict, the topics that its packets are sampled for, the slot of its counter, and its limit. Zeroed memory
/// reads as a drop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct PackedOutcome(u32);

impl PackedOutcome {
    const PASSES: u32 = 8;
    const IS_THINNED: u32 = 16;
    const SLOT_BITS: u32 = COUNTER_SLOTS.next_power_of_two().ilog2();

    pub const fn new(slot: u32, passes: bool) -> Self {
        Self(slot << 5 | if passes { Self::PASSES } else { 0 })
    }

    pub const fn sampled_for(self, topic: Topic) -> Self {
        Self(self.0 | 1 << topic as u32)
    }

    /// Marks an outcome whose samples nobody waits for. Under a flood, nearly all of its packets skip sampling.
    pub const fn thinned(self) -> Self {
        Self(self.0 | Self::IS_THINNED)
    }

    pub const fn is_thinned(self) -> bool {
        self.0 & Self::IS_THINNED != 0
    }

    pub const fn slot(self) -> u32 {
        (self.0 >> 5) & ((1 << Self::SLOT_BITS) - 1)
    }

    pub const fn limited_by(self, index: u32) -> Self {
        Self(self.0 | (index + 1) << (5 + Self::SLOT_BITS))
    }

    /// The index of the outcome's [`Limit`], if it has one.
    pub const fn limit(self) -> Option<u32> {
        (self.0 >> (5 + Self::SLOT_BITS)).checked_sub(1)
    }

    pub const fn passes(self) -> bool {
        self.0 & Self::PASSES != 0
    }

    /// Whether the packet passes and is not audited.
    pub const fn allows(self) -> bool {
        self.0 & (Self::PASSES | 1 << Topic::Audit as u32) == Self::PASSES
    }

    pub const fn is_sampled(self) -> bool {
        self.0 & (Self::PASSES - 1) != 0
    }

    pub const fn is_sampled_for(self, topic: Topic) -> bool {
        self.0 & 1 << topic as u32 != 0
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Link {
    /// The hardware address that the node's frames carry.
    pub mac: [u16; 3],
    pub flags: u16,
    /// The link header's length: 14, or 0 on a bare link. The verifier cannot know the value, so all offsets
    /// look alike to it.
    pub header_length: u32,
    /// The index of the link on which the IP stack meets these frames. For a bridge's port, that is the bridge.
    pub index: u32,
    /// Where that link's [`PortTries`] lie, from [`Rules::ports`]. Links that the same rules name share them.
    pub ports: u32,
    /// Zero, or the offset of an [`Entry`] for each VLAN id, which leads to the [`Link`] for the frames that have it.
    pub vlans: u32,
}

impl Link {
    /// Only frames with [`Link::mac`] are the node's; others may be a guest's.
    pub const HAS_MAC: u16 = 1;
    /// nftables filters this link's packets in full as well, and counts the allowed ones.
    pub const DROPS_ONLY: u16 = 2;
    /// The link's frames have no Ethernet header.
    pub const IS_BARE: u16 = 4;
    /// A VLAN, or a port or an internal link of Open vSwitch. A frame may have met our program on another link.
    pub const IS_STACKED: u16 = 8;
    /// All that passes here crosses nftables too, as no other tool's program or switch can take it away.
    pub const REACHES_NFTABLES: u16 = 16;
    /// The link is no uplink. It is not filtered, but a reply to what leaves by it may return by an uplink.
    pub const IS_OTHER_EXIT: u16 = 32;
    /// The rules differ among the link's VLANs. XDP cannot see a tag that the NIC has taken off, and leaves all to tc.
    pub const NEEDS_VLAN_ID: u16 = 64;
    /// A macvlan on the link has other rules. Only nftables knows which frames are that one's, and it is sure to see them.
    pub const HAS_OTHER_MACVLAN: u16 = 128;

    #[inline(always)]
    pub fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    /// Whether the link is an uplink or another exit. The tables do not know a pod's link.
    #[inline(always)]
    pub fn is_known(&self) -> bool {
        self.has(Self::HAS_MAC | Self::IS_BARE)
    }
}

/// A place in a trie: the offset of a record, or of a [`Node`] to search on in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Entry(pub u32);

impl Entry {
    /// The bit that marks an entry as the offset of a node.
    pub const NODE: u32 = 1;
    /// The bit that replaces [`Entry::NODE`] where the search goes on with an IPv6 address's low half.
    pub const LOW_HALF: u32 = 2;
    /// The two results of a trie that is only a set.
    pub const NO: Self = Self(0);
    pub const YES: Self = Self(4);
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct AddressTrie {
    pub ipv4: Entry,
    pub ipv6: Entry,
}

/// Splits the keys from `first` to `first + span` into buckets of `1 << shift`. An [`Entry`] for each
/// bucket follows. Skipping what lies outside keeps sparse and clustered keys equally shallow.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Node {
    pub first: u64,
    pub span: u64,
    pub shift: u32,
    pub outside: Entry,
}

impl Node {
    /// The fewest bits of the key that a node at `depth` settles. It bounds the search.
    pub const fn least_bits(depth: u32) -> u32 {
        if depth < 3 { 4 } else { 8 }
    }

    pub const fn greatest_depth(key_bits: u32) -> u32 {
        let (mut depth, mut settled) = (0, 0);
        while settled < key_bits {
            settled += Self::least_bits(depth);
            depth += 1;
        }
        depth
    }
}

/// How long an idle flow is remembered, in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Timeouts {
    pub tcp: u32,
    /// The timeout while a TCP connection opens or closes.
    pub tcp_transient: u32,
    pub udp: u32,
    pub sctp: u32,
    pub icmp: u32,
    pub other: u32,
}

/// An IP address in host byte order. An IPv4 address is all in `low`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Address {
    pub high: u64,
    pub low: u64,
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        let bits = match address {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        };
        Self { high: (bits >> 64) as u64, low: bits as u64 }
    }
}

/// Hashes two addresses and two words. The result's high bits are the best mixed.
#[inline(always)]
pub fn digest(seed: u64, one: Address, other: Address, rest: u64) -> u64 {
    let mix = |hash: u64, word: u64| (hash.rotate_left(32) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    // The mixing runs in two chains, which the processor works on at once.
    let start = mix(seed, 1);
    mix(mix(mix(mix(start, rest), one.high), one.low), mix(mix(!start, other.high), other.low))
}

/// A flow as it is on the uplink. An ICMP query has its identifier and its request's type and code as ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct FlowKey {
    pub local: Address,
    pub remote: Address,
    pub local_port: u16,
    pub remote_port: u16,
    pub protocol: u16,
    pub is_ipv6: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Flow {
    /// When the flow expires, in [`ticks`].
    pub expires: u32,
    pub phase: u32,
}

impl Flow {
    pub const OPENING: u32 = 0;
    pub const OPEN: u32 = 1;
    pub const CLOSING: u32 = 2;
    /// A flow of datagrams that a rule let in. The node has opened the flows in any other phase.
    pub const INBOUND: u32 = 3;
}

/// A tick is a little over a second, so a timeout counted in ticks is never too short.
pub const fn ticks(monotonic_nanoseconds: u64) -> u32 {
    (monotonic_nanoseconds >> 30) as u32
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Counter {
    pub packets: u64,
    pub bytes: u64,
}

impl core::ops::Add for Counter {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { packets: self.packets + other.packets, bytes: self.bytes + other.bytes }
    }
}

#[cfg(feature = "user")]
#[expect(unsafe_code, reason = "aya has its own marker trait for plain data")]
mod user {
    // SAFETY: bytemuck's derive has checked that the type has no padding and no invalid values.
    unsafe impl aya::Pod for super::FlowKey {}
    // SAFETY: as above.
    unsafe impl aya::Pod for super::Flow {}
    // SAFETY: as above.
    unsafe impl aya::Pod for super::Counter {}
    // SAFETY: as above.
    unsafe impl aya::Pod for crate::flow_filter::Epochs {}
}

/// What a packet is sampled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    /// A match of a rule that has `log`.
    Log,
    Audit,
    /// A dropped packet.
    Drop,
}
