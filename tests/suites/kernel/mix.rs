//! A random mix of flows fares as it does on a host with a usual stateful nftables ruleset.

use std::net::SocketAddr;

use fastrand::Rng;
use rolewall_lab::traffic::{Connection, Datagrams, at};
use rolewall_lab::*;

on_each_backend!(what_stateful_nftables_delivers_is_delivered);

const RULES: [&str; 2] = [
    "name: app, from: [any], ports: [12000-19999/tcp, 12000-19999/udp, 61000-64999/tcp, 61000-64999/udp]",
    "name: ping, from: [any], ports: [ping]",
];
const REFERENCE: &str = "
    table inet reference {
        chain input {
            type filter hook input priority filter; policy drop
            ct state established,related accept
            meta l4proto { tcp, udp } th dport { 12000-19999, 61000-64999 } accept
            icmp type echo-request accept
            icmpv6 type { echo-request, nd-neighbor-solicit, nd-neighbor-advert } accept
        }
    }";
const NODE_PORTS: &str = "
    table inet proxy {
        chain prerouting {
            type nat hook prerouting priority dstnat
            iifname eth0 meta l4proto { tcp, udp } th dport 16000-19999 dnat ip to 10.244.0.2
            iifname eth0 meta l4proto { tcp, udp } th dport 16000-19999 dnat ip6 to fd44::2
        }
    }";

enum Flow {
    Stream(Connection),
    /// Each end, and where it sends to.
    Datagrams([(Datagrams, SocketAddr); 2]),
}

fn what_stateful_nftables_delivers_is_delivered(backend: Backend) {
    let reference = Scene::new();
    reference.node.nft(REFERENCE);
    let expected = play(&reference, None, || ());
    assert!(
        expected.contains(&false) && expected.iter().filter(|&&passed| passed).count() > expected.len() / 2
    );
    drop(reference);

    let scene = Scene::new();
    let mut agent = Some(scene.node.agent(backend).with_rules(&RULES).start());
    // The flows also live through restarts.
    let restart = || agent = agent.take().map(|agent| agent.kill().start());
    assert_eq!(play(&scene, Some(&expected), restart), expected, "seed {}", seed());
}

/// Returns whether each step got through.
fn play(scene: &Scene, expected: Option<&[bool]>, mut interlude: impl FnMut()) -> Vec<bool> {
    let Scene { node, stranger, .. } = scene;
    let pod = scene.masqueraded_pod();
    node.nft(NODE_PORTS);
    let (mut rng, mut flows, mut outcomes) = (Rng::with_seed(seed()), Vec::new(), Vec::new());
    // Each flow has a port of its own, since two sockets on one port would take each other's packets.
    let mut opened = 0;
    for step in 0..rounds(600) {
        if step % 250 == 50 {
            interlude();
        }
        let family = rng.usize(..2);
        let (own, outside, number) = (CONTROLLER[family], OUTSIDER[family], opened);
        let (client, server, address, port) = match rng.u8(..21) {
            _ if step == 0 => (stranger, node, own, 24_000),
            0..4 => (node, stranger, outside, 12_000 + number),
            4..10 => (&pod, stranger, outside, 16_000 + number),
            10..13 => (stranger, node, own, 12_000 + number),
            13..16 => (stranger, node, own, 61_000 + number),
            16..20 => (stranger, &pod, own, 16_000 + number),
            _ => (stranger, node, own, 24_000 + number),
        };
        let may_pass = expected.map_or(!(24_000..28_000).contains(&port), |expected| expected[step]);
        let dial = client.dial(server, address, port);
        let action = rng.u8(..if flows.is_empty() { 2 } else { 10 });
        opened += u16::from(action < 2);
        let passed = match action {
            0 => dial.connect(may_pass).map(|connection| flows.push(Flow::Stream(connection))).is_some(),
            1 => {
                let (client, server) = dial.datagram_ends();
                client.send(b"first", at(address, port));
                let from = server.receive(may_pass).map(|(_, from)| from);
                from.map(|from| flows.push(Flow::Datagrams([(client, at(address, port)), (server, from)])))
                    .is_some()
            }
            2 => client.pings(address, true),
            3 => {
                if let Flow::Stream(connection) = flows.swap_remove(rng.usize(..flows.len())) {
                    connection.assert_closes(rng.bool());
                }
                true
            }
            _ => exercise(&flows[rng.usize(..flows.len())], &mut rng),
        };
        outcomes.push(passed);
    }
    outcomes
}

fn exercise(flow: &Flow, rng: &mut Rng) -> bool {
    match flow {
        Flow::Stream(connection) => {
            connection.assert_transfers(rng.usize(1..100_000));
            true
        }
        Flow::Datagrams(ends) => {
            let (sender, payload) = (rng.usize(..2), vec![7; rng.usize(..5000)]);
            ends[sender].0.send(&payload, ends[sender].1);
            ends[1 - sender].0.receive(true).is_some_and(|(received, _)| received == payload)
        }
    }
}
