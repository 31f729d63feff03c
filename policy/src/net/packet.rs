//! A packet's direction, the hooks that it crosses, and what the agent keeps of a packet that the kernel has sampled.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::link::LinkName;
use super::port::ProtoPort;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SampledPacket {
    pub direction: Direction,
    pub source: IpAddr,
    pub destination: IpAddr,
    /// The source port, or 0 for a protocol without ports.
    pub source_port: u16,
    #[serde(rename = "service")]
    pub proto_port: ProtoPort,
    pub part: Part,
    /// The hook at which the packet was sampled, unless that is one of [`Hook::USUAL`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hook: Option<Hook>,
    /// The link that the packet arrived on or left by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub link: Option<LinkName>,
}

/// A place where a node filters packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Hook {
    Ingress,
    /// A packet has passed ingress, and one of the node's own sockets is about to get it.
    Sockets,
    Egress,
    /// NAT has led a packet from a published port to one of the node's protected ports.
    Translated,
    /// One of the node's pods has sent a packet under a source that is not routed to it.
    Spoofed,
    /// One of the node's pods has sent a packet to the node. Within its scope, this hook replaces ingress.
    PodToOwnNode,
    /// One of the node's pods has sent a packet to a Service's address, and NAT has led it to some node. It is
    /// filtered by where it was first sent, and if no rule matches that, by where it now goes.
    PodToService,
    /// One of the node's pods has sent a packet to another node, and source NAT is yet to come.
    PodToOtherNode,
    /// One of the node's own processes has sent a packet to a port that another node opens for masqueraded pods.
    HostToOtherNode,
}

impl Hook {
    /// The hooks that say what a policy means, in the order that a packet meets them. The others only make
    /// that hold where NAT hides the true sender or destination.
    pub const USUAL: [Self; 3] = [Self::Ingress, Self::Sockets, Self::Egress];

    /// The direction of the rules that the hook applies.
    pub fn direction(self) -> Direction {
        if self == Self::Egress { Direction::Egress } else { Direction::Ingress }
    }

    /// Whether `interfaces` is about the link that a packet leaves by.
    pub fn is_on_the_way_out(self) -> bool {
        self == Self::Egress || self.is_for_other_nodes()
    }

    pub fn is_for_other_nodes(self) -> bool {
        matches!(self, Self::PodToOtherNode | Self::HostToOtherNode)
    }
}

/// The part that a packet plays in its flow, as far as its headers tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    /// A bare SYN, or an ICMP query.
    Request,
    /// Any other TCP segment but a reset, a datagram, or ICMP that is none of the others.
    Either,
    /// A TCP reset, or an ICMP answer or error.
    Response,
    Malformed,
}

impl SampledPacket {
    /// The address of the end that is not the node's.
    pub fn peer(&self) -> IpAddr {
        self.direction.peer_and_own(self.source, self.destination).0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        }
    }

    /// Orders a source and a destination as the peer's end and then the node's own.
    pub fn peer_and_own<T>(self, from: T, to: T) -> (T, T) {
        match self {
            Self::Ingress => (from, to),
            Self::Egress => (to, from),
        }
    }

    /// The key of a rule that names the peer.
    pub fn peer_key(self) -> &'static str {
        self.peer_and_own("from", "to").0
    }
}
