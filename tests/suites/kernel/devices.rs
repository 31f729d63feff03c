//! Kinds of uplink, and links that come and go.

use rolewall_lab::packets::UDP;
use rolewall_lab::traffic::at;
use rolewall_lab::*;

on_backends!(an_uplink_without_an_ethernet_header: auto = Auto, tc = Tc, nftables = Nftables);
on_each_backend!(
    jumbo_frames_pass,
    a_bridge_holds_the_address_and_its_guests_are_untouched,
    a_macvlan_pod_is_untouched,
    links_are_never_open_while_the_agent_is_down,
    a_new_uplink_is_taken_on,
);

const GUEST: Addresses = ["10.20.77.1", "fd20::77:1"];

fn an_uplink_without_an_ethernet_header(backend: Backend) {
    let lab = Lab::new();
    let (node, peer) = (lab.bare_host("node"), lab.bare_host("peer"));
    let _relay = lab.switch.spawn(["socat", "TUN,tun-name=near,iff-no-pi", "TUN,tun-name=far,iff-no-pi"]);
    wait_until("the tunnel exists", || lab.switch.sh("ip link").contains("far:"));
    for (host, link, addresses) in [(&node, "near", CONTROLLER), (&peer, "far", OUTSIDER)] {
        lab.switch.sh(&format!("ip link set {link} netns {}", host.path()));
        host.set(&format!("ipv6/conf/{link}/addr_gen_mode"), "1");
        host.set(&format!("ipv6/conf/{link}/router_solicitations"), "0");
        host.sh(&format!("ip link set {link} up"));
        host.join(link, addresses);
    }
    peer.join("far", JOINER);

    let agent = node.agent(backend).start();
    agent.wait_for_backend("near", if backend == Backend::Auto { Backend::Tc } else { backend });
    for family in 0..2 {
        let dial = peer.dial(&node, CONTROLLER[family], 2379);
        dial.from(JOINER[family], 0).assert_open();
        dial.from(OUTSIDER[family], 0).assert_closed();
        node.dial(&peer, OUTSIDER[family], 443).assert_open();
        node.dial(&peer, OUTSIDER[family], 53).over(UDP).assert_open();
    }
    agent.assert_drops(&[("etcd/source-not-allowed", 2)]);
}

fn assert_jumbo_frames_pass(scene: &Scene, agent: &Agent) {
    scene.assert_protected();
    let before = agent.counts();
    let (client, server) = scene.friend.dial(&scene.node, CONTROLLER[0], 8472).datagram_ends();
    client.send(&[7; 8900], at(CONTROLLER[0], 8472));
    assert_eq!(server.receive(true).unwrap().0, [7; 8900]);
    assert_eq!(agent.counts().since(&before).0["vxlan"], Count { packets: 1, bytes: 8928 });
    scene.friend.dial(&scene.node, CONTROLLER[1], 2379).open().assert_transfers(1 << 20);
}

fn use_jumbo_frames(scene: &Scene) {
    scene.lab.switch.sh(
        "for port in $(ip -br link show master switch | cut -d@ -f1); do ip link set $port mtu 9000; done",
    );
    scene.friend.sh("ip link set eth0 mtu 9000");
}

fn jumbo_frames_pass(backend: Backend) {
    let scene = Scene::new();
    use_jumbo_frames(&scene);
    scene.node.sh("ip link set eth0 mtu 9000");
    if backend == Backend::Xdp && kernel_is_before([5, 18]) {
        let mut refused = scene.node.agent(backend).spawn();
        assert!(!refused.wait().success() && refused.log().contains("not xdp"));
        return;
    }
    assert_jumbo_frames_pass(&scene, &scene.node.agent(backend).start());
}

#[test]
fn another_backend_enforces_where_the_driver_has_no_xdp() {
    let scene = Scene::unplugged();
    let carrier = scene.lab.host("carrier", &[]);
    use_jumbo_frames(&scene);
    carrier.sh(&format!(
        "ip link set eth0 mtu 9000; ip link add link eth0 name eth1 netns {} type macvlan",
        scene.node.path()
    ));
    scene.node.sh("ip link set eth1 up");
    scene.node.join("eth1", CONTROLLER);

    let agent = scene.node.agent(Backend::Auto).with_nodes(&crate::xdp::labelled("xdp")).start();
    assert_eq!(agent.metrics().get("rolewall_backend_fallback{interface=\"eth1\"}"), 1.0);
    let (backend, reason) = agent.placement("eth1").unwrap();
    assert!(backend == "tc" && reason.contains("not xdp: its driver has no XDP"), "{backend}: {reason}");
    assert_jumbo_frames_pass(&scene, &agent);
}

fn assert_untouched(guest: &Host, stranger: &Host) {
    for (address, outside) in GUEST.into_iter().zip(OUTSIDER) {
        stranger.dial(guest, address, 2379).assert_open();
        stranger.dial(guest, address, 7000).over(UDP).assert_open();
        guest.dial(stranger, outside, 443).assert_open();
        assert!(stranger.pings(address, true));
    }
}

fn a_bridge_holds_the_address_and_its_guests_are_untouched(backend: Backend) {
    for has_bridge_netfilter in [false, true] {
        let scene = Scene::unplugged();
        let Scene { lab, node, friend, stranger } = &scene;
        let (guest, pod) = (lab.bare_host("guest"), lab.pod(node, POD, POD_GATEWAY));
        lab.plug(node, "eth0");
        node.cable("tap0", &guest, "eth0");
        node.sh("ip link add br0 up type bridge mcast_snooping 0; ip link set eth0 master br0; ip link set tap0 master br0");
        node.join("br0", CONTROLLER);
        guest.join("eth0", GUEST);
        node.set_bridge_netfilter(has_bridge_netfilter);
        node.nft(NODE_PORT);

        let agent =
            node.agent(backend).with_rules(&["name: shop, from: [controller], ports: [30080/tcp]"]).start();
        agent.wait_for_backend(if backend == Backend::Nftables { "br0" } else { "eth0" }, backend);
        assert_untouched(&guest, stranger);
        assert_eq!(agent.counts(), Counts::default());

        scene.assert_protected();
        guest.dial(node, CONTROLLER[0], 2379).assert_closed();
        friend.dial(&pod, CONTROLLER[0], 30080).translated_to(80).assert_open();
        stranger.dial(&pod, CONTROLLER[0], 30080).translated_to(80).assert_closed();
        friend.dial(node, CONTROLLER[0], 8472).over(UDP).assert_open();
        agent.assert_drops(&[("etcd/source-not-allowed", 3), ("shop/source-not-allowed", 1)]);
        assert_eq!(agent.counts().packets("vxlan"), 1);
    }
}

fn a_macvlan_pod_is_untouched(backend: Backend) {
    const SECOND: &str = "10.30.0.1";
    let scene = Scene::new();
    let Scene { lab, node, stranger, .. } = &scene;
    let pod = lab.bare_host("pod");
    node.sh(&format!("ip link add link eth0 name net1 netns {} type macvlan mode bridge", pod.path()));
    pod.sh("ip link set net1 up");
    pod.join("net1", GUEST);
    let agent = node.agent(backend).start();
    assert_untouched(&pod, stranger);
    assert_eq!(agent.counts(), Counts::default());
    scene.assert_protected();

    // One that the node keeps for itself is the node's.
    node.set("ipv4/conf/all/arp_ignore", "1");
    node.sh(&format!(
        "ip link add link eth0 name own up type macvlan mode bridge; ip address add {SECOND}/24 dev own"
    ));
    stranger.address("eth0", &["10.30.0.2/24"]);
    stranger.dial(node, SECOND, 2379).assert_closed();
    stranger.dial(node, SECOND, 6443).open();
    node.dial(stranger, "10.30.0.2", 443).assert_open();
    agent.assert_drops(&[("etcd/source-not-allowed", 3)]);
    assert_eq!(agent.counts().packets("apiserver"), 3);
}

fn links_are_never_open_while_the_agent_is_down(backend: Backend) {
    let scene = Scene::new();
    let Scene { lab, node, friend, stranger } = &scene;
    let pod = lab.pod(node, POD, POD_GATEWAY);
    node.nft(NODE_PORT);
    let launch = node.agent(backend).start().kill();
    let assert_protected = || {
        [friend, stranger].into_iter().for_each(Host::forget_neighbours);
        scene.assert_protected();
        stranger.dial(&pod, CONTROLLER[0], 30080).translated_to(80).assert_closed();
    };
    let rejoin = |link: &str| {
        node.sh(&format!("ip address flush dev {link} scope global; ip link set {link} up"));
        node.join(link, CONTROLLER);
    };

    node.sh("ip link set eth0 down; ip link set eth0 name renamed");
    rejoin("renamed");
    assert_protected();
    node.sh("ip link set renamed address 02:00:00:00:77:77");
    assert_protected();

    node.sh("ip link del renamed");
    lab.plug(node, "eth0");
    rejoin("eth0");
    assert_protected();

    node.cable("extra", stranger, "extra");
    node.address("extra", &["192.0.2.1/24"]);
    stranger.address("extra", &["192.0.2.2/24"]);
    stranger.dial(node, "192.0.2.1", 2379).assert_closed();
    stranger.dial(node, "192.0.2.1", 6443).assert_open();

    let agent = launch.start();
    agent.wait_for_backend("eth0", backend);
    assert_protected();
    agent.assert_drops(&[("default/no-rule", 4), ("etcd/source-not-allowed", 9)]);
}

fn a_new_uplink_is_taken_on(backend: Backend) {
    let scene = Scene::new();
    let Scene { lab, node, stranger, .. } = &scene;
    let agent = node.agent(backend).start();
    let pod = lab.pod(node, POD, POD_GATEWAY);
    node.nft(NODE_PORT);

    node.cable("wan", stranger, "wan");
    node.address("wan", &["192.0.2.1/24"]);
    stranger.address("wan", &["192.0.2.2/24"]);
    let older = node.dial(stranger, "192.0.2.2", 8443).open();
    node.sh("ip route add default via 192.0.2.2");
    agent.wait_for_backend("wan", backend);
    assert!(traffic::carries(&older.server, &older.client, true));
    // It stays one when a lease runs out.
    node.sh("ip route del default");
    stranger.dial(&pod, "192.0.2.1", 30080).translated_to(80).assert_closed();
    assert!(agent.placement("wan").is_some() && agent.placement("pod0").is_none());

    drop(older);
    node.sh("ip link del wan");
    wait_until("the agent lets go of it", || agent.placement("wan").is_none() && agent.is_ready());
    assert_eq!(agent.metrics().get("rolewall_repairs_total"), 0.0);
    scene.assert_protected();
}

#[test]
fn an_interface_that_is_too_long_for_any_link_does_no_harm() {
    let scene = Scene::new();
    let interfaces = ["--interface=eth0", "--interface=a-name-that-no-link-can-have"];
    let _agent = scene.node.agent(Backend::Auto).with_arguments(&interfaces).start();
    scene.assert_protected();
}
