//! IP protocol numbers.

pub const ICMP: u8 = 1;
pub const IPIP: u8 = 4;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;
pub const SCTP: u8 = 132;

pub const WITH_PORTS: [u8; 3] = [TCP, UDP, SCTP];
pub const WITH_TYPES: [u8; 2] = [ICMP, ICMPV6];
