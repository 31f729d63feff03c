//! Floods, and flow tables that fill.

use std::net::Ipv4Addr;
use std::time::Duration;

use aya::maps::{HashMap, Map, MapData};
use rolewall_lab::packets::{Packet, SYN};
use rolewall_lab::prober::{DROPS, RULES};
use rolewall_lab::traffic::{carries, ip};
use rolewall_lab::*;

on_each_backend!(a_flood_makes_no_state_and_starves_nothing, a_pods_million_flows_cut_no_connection);

fn send(host: &Host, to: [u8; 6], count: usize, packet: impl Fn(u32) -> Packet) {
    let wire = host.wire("eth0");
    for start in (0..count as u32).step_by(100) {
        wire.send_all(&(start..start + 100).map(|number| packet(number).frame(to)).collect::<Vec<_>>());
    }
}

fn a_flood_makes_no_state_and_starves_nothing(backend: Backend) {
    let scene = Scene::new();
    let Scene { node, friend, .. } = &scene;
    let agent = node.agent(backend).with_rules(&RULES).start();
    let count = rounds(100_000);
    let probes = scene.while_probing(Duration::from_millis(1), || {
        send(friend, node.mac("eth0"), count, |number| {
            let (from, ports) = (
                Ipv4Addr::from_bits(11 << 24 | number).into(),
                [number as u16, 40_000 + number as u16 % 20_000],
            );
            match number % 2 {
                0 => Packet::tcp(from, ip(CONTROLLER[0]), ports, SYN, &[]),
                _ => Packet::udp(from, ip(CONTROLLER[0]), ports, &[]),
            }
        });
    });
    agent.assert_drops(&[("default/no-rule", count as u64), (DROPS, probes.to_closed_port)]);
    let conntrack = node.sh("conntrack -L -f ipv4");
    assert!(conntrack.contains(OUTSIDER[0]) && !conntrack.contains("src=11."));
}

fn a_pods_million_flows_cut_no_connection(backend: Backend) {
    let scene = Scene::new();
    let (Scene { node, friend, stranger, .. }, pod) = (&scene, scene.masqueraded_pod());
    node.sh("ip neighbour add 10.20.200.1 lladdr 02:00:00:00:00:99 dev eth0; ip route add 11.0.0.0/8 via 10.20.200.1");
    let agent = node.agent(backend).start();
    let mut watches = vec![node.dial(stranger, OUTSIDER[0], 6443).open()];
    if backend != Backend::Nftables {
        // As a pod would have done with connections that it kept open.
        let map =
            MapData::from_pin(agent.launch.pin_dir.join("rolewall_settled_v1")).and_then(Map::from_map_data);
        let mut settled: HashMap<_, [u32; 10], [u32; 2]> = map.unwrap().try_into().unwrap();
        assert!((0..1 << 20).any(|number| settled.insert([number; 10], [u32::MAX, 1], 0).is_err()));
    }
    watches.push(node.dial(stranger, OUTSIDER[1], 6443).open());
    let inbound = friend.dial(node, CONTROLLER[0], 2380).open();
    watches.iter().chain([&inbound]).for_each(traffic::Connection::assert_alive);

    send(&pod, node.mac("pod0"), rounds(1_000_000), |number| {
        Packet::tcp(ip(POD[0]), Ipv4Addr::from_bits(11 << 24 | number).into(), [40_000, 80], SYN, &[])
    });
    assert!(watches.iter().all(|watch| carries(&watch.server, &watch.client, true)));
    inbound.assert_alive();
    scene.assert_protected();

    // A new agent looks at the tables at once.
    let (agent, table) =
        (agent.kill().start(), if backend == Backend::Nftables { "conntrack" } else { "opened" });
    let metric = |name| agent.metrics().0.get(&format!("rolewall_{name}{{table=\"{table}\"}}")).copied();
    let is_filling = |(flows, capacity): (f64, f64)| flows > 0.8 * capacity.min(rounds(1_000_000) as f64);
    wait_until("the pressure shows", || metric("flows").zip(metric("flow_capacity")).is_some_and(is_filling));
}
