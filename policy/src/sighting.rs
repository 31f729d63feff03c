//! One packet that the kernel has told the agent of.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::series::Direction;
use crate::service::Service;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sighting {
    pub direction: Direction,
    pub source: IpAddr,
    pub destination: IpAddr,
    /// 0 for a protocol without ports.
    pub source_port: u16,
    pub service: Service,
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

impl Sighting {
    /// The end that is not the node's.
    pub fn peer(&self) -> IpAddr {
        self.direction.peer_and_own(self.source, self.destination).0
    }
}
