//! nftables as plain data, with builders that read like `nft`'s own language.
//!
//! Rules keep to forms that `nft` itself would write, so that it can always list our table.
//!
//! The kernel tests an aligned word of the packet in line, by a mask and `==`. Every other expression
//! costs it a call, so rules that most packets meet have few of those, and have them last.

use std::net::IpAddr;
use std::rc::Rc;

use rolewall_datapath::layout::FIRST_TRANSLATED_PORT;
use rolewall_policy::{ALL_IPV4, ALL_IPV6, Span};
use smallvec::SmallVec;

pub type Name = Rc<str>;
/// An address fits in it without an allocation.
pub type Key = SmallVec<[u8; 16]>;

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
    Meta(u32),
    Conntrack(u32),
    Payload {
        header: u32,
        offset: u32,
    },
    /// What the routing tables take the source or the destination for.
    AddressType {
        of_source: bool,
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
    pub const ICMPV6_TYPE: u32 = 29;
    pub const LINK_NAME: u32 = 41;
}

const fn meta(key: i32, length: u32, data_type: u32) -> Field {
    Field { source: Source::Meta(key as u32), length, data_type }
}

const fn conntrack(key: i32, length: u32) -> Field {
    Field { source: Source::Conntrack(key as u32), length, data_type: data_type::INTEGER }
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

const NFT_META_SECPATH: i32 = 25;
const NFT_META_IIFKIND: i32 = 26;
const NFT_META_OIFKIND: i32 = 27;

pub const IN_LINK: Field = meta(libc::NFT_META_IIF, 4, data_type::LINK_INDEX);
pub const IN_LINK_NAME: Field = meta(libc::NFT_META_IIFNAME, 16, data_type::LINK_NAME);
pub const IN_LINK_TYPE: Field = meta(libc::NFT_META_IIFTYPE, 2, data_type::INTEGER);
/// A rule that loads it fails on a link that has no kind, which is a physical one.
pub const IN_LINK_KIND: Field = meta(NFT_META_IIFKIND, 16, data_type::LINK_NAME);
pub const OUT_LINK: Field = meta(libc::NFT_META_OIF, 4, data_type::LINK_INDEX);
pub const OUT_LINK_NAME: Field = meta(libc::NFT_META_OIFNAME, 16, data_type::LINK_NAME);
pub const OUT_LINK_KIND: Field = meta(NFT_META_OIFKIND, 16, data_type::LINK_NAME);
pub const MARK: Field = meta(libc::NFT_META_MARK, 4, data_type::INTEGER);
pub const WAS_DECRYPTED: Field = meta(NFT_META_SECPATH, 1, data_type::INTEGER);
pub const FAMILY: Field = meta(libc::NFT_META_NFPROTO, 1, data_type::INTEGER);
pub const PROTOCOL: Field = meta(libc::NFT_META_L4PROTO, 1, data_type::PROTOCOL);
pub const DESTINATION_MAC: Field = payload(libc::NFT_PAYLOAD_LL_HEADER, 0, 6, data_type::MAC);
pub const DESTINATION_TYPE: Field =
    Field { source: Source::AddressType { of_source: false }, ..conntrack(0, 4) };
pub const SOURCE_TYPE: Field = Field { source: Source::AddressType { of_source: true }, ..conntrack(0, 4) };
pub const SOURCE_PORT: Field = Field { data_type: data_type::PORT, ..transport(0, 2) };
pub const DESTINATION_PORT: Field = Field { data_type: data_type::PORT, ..transport(2, 2) };
const PORTS_WORD: Field = transport(0, 4);
const TCP_FLAGS_WORD: Field = transport(12, 4);
pub const CT_STATE: Field = conntrack(libc::NFT_CT_STATE, 4);
/// A rule that loads either of these fails on a packet that conntrack has no entry for.
pub const CT_STATUS: Field = conntrack(libc::NFT_CT_STATUS, 4);
pub const CT_DIRECTION: Field = conntrack(libc::NFT_CT_DIRECTION, 1);

/// Where the node's own packets come in by.
pub const NO_LINK: u32 = 0;
pub const LOOPBACK: u32 = 1;
pub const LOCAL: [u8; 4] = (libc::RTN_LOCAL as u32).to_ne_bytes();
pub const UNICAST: [u8; 4] = (libc::RTN_UNICAST as u32).to_ne_bytes();
pub const BROADCAST: [u8; 4] = (libc::RTN_BROADCAST as u32).to_ne_bytes();
pub const ORIGINAL: [u8; 1] = [0];
pub const REPLY: [u8; 1] = [1];
pub const STATE_RELATED: [u8; 4] = 4u32.to_ne_bytes();
pub const STATE_NEW: [u8; 4] = 8u32.to_ne_bytes();
pub const STATE_UNTRACKED: [u8; 4] = 64u32.to_ne_bytes();
pub const STATUS_CONFIRMED: [u8; 4] = 8u32.to_ne_bytes();
pub const STATUS_SNAT: [u8; 4] = 16u32.to_ne_bytes();
pub const STATUS_DNAT: [u8; 4] = 32u32.to_ne_bytes();

/// What differs between IPv4 and IPv6.
pub struct Family {
    pub version: u8,
    number: u8,
    pub addresses: Span<IpAddr>,
    pub source: Field,
    pub destination: Field,
    pub hop_limit: Field,
    pub icmp: u8,
    pub icmp_type: Field,
}

pub const IPV4: Family = Family {
    version: 4,
    number: libc::NFPROTO_IPV4 as u8,
    addresses: ALL_IPV4,
    source: network(12, 4, data_type::IPV4),
    destination: network(16, 4, data_type::IPV4),
    hop_limit: network(8, 1, data_type::INTEGER),
    icmp: libc::IPPROTO_ICMP as u8,
    icmp_type: Field { data_type: data_type::ICMP_TYPE, ..transport(0, 1) },
};
pub const IPV6: Family = Family {
    version: 6,
    number: libc::NFPROTO_IPV6 as u8,
    addresses: ALL_IPV6,
    source: network(8, 16, data_type::IPV6),
    destination: network(24, 16, data_type::IPV6),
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

/// A set's key. Where it has several parts, each fills whole registers.
pub fn key(parts: &[&[u8]]) -> Key {
    let mut key = Key::new();
    for part in parts {
        key.extend_from_slice(part);
        if parts.len() > 1 {
            key.resize(key.len().next_multiple_of(4), 0);
        }
    }
    key
}

/// A link's name or kind, as the kernel holds it.
pub fn padded(name: &str) -> Vec<u8> {
    let mut bytes = name.as_bytes().to_vec();
    bytes.resize(libc::IFNAMSIZ, 0);
    bytes
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Verdict {
    Accept,
    Drop,
    Return,
    Jump(Name),
    Goto(Name),
}

/// Every expression but `Load` works on what starts at the first register.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expr {
    Load { field: Field, register: u32 },
    Compare { operator: i32, value: Vec<u8> },
    Mask(Vec<u8>),
    Lookup { set: Name, inverted: bool },
    Update { set: Name, seconds: u32 },
    Delete(Name),
    Count(Name),
    CountByMap(Name),
    Limit { per_second: u64, burst: u32 },
    Log { group: u16, prefix: &'static str },
    Verdict(Verdict),
    VerdictByMap(Name),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Rule(pub Vec<Expr>);

pub fn rule() -> Rule {
    Rule::default()
}

#[expect(clippy::wrong_self_convention, reason = "each `is_` adds a test, and reads as one")]
impl Rule {
    fn with(mut self, expr: Expr) -> Self {
        self.0.push(expr);
        self
    }

    fn load(mut self, fields: &[Field]) -> Self {
        let mut register = 0;
        for &field in fields {
            self.0.push(Expr::Load { field, register });
            register += field.length.div_ceil(4);
        }
        self
    }

    fn compare(self, operator: i32, value: impl AsRef<[u8]>) -> Self {
        self.with(Expr::Compare { operator, value: value.as_ref().into() })
    }

    pub fn and(mut self, other: &Self) -> Self {
        self.0.extend_from_slice(&other.0);
        self
    }

    pub fn family(self, family: &Family) -> Self {
        self.is(FAMILY, [family.number])
    }

    pub fn protocol(self, protocol: u8) -> Self {
        self.is(PROTOCOL, [protocol])
    }

    /// It does not test that the packet is TCP.
    pub fn flags(self, mask: u8, value: u8) -> Self {
        self.masked(TCP_FLAGS_WORD, [0, mask, 0, 0], [0, value, 0, 0])
    }

    pub fn flags_not(self, mask: u8, value: u8) -> Self {
        self.masked_not(TCP_FLAGS_WORD, [0, mask, 0, 0], [0, value, 0, 0])
    }

    /// The destination port is below [`FIRST_TRANSLATED_PORT`].
    pub fn to_low_port(self) -> Self {
        const { assert!(FIRST_TRANSLATED_PORT == 0x8000) };
        self.masked(PORTS_WORD, [0, 0, 0x80, 0], [0; 4])
    }

    pub fn ethernet(self) -> Self {
        self.is(IN_LINK_TYPE, libc::ARPHRD_ETHER.to_ne_bytes())
    }

    /// A value shorter than the field is a prefix.
    pub fn is(self, field: Field, value: impl AsRef<[u8]>) -> Self {
        self.load(&[field]).compare(libc::NFT_CMP_EQ, value)
    }

    pub fn is_not(self, field: Field, value: impl AsRef<[u8]>) -> Self {
        self.load(&[field]).compare(libc::NFT_CMP_NEQ, value)
    }

    pub fn below(self, field: Field, value: impl AsRef<[u8]>) -> Self {
        self.load(&[field]).compare(libc::NFT_CMP_LT, value)
    }

    pub fn at_least(self, field: Field, value: impl AsRef<[u8]>) -> Self {
        self.load(&[field]).compare(libc::NFT_CMP_GTE, value)
    }

    pub fn between(self, field: Field, first: impl AsRef<[u8]>, last: impl AsRef<[u8]>) -> Self {
        self.at_least(field, first).compare(libc::NFT_CMP_LTE, last)
    }

    pub fn masked<const N: usize>(self, field: Field, mask: [u8; N], value: [u8; N]) -> Self {
        self.load(&[field]).with(Expr::Mask(mask.into())).compare(libc::NFT_CMP_EQ, value)
    }

    pub fn masked_not<const N: usize>(self, field: Field, mask: [u8; N], value: [u8; N]) -> Self {
        self.load(&[field]).with(Expr::Mask(mask.into())).compare(libc::NFT_CMP_NEQ, value)
    }

    /// Any of `bits` is set.
    pub fn has<const N: usize>(self, field: Field, bits: [u8; N]) -> Self {
        self.masked_not(field, bits, [0; N])
    }

    pub fn is_in(self, fields: &[Field], set: &Name) -> Self {
        self.load(fields).with(Expr::Lookup { set: set.clone(), inverted: false })
    }

    pub fn is_not_in(self, fields: &[Field], set: &Name) -> Self {
        self.load(fields).with(Expr::Lookup { set: set.clone(), inverted: true })
    }

    /// Adds the key to a set, or renews it. The rule fails if the set is full.
    pub fn update(self, fields: &[Field], set: &Name, seconds: u32) -> Self {
        self.load(fields).with(Expr::Update { set: set.clone(), seconds })
    }

    pub fn delete(self, fields: &[Field], set: &Name) -> Self {
        self.load(fields).with(Expr::Delete(set.clone()))
    }

    pub fn count(self, counter: &Name) -> Self {
        self.with(Expr::Count(counter.clone()))
    }

    /// The rule fails if the map does not hold the key.
    pub fn count_by(self, field: Field, map: &Name) -> Self {
        self.load(&[field]).with(Expr::CountByMap(map.clone()))
    }

    pub fn limit(self, per_second: u64, burst: u32) -> Self {
        self.with(Expr::Limit { per_second, burst })
    }

    /// Sends the packet to whoever listens to an nflog group.
    pub fn log(self, group: u16, prefix: &'static str) -> Self {
        self.with(Expr::Log { group, prefix })
    }

    pub fn verdict_by(self, field: Field, map: &Name) -> Self {
        self.load(&[field]).with(Expr::VerdictByMap(map.clone()))
    }

    pub fn then(self, verdict: Verdict) -> Self {
        self.with(Expr::Verdict(verdict))
    }

    pub fn accept(self) -> Self {
        self.then(Verdict::Accept)
    }

    pub fn jump(self, chain: &Name) -> Self {
        self.then(Verdict::Jump(chain.clone()))
    }

    pub fn goto(self, chain: &Name) -> Self {
        self.then(Verdict::Goto(chain.clone()))
    }
}

#[derive(Hash)]
pub struct Chain {
    pub name: Name,
    pub hook: Option<(nftnl::Hook, nftnl::Priority)>,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Set {
    pub key: Vec<Field>,
    pub kind: SetKind,
    pub elements: Vec<Element>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SetKind {
    Exact,
    Intervals,
    /// Rules fill it with keys that expire.
    Dynamic {
        capacity: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Element {
    pub key: Key,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    None,
    /// The key is the first one past an interval.
    End,
    Seconds(u32),
    Jump(Name),
    Counter(Name),
}
