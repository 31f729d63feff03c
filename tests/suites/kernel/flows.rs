//! Telling replies from requests.

use std::net::IpAddr;
use std::time::Duration;

use aya::maps::{HashMap, Map, MapData};
use nix::time::{ClockId, clock_gettime};
use rolewall_lab::neighbour::Neighbour;
use rolewall_lab::packets::{ACK, GRE, Packet, SYN, UDP};
use rolewall_lab::traffic::{Connection, at, carries, ip};
use rolewall_lab::*;
use socket2::SockRef;

on_each_backend!(
    older_connections_go_on_or_are_cut,
    an_answer_passes_where_a_deny_rule_matches_it,
    untracked_flows_get_their_replies,
    a_pods_finished_flow_leaves_no_way_to_the_host,
    revoking_a_rule_cuts_open_flows_at_once,
    a_reply_may_return_by_another_uplink,
    protocols_without_ports_are_tracked,
    dropped_packets_leave_no_state,
    an_outbound_connection_shelters_no_inbound_one,
    routed_pods_keep_their_connections,
    a_node_port_does_not_cut_a_connection_from_its_number,
    a_request_may_leave_by_a_tunnel_and_be_answered_by_the_uplink,
    the_nodes_own_multicast_comes_back_unfiltered,
);
on_backends!(an_agent_whose_clock_is_ahead_of_the_kernels_cuts_nothing: tc = Tc);
on_backends!(idle_flows_last_as_long_as_in_conntrack: xdp = Xdp, tc = Tc);

fn older_connections_go_on_or_are_cut(backend: Backend) {
    for (has_conntrack, node_speaks_first) in [(false, false), (false, true), (true, false), (true, true)] {
        let scene = Scene::new();
        let Scene { node, friend, stranger, .. } = &scene;
        // In an emulated VM, the agent can take longer to start than conntrack waits for a query's answer.
        node.set("netfilter/nf_conntrack_udp_timeout", "600");
        let pod = has_conntrack.then(|| scene.masqueraded_pod());
        let (mut inbound, mut outbound, mut denied, mut queries) = (vec![], vec![], vec![], vec![]);
        for (own, outside) in CONTROLLER.into_iter().zip(OUTSIDER) {
            inbound.push(friend.dial(node, own, 2379).open());
            denied.push(stranger.dial(node, own, 2380).open());
            outbound.push(node.dial(stranger, outside, 443).open());
            outbound.extend(pod.as_ref().map(|pod| pod.dial(stranger, outside, 444).open()));
            let (client, server) = node.dial(stranger, outside, 53).datagram_ends();
            client.0.connect(at(outside, 53)).unwrap();
            queries.push((client.assert_reaches(&server, at(outside, 53)), client, server));
        }

        let _agent = node.agent(backend).start();
        let ends = inbound
            .iter()
            .map(|c| (&c.server, &c.client))
            .chain(outbound.iter().map(|c| (&c.client, &c.server)));
        for (near, far) in ends {
            let (first, second) = if node_speaks_first { (near, far) } else { (far, near) };
            let context = format!("{near:?}, conntrack {has_conntrack}, node first {node_speaks_first}");
            assert!(carries(first, second, true) && carries(second, first, true), "{context}");
        }
        for connection in &denied {
            if node_speaks_first {
                carries(&connection.server, &connection.client, true);
            }
            assert!(!carries(&connection.client, &connection.server, false), "a denied connection goes on");
        }
        for (from, client, server) in &queries {
            server.assert_reaches(client, *from);
        }
    }
}

fn an_answer_passes_where_a_deny_rule_matches_it(backend: Backend) {
    let Scene { node, stranger, .. } = &Scene::new();
    let agent = node
        .agent(backend)
        .with_rules(&["name: no-udp, action: deny, priority: 0, from: [any], ports: [udp]"])
        .start();
    for outside in OUTSIDER {
        let (client, resolver) = node.dial(stranger, outside, 53).datagram_ends();
        let from = client.assert_reaches(&resolver, at(outside, 53));
        resolver.assert_reaches(&client, from);
        stranger.udp(outside, 54).assert_misses(&client, from);
    }
    agent.assert_drops(&[("no-udp/denied", 2)]);
}

fn untracked_flows_get_their_replies(backend: Backend) {
    let Scene { node, stranger, .. } = &Scene::new();
    // Port 53 is untracked both ways, and 8472 only on the way out.
    node.nft(
        "table inet other {
            chain output { type filter hook output priority raw; th dport { 53, 8472 } notrack; udp sport 7000 notrack; }
            chain prerouting { type filter hook prerouting priority raw; th sport 53 notrack; }
        }",
    );
    let agent = node.agent(backend).with_rules(&["name: service, from: [any], ports: [7000/udp]"]).start();
    let mut served = Vec::new();
    for (own, outside) in CONTROLLER.into_iter().zip(OUTSIDER) {
        node.dial(stranger, outside, 53).assert_open();
        node.dial(stranger, outside, 53).over(UDP).assert_open();
        node.dial(stranger, outside, 8472).over(UDP).assert_open();
        stranger.dial(node, own, 5353).from(outside, 53).over(UDP).assert_closed();
        let (client, server) = stranger.dial(node, own, 7000).datagram_ends();
        server.assert_reaches(&client, client.assert_reaches(&server, at(own, 7000)));
        served.push((client, server, at(own, 7000)));
    }
    // An untracked answer must not have passed for a request.
    agent.set_policy(EXAMPLE_POLICY);
    served.iter().for_each(|(client, server, to)| client.assert_misses(server, *to));
    agent.assert_drops(&[("default/no-rule", 4)]);
}

fn a_pods_finished_flow_leaves_no_way_to_the_host(backend: Backend) {
    let scene = Scene::new();
    let pod = scene.masqueraded_pod();
    scene.node.nft("insert rule inet cni postrouting udp sport 5353 masquerade");
    for has_neighbour in [false, true] {
        let _neighbour = has_neighbour.then(|| Neighbour::bystander(&scene.node));
        let agent = scene.node.agent(backend).start();
        let before = agent.counts();
        for (family, port) in [(0, 0), (1, 0), (0, 5353), (1, 5353)] {
            let (own, outside) = (CONTROLLER[family], OUTSIDER[family]);
            let (client, remote) =
                pod.dial(&scene.stranger, outside, 3478).from(POD[family], port).datagram_ends();
            let masqueraded = client.assert_reaches(&remote, at(outside, 3478));
            remote.assert_reaches(&client, masqueraded);
            scene.node.sh("conntrack -F");
            remote.assert_misses(&scene.node.udp(own, masqueraded.port()), masqueraded);
        }
        assert_eq!(agent.counts().since(&before).drops(), [("default/no-rule", 4)]);
    }
}

fn revoking_a_rule_cuts_open_flows_at_once(backend: Backend) {
    let Scene { node, stranger, .. } = &Scene::new();
    let agent = node
        .agent(backend)
        .with_rules(&["name: app, from: [any], ports: [7000/tcp, 7000/udp, 50000/tcp, 50000/udp]"])
        .start();
    let mut flows = Vec::new();
    for (own, port) in CONTROLLER.into_iter().flat_map(|own| [(own, 7000), (own, 50000)]) {
        let dial = stranger.dial(node, own, port);
        let (connection, (client, server)) = (dial.open(), dial.datagram_ends());
        connection.assert_alive();
        let from = client.assert_reaches(&server, at(own, port));
        server.assert_reaches(&client, from);
        flows.push((connection, client, server, from, at(own, port)));
    }
    agent.set_policy(EXAMPLE_POLICY);
    for (round, (connection, client, server, from, to)) in flows.iter().enumerate() {
        // What the node says after that does not make the flow its own, even once conntrack has lost it.
        if round == 1 {
            node.sh("conntrack -F");
        }
        server.assert_reaches(client, *from);
        client.assert_misses(server, *to);
        carries(&connection.server, &connection.client, true);
        assert!(!carries(&connection.client, &connection.server, false), "TCP to {to} goes on");
    }
}

fn a_reply_may_return_by_another_uplink(backend: Backend) {
    let Scene { node, stranger, .. } = &Scene::new();
    node.cable("eth1", stranger, "eth1");
    node.address("eth1", &["192.0.2.1/24", "fd99::1/64"]);
    stranger.address("eth1", &["192.0.2.2/24", "fd99::2/64"]);
    stranger.sh(&format!(
        "ip route add {} via 192.0.2.1; ip route add {} via fd99::1",
        CONTROLLER[0], CONTROLLER[1]
    ));
    let agent = node.agent(backend).with_arguments(&["--interface=eth*"]).start();
    agent.wait_for_backend("eth1", backend);
    for (own, outside) in CONTROLLER.into_iter().zip(OUTSIDER) {
        node.dial(stranger, outside, 443).assert_open();
        node.dial(stranger, outside, 53).over(UDP).assert_open();
        assert!(node.pings(outside, true));
        stranger.dial(node, own, 2379).assert_closed();
    }
    agent.assert_drops(&[("etcd/source-not-allowed", 2)]);
}

fn protocols_without_ports_are_tracked(backend: Backend) {
    const EXPERIMENT: u8 = 253;
    let Scene { node, friend, stranger, .. } = &Scene::new();
    let agent = node.agent(backend).with_rules(&["name: tunnel, from: [controller], ports: [gre]"]).start();
    let mut admitted = Vec::new();
    for family in 0..2 {
        let (own, outside) = (CONTROLLER[family], OUTSIDER[family]);
        let (near, far) = (node.raw(own, EXPERIMENT), stranger.raw(outside, EXPERIMENT));
        far.assert_misses(&near, at(own, 0));
        near.assert_reaches(&far, at(outside, 0));
        far.assert_reaches(&near, at(own, 0));

        let (near, far) = (node.raw(own, GRE), friend.raw(JOINER[family], GRE));
        near.assert_reaches(&far, far.assert_reaches(&near, at(own, 0)));
        admitted.push((near, far, own));
    }
    agent.set_policy(EXAMPLE_POLICY);
    admitted.iter().for_each(|(near, far, own)| far.assert_misses(near, at(own, 0)));
    agent.assert_drops(&[("default/no-rule", 4)]);
}

/// When each flow of eBPF's exact table expires, in seconds from now.
pub fn expiries(agent: &Agent) -> Vec<f64> {
    let now = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap()).as_secs_f64();
    let map = MapData::from_pin(agent.launch.pin_dir.join("rolewall_flows_v1")).unwrap();
    let flows: HashMap<_, [u8; 40], [u32; 2]> = Map::from_map_data(map).unwrap().try_into().unwrap();
    flows.iter().map(|flow| f64::from(flow.unwrap().1[0]) * 1.073_741_824 - now).collect()
}

fn dropped_packets_leave_no_state(backend: Backend) {
    let Scene { node, stranger, .. } = &Scene::new();
    // Beside another program, eBPF keeps its exact table.
    let _neighbour = Neighbour::bystander(node);
    let agent = node.agent(backend).start();
    let (wire, mac, mut expected) = (stranger.wire("eth0"), node.mac("eth0"), Counts::default());
    for (port, family) in (40_000..40_050).flat_map(|port| [(port, 0), (port, 1)]) {
        let (from, to, ports) = (ip(OUTSIDER[family]), ip(CONTROLLER[family]), [port, port]);
        let tcp = |flags| Packet::tcp(from, to, ports, flags, &[]);
        for packet in [tcp(SYN), tcp(ACK), tcp(SYN | ACK), Packet::udp(from, to, ports, &[])] {
            wire.send(&packet.frame(mac));
            expected.add("default/no-rule", 1, packet.bytes().len() as u64);
        }
    }
    agent.assert_counts(&expected, "");
    let conntrack = node.sh("conntrack -L -f ipv4; conntrack -L -f ipv6");
    let state = conntrack + &node.sh("nft list table inet rolewall | sed -n '/flags dynamic/,/}/p'");
    assert!(state.contains("127.0.0.1") && state.contains("dynamic"), "the listings show nothing");
    assert!(OUTSIDER.iter().all(|outside| !state.contains(outside)), "{state}");
    if backend != Backend::Nftables {
        assert_eq!(expiries(&agent), [0.0; 0]);
    }
}

fn an_outbound_connection_shelters_no_inbound_one(backend: Backend) {
    let Scene { node, stranger, .. } = &Scene::new();
    let agent = node.agent(backend).start();
    for (own, outside) in CONTROLLER.into_iter().zip(OUTSIDER) {
        node.dial(stranger, outside, 443).from(own, 45_000).assert_open();
        stranger.dial(node, own, 45_000).from(outside, 443).assert_closed();
    }
    agent.assert_drops(&[("default/no-rule", 2)]);
}

fn routed_pods_keep_their_connections(backend: Backend) {
    let Scene { lab, node, stranger, .. } = &Scene::new();
    let pod = lab.pod(node, POD, POD_GATEWAY);
    stranger.sh(&format!("ip route add {} via {}", POD[0], CONTROLLER[0]));
    // Conntrack is off, so nothing on the node knows of it.
    let older = pod.dial(stranger, OUTSIDER[0], 443).open();
    let agent = node.agent(backend).start();
    older.assert_alive();

    let launch = agent.kill();
    node.sh("ip link set eth0 address 02:00:00:00:77:77");
    stranger.forget_neighbours();
    let unseen = pod.dial(stranger, OUTSIDER[0], 444).open();
    let _agent = launch.start();
    assert!([older, unseen].iter().all(|connection| carries(&connection.server, &connection.client, true)));
}

fn a_node_port_does_not_cut_a_connection_from_its_number(backend: Backend) {
    let Scene { lab, node, friend, stranger } = &Scene::new();
    let pod = lab.pod(node, POD, POD_GATEWAY);
    node.nft(&NODE_PORT.replace("30080", "40000"));
    let _agent =
        node.agent(backend).with_rules(&["name: shop, from: [controller], ports: [40000/tcp]"]).start();
    let watch = node.dial(stranger, OUTSIDER[0], 443).from(CONTROLLER[0], 40_000).open();
    friend.dial(&pod, CONTROLLER[0], 40_000).translated_to(80).assert_open();
    watch.assert_alive();
}

fn idle_flows_last_as_long_as_in_conntrack(backend: Backend) {
    let scene = Scene::new();
    scene.node.nft(MASQUERADE);
    scene.node.set("netfilter/nf_conntrack_tcp_timeout_established", "1000000");
    scene.node.set("netfilter/nf_conntrack_udp_timeout_stream", "5000");
    let _neighbour = Neighbour::bystander(&scene.node);
    let agent = scene.node.agent(backend).start();
    // A flow also has entries for its ends alone, for a program that may translate it.
    let lasting = |seconds| expiries(&agent).iter().filter(|&&expiry| expiry >= seconds).count();
    let dial = scene.node.dial(&scene.stranger, OUTSIDER[0], 443);
    dial.over(UDP).assert_open();
    assert_eq!((lasting(4990.0), lasting(6000.0)), (3, 0));

    let (closed, reset) = (dial.open(), scene.node.dial(&scene.stranger, OUTSIDER[0], 444).open());
    [&closed, &reset].into_iter().for_each(Connection::assert_alive);
    let open = lasting(999_990.0);
    drop(closed);
    SockRef::from(&reset.server).set_linger(Some(Duration::ZERO)).unwrap();
    drop(reset.server);
    wait_until("connections that have ended give up their places", || lasting(999_990.0) == open - 2);
}

fn a_request_may_leave_by_a_tunnel_and_be_answered_by_the_uplink(backend: Backend) {
    const FAR_POD: Addresses = ["10.244.9.2", "fd44::9:2"];
    let Scene { node, stranger, .. } = &Scene::new();
    for (host, peer) in [(node, OUTSIDER[0]), (stranger, CONTROLLER[0])] {
        host.sh(&format!("ip link add overlay up type vxlan id 1 remote {peer} dstport 8472 dev eth0"));
    }
    stranger.address("lo", &FAR_POD);
    stranger.sh("ip link set overlay address 02:00:00:00:00:44");
    stranger.set("ipv4/conf/overlay/rp_filter", "0");
    for (far, own) in FAR_POD.into_iter().zip(CONTROLLER) {
        node.sh(&format!("ip route add {far} dev overlay src {own}; ip neighbour add {far} lladdr 02:00:00:00:00:44 dev overlay"));
    }
    let _agent = node.agent(backend).start();
    for far in FAR_POD {
        node.dial(stranger, far, 443).assert_open();
        node.dial(stranger, far, 53).listening_on(far).over(UDP).assert_open();
        assert!(node.pings(far, true));
    }
}

fn the_nodes_own_multicast_comes_back_unfiltered(backend: Backend) {
    let Scene { node, stranger, .. } = &Scene::new();
    let agent = node.agent(backend).start();
    let (group4, group6) = ("239.1.2.3", "ff05::123");
    for (family, (group, any)) in [(group4, "0.0.0.0"), (group6, "::")].into_iter().enumerate() {
        let listener = node.udp(any, 7000);
        match ip(group) {
            IpAddr::V4(group) => listener.0.join_multicast_v4(&group, &CONTROLLER[0].parse().unwrap()),
            IpAddr::V6(group) => listener.0.join_multicast_v6(&group, node.index("eth0")),
        }
        .unwrap();
        node.udp(CONTROLLER[family], 0).assert_reaches(&listener, at(group, 7000));
        stranger.udp(OUTSIDER[family], 0).assert_misses(&listener, at(group, 7000));
    }
    agent.assert_drops(&[("default/no-rule", 2)]);
}

fn an_agent_whose_clock_is_ahead_of_the_kernels_cuts_nothing(backend: Backend) {
    let scene = Scene::new();
    let _neighbour = Neighbour::bystander(&scene.node);
    let mut launch = scene.node.agent(backend).start().kill();
    let (client, server) = scene.node.dial(&scene.stranger, OUTSIDER[0], 53).datagram_ends();
    let from = client.assert_reaches(&server, at(OUTSIDER[0], 53));
    let watch = scene.node.dial(&scene.stranger, OUTSIDER[0], 443).open();

    launch.clock_offset = Some(10_000_000);
    let agent = launch.start();
    server.assert_reaches(&client, from);
    assert!(carries(&watch.server, &watch.client, true));
    assert!(expiries(&agent).iter().all(|&expiry| expiry < 1_000_000.0));
    let flows = || agent.metrics().0.get("rolewall_flows{table=\"exact\"}").copied();
    wait_until("the flows are seen to be live", || flows() >= Some(2.0));
}
