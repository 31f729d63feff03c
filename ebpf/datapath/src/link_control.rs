//! The packets that keep a link working, which pass under any policy.

use core::ops::RangeInclusive;

use crate::layout::Address;
use crate::packet::{ICMPV6, IGMP, Packet, UDP};

/// Router and neighbour solicitation, and neighbour advertisement.
pub const DISCOVERY_TYPES: [u8; 3] = [133, 135, 136];
/// Router advertisement and redirect, which only a link-local address may send.
pub const ROUTER_TYPES: [u8; 2] = [134, 137];
pub const MLD_TYPES: [u8; 4] = [130, 131, 132, 143];
pub const DHCP_SERVER: u16 = 67;
pub const DHCP_CLIENT: u16 = 68;
pub const DHCPV6_SERVER: u16 = 547;
pub const DHCPV6_CLIENT: u16 = 546;

const IPV4_MULTICAST: RangeInclusive<u64> = 0xe000_0000..=0xefff_ffff;

/// The hop limits prove that no router has forwarded the packet. DHCP is passed by its ports
/// alone, because an offer goes to an address that the node does not have yet; nftables, which
/// comes next, keeps it from going anywhere but to the node's own client.
#[inline(always)]
pub fn is_link_control(packet: &Packet) -> bool {
    match (packet.protocol, packet.is_ipv6) {
        (UDP, false) => packet.destination_port == DHCP_CLIENT && packet.source_port == DHCP_SERVER,
        (UDP, true) => packet.destination_port == DHCPV6_CLIENT && is_link_local(packet.destination),
        _ => is_discovery(packet),
    }
}

/// The counterpart of [`is_link_control`] for a packet that leaves.
#[inline(always)]
pub fn is_sent_link_control(packet: &Packet, is_own: impl FnOnce() -> bool) -> bool {
    let ports = (packet.source_port, packet.destination_port);
    match (packet.protocol, packet.is_ipv6) {
        (UDP, false) => ports == (DHCP_CLIENT, DHCP_SERVER) && (packet.source.low == 0 || is_own()),
        (UDP, true) => ports == (DHCPV6_CLIENT, DHCPV6_SERVER) && (is_link_local(packet.source) || is_own()),
        _ => is_discovery(packet),
    }
}

#[inline(always)]
fn is_link_local(address: Address) -> bool {
    address.high >> 54 == 0xfe80 >> 6
}

#[inline(always)]
fn is_discovery(packet: &Packet) -> bool {
    let is_among = |types: &[u8]| types.iter().any(|&known| known == packet.icmp_type());
    match (packet.protocol, packet.is_ipv6) {
        (IGMP, false) => packet.hop_limit == 1 && IPV4_MULTICAST.contains(&packet.destination.low),
        (ICMPV6, true) if packet.hop_limit == 255 => {
            is_among(&DISCOVERY_TYPES) || is_among(&ROUTER_TYPES) && is_link_local(packet.source)
        }
        (ICMPV6, true) if packet.hop_limit == 1 => {
            is_among(&MLD_TYPES)
                && (is_link_local(packet.source) || packet.source.high | packet.source.low == 0)
        }
        _ => false,
    }
}
