//! A random mix of flows fares as it does on a host with a usual stateful nftables ruleset.

use std::net::SocketAddr;

use fastrand::Rng;
use rolewall_lab::traffic::{Connection, Datagrams, at};
use rolewall_lab::*;

use crate::overload::{fill_filter, fill_sets, open_flows, route_to_nowhere};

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
            iifname != pod0 meta l4proto { tcp, udp } th dport 16000-19999 dnat ip to 10.244.0.2
            iifname != pod0 meta l4proto { tcp, udp } th dport 16000-19999 dnat ip6 to fd44::2
        }
    }";
/// The servers on every other high port are untracked. Masquerade may pick such a port too, so pods' replies are left out.
const UNTRACKED: &str = "
    table inet other {
        chain untrack { th dport 61000-64999 th dport & 1 == 1 notrack; th sport 61000-64999 th sport & 1 == 1 notrack; }
        chain prerouting {
            type filter hook prerouting priority raw
            iifname != pod0 meta l4proto { tcp, udp } th sport != 16000-19999 jump untrack
        }
        chain output { type filter hook output priority raw; meta l4proto { tcp, udp } jump untrack; }
    }";

enum Flow {
    Stream(Connection),
    /// Each end, and where it sends to.
    Datagrams([(Datagrams, SocketAddr); 2]),
}

fn what_stateful_nftables_delivers_is_delivered(backend: Backend) {
    let reference = scene_with_two_uplinks();
    reference.node.nft(REFERENCE);
    let expected = play(&reference, None, || ());
    assert!(
        expected.contains(&false) && expected.iter().filter(|&&passed| passed).count() > expected.len() / 2
    );
    drop(reference);

    let scene = scene_with_two_uplinks();
    let launch = scene.node.agent(backend).with_rules(&RULES).with_arguments(&["--interface=eth*"]);
    let mut agent = Some(launch.start());
    // The flows also live through restarts, and the later ones find our tables full.
    let mut restarts = 0;
    let restart = || {
        agent = agent.take().map(|agent| agent.kill().start());
        restarts += 1;
        if restarts == 2 {
            fill_filter(&launch.pin_dir);
            fill_sets(&scene, (seed() as usize + backend as usize) % 2, 64_999);
            let overflows = agent.as_ref().unwrap().metrics().get("rolewall_flow_overflows_total");
            assert_eq!(overflows > 0.0, rounds(530_000) > 1 << 19);
        }
    };
    let outcomes = play(&scene, Some(&expected), restart);
    let first_difference = outcomes.iter().zip(&expected).position(|(ours, theirs)| ours != theirs);
    assert_eq!(first_difference, None, "seed {}", seed());
}

fn scene_with_two_uplinks() -> Scene {
    let scene = Scene::new();
    scene.node.nft(NODE_PORTS);
    // Filling our tables can take longer than conntrack would keep a flow of datagrams.
    for timeout in ["udp_timeout", "udp_timeout_stream"] {
        scene.node.set(&format!("netfilter/nf_conntrack_{timeout}"), "3000");
    }
    scene.node.cable("eth1", &scene.stranger, "eth1");
    scene.node.address("eth1", &["192.0.2.1/24", "fd99::1/64"]);
    scene.stranger.address("eth1", &["192.0.2.2/24", "fd99::2/64"]);
    scene
}

/// Moves what the stranger sends to the second uplink, or back. The node always sends by the first.
fn change_path(stranger: &Host) {
    for (family, gateway) in ["192.0.2.1", "fd99::1"].into_iter().enumerate() {
        let route = format!("{} via {gateway} src {}", CONTROLLER[family], OUTSIDER[family]);
        stranger.sh(&format!("ip route del {route} || ip route add {route}"));
    }
}

/// Returns whether each step got through.
fn play(scene: &Scene, expected: Option<&[bool]>, mut interlude: impl FnMut()) -> Vec<bool> {
    let Scene { node, stranger, .. } = scene;
    let pod = scene.masqueraded_pod();
    node.nft(UNTRACKED);
    route_to_nowhere(node);
    let (mut rng, mut flows, mut outcomes) = (Rng::with_seed(seed()), Vec::<(Flow, bool)>::new(), Vec::new());
    // Each flow has a port of its own, since two sockets on one port would take each other's packets.
    let mut opened = 0;
    for step in 0..rounds(600) {
        if step % 250 == 50 {
            interlude();
        }
        match rng.u8(..120) {
            0 | 1 => change_path(stranger),
            2 => open_flows(node, &pod, rounds(20_000)),
            3 => {
                // What NAT has translated is lost with conntrack's entry, on any host.
                flows.retain(|(_, outlasts_a_flush)| *outlasts_a_flush);
                node.sh("conntrack -F");
                // The reference lets in nothing of a lost connection until its client has spoken.
                for (flow, _) in &flows {
                    if let Flow::Stream(connection) = flow {
                        connection.assert_transfers(1);
                    }
                }
            }
            _ => {}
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
        let (is_translated, is_inbound) = ((16_000..20_000).contains(&port), address == own);
        let action = rng.u8(..if flows.is_empty() { 2 } else { 10 });
        opened += u16::from(action < 2);
        let passed = match action {
            0 => dial
                .connect(may_pass)
                .map(|connection| flows.push((Flow::Stream(connection), !is_translated)))
                .is_some(),
            1 => {
                let (client, server) = dial.datagram_ends();
                client.send(b"first", at(address, port));
                let from = server.receive(may_pass).map(|(_, from)| from);
                let flow = from.map(|from| Flow::Datagrams([(client, at(address, port)), (server, from)]));
                flow.map(|flow| flows.push((flow, is_inbound && !is_translated))).is_some()
            }
            2 => client.pings(address, true),
            3 => {
                if let (Flow::Stream(connection), _) = flows.swap_remove(rng.usize(..flows.len())) {
                    connection.assert_closes(rng.bool());
                }
                true
            }
            _ => exercise(&flows[rng.usize(..flows.len())].0, &mut rng),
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
