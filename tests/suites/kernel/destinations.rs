//! What a rule with no `to` opens: the node itself, and nothing that only passes through.

use rolewall_lab::packets::UDP;
use rolewall_lab::traffic::at;
use rolewall_lab::*;

on_each_backend!(
    a_rule_opens_the_node_and_nothing_behind_it,
    to_reaches_beyond_the_node_and_a_deny_covers_all,
    a_floating_address_is_open_while_held_and_gives_no_role,
    a_service_address_on_a_proxys_link_is_not_the_nodes,
    broadcast_multicast_and_link_local_addresses_are_the_nodes,
    a_local_route_makes_its_addresses_the_nodes,
);

const WEB: &str = "name: http, from: [any], ports: [80/tcp, 443/tcp]";
const CLUSTER_IP: Addresses = ["10.96.0.1", "fd96::1"];
/// In the workers' `cidrs`.
const FLOATING: Addresses = ["10.20.1.200", "fd20::1:200"];

/// As kube-proxy and the portmap plugin do: the API server's Service, and a hostPort.
const PROXY: &str = "
    table inet proxy {
        chain prerouting {
            type nat hook prerouting priority dstnat
            ip daddr 10.96.0.1 tcp dport 443 dnat ip to 10.20.0.1:6443
            ip6 daddr fd96::1 tcp dport 443 dnat ip6 to [fd20::1]:6443
            fib daddr type local tcp dport 80 dnat ip to 10.244.0.2
            fib daddr type local tcp dport 80 dnat ip6 to fd44::2
        }
    }";

/// The stranger sends all that is not on the link through the node.
fn scene_with_a_pod() -> (Scene, Host) {
    let scene = Scene::new();
    let pod = scene.lab.pod(&scene.node, POD, POD_GATEWAY);
    scene.stranger.route_through(CONTROLLER);
    (scene, pod)
}

fn a_rule_opens_the_node_and_nothing_behind_it(backend: Backend) {
    let (Scene { node, stranger, .. }, pod) = &scene_with_a_pod();
    node.nft(PROXY);
    let agent = node.agent(backend).with_rules(&[WEB]).start();
    for family in 0..2 {
        stranger.dial(node, CLUSTER_IP[family], 443).translated_to(6443).assert_closed();
        stranger.dial(pod, POD[family], 443).assert_closed();
        stranger.dial(node, CONTROLLER[family], 443).assert_open();
        stranger.dial(node, POD_GATEWAY[family], 443).assert_open();
        stranger.dial(pod, CONTROLLER[family], 80).assert_open();
        pod.dial(node, CLUSTER_IP[family], 443).translated_to(6443).assert_open();
    }
    agent.assert_drops(&[("default/no-rule", 4)]);
}

fn to_reaches_beyond_the_node_and_a_deny_covers_all(backend: Backend) {
    let (Scene { node, stranger, .. }, pod) = &scene_with_a_pod();
    node.nft(PROXY);
    let rules = [
        "name: all, from: [any], to: [any], ports: [443/tcp, 7000/tcp]",
        "name: both, from: [any], to: [self, pods], ports: [7001/tcp]",
        "name: never, action: deny, from: [any], ports: [7000/tcp]",
    ];
    let agent = node.agent(backend).with_rules(&rules).start();
    for family in 0..2 {
        stranger.dial(node, CLUSTER_IP[family], 443).translated_to(6443).assert_open();
        stranger.dial(pod, POD[family], 7000).assert_closed();
        stranger.dial(pod, POD[family], 7001).assert_open();
        stranger.dial(node, CONTROLLER[family], 7001).assert_open();
        stranger.dial(node, CLUSTER_IP[family], 7001).assert_closed();
    }
    agent.assert_drops(&[("default/no-rule", 2), ("never/denied", 2)]);
}

fn is_a_worker(agent: &Agent) -> bool {
    agent.metrics().get("rolewall_role_held{role=\"worker\"}") == 1.0
}

fn a_floating_address_is_open_while_held_and_gives_no_role(backend: Backend) {
    let (Scene { lab, node, stranger, .. }, _) = &scene_with_a_pod();
    // It holds the address when the node does not, and is only to be reached through the node.
    let other = lab.bare_host("other");
    node.cable("back", &other, "eth0");
    node.address("back", &["192.0.2.1/24", "2001:db8::1/64"]);
    other.address("eth0", &["192.0.2.2/24", "2001:db8::2/64", FLOATING[0], FLOATING[1]]);
    other.route_through(["192.0.2.1", "2001:db8::1"]);
    let agent = node.agent(backend).start();
    for (family, link, prefix) in
        [(0, "eth0", 32), (1, "eth0", 128), (0, "eth0", 16), (1, "eth0", 64), (0, "lo", 32)]
    {
        let (floating, next_hop) = (FLOATING[family], ["192.0.2.2", "2001:db8::2"][family]);
        stranger.sh(&format!("ip route replace {floating} via {}", CONTROLLER[family]));
        node.sh(&format!("ip route replace {floating} via {next_hop}"));
        agent.after(|| node.address(link, &[&format!("{floating}/{prefix}")]));
        stranger.dial(node, floating, 6443).assert_open();
        stranger.dial(node, floating, 443).assert_closed();
        assert!(!is_a_worker(&agent), "{floating}/{prefix} on {link}");

        agent.after(|| node.sh(&format!("ip address delete {floating}/{prefix} dev {link}")));
        stranger.dial(&other, floating, 6443).assert_closed();
    }
    agent.assert_drops(&[("default/no-rule", 10)]);
}

#[test]
fn a_machine_with_no_node_tells_its_own_addresses_from_floating_ones() {
    let Scene { node, .. } = &Scene::new();
    let agent = node.agent(Backend::Auto).with_nodes("{kind: List, items: []}").start();
    node.sh("ip link add second up type bridge");
    for (link, address, gives_role) in [
        ("eth0", "10.20.1.200/32", false),
        ("eth0", "10.20.1.200/16", false),
        ("eth0", "fd20::1:200/128", false),
        ("lo", "10.20.1.200/32", false),
        ("second", "10.20.1.200/16", true),
    ] {
        agent.after(|| node.address(link, &[address]));
        assert_eq!(is_a_worker(&agent), gives_role, "{address} on {link}");
        agent.after(|| node.sh(&format!("ip address delete {address} dev {link}")));
    }
    // As on a host that routes by BGP, whose address is on loopback.
    node.sh("ip address flush dev eth0 scope global");
    node.address("lo", &["10.20.1.200/32"]);
    wait_until("its only address gives it a role", || is_a_worker(&agent));
}

fn a_service_address_on_a_proxys_link_is_not_the_nodes(backend: Backend) {
    let (Scene { node, stranger, .. }, pod) = &scene_with_a_pod();
    let agent = node.agent(backend).with_rules(&[WEB]).start();
    let mut launch = agent.launch.clone();
    drop(agent);
    for link in ["kube-ipvs0", "kube-dummy-if"] {
        // Not every kernel has dummy links. The first addresses come while no agent runs.
        node.sh(&format!("ip link add {link} up type bridge"));
        node.address(link, &[CLUSTER_IP[0], CLUSTER_IP[1], "10.20.1.200/16"]);
        node.sh(&format!("ip route delete 10.20.0.0/16 dev {link}"));
        let assert_closed = || {
            for client in [stranger, pod] {
                CLUSTER_IP.iter().for_each(|service| client.dial(node, service, 443).assert_closed());
                client.dial(node, CONTROLLER[0], 443).assert_open();
            }
        };
        assert_closed();
        let agent = launch.start();
        assert_closed();
        assert!(!is_a_worker(&agent));
        launch = agent.kill();
        node.sh(&format!("ip link delete {link}"));
    }
    launch.start().assert_drops(&[("default/no-rule", 16)]);
}

fn broadcast_multicast_and_link_local_addresses_are_the_nodes(backend: Backend) {
    let (Scene { node, stranger, .. }, pod) = &scene_with_a_pod();
    // As node-local-dns has it.
    node.sh("ip link add nodelocaldns up type bridge; ip address add 169.254.20.10/32 dev nodelocaldns");
    let agent = node.agent(backend).with_rules(&["name: news, from: [any], ports: [7000/udp]"]).start();
    pod.dial(node, "169.254.20.10", 7000).over(UDP).assert_open();

    let (sender, receiver) = (stranger.udp(OUTSIDER[0], 0), node.udp("0.0.0.0", 7000));
    sender.0.set_broadcast(true).unwrap();
    receiver.0.join_multicast_v4(&"239.1.1.1".parse().unwrap(), &CONTROLLER[0].parse().unwrap()).unwrap();
    for to in ["10.20.255.255", "255.255.255.255", "239.1.1.1"] {
        sender.assert_reaches(&receiver, at(to, 7000));
    }
    let link_local = node.sh("ip -6 -br address show dev eth0 scope link");
    let link_local = link_local.split_whitespace().nth(2).unwrap().split('/').next().unwrap();
    let (sender, receiver) = (stranger.udp("::", 0), node.udp("::", 7000));
    for to in ["ff02::1", link_local] {
        sender.assert_reaches(&receiver, format!("[{to}%{}]:7000", stranger.index("eth0")).parse().unwrap());
    }
    agent.assert_drops(&[]);
}

/// As the guest agents of some clouds add a load balancer's address.
fn a_local_route_makes_its_addresses_the_nodes(backend: Backend) {
    let (Scene { node, stranger, .. }, _) = &scene_with_a_pod();
    let agent = node.agent(backend).start();
    stranger.dial(node, "198.51.100.7", 6443).assert_closed();
    agent.after(|| node.sh("ip route add local 198.51.100.0/28 dev lo"));
    stranger.dial(node, "198.51.100.7", 6443).assert_open();
    agent.assert_drops(&[("default/no-rule", 1)]);
}

#[test]
fn nat_may_lead_a_pod_to_loopback_and_a_neighbour_may_not_dial_it() {
    let (Scene { node, stranger, .. }, pod) = &scene_with_a_pod();
    [node, stranger].iter().for_each(|host| host.set("ipv4/conf/all/route_localnet", "1"));
    node.nft("table ip proxy { chain c { type nat hook prerouting priority dstnat; tcp dport 81 dnat to 127.0.0.1:80; }; }");
    stranger.sh(&format!("ip address flush dev lo; ip route add 127.0.0.1 via {}", CONTROLLER[0]));
    let agent = node.agent(Backend::Nftables).with_rules(&[WEB]).start();
    pod.dial(node, CONTROLLER[0], 81).translated_to(80).listening_on("127.0.0.1").assert_open();
    stranger.dial(node, "127.0.0.1", 80).assert_closed();
    agent.assert_drops(&[("default/no-rule", 1)]);
}
