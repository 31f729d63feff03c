//! The packets of each flood.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};

use anyhow::{Context, Result};
use fastrand::Rng;
use rolewall_lab::packets::{ACK, Packet, SYN, TCP, frame};
use rolewall_lab::traffic::{ARRIVAL, at, ip};
use rolewall_lab::{CONTROLLER, scale};

use super::contenders::{Contender, VXLAN_PORT, Verdict, answer, client_port};
use super::policies::{FLOWS, NODES, PREFIXES, RULES};

/// In a round. Most rounds this short are not interrupted.
pub const PACKETS: usize = 2048;
pub const FEW_FLOWS: u32 = 1024;
const CONNECTIONS: usize = 128;
/// How many different packets a flood has, so that no round finds the last one's in a cache.
pub const VARIETY: usize = 16 * PACKETS;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flooding {
    Syns,
    Acks,
    Datagrams,
}

/// What a contender is sent. The verdict is the policy's.
pub struct Load {
    pub packets: Vec<Packet>,
    pub verdict: Verdict,
    /// Whether one of rolewall's rules counts each.
    pub is_counted: bool,
    _sockets: Vec<TcpStream>,
}

impl Load {
    fn new(verdict: Verdict, count: usize, mut packet: impl FnMut(&mut Rng) -> Packet) -> Self {
        let mut rng = Rng::with_seed(1);
        let packets = (0..count).map(|_| packet(&mut rng)).collect();
        Self { packets, verdict, is_counted: true, _sockets: Vec::new() }
    }

    /// To etcd, from random sources and ports.
    pub fn syns() -> Self {
        Self::new(Verdict::Drop, VARIETY, |rng| {
            syn(Ipv4Addr::from_bits(rng.u32(11 << 24..99 << 24)), 2379, rng)
        })
    }

    /// To the API, from 1,024 sources.
    pub fn syns_from_a_few() -> Self {
        Self::new(Verdict::Drop, VARIETY, |rng| {
            syn(Ipv4Addr::from_bits(11 << 24 | rng.u32(..1024)), 6443, rng)
        })
    }

    pub fn syns_from_pods() -> Self {
        Self::new(Verdict::Drop, VARIETY, |rng| syn(Ipv4Addr::new(10, 244, 0, rng.u8(2..255)), 2379, rng))
    }

    /// In both families, from the large policy's Nodes and prefixes to its rules' ports. Half of the ACKs and
    /// datagrams go to the ports of the node's own flows instead.
    pub fn spread(kind: Flooding) -> Self {
        Self::new(Verdict::Drop, VARIETY, |rng| {
            let node = rng.usize(..NODES);
            // The rule of another pool than the Node's.
            let rule = (node + rng.usize(1..scale::POOLS)) % RULES;
            let (from, to) = ends(if rng.bool() {
                node_address(node, rng)
            } else {
                scale::prefix(rng.usize(..PREFIXES)).0
            });
            let port = match kind != Flooding::Syns && rng.bool() {
                true => client_port(rng.u32(..)),
                false => scale::FIRST_PORT + rule as u16,
            };
            let ports = [rng.u16(1024..), port];
            match kind {
                Flooding::Syns => Packet::tcp(from, to, ports, SYN, &[]),
                Flooding::Acks => Packet::tcp(from, to, ports, ACK, &[]),
                Flooding::Datagrams => Packet::udp(from, to, ports, &[0; 20]),
            }
        })
    }

    pub fn vxlan(flows: usize) -> Self {
        Self::new(Verdict::Pass, flows, |rng| vxlan(Ipv4Addr::new(10, 20, 1, rng.u8(1..255)), rng))
    }

    /// In both families, from workers by their range or, with `is_large`, from the large cluster's Nodes.
    pub fn spread_vxlan(is_large: bool) -> Self {
        Self::new(Verdict::Pass, 2 * NODES, |rng| match (is_large, rng.bool()) {
            (true, _) => vxlan(node_address(rng.usize(..NODES), rng), rng),
            (false, true) => vxlan(Ipv4Addr::new(10, 20, 1, rng.u8(1..255)), rng),
            (false, false) => vxlan(Ipv6Addr::new(0xfd20, 0, 0, 0, 0, 0, 1, rng.u16(1..)), rng),
        })
    }

    /// To the flows that the node has opened.
    pub fn answers(is_large: bool) -> Self {
        let flows = if is_large { FLOWS } else { FEW_FLOWS };
        let mut load = Self::new(Verdict::Pass, VARIETY, |rng| answer(rng.u32(..flows)));
        load.is_counted = false;
        load
    }

    /// Opens real connections to the kubelet's port, and repeats the last ACK of each handshake. To
    /// conntrack that is an established segment, and TCP does not answer it.
    pub fn established(contender: &Contender) -> Result<Self> {
        let (sender, to) = (&contender.senders[0], at(CONTROLLER[0], 10250));
        let listener = contender.node.enter(|| TcpListener::bind(to))?;
        let tap = contender.node.receiver(sender.link, 0x0800);
        let (mut packets, mut sockets) = (Vec::new(), Vec::new());
        for _ in 0..CONNECTIONS {
            let client = sender.host.enter(|| TcpStream::connect_timeout(&to, ARRIVAL))?;
            let segments = std::iter::from_fn(|| Some(tap.receive_within(ARRIVAL)?.split_off(14 + 20)));
            let mut ack =
                segments.take(8).find(|segment| segment.get(13) == Some(&ACK)).context("no ACK came")?;
            // A veth leaves the checksum unfinished.
            ack[16..18].fill(0);
            packets.push(Packet::new(client.local_addr()?.ip(), to.ip(), TCP, &ack).with_checksum_at(16));
            sockets.extend([client, listener.accept()?.0]);
        }
        Ok(Self { packets, verdict: Verdict::Pass, is_counted: true, _sockets: sockets })
    }
}

fn node_address(number: usize, rng: &mut Rng) -> IpAddr {
    let (ipv4, ipv6) = scale::node_addresses(number);
    if rng.bool() { ipv4.into() } else { ipv6.into() }
}

fn ends(source: impl Into<IpAddr>) -> (IpAddr, IpAddr) {
    let source = source.into();
    (source, ip(CONTROLLER[usize::from(source.is_ipv6())]))
}

fn syn(source: impl Into<IpAddr>, port: u16, rng: &mut Rng) -> Packet {
    let (from, to) = ends(source);
    Packet::tcp(from, to, [rng.u16(1024..), port], SYN, &[])
}

fn vxlan(source: impl Into<IpAddr>, rng: &mut Rng) -> Packet {
    let (from, to) = ends(source);
    // Each family has a link of its own. The frame inside is for another host, so it goes no further than that link.
    let header = [8, 0, 0, 0, 0, 0, 1 + u8::from(to.is_ipv6()), 0];
    let inner = frame([2, 0, 0, 0, 0, 0x55], 0x0800, &[0; 78]);
    Packet::udp(from, to, [rng.u16(1024..), VXLAN_PORT], &[&header[..], &inner].concat())
}
