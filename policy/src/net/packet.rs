//! A packet's direction, and what the agent keeps of a packet that the kernel has sampled.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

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
