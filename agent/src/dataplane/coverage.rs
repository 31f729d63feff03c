//! What eBPF tells nftables of its part of the work.

/// Where eBPF filters and counts before nftables does.
#[derive(Default)]
pub struct Coverage {
    /// An interface's index, and the hardware address that the frames are sent to.
    pub links: Vec<(u32, Option<[u8; 6]>)>,
    pub beside_ingress_program: bool,
    /// The interfaces on which eBPF counts what leaves, as some of that may skip nftables.
    pub exits: Vec<u32>,
}
