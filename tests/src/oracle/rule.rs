//! One rule, and what it says apart from names.

use std::cell::OnceCell;
use std::net::IpAddr;

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

use crate::packets::{ICMP, ICMPV6, SCTP, TCP, UDP};

#[derive(Clone, Debug, Default)]
pub struct Rule {
    pub policy: &'static str,
    pub name: String,
    pub roles: Option<Vec<String>>,
    pub from: Vec<String>,
    pub to: Option<Vec<String>>,
    pub except: Vec<String>,
    pub interfaces: Option<Vec<&'static str>>,
    pub ports: Vec<Ports>,
    /// It is so high that no test reaches it. A rule that denies is written without it.
    pub limit: Option<&'static str>,
    pub description: Option<String>,
    pub denies: bool,
    pub is_egress: bool,
    /// Whether it has expired, if it ever does.
    pub has_expired: Option<bool>,
    pub logs: bool,
    pub priority: Option<u16>,
    /// Counting ports one by one is slow, so it is done once.
    pub known_width: OnceCell<Option<usize>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ports {
    Range(u8, u16, u16),
    Protocol(u8),
    Icmp,
    /// An ICMP protocol, a type and maybe a code.
    Message(u8, u8, Option<u8>),
    Ping,
    Any,
}

impl Rule {
    pub(super) fn is_on(&self, link: &str) -> bool {
        self.interfaces.as_ref().is_none_or(|globs| globs.iter().any(|glob| fits(glob, link)))
    }

    pub(super) fn opens(&self, protocol: u8, port: u16, code: u8) -> bool {
        self.ports.iter().any(|ports| ports.hold(protocol, port, code))
    }

    /// `None` if drops are never charged to it.
    pub(super) fn chargeable_width(&self) -> Option<usize> {
        let is_sweeping = || [TCP, UDP].iter().any(|&p| (1..=u16::MAX).all(|port| self.opens(p, port, 0)));
        *self.known_width.get_or_init(|| (!self.denies && !is_sweeping()).then(|| self.width()))
    }

    /// A port, an ICMP type, a lone code and a protocol without any count as one each. So does `ping`.
    fn width(&self) -> usize {
        let of_type =
            |protocol, kind| match (0..=u8::MAX).filter(|&code| self.opens(protocol, kind, code)).count() {
                256 if (protocol, kind) == (ICMPV6, 128) && !self.opens(protocol, 129, 0) => 0,
                256 => 1,
                codes => codes,
            };
        let has_codes = self.ports.iter().any(|ports| matches!(ports, Ports::Message(..) | Ports::Ping));
        let of = |protocol| match protocol {
            TCP | UDP | SCTP => (0..=u16::MAX).filter(|&port| self.opens(protocol, port, 0)).count(),
            ICMP | ICMPV6 if has_codes => (0..256).map(|kind| of_type(protocol, kind)).sum(),
            ICMP | ICMPV6 => (0..256).filter(|&kind| self.opens(protocol, kind, 0)).count(),
            _ => self.opens(protocol, 0, 0).into(),
        };
        (0..=u8::MAX).map(of).sum()
    }
}

impl Ports {
    pub(super) fn hold(self, protocol: u8, port: u16, code: u8) -> bool {
        match self {
            Self::Range(only, first, last) => protocol == only && (first..=last).contains(&port),
            Self::Protocol(only) => protocol == only,
            Self::Icmp => matches!(protocol, ICMP | ICMPV6),
            Self::Message(only, kind, only_code) => {
                (protocol, port) == (only, kind.into()) && only_code.is_none_or(|only| only == code)
            }
            Self::Ping => matches!((protocol, port), (ICMP, 8) | (ICMPV6, 128)),
            Self::Any => true,
        }
    }
}

/// Whether a link's `name` fits `glob`. A class in brackets lists its members.
pub fn fits(glob: &str, name: &str) -> bool {
    let Some(first) = glob.chars().next() else { return name.is_empty() };
    if first == '*' {
        return (0..=name.len()).any(|skipped| fits(&glob[1..], &name[skipped..]));
    }
    let Some(letter) = name.chars().next() else { return false };
    match glob.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((class, rest)) => class.contains(letter) && fits(rest, &name[1..]),
        None => (first == '?' || first == letter) && fits(&glob[1..], &name[1..]),
    }
}

/// The CIDRs of an entry that is a CIDR or a range, or `None` for a name.
pub fn literal(entry: &str) -> Option<Vec<IpNet>> {
    let Some((first, last)) = entry.split_once('-') else { return Some(vec![entry.parse().ok()?]) };
    let cidrs: IpSubnets = match (first.parse().ok()?, last.parse().ok()?) {
        (IpAddr::V4(first), IpAddr::V4(last)) => Ipv4Subnets::new(first, last, 0).into(),
        (IpAddr::V6(first), IpAddr::V6(last)) => Ipv6Subnets::new(first, last, 0).into(),
        _ => return None,
    };
    Some(cidrs.collect())
}
