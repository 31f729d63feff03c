//! The packet that `explain` is asked about.

use std::net::IpAddr;

use rolewall_policy::net::{Direction, LinkName, ProtoPort};

/// A packet that is no reply. An unknown address is the node's own.
#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub direction: Direction,
    pub from: Option<IpAddr>,
    pub to: Option<IpAddr>,
    pub proto_port: ProtoPort,
    /// The link that the packet arrives on or leaves by. `None` is one that no rule names.
    pub link: Option<LinkName>,
    /// Whether the packet arrives for one of the node's own sockets.
    pub is_for_the_node: bool,
}
