//! Sets of protocols and ports, and the entries of `ports` that spell them.

use rolewall_policy::net::{ICMP, ProtoPort, Range, RangeSet, WITH_PORTS, parse_ports};

use super::tree::decimal;
use crate::reach::{icmp_entry, icmp_parts};

pub type Ports = RangeSet<ProtoPort>;

/// The ports of some entries, which are separated by spaces.
pub fn of_entries(entries: &str) -> Ports {
    entries.split(' ').flat_map(parse_ports).flatten().collect()
}

pub fn span(protocol: u8, first: u16, last: u16) -> Range<ProtoPort> {
    Range { first: ProtoPort { protocol, port: first }, last: ProtoPort { protocol, port: last } }
}

/// The first and the last port of a text that is one port, or two with `separator` between them.
pub fn parse_ends(text: &str, separator: char) -> Option<(u16, u16)> {
    let (first, last) = text.split_once(separator).unwrap_or((text, text));
    decimal(first).zip(decimal(last)).filter(|(first, last)| first <= last)
}

/// The messages of one ICMP type, with one code or with any.
pub fn icmp(protocol: u8, kind: u8, code: Option<u8>) -> Range<ProtoPort> {
    let with_code = |default| ProtoPort::icmp(protocol, kind, code.unwrap_or(default));
    Range { first: with_code(0), last: with_code(u8::MAX) }
}

/// No entry names the numbers of IPv6's extension headers, or port 0 alone, so a set loses those.
pub fn entries(ports: &Ports) -> Vec<String> {
    let (mut rest, mut entries) = (ports.clone(), Vec::new());
    for word in ["any", "icmp", "icmpv6", "ping"] {
        let named = of_entries(word);
        if named.without(&rest).is_empty() {
            rest = rest.without(&named);
            entries.push(word.to_owned());
        }
    }
    for protocol in 0..=u8::MAX {
        let whole = ProtoPort::all_of(protocol);
        if rest.covers(whole) {
            let name = whole.first.to_string();
            let name = name.strip_prefix("0/").unwrap_or(&name);
            entries.push(if protocol == ICMP { format!("ip/{ICMP}") } else { name.into() });
        } else if WITH_PORTS.contains(&protocol) {
            entries.extend(rest.within(whole).map(|Range { first, last }| match first == last {
                true => last.to_string(),
                false => format!("{}-{last}", first.port),
            }));
        } else {
            entries.extend(rest.within(whole).flat_map(icmp_parts).map(icmp_entry));
        }
    }
    entries.retain(|entry| parse_ports(entry).is_ok());
    entries
}
