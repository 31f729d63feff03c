//! Every legal way to write a packet has the same verdict.

use rolewall_lab::neighbour::Neighbour;
use rolewall_lab::packets::{DESTINATION_OPTIONS, HOP_BY_HOP, Packet, ROUTING, SYN, TCP, UDP, tagged};
use rolewall_lab::traffic::{at, ip};
use rolewall_lab::*;

on_each_backend!(
    large_datagrams_arrive_whole_or_never,
    each_encoding_has_the_same_verdict,
    cut_headers_are_malformed
);

fn large_datagrams_arrive_whole_or_never(backend: Backend) {
    let Scene { node, friend, .. } = &Scene::new();
    let _agent = node.agent(backend).start();
    let large: Vec<_> = (0..4000).map(|index| index as u8).collect();
    for (own, peer) in CONTROLLER.into_iter().zip(JOINER) {
        for (port, is_open) in [(8472, true), (8473, false)] {
            let (client, server) = friend.dial(node, own, port).datagram_ends();
            client.send(&large, at(own, port));
            assert_eq!(server.receive(is_open).map(|(received, _)| received), is_open.then(|| large.clone()));
        }
        let (client, server) = node.dial(friend, peer, 53).datagram_ends();
        client.send(&large, at(peer, 53));
        server.send(&large, server.receive(true).unwrap().1);
        assert_eq!(client.receive(true).unwrap().0, large);
    }
}

/// The frames of each way to send `packet`.
pub fn encodings(packet: &Packet, mac: [u8; 6], id: u16) -> Vec<(&'static str, Vec<Vec<u8>>)> {
    let frames = |packets: Vec<Packet>| packets.iter().map(|packet| packet.frame(mac)).collect::<Vec<_>>();
    let plain = packet.frame(mac);
    let mut encodings = vec![
        ("plain", vec![plain.clone()]),
        ("padded", vec![[&plain[..], &[0; 40]].concat()]),
        ("priority tag", vec![tagged(&plain, 0x8100, 0xa000)]),
        ("two priority tags", vec![tagged(&tagged(&plain, 0x8100, 0), 0x88a8, 0)]),
        ("fragments", frames(packet.fragments(id, 24))),
        ("last fragment first", frames(packet.fragments(id + 1, 24).into_iter().rev().collect())),
    ];
    let behind = |headers: &[(u8, usize)]| {
        headers.iter().rfold(packet.clone(), |inner, &(kind, length)| inner.behind_padding(kind, length))
    };
    if packet.source.is_ipv6() {
        let full_chain =
            [(HOP_BY_HOP, 8), (DESTINATION_OPTIONS, 16), (ROUTING, 24), (DESTINATION_OPTIONS, 8)];
        let options_in_fragments = behind(&[(DESTINATION_OPTIONS, 8)]).fragments(id + 3, 32);
        encodings.extend([
            ("hop-by-hop options", frames(vec![behind(&[(HOP_BY_HOP, 8)])])),
            ("long options", frames(vec![behind(&[(DESTINATION_OPTIONS, 248)])])),
            ("a full chain", frames(vec![behind(&full_chain)])),
            ("an atomic fragment", frames(packet.fragments(id + 2, 1024))),
            (
                "options in fragments",
                frames(
                    options_in_fragments.into_iter().map(|part| part.behind_padding(HOP_BY_HOP, 8)).collect(),
                ),
            ),
        ]);
    } else {
        let with_options = |length| Packet { options: vec![1; length], ..packet.clone() };
        encodings.extend([
            ("an option", frames(vec![with_options(4)])),
            ("the most options", frames(vec![with_options(40)])),
            ("options and fragments", frames(with_options(8).fragments(id + 2, 24))),
            ("the smallest fragments", frames(packet.fragments(id + 3, 8))),
        ]);
    }
    encodings
}

fn each_encoding_has_the_same_verdict(backend: Backend) {
    let scene = Scene::new();
    let agent = scene.node.agent(backend).start();
    assert_encodings_are_filtered(&scene, 7000, 0);
    // There, eBPF passes some packets to high ports as possible replies.
    let launch = agent.kill();
    let _neighbour = Neighbour::bystander(&scene.node);
    let _agent = launch.start();
    assert_encodings_are_filtered(&scene, 50_000, 10);
}

fn assert_encodings_are_filtered(Scene { node, friend, .. }: &Scene, closed_port: u16, first_id: u16) {
    let (wire, mac) = (friend.wire("eth0"), node.mac("eth0"));
    for (own, peer) in CONTROLLER.into_iter().zip(JOINER) {
        let (from, to) = (ip(peer), ip(own));
        for (protocol, open_port) in [(TCP, 2379), (UDP, 8472)] {
            // It gets whatever a listener on any port would.
            let receiver = node.raw(own, protocol);
            let packet = |port| match protocol {
                TCP => Packet::tcp(from, to, [40_000, port], SYN, &[9; 60]),
                _ => Packet::udp(from, to, [40_000, port], &[9; 60]),
            };
            let (allowed, denied) = (packet(open_port), packet(closed_port));
            let id = first_id + u16::from(protocol) * 100;
            for ((name, allowed_frames), (_, denied_frames)) in
                encodings(&allowed, mac, id).into_iter().zip(encodings(&denied, mac, id + 50))
            {
                denied_frames.iter().chain(&allowed_frames).for_each(|frame| wire.send(frame));
                let (received, _) =
                    receiver.receive(true).unwrap_or_else(|| panic!("{name} to {own} was lost"));
                assert!(received.ends_with(&allowed.payload), "{name} to {own} got in");
            }
            assert_eq!(receiver.receive(false), None);
        }
    }
}

fn cut_headers_are_malformed(backend: Backend) {
    let Scene { node, friend, .. } = &Scene::new();
    let agent = node.agent(backend).with_rules(&["name: all, from: [any], ports: [any]"]).start();
    let (wire, mac, mut expected) = (friend.wire("eth0"), node.mac("eth0"), Counts::default());
    for (to, from) in CONTROLLER.map(ip).into_iter().zip(JOINER.map(ip)) {
        let tcp = Packet::tcp(from, to, [40_000, 2379], SYN, &[]);
        let cut = |packet: &Packet, length: usize| Packet {
            payload: packet.payload[..length].into(),
            ..packet.clone()
        };
        let mut short_offset = tcp.clone();
        short_offset.payload[12] = 4 << 4;
        let (udp, ping) =
            (Packet::udp(from, to, [40_000, 8472], &[]), Packet::icmp(from, to, [8, 0], &[0; 4]));
        for packet in [cut(&tcp, 19), cut(&tcp, 4), short_offset, cut(&udp, 7), cut(&ping, 4)] {
            // The padding is not the packet's, though it would complete the header.
            wire.send(&[packet.frame(mac), vec![0x50; 20]].concat());
            expected.add("default/malformed", 1, packet.bytes().len() as u64);
            agent.assert_counts(&expected, &format!("{packet:?}"));
        }
    }
}
