//! Protocols and ports, and how a rule's `ports` entries spell them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::protocol::{self, ICMP, ICMPV6, IPIP, SCTP, TCP, UDP};
use super::range::{Key, Range, RangeSet};
use crate::diagnostic::suggestion;

const PROTOCOL_NAMES: [(&str, u8); 8] = [
    ("tcp", TCP),
    ("udp", UDP),
    ("sctp", SCTP),
    ("esp", 50),
    ("ah", 51),
    ("ipip", IPIP),
    ("gre", 47),
    ("vrrp", 112),
];

/// The protocol and the port that a packet is sent to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "Serialized", into = "Serialized")]
pub struct ProtoPort {
    pub protocol: u8,
    /// The destination port, ICMP's type and then its code, or 0 for a protocol that has neither.
    pub port: u16,
}

/// A [`ProtoPort`] in JSON, where ICMP's `port` is its type.
#[derive(Serialize, Deserialize)]
struct Serialized {
    protocol: u8,
    port: u16,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    code: Option<u8>,
}

impl From<Serialized> for ProtoPort {
    fn from(Serialized { protocol, port, code }: Serialized) -> Self {
        match protocol {
            ICMP | ICMPV6 => Self::icmp(protocol, port as u8, code.unwrap_or(0)),
            _ => Self { protocol, port },
        }
    }
}

impl From<ProtoPort> for Serialized {
    fn from(ProtoPort { protocol, port }: ProtoPort) -> Self {
        match (protocol, port.to_be_bytes()) {
            (ICMP | ICMPV6, [message_type, code]) => {
                Self { protocol, port: message_type.into(), code: Some(code) }
            }
            _ => Self { protocol, port, code: None },
        }
    }
}

impl ProtoPort {
    pub const PING: Self = Self::icmp(ICMP, 8, 0);
    pub const PING6: Self = Self::icmp(ICMPV6, 128, 0);

    pub const fn icmp(protocol: u8, message_type: u8, code: u8) -> Self {
        Self { protocol, port: u16::from_be_bytes([message_type, code]) }
    }

    /// All the codes of this ICMP message's type.
    pub fn with_any_code(self) -> Range<Self> {
        Range {
            first: Self { port: self.port & 0xff00, ..self },
            last: Self { port: self.port | 0xff, ..self },
        }
    }

    pub fn tcp(port: u16) -> Self {
        Self { protocol: TCP, port }
    }

    pub fn udp(port: u16) -> Self {
        Self { protocol: UDP, port }
    }

    pub fn all_of(protocol: u8) -> Range<Self> {
        Range { first: Self { protocol, port: 0 }, last: Self { protocol, port: u16::MAX } }
    }

    pub fn to_bits(self) -> u32 {
        u32::from(self.protocol) << 16 | u32::from(self.port)
    }

    fn from_bits(bits: u32) -> Option<Self> {
        Some(Self { protocol: u8::try_from(bits >> 16).ok()?, port: bits as u16 })
    }

    /// Reads the protocol and port of one packet, spelt as in `ports`.
    /// Plain `icmp` stands for a message that is not a ping, and a type alone for its first code.
    pub fn parse_one(text: &str, ipv6: bool) -> Result<Self, String> {
        let ranges = parse_ports(text)?;
        let range = if ipv6 { ranges.last() } else { ranges.first() };
        match range {
            Some(range) if range.first == range.last => Ok(range.first),
            Some(range)
                if range.first.protocol == range.last.protocol
                    && !protocol::WITH_PORTS.contains(&range.first.protocol) =>
            {
                Ok(range.first)
            }
            _ => Err(format!("{text:?} is more than one port; name one, such as 2379/tcp")),
        }
    }
}

/// The text is an entry of `ports`.
impl fmt::Display for ProtoPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = PROTOCOL_NAMES.iter().find(|&&(_, known)| known == self.protocol).map(|&(name, _)| name);
        match (self.protocol, name) {
            _ if [Self::PING, Self::PING6].contains(self) => f.write_str("ping"),
            (ICMP, _) => write!(f, "icmp/{}/{}", self.port >> 8, self.port & 0xff),
            (ICMPV6, _) => write!(f, "icmpv6/{}/{}", self.port >> 8, self.port & 0xff),
            (TCP | UDP | SCTP, Some(name)) => write!(f, "{}/{name}", self.port),
            (_, Some(name)) => f.write_str(name),
            (protocol, None) => write!(f, "ip/{protocol}"),
        }
    }
}

impl Key for ProtoPort {
    const MIN: Self = Self { protocol: 0, port: 0 };
    const MAX: Self = Self { protocol: u8::MAX, port: u16::MAX };

    fn next(self) -> Option<Self> {
        Self::from_bits(self.to_bits() + 1)
    }

    fn previous(self) -> Option<Self> {
        Self::from_bits(self.to_bits().checked_sub(1)?)
    }
}

/// What `ping` stands for, in IPv4 and in IPv6.
pub fn pings() -> [Range<ProtoPort>; 2] {
    [ProtoPort::PING, ProtoPort::PING6].map(ProtoPort::with_any_code)
}

/// How much a rule opens, to find the narrowest. An ICMP type, or a protocol without ports, counts as one port.
pub fn width(ports: &RangeSet<ProtoPort>) -> u32 {
    let width_in = |protocol: u8, range: Range<ProtoPort>| {
        let ports = u32::from(range.last.port - range.first.port) + 1;
        match protocol {
            TCP | UDP | SCTP => ports,
            ICMP | ICMPV6 => ports.div_ceil(256),
            _ => 1,
        }
    };
    let protocols = |range: Range<ProtoPort>| {
        (range.first.protocol..=range.last.protocol)
            .map(move |p| width_in(p, range.clipped(ProtoPort::all_of(p))))
    };
    // `ping` is one thing to its author, though it is a type in each family.
    ports.iter().filter(|&range| range != ProtoPort::PING6.with_any_code()).flat_map(protocols).sum()
}

/// Whether `ports` holds every port of `protocol`. Port 0 does not count, since nothing listens there.
pub fn covers_all_ports(ports: &RangeSet<ProtoPort>, protocol: u8) -> bool {
    ports.covers(Range { first: ProtoPort { protocol, port: 1 }, ..ProtoPort::all_of(protocol) })
}

pub fn covers_all_tcp_or_udp(ports: &RangeSet<ProtoPort>) -> bool {
    covers_all_ports(ports, TCP) || covers_all_ports(ports, UDP)
}

/// Reads one entry of `ports`. Where the families differ, IPv4's range comes first.
pub fn parse_ports(entry: &str) -> Result<Vec<Range<ProtoPort>>, String> {
    let text = entry.trim().to_ascii_lowercase();
    match text.split_once('/').map(|(left, right)| (left.trim(), right.trim())) {
        Some(("ip", protocol)) => match number(protocol) {
            Some(protocol @ (0 | 43 | 44 | 60)) => Err(format!(
                "ip/{protocol} is an IPv6 extension header; name the protocol that follows it instead"
            )),
            Some(protocol) => Ok(vec![ProtoPort::all_of(protocol)]),
            None => Err(format!("{entry:?} needs a protocol number from 1 to 255, such as ip/89")),
        },
        Some(("icmp", message)) => parse_icmp(entry, ICMP, message).map(|range| vec![range]),
        Some(("icmpv6", message)) => parse_icmp(entry, ICMPV6, message).map(|range| vec![range]),
        Some((ports, protocol)) => parse_port_range(entry, ports, protocol).map(|range| vec![range]),
        None => parse_word(entry, &text),
    }
}

/// The entries of `ports` that are one word.
pub fn port_words<'a>() -> impl Iterator<Item = &'a str> {
    PROTOCOL_NAMES.iter().map(|&(name, _)| name).chain(["any", "ping", "icmp", "icmpv6"])
}

fn parse_word(entry: &str, word: &str) -> Result<Vec<Range<ProtoPort>>, String> {
    match (word, named_protocol(word)) {
        ("any", _) => Ok(vec![Range::ALL]),
        ("ping", _) => Ok(pings().into()),
        ("icmpv6", _) => Ok(vec![ProtoPort::all_of(ICMPV6)]),
        ("icmp", _) => Ok(vec![ProtoPort::all_of(ICMP), ProtoPort::all_of(ICMPV6)]),
        (_, Some(protocol)) => Ok(vec![ProtoPort::all_of(protocol)]),
        _ if port_range(word).is_some() => {
            Err(format!("port {word} has no protocol; write {word}/tcp or {word}/udp"))
        }
        _ => {
            let fix =
                suggestion(word, port_words()).unwrap_or("write it like 22/tcp, 2379-2380/tcp or udp".into());
            Err(format!("{entry:?} is not a port or a protocol; {fix}"))
        }
    }
}

fn parse_icmp(entry: &str, protocol: u8, message: &str) -> Result<Range<ProtoPort>, String> {
    let numbers: Option<Vec<u8>> = message.split('/').map(|part| number(part.trim())).collect();
    match numbers.as_deref() {
        Some(&[message_type]) => Ok(ProtoPort::icmp(protocol, message_type, 0).with_any_code()),
        Some(&[message_type, code]) => Ok(Range::one(ProtoPort::icmp(protocol, message_type, code))),
        _ => Err(format!(
            "{entry:?} needs a type and maybe a code, each from 0 to 255, such as icmp/3 or icmp/3/4"
        )),
    }
}

fn parse_port_range(entry: &str, ports: &str, name: &str) -> Result<Range<ProtoPort>, String> {
    let with_ports = |name| named_protocol(name).filter(|protocol| protocol::WITH_PORTS.contains(protocol));
    let Some(protocol) = with_ports(name) else {
        let fix = match (with_ports(ports), port_range(name)) {
            (Some(_), Some(_)) => Some(format!("write {name}/{ports}")),
            _ if name.starts_with("icmp") => Some(format!("write {name}/{ports}")),
            _ => suggestion(name, ["tcp", "udp", "sctp"]),
        };
        let fix = fix.unwrap_or("only those have ports".into());
        return Err(format!("{entry:?} must end in /tcp, /udp or /sctp; {fix}"));
    };
    match port_range(ports) {
        Some((first, last)) if first <= last => {
            Ok(Range { first: ProtoPort { protocol, port: first }, last: ProtoPort { protocol, port: last } })
        }
        Some((first, last)) => Err(format!("{entry:?} runs backwards; write {last}-{first}/{name}")),
        None => Err(format!("{entry:?} needs a port from 1 to 65535, or a range such as 2379-2380/{name}")),
    }
}

fn named_protocol(name: &str) -> Option<u8> {
    PROTOCOL_NAMES.iter().find(|&&(known, _)| known == name).map(|&(_, protocol)| protocol)
}

fn port_range(text: &str) -> Option<(u16, u16)> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    // Port 0 may start a range. Alone, it is likelier to be a wish for "all" than a port.
    Some((number(first.trim())?, number(last.trim()).filter(|&last| last != 0)?))
}

fn number<T: FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok()).flatten()
}
