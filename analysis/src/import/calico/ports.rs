//! The protocols, ports and ICMP types of a Calico rule.

use rolewall_policy::api::Action;
use rolewall_policy::net::ProtoPort;
use rolewall_policy::net::protocol::{ICMP, ICMPV6, SCTP, TCP, UDP, WITH_PORTS, WITH_TYPES};

use crate::import::findings::Findings;
use crate::import::ports::{Ports, icmp, parse_ends, span};
use crate::import::tree::{Result, Tree, decimal};

/// The protocol numbers of IPv6's extension headers.
const HEADERS: [u8; 4] = [0, 43, 44, 60];

pub fn protocol(field: &Tree) -> Result<u8> {
    let names =
        [("TCP", TCP), ("UDP", UDP), ("ICMP", ICMP), ("ICMPv6", ICMPV6), ("SCTP", SCTP), ("UDPLite", 136)];
    decimal(field.text()?).map_or_else(|| field.word(&names), Ok)
}

/// What `rule` matches. It is empty if that cannot be carried over.
pub fn read(rule: &Tree, action: Action, findings: &mut Findings) -> Result<Ports> {
    let whole = |protocol| Ports::from_iter([ProtoPort::all_of(protocol)]);
    let only = rule.filled("protocol").map(protocol).transpose()?;
    let mut ports = only.map_or_else(Ports::all, whole);
    if let Some(other) = rule.filled("notProtocol") {
        ports = ports.without(&whole(protocol(other)?));
    }
    let mut narrow = |named: Ports, is_wanted| {
        ports = if is_wanted { ports.intersection(&named) } else { ports.without(&named) }
    };
    let protocol_among = |field: &Tree, some: &[u8], names| {
        only.filter(|only| some.contains(only))
            .ok_or_else(|| field.error(format!("this needs the protocol {names}; add it")))
    };
    for (key, is_wanted) in [("icmp", true), ("notICMP", false)] {
        let Some(message) = rule.filled(key) else { continue };
        let protocol = protocol_among(message.only("type code")?, &WITH_TYPES, "ICMP or ICMPv6")?;
        let code = message.get("code").map(|code| code.number("an ICMP code")).transpose()?;
        narrow(
            [icmp(protocol, message.need("type")?.number("an ICMP type")?, code)].into_iter().collect(),
            is_wanted,
        );
    }
    for (key, is_wanted) in [("ports", true), ("notPorts", false)] {
        let Some(list) = rule.get("destination").and_then(|destination| destination.filled(key)) else {
            continue;
        };
        let mut ranges = Vec::new();
        for entry in list.items()? {
            let text = entry.text()?;
            let is_name = text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
            if is_name && !text.bytes().all(|byte| byte.is_ascii_digit()) {
                findings.leave_out(entry, action, &format!("the named port {text:?}"));
                if !is_wanted || only.is_none() {
                    return Ok(Ports::default());
                }
                continue;
            }
            let ends = parse_ends(text, ':');
            let (first, last) = ends.ok_or_else(|| entry.expected("a port, or a range such as 2379:2380"))?;
            ranges.push(span(protocol_among(list, &WITH_PORTS, "TCP, UDP or SCTP")?, first, last));
        }
        narrow(ranges.into_iter().collect(), is_wanted);
    }
    if let Some(field) = rule.filled("protocol").filter(|_| only.is_some_and(|only| HEADERS.contains(&only)))
    {
        findings.leave_out(field, action, "the number of an IPv6 extension header as a protocol");
        return Ok(Ports::default());
    }
    if let Some(field) = rule.filled("notProtocol").filter(|_| only.is_none()) {
        findings.warn(
            field,
            format!("notProtocol becomes a list of all others but {HEADERS:?}, which no rule can name"),
        );
    }
    Ok(ports)
}
