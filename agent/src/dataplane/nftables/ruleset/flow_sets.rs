//! Our sets of flows, and where a packet holds their keys.

use rolewall_datapath::packet::{ICMP_ERRORS, ICMP_QUERIES, ICMPV6_QUERIES, TCP};

use super::builder::Section;
use crate::dataplane::nftables::expressions::{
    CT_DIRECTION, DESTINATION_PORT, FAMILIES, Family, Field, Name, PROTOCOL, REPLY, Rule, SOURCE_PORT, rule,
    transport,
};

/// One of our sets, in both families.
#[derive(Clone, Copy)]
pub struct Table {
    name: &'static str,
    shape: Shape,
    pub capacity: u32,
}

#[derive(Clone, Copy)]
enum Shape {
    /// Local and remote address, protocol, local and remote port.
    Ports,
    /// Local and remote address, protocol.
    Peers,
    /// Local address and port.
    Listener,
}

/// As in the eBPF flow tables: opened by the node, established TCP, and let in by a rule.
pub const OPENED: Table = Table { name: "opened", shape: Shape::Ports, capacity: 262_144 };
pub const SETTLED: Table = Table { name: "settled", ..OPENED };
pub const ADMITTED: Table = Table { name: "admitted", shape: Shape::Ports, capacity: 65_536 };
pub const OPENED_PEERS: Table = Table { name: "opened_peers", shape: Shape::Peers, capacity: 65_536 };
pub const ADMITTED_PEERS: Table = Table { name: "admitted_peers", ..OPENED_PEERS };
/// Datagram flows that left from a low port by source NAT, for as long as eBPF may remember them.
pub const MASQUERADED: Table = Table { name: "masqueraded", ..ADMITTED };
/// Where the node has accepted TCP connections. What arrives there is no reply, whatever conntrack says.
pub const SERVED: Table = Table { name: "served", shape: Shape::Listener, capacity: 65_536 };

/// Where to find a flow's ends in a packet.
#[derive(Clone, Copy)]
pub struct View {
    version: u8,
    local: Field,
    remote: Field,
    pub protocol: Field,
    local_port: Field,
    remote_port: Field,
}

impl View {
    pub fn sending(family: &Family) -> Self {
        let Family { version, source: local, destination: remote, .. } = *family;
        Self {
            version,
            local,
            remote,
            protocol: PROTOCOL,
            local_port: SOURCE_PORT,
            remote_port: DESTINATION_PORT,
        }
    }

    pub fn receiving(family: &Family) -> Self {
        let Self { local, remote, local_port, remote_port, .. } = Self::sending(family);
        Self {
            local: remote,
            remote: local,
            local_port: remote_port,
            remote_port: local_port,
            ..Self::sending(family)
        }
    }

    /// The packet that an ICMP error quotes, if it has no options or extension headers.
    pub fn quoted(family: &Family) -> Self {
        let (local, protocol, ports) = if family.version == 4 { (12, 9, 20) } else { (8, 6, 40) };
        let (quoted, size) = (|offset, length| transport(8 + offset, length), family.source.length);
        Self {
            version: family.version,
            local: quoted(local, size),
            remote: quoted(local + size, size),
            protocol: quoted(protocol, 1),
            local_port: quoted(ports, 2),
            remote_port: quoted(ports + 2, 2),
        }
    }

    pub fn key(self, table: Table) -> Vec<Field> {
        match table.shape {
            Shape::Ports => vec![self.local, self.remote, self.protocol, self.local_port, self.remote_port],
            Shape::Peers => vec![self.local, self.remote, self.protocol],
            Shape::Listener => vec![self.local, self.local_port],
        }
    }

    pub fn set(self, table: Table) -> Name {
        format!("{}{}", table.name, self.version).into()
    }

    pub fn is_in(self, table: Table) -> Rule {
        rule().is_in(&self.key(table), &self.set(table))
    }

    pub fn is_not_in(self, table: Table) -> Rule {
        rule().is_not_in(&self.key(table), &self.set(table))
    }

    pub fn add(self, table: Table, seconds: u32) -> Rule {
        rule().update(&self.key(table), &self.set(table), seconds)
    }

    pub fn renew(self, table: Table, seconds: u32) -> Rule {
        self.is_in(table).and(&self.add(table, seconds))
    }

    pub fn shift(self, from: Table, to: Table, seconds: u32) -> Rule {
        self.is_in(from).and(&self.add(to, seconds)).delete(&self.key(from), &self.set(from))
    }
}

/// Each of `rules`, once for each family.
pub fn per_family<const N: usize>(view: fn(&Family) -> View, rules: impl Fn(View) -> [Rule; N]) -> Vec<Rule> {
    let guarded = |family: &Family| rules(view(family)).map(|body| rule().family(family).and(&body));
    FAMILIES.into_iter().flat_map(guarded).collect()
}

/// The same, in a chain for each family, which spares each rule its test. They end the calling chain.
pub fn by_family<R: Into<Vec<Rule>>>(
    section: &mut Section,
    name: &str,
    view: fn(&Family) -> View,
    rules: impl Fn(View) -> R,
) -> Vec<Rule> {
    let branch = |family: &Family| {
        let chain = section.chain(&format!("{name}{}", family.version), rules(view(family)).into());
        rule().family(family).goto(&chain)
    };
    FAMILIES.map(branch).into()
}

/// As conntrack sees it.
pub fn is_reply() -> Rule {
    rule().is(CT_DIRECTION, REPLY)
}

pub fn tcp_flags(mask: u8, value: u8) -> Rule {
    rule().flags(mask, value).protocol(TCP)
}

pub fn queries(family: &Family) -> &'static [(u8, u8)] {
    if family.version == 4 { &ICMP_QUERIES } else { &ICMPV6_QUERIES }
}

pub fn icmp(family: &Family) -> Rule {
    rule().family(family).protocol(family.icmp)
}

/// The tests for an ICMP error.
pub fn icmp_errors(family: &Family) -> Vec<Rule> {
    match family.version {
        4 => ICMP_ERRORS.map(|error| icmp(family).is(family.icmp_type, [error])).into(),
        _ => vec![icmp(family).below(family.icmp_type, [128])],
    }
}
