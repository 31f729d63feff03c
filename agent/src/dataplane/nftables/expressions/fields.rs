//! What a rule can load from a packet, and the values that it may find.

use std::net::IpAddr;

use rolewall_policy::net::{ALL_IPV4, ALL_IPV6, Range};

/// Something that a rule can load.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Field {
    pub source: Source,
    pub length: u32,
    /// `nft`'s number for the data type. The kernel only stores it.
    pub data_type: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// A number that is the same for every packet, for a key that several rules share a set by.
    Constant(u32),
    Meta(u32),
    Conntrack(u32),
    /// A part of the first packet of the flow, as it was before NAT.
    ConntrackOriginal(u32),
    /// A property of the packet's route. A rule that loads one fails on a packet that has no route yet.
    Route(u32),
    /// A property of the socket that would get the packet. A rule that loads one fails if there is none.
    Socket(u32),
    Payload {
        header: u32,
        offset: u32,
    },
    /// The type that the routing tables give an address. `flags` select it, as in `fib daddr . iif type`.
    AddressType {
        flags: u32,
    },
    /// The link that the routing tables give an address, or 0 if it is local or has no route.
    RouteLink {
        flags: u32,
    },
}

mod data_type {
    pub const INTEGER: u32 = 4;
    pub const IPV4: u32 = 7;
    pub const IPV6: u32 = 8;
    pub const MAC: u32 = 9;
    pub const PROTOCOL: u32 = 12;
    pub const PORT: u32 = 13;
    pub const ICMP_TYPE: u32 = 14;
    pub const LINK_INDEX: u32 = 20;
    pub const MARK: u32 = 19;
    pub const PRIORITY: u32 = 23;
    pub const ICMPV6_TYPE: u32 = 29;
    pub const LINK_NAME: u32 = 41;
}

const fn meta(key: i32, length: u32, data_type: u32) -> Field {
    Field { source: Source::Meta(key as u32), length, data_type }
}

const fn conntrack(key: i32, length: u32) -> Field {
    Field { source: Source::Conntrack(key as u32), length, data_type: data_type::INTEGER }
}

const fn original(key: u32, length: u32, data_type: u32) -> Field {
    Field { source: Source::ConntrackOriginal(key), length, data_type }
}

const fn payload(header: i32, offset: u32, length: u32, data_type: u32) -> Field {
    Field { source: Source::Payload { header: header as u32, offset }, length, data_type }
}

const fn network(offset: u32, length: u32, data_type: u32) -> Field {
    payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, length, data_type)
}

/// Bytes at an offset from the transport header. A rule that loads past the packet's end fails.
pub const fn transport(offset: u32, length: u32) -> Field {
    payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, offset, length, data_type::INTEGER)
}

pub const fn constant(value: u32) -> Field {
    Field { source: Source::Constant(value), length: 4, data_type: data_type::MARK }
}

const fn address_type(flags: u32) -> Field {
    Field { source: Source::AddressType { flags }, length: 4, data_type: data_type::INTEGER }
}

const NFTA_FIB_F_SADDR: u32 = 1;
const NFTA_FIB_F_DADDR: u32 = 2;
const NFTA_FIB_F_IIF: u32 = 8;
const NFT_CT_DST_IP: u32 = 20;
const NFT_CT_DST_IP6: u32 = 22;
const NFT_RT_XFRM: u32 = 4;
const NFT_SOCKET_WILDCARD: u32 = 2;
const NFT_META_SECPATH: i32 = 25;
const NFT_META_IIFKIND: i32 = 26;
const NFT_META_OIFKIND: i32 = 27;
const NFT_META_SDIF: i32 = 33;

pub const IN_LINK: Field = meta(libc::NFT_META_IIF, 4, data_type::LINK_INDEX);
pub const IN_LINK_NAME: Field = meta(libc::NFT_META_IIFNAME, 16, data_type::LINK_NAME);
pub const IN_LINK_TYPE: Field = meta(libc::NFT_META_IIFTYPE, 2, data_type::INTEGER);
/// `meta iifkind`. A rule that loads it fails on a physical link, which has no kind.
pub const IN_LINK_KIND: Field = meta(NFT_META_IIFKIND, 16, data_type::LINK_NAME);
/// `meta sdif`: the link by which a packet has come into a VRF, or 0.
pub const IN_VRF_PORT: Field = meta(NFT_META_SDIF, 4, data_type::LINK_INDEX);
pub const OUT_LINK: Field = meta(libc::NFT_META_OIF, 4, data_type::LINK_INDEX);
pub const OUT_LINK_NAME: Field = meta(libc::NFT_META_OIFNAME, 16, data_type::LINK_NAME);
pub const OUT_LINK_KIND: Field = meta(NFT_META_OIFKIND, 16, data_type::LINK_NAME);
pub const MARK: Field = meta(libc::NFT_META_MARK, 4, data_type::INTEGER);
pub const PRIORITY: Field = meta(libc::NFT_META_PRIORITY, 4, data_type::PRIORITY);
pub const PACKET_TYPE: Field = meta(libc::NFT_META_PKTTYPE, 1, data_type::INTEGER);
/// `rt ipsec`, which is 1 if the packet's route would encrypt it.
pub const ROUTE_ENCRYPTS: Field =
    Field { source: Source::Route(NFT_RT_XFRM), length: 1, data_type: data_type::INTEGER };
/// `socket wildcard`, which is 0 for a connection's socket.
pub const SOCKET_IS_WILDCARD: Field = Field { source: Source::Socket(NFT_SOCKET_WILDCARD), ..ROUTE_ENCRYPTS };
/// `meta ipsec`, which is 1 for a packet that IPsec has decrypted.
pub const WAS_DECRYPTED: Field = meta(NFT_META_SECPATH, 1, data_type::INTEGER);
pub const FAMILY: Field = meta(libc::NFT_META_NFPROTO, 1, data_type::INTEGER);
pub const PROTOCOL: Field = meta(libc::NFT_META_L4PROTO, 1, data_type::PROTOCOL);
pub const DESTINATION_MAC: Field = payload(libc::NFT_PAYLOAD_LL_HEADER, 0, 6, data_type::MAC);
pub const SOURCE_TYPE: Field = address_type(NFTA_FIB_F_SADDR);
pub const DESTINATION_TYPE: Field = address_type(NFTA_FIB_F_DADDR);
/// `fib daddr . iif type`, which is [`LOCAL`] only for an address of the link that the packet came by.
pub const DESTINATION_TYPE_ON_LINK: Field = address_type(NFTA_FIB_F_DADDR | NFTA_FIB_F_IIF);
/// `fib saddr oif`.
pub const LINK_TO_SOURCE: Field = Field { source: Source::RouteLink { flags: NFTA_FIB_F_SADDR }, ..IN_LINK };
/// `fib saddr . iif oif`, which is 0 unless the source is routed to the link that the packet came by.
pub const SAME_LINK_TO_SOURCE: Field =
    Field { source: Source::RouteLink { flags: NFTA_FIB_F_SADDR | NFTA_FIB_F_IIF }, ..IN_LINK };
pub const ORIGINAL_PORT: Field = original(libc::NFT_CT_PROTO_DST as u32, 2, data_type::PORT);
pub const SOURCE_PORT: Field = Field { data_type: data_type::PORT, ..transport(0, 2) };
pub const DESTINATION_PORT: Field = Field { data_type: data_type::PORT, ..transport(2, 2) };
pub const ICMP_TYPE_AND_CODE: Field = SOURCE_PORT;
pub const TCP_FLAGS_WORD: Field = transport(12, 4);
pub const CT_STATE: Field = conntrack(libc::NFT_CT_STATE, 4);
/// A rule that loads `ct status` or `ct direction` fails on a packet that conntrack has no entry for.
pub const CT_STATUS: Field = conntrack(libc::NFT_CT_STATUS, 4);
pub const CT_DIRECTION: Field = conntrack(libc::NFT_CT_DIRECTION, 1);

/// The input link's index for a packet that the node itself sends.
pub const NO_LINK: u32 = 0;
pub const LOCAL: [u8; 4] = (libc::RTN_LOCAL as u32).to_ne_bytes();
pub const UNICAST: [u8; 4] = (libc::RTN_UNICAST as u32).to_ne_bytes();
pub const BROADCAST: [u8; 4] = (libc::RTN_BROADCAST as u32).to_ne_bytes();
/// The type of a packet that is for this host alone.
pub const HOST: [u8; 1] = [libc::PACKET_HOST];
pub const ORIGINAL: [u8; 1] = [0];
pub const REPLY: [u8; 1] = [1];
pub const STATE_ESTABLISHED: [u8; 4] = 2u32.to_ne_bytes();
pub const STATE_RELATED: [u8; 4] = 4u32.to_ne_bytes();
pub const STATE_NEW: [u8; 4] = 8u32.to_ne_bytes();
pub const STATE_NEW_OR_UNTRACKED: [u8; 4] = (8u32 | 64).to_ne_bytes();
pub const STATE_INVALID_OR_UNTRACKED: [u8; 4] = (1u32 | 64).to_ne_bytes();
pub const STATE_UNTRACKED: [u8; 4] = 64u32.to_ne_bytes();
pub const STATUS_EXPECTED: [u8; 4] = 1u32.to_ne_bytes();
pub const STATUS_HELPER_OR_EXPECTED: [u8; 4] = (1u32 << 13 | 1).to_ne_bytes();
pub const STATUS_ASSURED: [u8; 4] = 4u32.to_ne_bytes();
pub const STATUS_CONFIRMED: [u8; 4] = 8u32.to_ne_bytes();
pub const STATUS_SNAT: [u8; 4] = 16u32.to_ne_bytes();
pub const STATUS_DNAT: [u8; 4] = 32u32.to_ne_bytes();

/// The fields and numbers that differ between IPv4 and IPv6.
pub struct Family {
    pub version: u8,
    pub number: u8,
    pub addresses: Range<IpAddr>,
    pub source: Field,
    /// The last two bytes of the source.
    pub end_of_source: Field,
    pub destination: Field,
    pub original_destination: Field,
    pub hop_limit: Field,
    pub icmp: u8,
    pub icmp_type: Field,
}

pub const IPV4: Family = Family {
    version: 4,
    number: libc::NFPROTO_IPV4 as u8,
    addresses: ALL_IPV4,
    source: network(12, 4, data_type::IPV4),
    end_of_source: network(14, 2, data_type::PORT),
    destination: network(16, 4, data_type::IPV4),
    original_destination: original(NFT_CT_DST_IP, 4, data_type::IPV4),
    hop_limit: network(8, 1, data_type::INTEGER),
    icmp: libc::IPPROTO_ICMP as u8,
    icmp_type: Field { data_type: data_type::ICMP_TYPE, ..transport(0, 1) },
};
pub const IPV6: Family = Family {
    version: 6,
    number: libc::NFPROTO_IPV6 as u8,
    addresses: ALL_IPV6,
    source: network(8, 16, data_type::IPV6),
    end_of_source: network(22, 2, data_type::PORT),
    destination: network(24, 16, data_type::IPV6),
    original_destination: original(NFT_CT_DST_IP6, 16, data_type::IPV6),
    hop_limit: network(7, 1, data_type::INTEGER),
    icmp: libc::IPPROTO_ICMPV6 as u8,
    icmp_type: Field { data_type: data_type::ICMPV6_TYPE, ..transport(0, 1) },
};
pub const FAMILIES: [&Family; 2] = [&IPV4, &IPV6];

pub fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// Pads a link's name or kind with zeros, as the kernel holds it.
pub fn padded(name: &str) -> Vec<u8> {
    let mut bytes = name.as_bytes().to_vec();
    bytes.resize(libc::IFNAMSIZ, 0);
    bytes
}
