//! WireGuard, IPIP and IPsec, and SCTP.

use rolewall_lab::packets::{SCTP, TCP, UDP};
use rolewall_lab::*;

on_backends!(wireguard_as_the_uplink: auto = Auto, tc = Tc, nftables = Nftables);
on_each_backend!(tunnels_are_no_way_around, ipsec_is_no_way_around, sctp_is_filtered_and_tracked);

/// The node's and the stranger's, inside a tunnel.
const INNER: [&str; 2] = ["192.0.2.1", "192.0.2.2"];

fn add_wireguard(scene: &Scene) {
    let ends = [&scene.node, &scene.stranger];
    let keys = ends.map(|host| host.sh("umask 077; wg genkey | tee key | wg pubkey"));
    for (end, peer) in [(0, OUTSIDER[0]), (1, CONTROLLER[0])] {
        let key = keys[1 - end].trim();
        ends[end].sh(&format!(
            "ip link add tunnel type wireguard
             wg set tunnel listen-port 51820 private-key key peer {key} endpoint {peer}:51820 allowed-ips 0.0.0.0/0
             ip address add {}/24 dev tunnel; ip link set tunnel up",
            INNER[end]
        ));
    }
}

fn add_ipip(scene: &Scene) {
    for (host, inner, peer) in
        [(&scene.node, INNER[0], OUTSIDER[0]), (&scene.stranger, INNER[1], CONTROLLER[0])]
    {
        host.sh(&format!(
            "ip link add tunnel up type ipip remote {peer}; ip address add {inner}/24 dev tunnel"
        ));
    }
}

fn assert_filtered_inside(scene: &Scene, agent: &Agent, [own, outside]: [&str; 2]) {
    let Scene { node, stranger, .. } = scene;
    let before = agent.counts();
    stranger.dial(node, own, 6443).from(outside, 0).open();
    stranger.dial(node, own, 2379).from(outside, 0).assert_closed();
    stranger.dial(node, own, 7000).from(outside, 0).over(UDP).assert_closed();
    node.dial(stranger, outside, 443).from(own, 0).assert_open();
    node.dial(stranger, outside, 53).from(own, 0).over(UDP).assert_open();
    let counts = agent.counts().since(&before);
    assert_eq!(counts.drops(), [("default/no-rule", 1), ("etcd/source-not-allowed", 1)]);
    assert_eq!(counts.packets("apiserver"), 3);
}

const TUNNELS: &str = "name: tunnels, from: [any], ports: [51820/udp, ipip, esp]";

fn wireguard_as_the_uplink(backend: Backend) {
    let scene = Scene::new();
    add_wireguard(&scene);
    let agent =
        scene.node.agent(backend).with_rules(&[TUNNELS]).with_arguments(&["--interface=tunnel"]).start();
    agent.wait_for_backend("tunnel", if backend == Backend::Auto { Backend::Tc } else { backend });
    assert_filtered_inside(&scene, &agent, INNER);
}

fn tunnels_are_no_way_around(backend: Backend) {
    let scene = Scene::new();
    let agent = scene.node.agent(backend).with_rules(&[TUNNELS]).start();
    for add in [add_wireguard, add_ipip] {
        add(&scene);
        assert_filtered_inside(&scene, &agent, INNER);
        for host in [&scene.node, &scene.stranger] {
            host.sh("ip link del tunnel");
        }
    }
}

#[test]
fn nftables_takes_over_beside_an_uplink_that_ebpf_cannot_read() {
    let scene = Scene::new();
    add_ipip(&scene);
    scene.node.sh("ip route add default dev tunnel");
    let agent = scene.node.agent(Backend::Auto).with_rules(&[TUNNELS]).start();
    let (backend, reason) = agent.placement("eth0").unwrap();
    assert!(backend == "nftables" && reason.contains("cannot read the frames"), "{backend}: {reason}");
    assert_filtered_inside(&scene, &agent, INNER);
}

fn ipsec_is_no_way_around(backend: Backend) {
    let scene = Scene::new();
    let Scene { node, stranger, .. } = &scene;
    for (host, inner, peer) in [(node, INNER[0], OUTSIDER[0]), (stranger, INNER[1], CONTROLLER[0])] {
        host.sh(&format!("ip address add {inner} dev lo; ip route add 192.0.2.0/24 via {peer}"));
    }
    let agent = node.agent(backend).with_rules(&[TUNNELS]).start();
    let [four, six] = [0, 1].map(|family| [CONTROLLER[family], OUTSIDER[family]]);
    for (mode, outer, inner) in [("transport", four, four), ("transport", six, six), ("tunnel", four, INNER)]
    {
        for (end, host) in [node, stranger].into_iter().enumerate() {
            host.sh("ip xfrm state flush; ip xfrm policy flush");
            for from in 0..2 {
                let association = format!("src {} dst {} proto esp", outer[from], outer[1 - from]);
                let (key, direction) = ("5a".repeat(20), if from == end { "out" } else { "in" });
                host.sh(&format!("ip xfrm state add {association} spi 100{from} mode {mode} aead 'rfc4106(gcm(aes))' 0x{key} 128"));
                for protocol in [TCP, UDP] {
                    let selector = format!("src {} dst {} proto {protocol}", inner[from], inner[1 - from]);
                    host.sh(&format!(
                        "ip xfrm policy add {selector} dir {direction} tmpl {association} mode {mode}"
                    ));
                }
            }
        }
        let encrypted = agent.counts().packets("tunnels");
        assert_filtered_inside(&scene, &agent, inner);
        assert!(agent.counts().packets("tunnels") > encrypted, "{mode}: nothing was encrypted");
    }
}

fn sctp_is_filtered_and_tracked(backend: Backend) {
    let Scene { node, friend, stranger, .. } = &Scene::new();
    let agent =
        node.agent(backend).with_rules(&["name: signalling, from: [controller], ports: [9899/sctp]"]).start();
    let mut inbound = Vec::new();
    for family in 0..2 {
        let (own, outside) = (CONTROLLER[family], OUTSIDER[family]);
        stranger.dial(node, own, 9899).from(outside, 0).over(SCTP).assert_closed();
        node.dial(stranger, outside, 2905).from(own, 0).over(SCTP).assert_open();
        let association = friend.dial(node, own, 9899).from(JOINER[family], 0).over(SCTP).open();
        association.assert_alive();
        inbound.push(association);
    }
    assert_eq!(agent.counts().packets("signalling/source-not-allowed"), 2);
    agent.set_policy(EXAMPLE_POLICY);
    assert!(inbound.iter().all(|association| !traffic::carries(
        &association.client,
        &association.server,
        false
    )));
}
