//! From the last release's real binary to this one.

use std::time::Duration;

use nix::sys::signal::Signal;
use rolewall_lab::neighbour::Neighbour;
use rolewall_lab::prober::{DROPS, RULES};
use rolewall_lab::traffic::{at, carries};
use rolewall_lab::*;

on_each_backend!(an_upgrade_under_traffic_neither_leaks_nor_loses);

fn an_upgrade_under_traffic_neither_leaks_nor_loses(backend: Backend) {
    let egress = [
        "name: rest, action: deny, priority: 65535, to: [any], ports: [any]",
        "name: out, to: [any], ports: [53/udp, 448/udp, 443-1447/tcp]",
    ];
    for (policy, has_neighbour) in [
        (policy(&RULES), false),
        (egress_policy(&RULES, &egress), false),
        (egress_policy(&RULES, &egress), true),
    ] {
        let scene = Scene::new();
        let (Scene { node, stranger, .. }, pod) = (&scene, scene.masqueraded_pod());
        let _neighbour = has_neighbour.then(|| Neighbour::bystander(node));
        node.nft("table inet other {
            chain prerouting { type filter hook prerouting priority raw; th sport { 447, 448 } meta l4proto { tcp, udp } notrack; }
            chain output { type filter hook output priority raw; th dport { 447, 448 } meta l4proto { tcp, udp } notrack; }
        }");
        let launch = node.agent(backend).with_policy(&policy);
        let released = Launch { binary: artifact("LAB_RELEASED_BINARY"), ..launch.clone() }.start();
        let mut quiet = Vec::new();
        for (host, outside) in
            [node, &pod].into_iter().flat_map(|host| OUTSIDER.map(|outside| (host, outside)))
        {
            quiet.push(host.dial(stranger, outside, 1443 + quiet.len() as u16).open());
        }
        quiet.push(node.dial(stranger, OUTSIDER[0], 447).open());
        let (asker, untracked) = node.dial(stranger, OUTSIDER[0], 448).datagram_ends();
        let asked_from = asker.assert_reaches(&untracked, at(OUTSIDER[0], 448));
        let (client, server) = pod.dial(stranger, OUTSIDER[0], 53).datagram_ends();
        let from = client.assert_reaches(&server, at(OUTSIDER[0], 53));
        drop(server);

        let mut agent = None;
        let probes = scene.while_probing(Duration::from_micros(500), || {
            std::thread::sleep(traffic::SILENCE);
            released.stop(Signal::SIGTERM);
            agent = Some(launch.start());
            std::thread::sleep(2 * traffic::SILENCE);
        });
        agent.as_ref().unwrap().assert_drops(&[(DROPS, probes.to_closed_port)]);
        assert!(quiet.iter().all(|connection| carries(&connection.server, &connection.client, true)));
        stranger.udp(OUTSIDER[0], 53).assert_reaches(&client, from);
        untracked.assert_reaches(&asker, asked_from);
        scene.assert_protected();
    }
}
