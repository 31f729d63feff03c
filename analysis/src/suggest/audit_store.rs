//! The kinds of packet that one node has audited, in bounded memory.
//!
//! Nothing is ever pushed out. Each address has a share, each set of names has a share, and Nodes have
//! room of their own, so a scan fills only the scanner's part of the store.

use std::collections::HashMap;
use std::net::IpAddr;

use rolewall_policy::cluster::Whois;
use rolewall_policy::net::{
    Direction, FIRST_EPHEMERAL_PORT, Hook, Part, ProtoPort, SampledPacket, cluster_ports, protocol,
};

/// The store holds this many samples of Nodes, and as many again of all other peers.
const ROOM: usize = 8192;
const NAMED: Share = Share { of_all: 2048, of_one: 256 };
/// The cluster's own ports get a larger share, so that a Node's other traffic cannot crowd out the overlay.
const RESERVED: Share = Share { of_all: NAMED.of_all + 256, of_one: NAMED.of_one + 32 };
const STRANGERS: Share = Share { of_all: 128, of_one: 8 };
/// Several peers are kept for each kind of packet, so that an early scanner does not hide a real client.
const PEERS_PER_KIND: usize = 3;

/// How many samples a class of peers may hold, and each of its addresses.
struct Share {
    of_all: usize,
    of_one: usize,
}

#[derive(Default)]
pub struct AuditStore {
    classes: HashMap<Class, Samples>,
    of_nodes: usize,
    of_others: usize,
    overflow: u64,
}

/// Peers that go by the same names.
#[derive(PartialEq, Eq, Hash)]
struct Class {
    direction: Direction,
    is_node: bool,
    names: Vec<String>,
}

#[derive(Default)]
struct Samples {
    by_kind: HashMap<Kind, Vec<(SampledPacket, u64)>>,
    held_by: HashMap<IpAddr, usize>,
    held: usize,
}

/// What sets packets of one class apart, as far as a rule could.
#[derive(PartialEq, Eq, Hash)]
struct Kind {
    /// The peer's address, if no name stands for it.
    peer: Option<IpAddr>,
    /// The destination, which is kept only for ingress.
    destination: Option<IpAddr>,
    proto_port: ProtoPort,
    is_stray: bool,
    is_malformed: bool,
    hook: Option<Hook>,
}

impl AuditStore {
    /// `whois` is that of the packet's peer.
    pub fn note(&mut self, packet: &SampledPacket, whois: &Whois) {
        self.note_many(packet, whois, 1);
    }

    pub fn note_many(&mut self, packet: &SampledPacket, whois: &Whois, packets: u64) {
        let names = [&whois.roles[..], &whois.networks].concat();
        let class = Class { direction: packet.direction, is_node: whois.node.is_some(), names };
        let is_stranger = class.direction == Direction::Ingress
            && packet.hook.is_none()
            && !class.is_node
            && class.names.is_empty();
        let used = if class.is_node { &mut self.of_nodes } else { &mut self.of_others };
        let share = match (*used < ROOM, is_stranger) {
            (false, _) => Share { of_all: 0, of_one: 0 },
            (true, true) => STRANGERS,
            (true, false) if class.is_node && cluster_ports().contains(packet.proto_port) => RESERVED,
            (true, false) => NAMED,
        };
        let mut is_counted = false;
        if *used < ROOM || self.classes.contains_key(&class) {
            let samples = self.classes.entry(class).or_default();
            let before = samples.held;
            is_counted = samples.count(Kind::of(packet, whois), packet, packets, &share);
            *used += samples.held - before;
        }
        self.overflow += u64::from(!is_counted && !is_stranger);
    }

    /// One packet of each entry, and how many like it were noted.
    pub fn samples(&self) -> impl Iterator<Item = (SampledPacket, u64)> {
        self.classes.values().flat_map(|samples| samples.by_kind.values()).flatten().copied()
    }

    /// How many packets of a new kind found no room. Strangers' do not count: no rule would come of them.
    pub fn overflow(&self) -> u64 {
        self.overflow
    }
}

impl Samples {
    /// Counts the packets, and returns false if their kind is new and has no room.
    fn count(&mut self, kind: Kind, packet: &SampledPacket, packets: u64, share: &Share) -> bool {
        let peer = packet.peer();
        let has_room = self.held < share.of_all && self.held_by.get(&peer).is_none_or(|&n| n < share.of_one);
        if !has_room && !self.by_kind.contains_key(&kind) {
            return false;
        }
        let examples = self.by_kind.entry(kind).or_default();
        match examples.iter().position(|(sample, _)| sample.peer() == peer) {
            None if has_room && examples.len() < PEERS_PER_KIND => {
                examples.push((*packet, packets));
                *self.held_by.entry(peer).or_default() += 1;
                self.held += 1;
            }
            known => examples[known.unwrap_or(0)].1 += packets,
        }
        true
    }
}

impl Kind {
    fn of(packet: &SampledPacket, whois: &Whois) -> Self {
        let is_ingress = packet.direction == Direction::Ingress;
        // Egress to a network that is the whole internet is proposed by address too.
        let has_name = whois.node.is_some()
            || !whois.roles.is_empty()
            || whois.networks.iter().any(|name| is_ingress || name == "pods");
        let (is_stray, is_malformed) = (is_stray(packet), packet.part == Part::Malformed);
        // Each stray or malformed packet has a port of its own, and they would use up the peer's share.
        let is_noise = is_stray || is_malformed;
        Self {
            hook: packet.hook,
            peer: (!has_name).then(|| packet.peer()),
            destination: (is_ingress && !is_noise).then_some(packet.destination),
            proto_port: if is_noise { ProtoPort { port: 0, ..packet.proto_port } } else { packet.proto_port },
            is_stray,
            is_malformed,
        }
    }
}

/// Whether `packet` looks like a reply in a flow that the node does not know.
pub fn is_stray(packet: &SampledPacket) -> bool {
    let is_to_client = packet.proto_port.port >= FIRST_EPHEMERAL_PORT;
    match (packet.part, packet.proto_port.protocol) {
        (Part::Response, _) => true,
        (Part::Either, protocol::TCP) => is_to_client,
        (Part::Either, protocol::UDP) => is_to_client && packet.source_port < FIRST_EPHEMERAL_PORT,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn syn(source: u32, port: u16) -> SampledPacket {
        SampledPacket {
            link: None,
            direction: Direction::Ingress,
            hook: None,
            source: Ipv4Addr::from_bits(source).into(),
            destination: Ipv4Addr::new(10, 20, 0, 1).into(),
            source_port: 40000,
            proto_port: ProtoPort { protocol: protocol::TCP, port },
            part: Part::Request,
        }
    }

    fn in_network(name: &str) -> Whois {
        Whois { networks: vec![name.into()], ..Whois::default() }
    }

    #[test]
    fn scans_leave_room_for_members() {
        let (mut audit_store, pods) = (AuditStore::default(), in_network("pods"));
        let node = Whois { node: Some("worker-a".into()), ..Whois::default() };
        for port in 1..=u16::MAX {
            audit_store.note(&syn(1, port), &pods);
            audit_store.note(&syn(0x100_0000 + u32::from(port), port), &Whois::default());
            audit_store.note(&syn(0x200_0000 + u32::from(port), port), &in_network("internet"));
            audit_store.note(&SampledPacket { part: Part::Response, ..syn(3, port) }, &node);
        }
        let needed = [(syn(2, 80), &pods), (syn(2, 9100), &pods), (syn(3, 179), &node)];
        for (packet, whois) in needed {
            audit_store.note(&packet, whois);
            assert!(audit_store.samples().any(|sample| sample == (packet, 1)), "{packet:?}");
        }
        assert_eq!(
            audit_store.samples().count(),
            NAMED.of_one + STRANGERS.of_all + NAMED.of_all + 1 + needed.len()
        );
        assert_eq!(audit_store.overflow() as usize, 2 * usize::from(u16::MAX) - NAMED.of_one - NAMED.of_all);
    }

    #[test]
    fn a_busy_node_keeps_room_for_the_clusters_ports() {
        let (mut audit_store, node) =
            (AuditStore::default(), Whois { node: Some("a".into()), ..Whois::default() });
        (30000..31000).chain([179]).for_each(|port| audit_store.note(&syn(1, port), &node));
        assert!(audit_store.samples().any(|(sample, _)| sample == syn(1, 179)));
    }

    #[test]
    fn many_networks_cannot_take_the_room_of_nodes() {
        let mut audit_store = AuditStore::default();
        (0..2 * ROOM as u32).for_each(|n| audit_store.note(&syn(n, 22), &in_network(&n.to_string())));
        audit_store.note(&syn(u32::MAX, 22), &Whois { node: Some("worker-a".into()), ..Whois::default() });
        assert_eq!((audit_store.samples().count(), audit_store.classes.len()), (ROOM + 1, ROOM + 1));
    }
}
