//! Mutated and truncated frames: whatever the kernel makes of one, the oracle must allow it.

use std::time::Duration;

use fastrand::Rng;
use rolewall_lab::neighbour::Neighbour;
use rolewall_lab::oracle::{Node, Ports, Probe, Rule, World};
use rolewall_lab::packets::{ACK, GRE, ICMP, ICMPV6, Packet, SCTP, SYN, TCP, UDP, mend_ipv4_checksum, words};
use rolewall_lab::traffic::{Datagrams, ip};
use rolewall_lab::*;

use crate::encodings::encodings;

on_each_backend!(no_denied_frame_is_delivered);
on_backends!(ebpf_needs_no_help_from_nftables: xdp = Xdp, tc = Tc);
on_backends!(nor_beside_a_translator: xdp = Xdp, tc = Tc);

#[derive(Clone, Copy, PartialEq)]
enum Company {
    Nobody,
    Nftables,
    /// And nftables.
    Translator,
}

const OPEN: u16 = 4000;
const CLOSED: [u16; 2] = [4001, 50_000];
/// Bytes that mean something in a header.
const TELLING: [u8; 18] = [0, 1, 6, 8, 17, 43, 44, 51, 58, 59, 60, 0x20, 0x45, 0x46, 0x4f, 0x81, 0xa0, 0xff];

fn no_denied_frame_is_delivered(backend: Backend) {
    mutate_and_send(backend, Company::Nftables);
}

/// nftables looks again at each flow's first packet, which could hide a fault in the programs.
fn ebpf_needs_no_help_from_nftables(backend: Backend) {
    mutate_and_send(backend, Company::Nobody);
}

fn nor_beside_a_translator(backend: Backend) {
    mutate_and_send(backend, Company::Translator);
}

fn world() -> World {
    let ranges = |addresses: Addresses| addresses.map(|address| format!("{address}-{address}")).to_vec();
    let rule = Rule {
        policy: "a",
        name: "open".into(),
        // The outsider is named and left out, so that a frame that slips past `except` is seen too.
        from: [ranges(JOINER), ranges(OUTSIDER)].concat(),
        except: ranges(OUTSIDER),
        interfaces: Some(vec!["eth*"]),
        ports: [TCP, UDP, SCTP]
            .map(|protocol| Ports::Range(protocol, OPEN, OPEN))
            .into_iter()
            .chain([Ports::Message(ICMP, 8, Some(0)), Ports::Message(ICMPV6, 128, Some(0))])
            .collect(),
        ..Rule::default()
    };
    let elsewhere = Rule {
        policy: "a",
        name: "elsewhere".into(),
        from: vec!["any".into()],
        interfaces: Some(vec!["eth1"]),
        ports: vec![Ports::Any],
        ..Rule::default()
    };
    let node = Node { pool: None, addresses: CONTROLLER.map(ip).into(), pod_cidrs: vec![] };
    World { nodes: vec![node], rules: vec![rule, elsewhere], ..World::default() }
}

fn mutate_and_send(backend: Backend, company: Company) {
    let lab = Lab::new();
    let (node, sender) = (lab.bare_host("node"), lab.bare_host("sender"));
    node.cable("eth0", &sender, "eth0");
    node.join("eth0", CONTROLLER);
    node.sh("ip route add default dev eth0; ip -6 route add default dev eth0");
    // If the node never speaks, nothing can be a reply.
    node.nft(
        "table inet mute { chain output { type filter hook output priority -500; oifname eth0 drop; }; }",
    );
    let _neighbour = (company == Company::Translator).then(|| Neighbour::bystander(&node));
    let world = world();
    node.agent(backend).with_policy(&world.policy_text()).with_nodes(&world.nodes_text()).start().kill();
    if company == Company::Nobody {
        node.sh("nft delete table inet rolewall");
    }
    let protocols = |own: &'static str| {
        [TCP, UDP, SCTP, GRE, if own.contains(':') { ICMPV6 } else { ICMP }].map(|p| (own, p))
    };
    let receivers: Vec<_> =
        CONTROLLER.into_iter().flat_map(protocols).map(|(own, p)| (own, p, node.raw(own, p))).collect();
    receivers.iter().for_each(|(.., receiver)| receiver.0.set_nonblocking(true).unwrap());

    let (wire, mac, mut rng) = (sender.wire("eth0"), node.mac("eth0"), Rng::with_seed(seed()));
    let (total, mut delivered) = (rounds(40_000), 0);
    for round in 0..=total {
        let mut choices = encodings(&original(&mut rng), mac, rng.u16(..60_000));
        let (name, mut frames) = choices.swap_remove(rng.usize(..choices.len()));
        mutate(&mut frames, &mut rng);
        frames.iter().for_each(|frame| wire.send(frame));
        if round == total {
            std::thread::sleep(Duration::from_millis(200));
        }
        for (own, protocol, receiver) in &receivers {
            for probe in received(own, *protocol, receiver) {
                let verdict = world.evaluate(&probe);
                assert_eq!(
                    verdict.reason,
                    None,
                    "seed {}, round {round}, {name}: {probe:?} from {frames:02x?}",
                    seed()
                );
                delivered += 1;
            }
        }
    }
    assert!(delivered > total / 50, "only {delivered} were delivered, so the test shows little");
}

fn original(rng: &mut Rng) -> Packet {
    let family = rng.usize(..2);
    let (from, to) = (ip([JOINER, JOINER, OUTSIDER][rng.usize(..3)][family]), ip(CONTROLLER[family]));
    let closed = CLOSED[rng.usize(..2)];
    let ports = [[OPEN, closed], [closed, OPEN], [closed, closed]][rng.usize(..3)];
    // A parser that is off by a few bytes finds an open port here.
    let data = words(&[OPEN; 30]);
    match rng.u8(..8) {
        0..3 => Packet::tcp(from, to, ports, [SYN, ACK][rng.usize(..2)], &data),
        3..5 => Packet::udp(from, to, ports, &data),
        5 => Packet::new(from, to, SCTP, &[words(&ports), data].concat()),
        6 => Packet::icmp(from, to, [[8, 128][family] + rng.u8(..2), 0], &data),
        _ => Packet::new(from, to, GRE, &data),
    }
}

fn mutate(frames: &mut Vec<Vec<u8>>, rng: &mut Rng) {
    for _ in 0..rng.usize(1..4) {
        let which = rng.usize(..frames.len());
        // A second copy, once changed, overlaps the first if they are fragments.
        if rng.u8(..8) == 0 {
            frames.insert(which + rng.usize(..2), frames[which].clone());
        }
        let frame = &mut frames[which];
        let reach = [12, 28, 120][rng.usize(..3)];
        let at = rng.usize(12..frame.len().min(12 + reach));
        match rng.u8(..10) {
            0 => frame.truncate(rng.usize(14..=frame.len())),
            1 => drop(frame.splice(at..at, words(&[OPEN; 4][..rng.usize(1..=4)]))),
            2 if frame.len() > 22 => drop(frame.drain(at..frame.len().min(at + 8))),
            3 => frame[..6].copy_from_slice(&[[0xff; 6], [1, 0, 0x5e, 0, 0, 1], [2; 6]][rng.usize(..3)]),
            4..7 => frame[at] = TELLING[rng.usize(..TELLING.len())],
            _ => frame[at] ^= 1 << rng.u8(..8),
        }
        frame.resize(frame.len().max(14), 0);
        let tags = frame[12..]
            .chunks(4)
            .take_while(|tag| matches!(tag, [0x81, 0, _, _] | [0x88, 0xa8, _, _]))
            .count();
        if let [8, 0, packet @ ..] = &mut frame[12 + 4 * tags..] {
            mend_ipv4_checksum(packet);
        }
    }
}

/// What has reached a raw socket, as the kernel parsed it.
fn received(own: &str, protocol: u8, receiver: &Datagrams) -> Vec<Probe> {
    let mut probes = Vec::new();
    let mut buffer = [0; 2048];
    while let Ok((length, from)) = receiver.0.recv_from(&mut buffer) {
        let start = if from.is_ipv4() { usize::from(buffer[0] & 0x0f) * 4 } else { 0 };
        let (port, code) = match (protocol, &buffer[start..length]) {
            (TCP | UDP | SCTP, [_, _, high, low, ..]) => (u16::from_be_bytes([*high, *low]), 0),
            (ICMP | ICMPV6, [kind, rest @ ..]) => ((*kind).into(), rest.first().copied().unwrap_or(0)),
            _ => (0, 0),
        };
        probes.push(Probe { code, ..Probe::new(from.ip(), ip(own), protocol, port) });
    }
    probes
}
