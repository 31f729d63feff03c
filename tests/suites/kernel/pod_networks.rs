//! Stand-ins for what CNIs do: each gets what it needs, and its pods no more.

use aya::programs::TcAttachType;
use rolewall_lab::neighbour::{Neighbour, Position};
use rolewall_lab::packets::UDP;
use rolewall_lab::traffic::at;
use rolewall_lab::*;

on_each_backend!(
    an_overlay_carries_the_node_and_its_pods_as_what_they_are,
    a_pod_in_no_pod_cidr_reaches_the_api_and_no_more,
    a_pod_may_have_several_addresses_and_links,
    the_host_may_send_through_ciliums_own_links,
    a_host_port_is_closed_over_a_tunnel_as_on_an_uplink,
);
on_backends!(a_pod_that_skips_netfilter_is_not_its_node: xdp = Xdp, tc = Tc);

/// Joins the controller and the worker by VXLAN. As under Flannel, each tunnel has an address of its node's podCIDR.
fn overlay(node: &Host, worker: &Host) {
    for (host, peer, own, other) in [(node, WORKER[0], 0, 1), (worker, CONTROLLER[0], 1, 0)] {
        host.sh(&format!("ip link add overlay up type vxlan id 1 remote {peer} dstport 8472 dev eth0"));
        host.address("overlay", &[&format!("10.244.{own}.254/32"), &format!("fd44:0:0:{own}::fe/128")]);
        host.sh(&format!(
            "ip route add 10.244.{other}.0/24 via 10.244.{other}.254 dev overlay onlink
             ip route add fd44:0:0:{other}::/64 via fd44:0:0:{other}::fe dev overlay onlink"
        ));
    }
}

fn an_overlay_carries_the_node_and_its_pods_as_what_they_are(backend: Backend) {
    const FAR_TUNNEL: Addresses = ["10.244.1.254", "fd44:0:0:1::fe"];
    let Scene { lab, node, .. } = &Scene::new();
    let worker = lab.machine("worker", WORKER);
    let (local, remote) = (lab.pod(node, POD, POD_GATEWAY), lab.pod(&worker, WORKER_POD, WORKER_POD_GATEWAY));
    overlay(node, &worker);
    let agents = [node, &worker].map(|host| host.agent(backend).start());
    for family in 0..2 {
        // A pod to a pod, the API server to a webhook, and a kubelet's probe.
        for (client, server, address) in
            [(&local, &remote, WORKER_POD), (node, &remote, WORKER_POD), (node, &local, POD)]
        {
            client.dial(server, address[family], 2379).assert_open();
            client.dial(server, address[family], 8472).over(UDP).assert_open();
        }
        local.dial(&worker, FAR_TUNNEL[family], 10250).assert_open();
        local.dial(&worker, FAR_TUNNEL[family], 4789).over(UDP).assert_closed();
    }
    agents[0].assert_drops(&[]);
    agents[1].assert_drops(&[("vxlan/source-not-allowed", 2)]);
}

fn a_pod_in_no_pod_cidr_reaches_the_api_and_no_more(backend: Backend) {
    let Scene { lab, node, friend, .. } = &Scene::new();
    let pod = lab.pod(node, ["192.168.7.2", "fd07::2"], ["192.168.7.1", "fd07::1"]);
    node.nft(MASQUERADE);
    let policy = EXAMPLE_POLICY.replace("from: [any], ports: [6443", "from: [nodes, pods], ports: [6443");
    let agent = node.agent(backend).with_policy(&policy).start();
    for family in 0..2 {
        for (server, address) in [(node, CONTROLLER[family]), (friend, JOINER[family])] {
            pod.dial(server, address, 6443).assert_open();
            pod.dial(server, address, 2379).assert_closed();
        }
    }
    agent.assert_drops(&[("etcd/source-not-allowed", 4)]);
}

fn a_pod_may_have_several_addresses_and_links(backend: Backend) {
    const SECOND: Addresses = ["10.244.0.130", "fd44::82"];
    const CLIENT: Addresses = ["198.51.100.7", "2001:db8::7"];
    let scene = Scene::new();
    let (Scene { node, stranger, .. }, pod) = (&scene, scene.masqueraded_pod());
    // The second address is routed to a second link, and the pod sends from it by the first.
    node.cable("pod1", &pod, "net1");
    pod.address("net1", &SECOND);
    node.sh("ip route add 10.244.0.130 dev pod1; ip route add fd44::82 dev pod1");
    // A gateway in a pod passes packets on under sources that are not routed to it.
    pod.address("lo", &CLIENT);
    node.route_through(OUTSIDER);
    let agent = node.agent(backend).start();
    for family in 0..2 {
        pod.dial(node, CONTROLLER[family], 10250).from(SECOND[family], 0).assert_open();
        pod.dial(stranger, OUTSIDER[family], 443).from(SECOND[family], 0).assert_open();
        pod.udp(CLIENT[family], 0)
            .assert_reaches(&stranger.udp(OUTSIDER[family], 53), at(OUTSIDER[family], 53));
    }
    agent.assert_drops(&[]);
}

/// Cilium routes what the host sends to its overlay and its proxies out of one end of a pair and into the other.
fn the_host_may_send_through_ciliums_own_links(backend: Backend) {
    let Scene { lab, node, .. } = &Scene::new();
    let worker = lab.machine("worker", WORKER);
    node.forward();
    node.sh("ip link add cilium_host type veth peer cilium_net; ip link set cilium_host up; ip link set cilium_net up");
    node.set("ipv4/conf/all/accept_local", "1");
    let mac = node.link("cilium_net")["address"].as_str().unwrap().to_owned();
    for (version, address) in [4, 6].into_iter().zip(WORKER) {
        node.sh(&format!(
            "ip neighbour add {address} lladdr {mac} dev cilium_host; ip route add {address} dev cilium_host table 7
             ip -{version} rule add iif lo to {address} ipproto 17 table 7"
        ));
    }
    let agent = node.agent(backend).start();
    for (own, address) in CONTROLLER.into_iter().zip(WORKER) {
        node.udp(own, 0).assert_reaches(&worker.udp(address, 8472), at(address, 8472));
    }
    agent.assert_drops(&[]);
}

fn a_host_port_is_closed_over_a_tunnel_as_on_an_uplink(backend: Backend) {
    const OWN: Addresses = ["100.64.0.1", "fd7a::1"];
    let Scene { lab, node, friend, .. } = &Scene::new();
    let pod = lab.pod(node, POD, POD_GATEWAY);
    for (host, peer, end) in [(node, JOINER[0], 1), (friend, CONTROLLER[0], 2)] {
        host.sh(&format!("ip link add vpn0 up type vxlan id 2 remote {peer} dstport 4789 dev eth0"));
        host.address("vpn0", &[&format!("100.64.0.{end}/24"), &format!("fd7a::{end}/64")]);
    }
    node.nft(
        "table inet portmap {
            chain prerouting {
                type nat hook prerouting priority dstnat
                tcp dport 8080-8081 dnat ip to 10.244.0.2:80
                tcp dport 8080-8081 dnat ip6 to [fd44::2]:80
            }
        }",
    );
    let agent = node
        .agent(backend)
        .with_rules(&["name: vpn, from: [100.64.0.0/24, 'fd7a::/64'], ports: [8080/tcp]"])
        .start();
    for own in OWN {
        friend.dial(&pod, own, 8080).translated_to(80).assert_open();
        friend.dial(&pod, own, 8081).translated_to(80).assert_closed();
    }
    agent.assert_drops(&[("default/no-rule", 2)]);
}

/// As under Cilium's host routing, tc redirects from the pod's link to the uplink, and masquerades there.
fn a_pod_that_skips_netfilter_is_not_its_node(backend: Backend) {
    let Scene { lab, node, friend, .. } = &Scene::new();
    let pod = lab.pod(node, POD, POD_GATEWAY);
    node.dial(friend, JOINER[0], 22).assert_open();
    let mut from_pod = Neighbour::new(node, "pod0");
    from_pod.attach_tc("translate_in", TcAttachType::Ingress, Position::Last);
    let mut masquerade = Neighbour::translator(node, "eth0", Position::Last);
    for port in [2379, 6443, 8472] {
        from_pod.translate(at(JOINER[0], port), at(JOINER[0], port), Some("eth0"));
        masquerade.translate(at(POD[0], 40000 + port), at(CONTROLLER[0], 50000 + port), Some("pod0"));
    }
    let dial = |port| pod.dial(friend, JOINER[0], port).from(POD[0], 40000 + port);
    assert_eq!(dial(2379).open().server.peer_addr().unwrap(), at(CONTROLLER[0], 52379));

    let agent = node.agent(backend).start();
    dial(6443).assert_open();
    dial(2379).assert_closed();
    dial(8472).over(UDP).assert_closed();
    node.dial(friend, JOINER[0], 2379).assert_open();
    agent.assert_drops(&[("etcd/source-not-allowed", 1), ("vxlan/source-not-allowed", 1)]);
}
