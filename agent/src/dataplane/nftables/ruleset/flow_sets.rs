//! Our sets of flows, and where a packet holds their keys.

use rolewall_datapath::flow::FIRST_EPHEMERAL_PORT;
use rolewall_datapath::packet::{ICMP_ERRORS, ICMP_QUERIES, ICMPV6_QUERIES, TCP};

use super::builder::Ruleset;
use crate::dataplane::nftables::expressions::{
    CT_DIRECTION, CT_STATE, DESTINATION_PORT, FAMILIES, Family, Field, Name, NftRule, PROTOCOL, REPLY,
    SOURCE_PORT, STATE_UNTRACKED, rule, transport,
};

/// One of our sets, in both families.
#[derive(Clone, Copy)]
pub struct FlowSet {
    pub name: &'static str,
    shape: Shape,
    pub capacity: u32,
}

#[derive(Clone, Copy)]
enum Shape {
    /// The key is the local and remote address, the protocol, and the local and remote port.
    Ports,
    /// The key is the local and remote address, and the protocol.
    Peers,
    /// The key is the local address, the protocol and the local port.
    LocalEnd,
    /// The key is the protocol and the local port. A set of these has room for all, and serves both families.
    Port,
    /// The key is the protocol. A set of these has room for all, and serves both families.
    Protocol,
}

/// Counts the packets whose flows found a set full.
pub const OVERFLOW_COUNTER: &str = "flow_overflows";

/// Untracked flows that the node has opened.
pub const OPENED: FlowSet = FlowSet { name: "opened", shape: Shape::Ports, capacity: 1 << 19 };
/// The host's own untracked flows once `OPENED` is full, as pods can make it.
pub const RESERVED: FlowSet = FlowSet { name: "reserved", shape: Shape::Ports, capacity: 1 << 16 };
/// The established TCP connections among those of `OPENED`.
pub const SETTLED: FlowSet = FlowSet { name: "settled", shape: Shape::Ports, capacity: 1 << 18 };
/// Inbound flows, other than TCP, that a rule has let in.
pub const ADMITTED: FlowSet = FlowSet { name: "admitted", ..OPENED };
pub const OPENED_PEERS: FlowSet = FlowSet { name: "opened_peers", shape: Shape::Peers, capacity: 1 << 16 };
pub const ADMITTED_PEERS: FlowSet = FlowSet { name: "admitted_peers", ..OPENED_PEERS };
/// The servers whose clients have found `ADMITTED` full. Any flow of theirs may be inbound.
pub const CROWDED: FlowSet = FlowSet { name: "crowded", shape: Shape::LocalEnd, capacity: 1 << 18 };
pub const CROWDED_PROTOCOLS: FlowSet =
    FlowSet { name: "crowded_protocols", shape: Shape::Protocol, capacity: 256 };
/// The ports of the UDP servers that were there before these sets. They may still answer a client that we never saw.
pub const BOUND: FlowSet = FlowSet { name: "bound_ports", shape: Shape::Port, capacity: 1 << 18 };
/// The ports on which the host has accepted TCP connections, and those from which the node has opened them.
pub const SERVED: FlowSet = FlowSet { name: "served_ports", ..BOUND };
pub const DIALLED: FlowSet = FlowSet { name: "dialled_ports", ..BOUND };

pub const FLOW_SETS: [FlowSet; 11] = [
    OPENED,
    RESERVED,
    SETTLED,
    ADMITTED,
    OPENED_PEERS,
    ADMITTED_PEERS,
    CROWDED,
    CROWDED_PROTOCOLS,
    BOUND,
    SERVED,
    DIALLED,
];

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
            Shape::LocalEnd => vec![self.local, self.protocol, self.local_port],
            Shape::Port => vec![self.protocol, self.local_port],
            Shape::Protocol => vec![self.protocol],
        }
    }

    pub fn set(self, set: FlowSet) -> Name {
        match set.shape {
            Shape::Ports | Shape::Peers | Shape::LocalEnd => format!("{}{}", set.name, self.version).into(),
            Shape::Port | Shape::Protocol => set.name.into(),
        }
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

    /// Tests for a flow whose remote end has a client's port, and records it as inbound.
    pub fn adopt_client(self, seconds: u32) -> NftRule {
        // nft: REMOTE_PORT >= 32768 update @admitted { FLOW }
        let from_client = rule().at_least(self.remote_port, FIRST_EPHEMERAL_PORT.to_be_bytes());
        from_client.and(&self.add(ADMITTED, seconds))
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

pub fn is_untracked() -> NftRule {
    rule().has(CT_STATE, STATE_UNTRACKED)
}
