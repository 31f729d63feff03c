//! Addresses, protocols and ports, and sets of them.

mod address;
mod packet;
mod partition;
mod port;
pub mod protocol;
mod range;

pub use self::address::{ALL_IPV4, ALL_IPV6, for_the_whole_link, looks_like_address, parse_prefix};
pub use self::packet::{Direction, Part, SampledPacket};
pub use self::partition::{IndexSet, Partition};
pub use self::port::{
    ProtoPort, cluster_ports, covers_all_ports, covers_all_tcp_or_udp, parse_ports, port_words, width,
};
pub use self::protocol::{ICMP, ICMPV6, TCP, UDP, WITH_PORTS, WITH_TYPES};
pub use self::range::{Key, Range, RangeSet};
