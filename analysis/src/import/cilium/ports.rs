//! The ports and the ICMP types of a Cilium rule.

use rolewall_policy::api::Action;
use rolewall_policy::net::protocol::{ICMP, ICMPV6, IPIP, SCTP, TCP, UDP, WITH_PORTS};
use rolewall_policy::net::{ProtoPort, Range};

use crate::import::findings::Findings;
use crate::import::ports::{Ports, icmp, span};
use crate::import::tree::{Result, Tree, decimal};

const PROTOCOLS: [(&str, &[u8]); 11] = [
    ("TCP", &[TCP]),
    ("UDP", &[UDP]),
    ("SCTP", &[SCTP]),
    ("ANY", &WITH_PORTS),
    ("VRRP", &[112]),
    ("IGMP", &[2]),
    ("GRE", &[47]),
    ("IPIP", &[IPIP]),
    ("IPV6", &[41]),
    ("ESP", &[50]),
    ("AH", &[51]),
];

const ICMP_TYPES: &str = "EchoReply=0 DestinationUnreachable=3 Redirect=5 Echo=8 EchoRequest=8 RouterAdvertisement=9 \
    RouterSelection=10 TimeExceeded=11 ParameterProblem=12 Timestamp=13 TimestampReply=14 Photuris=40 \
    ExtendedEchoRequest=42 ExtendedEchoReply=43";

const ICMPV6_TYPES: &str = "DestinationUnreachable=1 PacketTooBig=2 TimeExceeded=3 ParameterProblem=4 EchoRequest=128 \
    EchoReply=129 MulticastListenerQuery=130 MulticastListenerReport=131 MulticastListenerDone=132 \
    RouterSolicitation=133 RouterAdvertisement=134 NeighborSolicitation=135 NeighborAdvertisement=136 \
    RedirectMessage=137 RouterRenumbering=138 ICMPNodeInformationQuery=139 ICMPNodeInformationResponse=140 \
    InverseNeighborDiscoverySolicitation=141 InverseNeighborDiscoveryAdvertisement=142 \
    HomeAgentAddressDiscoveryRequest=144 HomeAgentAddressDiscoveryReply=145 MobilePrefixSolicitation=146 \
    MobilePrefixAdvertisement=147 DuplicateAddressRequestCodeSuffix=157 DuplicateAddressConfirmationCodeSuffix=158 \
    ExtendedEchoRequest=160 ExtendedEchoReply=161";

/// What a rule names, or `None` if it has neither `toPorts` nor `icmps`.
pub fn read(rule: &Tree, action: Action, findings: &mut Findings) -> Result<Option<Ports>> {
    let (key, list, known) = match (rule.list("toPorts")?, rule.list("icmps")?) {
        ([], []) => return Ok(None),
        (list, []) => ("ports", list, "port endPort protocol"),
        ([], list) => ("fields", list, "type family"),
        _ => {
            return Err(
                rule.error("Cilium refuses a rule with both toPorts and icmps; write a rule for each")
            );
        }
    };
    let mut ranges = Vec::new();
    for part in list {
        // A part with more than ports, such as layer 7 rules, allows less than those ports.
        if !findings.can_carry(part, key, action)? {
            continue;
        }
        if part.filled(key).is_none() {
            findings.leave_out(part, action, &format!("an entry with no {key}"));
        }
        for entry in part.list(key)? {
            match key {
                _ if !findings.can_carry(entry, known, action)? => {}
                "ports" => ranges.extend(port(entry, action, findings)?),
                _ => ranges.push(icmp_type(entry, action, findings)?),
            }
        }
    }
    Ok(Some(ranges.into_iter().collect()))
}

fn port(entry: &Tree, action: Action, findings: &mut Findings) -> Result<Vec<Range<ProtoPort>>> {
    let protocols = entry.filled("protocol").map_or(Ok(&WITH_PORTS[..]), |name| name.word(&PROTOCOLS))?;
    let has_ports = WITH_PORTS.contains(&protocols[0]);
    let written = if has_ports { Some(entry.need("port")?) } else { entry.filled("port") };
    let is_name = |text: &str| {
        text.contains(char::is_alphabetic) && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    let first = match written {
        Some(name) if is_name(name.text()?) => {
            findings.leave_out(name, action, &format!("the named port {:?}", name.text()?));
            return Ok(Vec::new());
        }
        Some(number) => number.number("a port")?,
        None => 0,
    };
    let last = entry.get("endPort").map_or(Ok(0), |last| last.number("a port"))?;
    let last = match (first, last) {
        (0, 0) if action == Action::Deny && protocols.len() > 1 => return Ok(vec![Range::ALL]),
        (0, 0) => u16::MAX,
        _ if !has_ports => return Err(entry.error("this protocol has no ports; remove them")),
        (_, 0) => first,
        _ if last < first => return Err(entry.error("endPort is below port; swap them")),
        _ => last,
    };
    Ok(protocols.iter().map(|&protocol| span(protocol, first, last)).collect())
}

fn icmp_type(field: &Tree, action: Action, findings: &mut Findings) -> Result<Range<ProtoPort>> {
    let families = [("IPv4", (ICMP, ICMP_TYPES)), ("IPv6", (ICMPV6, ICMPV6_TYPES))];
    let (protocol, names) =
        field.filled("family").map_or(Ok(families[0].1), |family| family.word(&families))?;
    let written = field.need("type")?;
    // Some releases of Cilium spell the names with spaces.
    let text = written.text()?.replace(' ', "");
    let named = names.split(' ').find_map(|pair| pair.strip_prefix(&text)?.strip_prefix('='));
    let kind =
        decimal(named.unwrap_or(&text)).ok_or_else(|| written.expected("an ICMP type of this family"))?;
    if kind != 0 {
        return Ok(icmp(protocol, kind, None));
    }
    // Cilium keeps the type where it keeps a port, and port 0 is a wildcard. Few who write the type mean that.
    let (range, effect) = match action {
        Action::Allow => {
            (icmp(protocol, kind, None), "but the import allows only that one; list any others that you need")
        }
        Action::Deny => (
            ProtoPort::all_of(protocol),
            "so the import denies them all; narrow the rule if you mean only that one",
        ),
    };
    findings.warn(written, format!("to Cilium, ICMP type 0 matches every type, {effect}"));
    Ok(range)
}
