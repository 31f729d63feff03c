//! Pods, NodePorts and overlays: both doors of the node.

use rolewall_lab::packets::{TCP, UDP};
use rolewall_lab::traffic::at;
use rolewall_lab::*;

on_each_backend!(
    a_rule_for_pods_opens_no_address_that_the_node_shares,
    a_masqueraded_pod_gets_its_replies,
    node_ports_are_filtered_before_translation,
    neither_a_pod_nor_the_overlay_is_a_way_around,
    a_pod_is_filtered_on_the_port_after_translation,
    a_transparent_proxy_gets_what_is_not_for_the_node,
);

fn a_masqueraded_pod_gets_its_replies(backend: Backend) {
    let scene = Scene::new();
    let pod = scene.masqueraded_pod();
    // Ports below the ephemeral range too, which netfilter is free to choose.
    scene.node.nft(
        "insert rule inet cni postrouting meta l4proto { tcp, udp } th sport 5000 masquerade to :2000-3000",
    );
    let agent = scene.node.agent(backend).start();
    for (inside, outside) in POD.into_iter().zip(OUTSIDER) {
        for port in [0, 5000] {
            let dial = pod.dial(&scene.stranger, outside, 443).from(inside, port);
            let connection = dial.open();
            connection.assert_alive();
            assert_ne!(connection.server.peer_addr().unwrap(), at(inside, port));
            dial.over(UDP).assert_open();
        }
        assert!(pod.pings(outside, true));
    }
    assert_eq!(agent.counts(), Counts::default());
}

fn node_ports_are_filtered_before_translation(backend: Backend) {
    let scene = Scene::new();
    let Scene { lab, node, stranger, .. } = &scene;
    let (local, remote, office) =
        (lab.pod(node, POD, POD_GATEWAY), lab.machine("remote", WORKER), lab.machine("office", OFFICE));
    node.nft(
        "table inet proxy {
            chain prerouting {
                type nat hook prerouting priority dstnat
                meta l4proto { tcp, udp } th dport 30080 dnat ip to 10.244.0.2:6443
                meta l4proto { tcp, udp } th dport 30080 dnat ip6 to [fd44::2]:6443
                meta l4proto { tcp, udp } th dport 30081 dnat ip to 10.20.1.1:6443
                meta l4proto { tcp, udp } th dport 30081 dnat ip6 to [fd20::1:1]:6443
            }
            chain postrouting { type nat hook postrouting priority srcnat; oifname eth0 ct status dnat masquerade; }
        }",
    );
    // The port behind them, 6443, is open to all.
    let agent = node
        .agent(backend)
        .with_rules(&["name: shop, from: [office], ports: [30080-30081/tcp, 30080-30081/udp]"])
        .start();
    for own in CONTROLLER {
        for (server, port, protocol) in
            [(&local, 30080, TCP), (&local, 30080, UDP), (&remote, 30081, TCP), (&remote, 30081, UDP)]
        {
            office.dial(server, own, port).translated_to(6443).over(protocol).assert_open();
            stranger.dial(server, own, port).translated_to(6443).over(protocol).assert_closed();
        }
    }
    // Nor does the node route to its pods for just anyone.
    stranger.sh(&format!("ip route add {} via {}", POD[0], CONTROLLER[0]));
    stranger.dial(&local, POD[0], 8080).assert_closed();
    agent.assert_drops(&[("default/no-rule", 1), ("shop/source-not-allowed", 8)]);
}

fn neither_a_pod_nor_the_overlay_is_a_way_around(backend: Backend) {
    const TUNNEL: Addresses = ["10.243.0.1", "fd43::1"];
    let Scene { lab, node, .. } = &Scene::new();
    let worker = lab.machine("worker", WORKER);
    let local = lab.pod(node, POD, POD_GATEWAY);
    let remote = lab.pod(&worker, ["10.244.1.2", "fd44:0:0:1::2"], ["10.244.1.1", "fd44:0:0:1::1"]);
    for (host, peer, end, other) in [(node, WORKER[0], 1, 2), (&worker, CONTROLLER[0], 2, 1)] {
        host.sh(&format!("ip link add overlay up type vxlan id 1 remote {peer} dstport 8472 dev eth0"));
        host.address("overlay", &[&format!("10.243.0.{end}/24"), &format!("fd43::{end}/64")]);
        host.sh(&format!(
            "ip route add 10.244.0.0/16 via 10.243.0.{other}; ip route add fd44::/16 via fd43::{other}"
        ));
    }
    worker.sh(&format!(
        "ip route add default via {} table 7; ip route add default via {} table 7
         ip rule add iif pod0 table 7; ip -6 rule add iif pod0 table 7",
        TUNNEL[0], TUNNEL[1]
    ));

    let agent = node.agent(backend).start();
    let addresses = [CONTROLLER, POD_GATEWAY, TUNNEL].concat();
    for (pod, address) in
        [&local, &remote].into_iter().flat_map(|pod| addresses.iter().map(move |address| (pod, address)))
    {
        pod.dial(node, address, 2379).assert_closed();
        pod.dial(node, address, 10250).open();
    }
    wait_until("three packets of each connection are counted", || {
        agent.counts().packets("kubelet") == 3 * 12
    });
    // What the node only routes between pods is not its business.
    for address in POD {
        remote.dial(&local, address, 2379).assert_open();
        node.dial(&local, address, 8080).assert_open();
    }
    agent.assert_drops(&[("etcd/source-not-allowed", 12)]);
}

fn a_pod_is_filtered_on_the_port_after_translation(backend: Backend) {
    let Scene { lab, node, .. } = &Scene::new();
    let pod = lab.pod(node, POD, POD_GATEWAY);
    node.nft(
        "table ip proxy {
            chain prerouting {
                type nat hook prerouting priority dstnat
                ip daddr 10.96.0.1 tcp dport 443 dnat to 10.20.0.1:6443
                ip daddr 10.96.0.1 tcp dport 6443 dnat to 10.20.0.1:2379
            }
        }",
    );
    let agent = node.agent(backend).start();
    pod.dial(node, "10.96.0.1", 443).translated_to(6443).assert_open();
    pod.dial(node, "10.96.0.1", 6443).translated_to(2379).assert_closed();
    agent.assert_drops(&[("etcd/source-not-allowed", 1)]);
}

/// As Cilium steers pods' DNS queries to its proxy.
fn a_transparent_proxy_gets_what_is_not_for_the_node(backend: Backend) {
    let Scene { lab, node, .. } = &Scene::new();
    let pod = lab.pod(node, POD, POD_GATEWAY);
    node.nft(
        "table inet proxy {
            chain prerouting {
                type filter hook prerouting priority mangle
                iifname pod0 meta mark set 0x200
                iifname pod0 udp dport 53 tproxy to :5353
            }
        }",
    );
    node.sh("for v in -4 -6; do ip $v rule add fwmark 0x200 table 7; ip $v route add local default dev lo table 7; done");
    let agent = node.agent(backend).start();
    for (family, anywhere) in ["0.0.0.0", "::"].into_iter().enumerate() {
        let proxy = node.udp(anywhere, 5353);
        socket2::SockRef::from(&proxy.0).set_ip_transparent_v4(true).unwrap();
        pod.udp(anywhere, 0).assert_reaches(&proxy, at(OUTSIDER[family], 53));
        pod.dial(node, CONTROLLER[family], 2379).assert_closed();
        pod.dial(node, POD_GATEWAY[family], 2379).assert_closed();
    }
    agent.assert_drops(&[("etcd/source-not-allowed", 4)]);
}

fn a_rule_for_pods_opens_no_address_that_the_node_shares(backend: Backend) {
    let scene = Scene::new();
    let (node, pod) = (&scene.node, scene.masqueraded_pod());
    let agent =
        node.agent(backend).with_rules(&["name: routed, from: [pods], to: [pods], ports: [any]"]).start();
    // Or the node waits up to 0.8 s before it answers for an anycast address.
    node.set("ipv6/neigh/pod0/proxy_delay", "0");
    for (from, anywhere, shared) in [(POD[0], "0.0.0.0", "10.244.0.255"), (POD[1], "::", "fd44::")] {
        let client = pod.udp(from, 0);
        client.0.set_broadcast(true).unwrap();
        client.assert_misses(&node.udp(anywhere, 161), at(shared, 161));
    }
    agent.assert_drops(&[("default/no-rule", 2)]);
}
