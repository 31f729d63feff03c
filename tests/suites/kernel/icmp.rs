//! ICMP errors pass if they are about an allowed flow, and other messages by their type and code.

use std::io::ErrorKind;

use rolewall_lab::packets::{ACK, ICMP, ICMPV6, Packet};
use rolewall_lab::traffic::{ARRIVAL, at, ip};
use rolewall_lab::*;

on_each_backend!(
    transfers_cross_a_narrow_hop,
    only_errors_about_allowed_flows_pass,
    a_rule_names_types_and_codes
);

const FAR: Addresses = ["198.51.100.2", "fd98::2"];

fn transfers_cross_a_narrow_hop(backend: Backend) {
    let scene = Scene::new();
    let Scene { lab, node, stranger: router, .. } = &scene;
    let (far_router, far, pod) = (lab.bare_host("router"), lab.bare_host("far"), scene.masqueraded_pod());
    router.cable("hop", &far_router, "hop");
    far_router.cable("eth0", &far, "eth0");
    for (host, end) in [(router, 1), (&far_router, 2)] {
        host.forward();
        host.sh("ip link set hop mtu 1280");
        host.address("hop", &[&format!("192.0.2.{end}/24"), &format!("fd99::{end}/64")]);
    }
    far_router.address("eth0", &["198.51.100.1/24", "fd98::1/64"]);
    far.address("eth0", &["198.51.100.2/24", "fd98::2/64"]);
    node.route_through(OUTSIDER);
    router.route_through(["192.0.2.2", "fd99::2"]);
    far_router.route_through(["192.0.2.1", "fd99::1"]);
    far.route_through(["198.51.100.1", "fd98::1"]);
    // A veth forwards an unsegmented burst whole, whatever the MTU further on.
    for host in [node, &pod, &far] {
        host.sh("ethtool -K eth0 tso off gso off");
    }

    let agent = node.agent(backend).start();
    // The connections stay open to the end, as a segment still on its way to a closed one would be dropped.
    let mut connections = Vec::new();
    for (own, remote) in CONTROLLER.into_iter().zip(FAR) {
        for dial in [far.dial(node, own, 6443), node.dial(&far, remote, 443), pod.dial(&far, remote, 443)] {
            // Each must learn the path's MTU for itself.
            for host in [node, &far] {
                host.sh("ip route flush cache; ip -6 route flush cache");
            }
            let connection = dial.open();
            connection.assert_transfers(1 << 20);
            connections.push((connection.client, connection.server));
        }
        assert!(pod.sh(&format!("ip route get {remote}")).contains("mtu 1280"));
    }
    agent.assert_drops(&[]);
}

fn only_errors_about_allowed_flows_pass(backend: Backend) {
    let Scene { node, friend, stranger, .. } = &Scene::new();
    let agent = node.agent(backend).start();
    let (wire, mac) = (stranger.wire("eth0"), node.mac("eth0"));
    for (family, protocol, too_big) in [(0, ICMP, [3, 4]), (1, ICMPV6, [2, 0])] {
        let (own, outside) = (CONTROLLER[family], OUTSIDER[family]);
        let query = node.udp(own, 0).0;
        query.connect(at(outside, 9)).unwrap();
        query.set_read_timeout(Some(ARRIVAL)).unwrap();
        query.send(b"anyone?").unwrap();
        assert_eq!(query.recv(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionRefused);

        let inbound = friend.dial(node, own, 2379).open();
        let errors = node.raw(own, protocol);
        let arrives = |peer: &str, ports, is_expected| {
            let quoted = Packet::tcp(ip(own), ip(peer), ports, ACK, &[]).bytes();
            let error = Packet::icmp(ip(outside), ip(own), too_big, &[&[0, 0, 5, 0], &quoted[..]].concat());
            wire.send(&error.frame(mac));
            std::iter::from_fn(|| errors.receive(is_expected))
                .any(|(received, _)| received.ends_with(&quoted))
        };
        assert!(arrives(JOINER[family], [2379, inbound.client.local_addr().unwrap().port()], true));
        assert!(!arrives(outside, [2379, 40_000], false));
        assert!(!arrives(outside, [40_000, 443], false));
    }
    agent.assert_drops(&[("default/no-rule", 4)]);
}

fn a_rule_names_types_and_codes(backend: Backend) {
    let Scene { node, stranger, .. } = &Scene::new();
    let rules = ["name: some, from: [any], ports: [icmp/42, icmp/43/7, icmpv6/200, icmpv6/201/7]"];
    let agent = node.agent(backend).with_rules(&rules).start();
    let (wire, mac, mut expected) = (stranger.wire("eth0"), node.mac("eth0"), agent.counts());
    for (family, first, of_other_family) in [(0, 42, 200), (1, 200, 42)] {
        for (message, series) in [
            ([first, 0], "some"),
            ([first, 255], "some"),
            ([first + 1, 7], "some"),
            ([first + 1, 6], "default/no-rule"),
            ([first + 1, 8], "default/no-rule"),
            ([first - 1, 255], "default/no-rule"),
            ([of_other_family, 0], "default/no-rule"),
        ] {
            let packet = Packet::icmp(ip(OUTSIDER[family]), ip(CONTROLLER[family]), message, &[0; 8]);
            wire.send(&packet.frame(mac));
            expected.add(series, 1, packet.bytes().len() as u64);
        }
    }
    agent.assert_counts(&expected, "seven messages in each family");
}
