//! What eBPF tells nftables of its part of the work.

/// What eBPF has filtered and counted before nftables sees it.
#[derive(Default)]
pub struct Coverage {
    /// An interface's index, and the hardware address that the frames are sent to.
    pub links: Vec<(u32, Option<[u8; 6]>)>,
    pub beside_ingress_program: bool,
    pub beside_egress_program: bool,
    /// The interfaces on which eBPF filters and counts what leaves.
    pub exits: Vec<u32>,
    /// The interfaces on which eBPF may leave packets of unknown addresses to nftables.
    pub deferring: Vec<u32>,
}
