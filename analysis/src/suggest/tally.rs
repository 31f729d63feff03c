//! The kinds of packet that one node has audited, in bounded memory.
//!
//! Nothing is ever pushed out. Each address has a share, each set of names has a share, and Nodes have
//! room of their own, so a scan fills only the scanner's part of the tally.

use std::collections::HashMap;
use std::net::IpAddr;

use rolewall_policy::cluster::Whois;
use rolewall_policy::net::{Direction, Part, Service, Sighting, cluster_services, protocol};

/// Samples of Nodes, and as many again of all other peers.
const ROOM: usize = 8192;
const NAMED: Share = Share { of_all: 2048, of_one: 256 };
/// For the cluster's own ports, so that a Node's other traffic cannot crowd out the overlay.
const RESERVED: Share = Share { of_all: NAMED.of_all + 256, of_one: NAMED.of_one + 32 };
const STRANGERS: Share = Share { of_all: 128, of_one: 8 };
/// Peers kept for each kind of packet, so that a scanner who came first does not hide a real client.
const WITNESSES: usize = 3;
const FIRST_EPHEMERAL_PORT: u16 = 32768;

/// How many samples a class of peers may hold, and each of its addresses.
struct Share {
    of_all: usize,
    of_one: usize,
}

#[derive(Default)]
pub struct Tally {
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
    by_kind: HashMap<Kind, Vec<(Sighting, u64)>>,
    held_by: HashMap<IpAddr, usize>,
    held: usize,
}

/// What sets packets of one class apart, as far as a rule could.
#[derive(PartialEq, Eq, Hash)]
struct Kind {
    /// Only where no name stands for it.
    peer: Option<IpAddr>,
    /// Only of ingress.
    destination: Option<IpAddr>,
    service: Service,
    is_stray: bool,
    is_malformed: bool,
}

impl Tally {
    /// `whois` is that of the sighting's peer.
    pub fn note(&mut self, sighting: &Sighting, whois: &Whois) {
        self.note_many(sighting, whois, 1);
    }

    pub fn note_many(&mut self, sighting: &Sighting, whois: &Whois, packets: u64) {
        let names = [&whois.roles[..], &whois.networks].concat();
        let class = Class { direction: sighting.direction, is_node: whois.node.is_some(), names };
        let is_stranger = class.direction == Direction::Ingress && !class.is_node && class.names.is_empty();
        let used = if class.is_node { &mut self.of_nodes } else { &mut self.of_others };
        let share = match (*used < ROOM, is_stranger) {
            (false, _) => Share { of_all: 0, of_one: 0 },
            (true, true) => STRANGERS,
            (true, false) if class.is_node && cluster_services().contains(sighting.service) => RESERVED,
            (true, false) => NAMED,
        };
        let mut is_counted = false;
        if *used < ROOM || self.classes.contains_key(&class) {
            let samples = self.classes.entry(class).or_default();
            let before = samples.held;
            is_counted = samples.count(Kind::of(sighting, whois), sighting, packets, &share);
            *used += samples.held - before;
        }
        self.overflow += u64::from(!is_counted && !is_stranger);
    }

    /// One packet of each entry, and how many like it were noted.
    pub fn samples(&self) -> impl Iterator<Item = (Sighting, u64)> {
        self.classes.values().flat_map(|samples| samples.by_kind.values()).flatten().copied()
    }

    /// How many packets of a new kind found no room. Strangers' do not count: no rule would come of them.
    pub fn overflow(&self) -> u64 {
        self.overflow
    }
}

impl Samples {
    /// False if the kind is new and has no room.
    fn count(&mut self, kind: Kind, sighting: &Sighting, packets: u64, share: &Share) -> bool {
        let peer = sighting.peer();
        let has_room = self.held < share.of_all && self.held_by.get(&peer).is_none_or(|&n| n < share.of_one);
        if !has_room && !self.by_kind.contains_key(&kind) {
            return false;
        }
        let witnesses = self.by_kind.entry(kind).or_default();
        match witnesses.iter().position(|(sample, _)| sample.peer() == peer) {
            None if has_room && witnesses.len() < WITNESSES => {
                witnesses.push((*sighting, packets));
                *self.held_by.entry(peer).or_default() += 1;
                self.held += 1;
            }
            known => witnesses[known.unwrap_or(0)].1 += packets,
        }
        true
    }
}

impl Kind {
    fn of(sighting: &Sighting, whois: &Whois) -> Self {
        let is_ingress = sighting.direction == Direction::Ingress;
        // Egress to a network that is the whole internet is proposed by address too.
        let has_name = whois.node.is_some()
            || !whois.roles.is_empty()
            || whois.networks.iter().any(|name| is_ingress || name == "pods");
        let (is_stray, is_malformed) = (is_stray(sighting), sighting.part == Part::Malformed);
        // Each of these has a port of its own, and they would use up the peer's share.
        let is_noise = is_stray || is_malformed;
        Self {
            peer: (!has_name).then(|| sighting.peer()),
            destination: (is_ingress && !is_noise).then_some(sighting.destination),
            service: if is_noise { Service { port: 0, ..sighting.service } } else { sighting.service },
            is_stray,
            is_malformed,
        }
    }
}

/// Whether it looks like a reply in a flow that the node does not know.
pub(super) fn is_stray(sighting: &Sighting) -> bool {
    let is_to_client = sighting.service.port >= FIRST_EPHEMERAL_PORT;
    match (sighting.part, sighting.service.protocol) {
        (Part::Response, _) => true,
        (Part::Either, protocol::TCP) => is_to_client,
        (Part::Either, protocol::UDP) => is_to_client && sighting.source_port < FIRST_EPHEMERAL_PORT,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn syn(source: u32, port: u16) -> Sighting {
        Sighting {
            direction: Direction::Ingress,
            source: Ipv4Addr::from_bits(source).into(),
            destination: Ipv4Addr::new(10, 20, 0, 1).into(),
            source_port: 40000,
            service: Service { protocol: protocol::TCP, port },
            part: Part::Request,
        }
    }

    fn in_network(name: &str) -> Whois {
        Whois { networks: vec![name.into()], ..Whois::default() }
    }

    #[test]
    fn scans_leave_room_for_members() {
        let (mut tally, pods) = (Tally::default(), in_network("pods"));
        let node = Whois { node: Some("worker-a".into()), ..Whois::default() };
        for port in 1..=u16::MAX {
            tally.note(&syn(1, port), &pods);
            tally.note(&syn(0x100_0000 + u32::from(port), port), &Whois::default());
            tally.note(&syn(0x200_0000 + u32::from(port), port), &in_network("internet"));
            tally.note(&Sighting { part: Part::Response, ..syn(3, port) }, &node);
        }
        let needed = [(syn(2, 80), &pods), (syn(2, 9100), &pods), (syn(3, 179), &node)];
        for (sighting, whois) in needed {
            tally.note(&sighting, whois);
            assert!(tally.samples().any(|sample| sample == (sighting, 1)), "{sighting:?}");
        }
        assert_eq!(
            tally.samples().count(),
            NAMED.of_one + STRANGERS.of_all + NAMED.of_all + 1 + needed.len()
        );
        assert_eq!(tally.overflow() as usize, 2 * usize::from(u16::MAX) - NAMED.of_one - NAMED.of_all);
    }

    #[test]
    fn a_busy_node_keeps_room_for_the_clusters_ports() {
        let (mut tally, node) = (Tally::default(), Whois { node: Some("a".into()), ..Whois::default() });
        (30000..31000).chain([179]).for_each(|port| tally.note(&syn(1, port), &node));
        assert!(tally.samples().any(|(sample, _)| sample == syn(1, 179)));
    }

    #[test]
    fn many_networks_cannot_take_the_room_of_nodes() {
        let mut tally = Tally::default();
        (0..2 * ROOM as u32).for_each(|n| tally.note(&syn(n, 22), &in_network(&n.to_string())));
        tally.note(&syn(u32::MAX, 22), &Whois { node: Some("worker-a".into()), ..Whois::default() });
        assert_eq!((tally.samples().count(), tally.classes.len()), (ROOM + 1, ROOM + 1));
    }
}
