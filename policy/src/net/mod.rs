//! Addresses, protocols and ports, and sets of them.

mod address;
mod link;
mod packet;
mod partition;
mod port;
pub mod protocol;
mod range;
mod rate;
mod well_known;

pub use self::address::{
    ALL_IPV4, ALL_IPV6, for_the_whole_link, looks_like_address, parse_prefix, parse_range, private_ranges,
};
pub use self::link::{LinkGlobs, LinkName, MAX_LINK_NAME, NamePattern};
pub use self::packet::{Direction, Hook, Part, SampledPacket};
pub use self::partition::{IndexSet, Partition};
pub use self::port::{
    ProtoPort, covers_all_ports, covers_all_tcp_or_udp, parse_ports, pings, port_words, width,
};
pub use self::protocol::{ICMP, ICMPV6, TCP, WITH_PORTS, WITH_TYPES};
pub use self::range::{Key, Range, RangeSet};
pub use self::rate::{PERIODS, Rate};
pub use self::well_known::{
    API_PORT, Audience, ETCD_CLIENT_PORT, ETCD_PEER_PORT, FIRST_EPHEMERAL_PORT, HTTP_PORT, HTTPS_PORT,
    KUBELET_PORT, SSH_PORT, WellKnownPort, cluster_ports, overlay_ports, protected_ports, sensitive_ports,
    usual_listener,
};
