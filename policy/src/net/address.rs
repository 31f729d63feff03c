//! IPv4 and IPv6 as one ordered space, IPv4 first. An IPv4-mapped address stays in the IPv6 half.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::range::{Key, Range};

pub const ALL_IPV4: Range<IpAddr> =
    Range { first: IpAddr::V4(Ipv4Addr::UNSPECIFIED), last: IpAddr::V4(Ipv4Addr::BROADCAST) };
pub const ALL_IPV6: Range<IpAddr> =
    Range { first: IpAddr::V6(Ipv6Addr::UNSPECIFIED), last: IpAddr::V6(Ipv6Addr::from_bits(u128::MAX)) };

impl Key for IpAddr {
    const MIN: Self = ALL_IPV4.first;
    const MAX: Self = ALL_IPV6.last;

    fn next(self) -> Option<Self> {
        match self {
            Self::V4(Ipv4Addr::BROADCAST) => Some(ALL_IPV6.first),
            Self::V4(address) => Some(Ipv4Addr::from_bits(address.to_bits() + 1).into()),
            Self::V6(address) => address.to_bits().checked_add(1).map(|bits| Ipv6Addr::from(bits).into()),
        }
    }

    fn previous(self) -> Option<Self> {
        match self {
            Self::V6(Ipv6Addr::UNSPECIFIED) => Some(ALL_IPV4.last),
            Self::V6(address) => Some(Ipv6Addr::from_bits(address.to_bits() - 1).into()),
            Self::V4(address) => address.to_bits().checked_sub(1).map(|bits| Ipv4Addr::from(bits).into()),
        }
    }

    fn rank(self) -> impl Ord {
        match self {
            Self::V4(address) => (false, address.to_bits().into()),
            Self::V6(address) => (true, address.to_bits()),
        }
    }
}

impl From<IpNet> for Range<IpAddr> {
    fn from(prefix: IpNet) -> Self {
        Self { first: prefix.network(), last: prefix.broadcast() }
    }
}

/// Multicast, the broadcast address and IPv6's link-local addresses. No node routes these on.
pub fn for_the_whole_link() -> impl Iterator<Item = Range<IpAddr>> {
    let prefixes = ["224.0.0.0/4", "255.255.255.255", "fe80::/10", "ff00::/8"];
    prefixes.into_iter().filter_map(parse_prefix).map(Range::from)
}

/// The ranges that are not routed on the internet, from which nearly every cluster takes its pods' addresses.
pub fn private_ranges() -> impl Iterator<Item = Range<IpAddr>> {
    let ipv4 = ["10.0.0.0/8", "100.64.0.0/10", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16"];
    let others = ["198.18.0.0/15", "240.0.0.0/4", "fc00::/7", "fe80::/10"];
    ipv4.into_iter().chain(others).filter_map(parse_prefix).map(Range::from)
}

/// Reads an address or a CIDR. The address goes through `std`, which refuses the ambiguous
/// leading zeros that `ipnet` would take.
pub fn parse_prefix(text: &str) -> Option<IpNet> {
    match text.split_once('/') {
        Some((address, length)) => IpNet::new(address.parse().ok()?, length.parse().ok()?).ok(),
        None => text.parse::<IpAddr>().ok().map(IpNet::from),
    }
}

/// Reads two addresses with a dash between them. They must be of one family, and in order.
pub fn parse_range(text: &str) -> Result<Range<IpAddr>, String> {
    let (first, last) = text.split_once('-').unwrap_or_default();
    match (first.trim().parse::<IpAddr>(), last.trim().parse::<IpAddr>()) {
        (Ok(first), Ok(last)) if first.is_ipv4() != last.is_ipv4() => {
            Err(format!("{text:?} runs from one family into the other; write a range for each"))
        }
        (Ok(first), Ok(last)) if first > last => {
            Err(format!("{text:?} runs backwards; write {last}-{first}"))
        }
        (Ok(first), Ok(last)) => Ok(Range { first, last }),
        _ => Err(format!("{text:?} is not a range; write both ends in full, like 10.0.0.5-10.0.0.9")),
    }
}

/// Whether the author meant an address, however badly, and not a name.
pub fn looks_like_address(text: &str) -> bool {
    let dotted_numbers = text.contains('.') && text.chars().all(|c| c.is_ascii_digit() || ".-* ".contains(c));
    dotted_numbers || text.contains([':', '/'])
}
