//! What eBPF tells nftables of its part of the work.

/// Where eBPF filters and counts before nftables does.
#[derive(Default)]
pub struct Coverage {
    /// The interfaces on which eBPF tags what it lets in.
    pub links: Vec<u32>,
    /// Those of them on which another tool's program may translate a reply that eBPF's exact table has let in. Each
    /// has the hardware address that its frames are sent to.
    pub translated_links: Vec<(u32, Option<[u8; 6]>)>,
    /// The interfaces on which eBPF counts what leaves, as some of that may skip nftables.
    pub exits: Vec<u32>,
}
