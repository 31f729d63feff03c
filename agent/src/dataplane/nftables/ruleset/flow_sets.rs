//! Our sets of flows, and where a packet holds their keys.

use rolewall_datapath::packet::{ICMP_ERRORS, ICMP_QUERIES, ICMPV6_QUERIES, TCP};

use super::builder::Ruleset;
use crate::dataplane::nftables::expressions::{
    CT_DIRECTION, DESTINATION_PORT, FAMILIES, Family, Field, Name, NftRule, PROTOCOL, REPLY, SOURCE_PORT,
    rule, transport,
};

/// One of our sets, in both families.
#[derive(Clone, Copy)]
pub struct FlowSet {
    name: &'static str,
    shape: Shape,
    pub capacity: u32,
}

#[derive(Clone, Copy)]
enum Shape {
    /// The key is the local and remote address, the protocol, and the local and remote port.
    Ports,
    /// The key is the local and remote address, and the protocol.
    Peers,
    /// The key is the local address and port.
    Listener,
}

/// Flows that the node has opened. This set and the next two mirror the eBPF flow tables of their names.
pub const OPENED: FlowSet = FlowSet { name: "opened", shape: Shape::Ports, capacity: 262_144 };
/// The node's established TCP connections.
pub const SETTLED: FlowSet = FlowSet { name: "settled", ..OPENED };
/// Inbound flows that a rule has let in.
pub const ADMITTED: FlowSet = FlowSet { name: "admitted", shape: Shape::Ports, capacity: 65_536 };
pub const OPENED_PEERS: FlowSet = FlowSet { name: "opened_peers", shape: Shape::Peers, capacity: 65_536 };
pub const ADMITTED_PEERS: FlowSet = FlowSet { name: "admitted_peers", ..OPENED_PEERS };
/// Datagram flows that left from a low port by source NAT, for as long as eBPF may remember them.
pub const MASQUERADED: FlowSet = FlowSet { name: "masqueraded", ..ADMITTED };
/// The addresses and ports where the node has accepted TCP connections. A packet that arrives there is no
/// reply, whatever conntrack says.
pub const SERVED: FlowSet = FlowSet { name: "served", shape: Shape::Listener, capacity: 65_536 };

/// The fields in which a packet holds its flow's local and remote ends.
#[derive(Clone, Copy)]
pub struct KeyFields {
    version: u8,
    local: Field,
    remote: Field,
    pub protocol: Field,
    local_port: Field,
    remote_port: Field,
}

impl KeyFields {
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

    /// Returns the fields of the packet that an ICMP error quotes, if it has no options or extension headers.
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

    pub fn key(self, set: FlowSet) -> Vec<Field> {
        match set.shape {
            Shape::Ports => vec![self.local, self.remote, self.protocol, self.local_port, self.remote_port],
            Shape::Peers => vec![self.local, self.remote, self.protocol],
            Shape::Listener => vec![self.local, self.local_port],
        }
    }

    pub fn set(self, set: FlowSet) -> Name {
        format!("{}{}", set.name, self.version).into()
    }

    pub fn is_in(self, set: FlowSet) -> NftRule {
        rule().is_in(&self.key(set), &self.set(set))
    }

    pub fn is_not_in(self, set: FlowSet) -> NftRule {
        rule().is_not_in(&self.key(set), &self.set(set))
    }

    pub fn add(self, set: FlowSet, seconds: u32) -> NftRule {
        // nft: update @SET { FLOW timeout SECONDS }
        rule().update(&self.key(set), &self.set(set), seconds)
    }

    pub fn renew(self, set: FlowSet, seconds: u32) -> NftRule {
        // nft: FLOW @SET update @SET { FLOW timeout SECONDS }
        self.is_in(set).and(&self.add(set, seconds))
    }

    pub fn shift(self, from: FlowSet, to: FlowSet, seconds: u32) -> NftRule {
        // nft: FLOW @FROM update @TO { FLOW timeout SECONDS } delete @FROM { FLOW }
        self.is_in(from).and(&self.add(to, seconds)).delete(&self.key(from), &self.set(from))
    }
}

/// Returns each of `rules` once for each family, behind a test of `meta nfproto`.
pub fn per_family<const N: usize>(
    view: fn(&Family) -> KeyFields,
    rules: impl Fn(KeyFields) -> [NftRule; N],
) -> Vec<NftRule> {
    let guarded = |family: &Family| rules(view(family)).map(|body| rule().family(family).and(&body));
    FAMILIES.into_iter().flat_map(guarded).collect()
}

/// Puts `rules` in a chain for each family, which spares each rule its test of the family. The returned rules
/// reach those chains by `goto`, so they end the calling chain.
pub fn by_family<R: Into<Vec<NftRule>>>(
    ruleset: &mut Ruleset,
    name: &str,
    view: fn(&Family) -> KeyFields,
    rules: impl Fn(KeyFields) -> R,
) -> Vec<NftRule> {
    let branch = |family: &Family| {
        let chain = ruleset.named_chain(&format!("{name}{}", family.version), rules(view(family)).into());
        // nft: meta nfproto ipv4 goto NAME4
        rule().family(family).goto(&chain)
    };
    FAMILIES.map(branch).into()
}

/// Tests `ct direction reply`: conntrack takes the packet for a reply.
pub fn is_reply() -> NftRule {
    rule().is(CT_DIRECTION, REPLY)
}

pub fn tcp_flags(mask: u8, value: u8) -> NftRule {
    rule().flags(mask, value).protocol(TCP)
}

pub fn queries(family: &Family) -> &'static [(u8, u8)] {
    if family.version == 4 { &ICMP_QUERIES } else { &ICMPV6_QUERIES }
}

pub fn icmp(family: &Family) -> NftRule {
    rule().family(family).protocol(family.icmp)
}

/// Returns tests of which one passes for an ICMP error.
pub fn icmp_errors(family: &Family) -> Vec<NftRule> {
    match family.version {
        4 => ICMP_ERRORS.map(|error| icmp(family).is(family.icmp_type, [error])).into(),
        _ => vec![icmp(family).below(family.icmp_type, [128])],
    }
}
