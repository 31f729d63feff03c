//! What keeps a link working passes, and opens nothing else.

use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use rolewall_lab::packets::{self, HOP_BY_HOP, Packet, UDP, frame};
use rolewall_lab::traffic::{ARRIVAL, ip};
use rolewall_lab::*;

on_each_backend!(
    vrrp_passes_between_controllers,
    ipv6_keeps_working_under_an_ipv4_policy,
    dhcp_leases_are_kept,
    frames_that_are_not_ip_pass,
    the_exceptions_open_nothing_else,
    multicast_queries_arrive,
);

const VRRP: u8 = 112;
const DENY_ALL: &str = "
apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata: {name: closed}
spec:
  ingress: [{name: ssh, from: [10.20.8.0/24], ports: [22/tcp]}]
";

fn vrrp_passes_between_controllers(backend: Backend) {
    let Scene { lab, node, friend, .. } = &Scene::new();
    let worker = lab.machine("worker", WORKER);
    let agent = node
        .agent(backend)
        .with_rules(&["name: vrrp, roles: [controller], from: [controller], ports: [vrrp]"])
        .start();
    for (family, anywhere, group, group_mac) in [
        (0, "0.0.0.0", "224.0.0.18", [1, 0, 0x5e, 0, 0, 18]),
        (1, "::", "ff02::12", [0x33, 0x33, 0, 0, 0, 0x12]),
    ] {
        let receiver = node.raw(anywhere, VRRP);
        match family {
            0 => receiver.0.join_multicast_v4(&group.parse().unwrap(), &CONTROLLER[0].parse().unwrap()),
            _ => receiver.0.join_multicast_v6(&group.parse().unwrap(), node.index("eth0")),
        }
        .unwrap();
        for (to, mac) in [(group, group_mac), (CONTROLLER[family], node.mac("eth0"))] {
            for (sender, from, is_allowed) in [(friend, JOINER, true), (&worker, WORKER, false)] {
                let advertisement =
                    Packet::new(ip(from[family]), ip(to), VRRP, &[0x31; 12]).with_hop_limit(255);
                sender.wire("eth0").send(&advertisement.frame(mac));
                assert_eq!(receiver.receive(is_allowed).is_some(), is_allowed, "{from:?} to {to}");
            }
        }
    }
    agent.assert_drops(&[("vrrp/source-not-allowed", 4)]);
    assert_eq!(agent.counts().packets("vrrp"), 4);
}

fn ipv6_keeps_working_under_an_ipv4_policy(backend: Backend) {
    let Scene { node, stranger, .. } = &Scene::new();
    let agent = node.agent(backend).with_policy(DENY_ALL).start();
    for outside in OUTSIDER.repeat(2) {
        [node, stranger].into_iter().for_each(Host::forget_neighbours);
        node.dial(stranger, outside, 443).assert_open();
    }
    // The peer asks first, and a router advertises itself for half an hour.
    stranger.forget_neighbours();
    stranger.dial(node, CONTROLLER[1], 443).assert_closed();
    assert!(stranger.sh(&format!("ip neighbour show {}", CONTROLLER[1])).contains("lladdr"));
    let body = [64, 0, 7, 8, 0, 0, 0, 0, 0, 0, 0, 0];
    let advertisement = Packet::icmp(ip("fe80::99"), ip("ff02::1"), [134, 0], &body).with_hop_limit(255);
    stranger.wire("eth0").send(&advertisement.frame([0x33, 0x33, 0, 0, 0, 1]));
    wait_until("the node has a default route", || node.sh("ip -6 route show default").contains("fe80::99"));
    agent.assert_drops(&[("default/no-rule", 1)]);
}

fn dhcp_leases_are_kept(backend: Backend) {
    const LEASE: Duration = Duration::from_secs(10);
    const LEASED: Addresses = ["10.20.0.9", "fd20::9"];
    let scene = Scene::unplugged();
    let Scene { lab, node, stranger: server, .. } = &scene;
    lab.plug(node, "eth0");
    let agent = node.agent(backend).with_policy(DENY_ALL).with_arguments(&["--interface=eth0"]).start();

    let lease = LEASE.as_secs();
    let times = format!(
        "default-lease-time {lease}; max-lease-time {lease}; min-lease-time 1; preferred-lifetime {lease};
         option dhcp-renewal-time 3; option dhcp-rebinding-time 8; ping-check false;"
    );
    // The kernel removes each address as its lease ends, unless the client has renewed it.
    let script = node.folder.join("configure");
    let configure = format!(
        "#!/bin/sh
         case $reason in
             BOUND|RENEW) address=$new_ip_address/16;;
             BOUND6|RENEW6) address=$new_ip6_address/64;;
             *) exit;;
         esac
         PATH=/sbin:/bin ip address replace $address dev eth0 valid_lft {lease} preferred_lft {lease}
         echo $reason >> $0.events"
    );
    write(&script, configure);
    std::fs::set_permissions(&script, PermissionsExt::from_mode(0o755)).unwrap();
    // Both ends read raw frames, and so need their checksums filled in.
    for host in [node, server] {
        host.sh("ethtool -K eth0 tx off");
    }

    let subnets = [
        ("-4", format!("subnet 10.20.0.0 netmask 255.255.0.0 {{ range {0} {0}; }}", LEASED[0])),
        ("-6", format!("subnet6 fd20::/64 {{ range6 {0} {0}; }}", LEASED[1])),
    ];
    let _daemons = subnets.map(|(version, subnet)| {
        let run = |host: &Host, program, config: &str, more: &[&str]| {
            let files = ["config", "leases"].map(|name| format!("{}/{name}{version}", host.folder.display()));
            files.iter().zip([config, ""]).for_each(|(file, text)| write(file.as_ref(), text));
            host.spawn(
                [&[program, version, "-d", "--no-pid", "-cf", &files[0], "-lf", &files[1]], more, &["eth0"]]
                    .concat(),
            )
        };
        let daemon = run(server, "dhcpd", &format!("{times}\n{subnet}\n"), &[]);
        wait_until("the server is up", || daemon.log().contains("Server starting service"));
        (daemon, run(node, "dhclient", "", &["-sf", script.to_str().unwrap()]))
    });

    let has_both = || {
        let addresses = node.sh("ip address show dev eth0");
        LEASED.iter().all(|leased| addresses.contains(&format!(" {leased}/")))
    };
    wait_until("the node has both addresses", has_both);
    let bound = Instant::now();
    while bound.elapsed() < LEASE + Duration::from_secs(1) {
        std::thread::sleep(Duration::from_secs(1));
        assert!(has_both(), "an address was lost");
    }
    let events = node.sh("cat configure.events");
    assert!(
        events.contains("RENEW\n") && events.contains("RENEW6") && events.matches("BOUND").count() == 2,
        "{events}"
    );
    agent.assert_drops(&[]);
}

fn frames_that_are_not_ip_pass(backend: Backend) {
    let lab = Lab::new();
    let (node, switch) = (lab.bare_host("node"), lab.bare_host("switch"));
    node.cable("eth0", &switch, "eth0");
    let agent = node.agent(backend).with_policy(DENY_ALL).with_arguments(&["--interface=eth0"]).start();
    let wire = switch.wire("eth0");
    let link_local = |last| [1, 0x80, 0xc2, 0, 0, last];
    // ARP, LACP, LLDP, and spanning tree over LLC, whose "ethertype" is its length.
    for (to, ethertype, protocol) in [
        ([0xff; 6], 0x0806, 0x0806),
        (link_local(2), 0x8809, 0x8809),
        (link_local(14), 0x88cc, 0x88cc),
        (link_local(0), 46, 4),
    ] {
        let receiver = node.receiver("eth0", protocol);
        for sent in [to, node.mac("eth0")].map(|to| frame(to, ethertype, &[0x42; 46])) {
            wire.send(&sent);
            assert_eq!(receiver.receive_within(ARRIVAL), Some(sent));
        }
    }
    assert_eq!(agent.counts(), Counts::default());
}

fn the_exceptions_open_nothing_else(backend: Backend) {
    let scene = Scene::new();
    let Scene { lab, node, stranger, .. } = &scene;
    let pod = lab.pod(node, POD, POD_GATEWAY);
    let agent = node.agent(backend).with_policy(DENY_ALL).start();
    let (own, outside) = (CONTROLLER.map(ip), OUTSIDER.map(ip));

    stranger.dial(node, CONTROLLER[0], 68).from(OUTSIDER[0], 67).over(UDP).assert_open();
    stranger.sh(&format!("ip route add {} via {}", POD[0], CONTROLLER[0]));
    stranger.dial(&pod, POD[0], 68).from(OUTSIDER[0], 67).over(UDP).assert_closed();
    let mut expected = agent.counts();
    assert_eq!(expected.drops(), [("default/no-rule", 1)]);

    let icmp6 =
        |from, kind, hop_limit| Packet::icmp(from, own[1], [kind, 0], &[0; 20]).with_hop_limit(hop_limit);
    let lookalikes = [
        Packet::udp(outside[0], own[0], [67, 2379], b""),
        Packet::udp(outside[0], own[0], [68, 67], b""),
        Packet::udp(outside[0], own[0], [1234, 68], b""),
        Packet::tcp(outside[0], own[0], [67, 68], packets::SYN, b""),
        Packet::udp(outside[1], own[1], [67, 68], b""),
        Packet::udp(outside[0], own[0], [547, 546], b""),
        Packet::udp(outside[1], own[1], [547, 546], b""),
        // A router has forwarded these, or they are not from a link-local address.
        icmp6(outside[1], 135, 254),
        icmp6(ip("fe80::99"), 134, 254),
        icmp6(outside[1], 134, 255),
        icmp6(outside[1], 137, 255),
        icmp6(outside[1], 130, 1),
        icmp6(ip("fe80::99"), 128, 255),
        icmp6(ip("fe80::99"), 128, 1),
        Packet::new(outside[0], own[0], 2, &[0x11; 8]),
        Packet::new(outside[0], own[0], packets::ICMPV6, &[135; 24]).with_hop_limit(255),
    ];
    let (wire, mac) = (stranger.wire("eth0"), node.mac("eth0"));
    for packet in lookalikes {
        wire.send(&packet.frame(mac));
        expected.add("default/no-rule", 1, packet.bytes().len() as u64);
        agent.assert_counts(&expected, &format!("{packet:?}"));
    }

    let solicitation = Packet::icmp(outside[1], ip(POD[1]), [135, 0], &[0x77; 20]).with_hop_limit(255);
    let listener = pod.raw(POD[1], packets::ICMPV6);
    wire.send(&solicitation.frame(mac));
    assert!(
        std::iter::from_fn(|| listener.receive(false)).all(|(message, _)| message != solicitation.payload)
    );
}

fn multicast_queries_arrive(backend: Backend) {
    let Scene { node, stranger, .. } = &Scene::new();
    let agent = node.agent(backend).with_policy(DENY_ALL).start();
    let (igmp, mld) = (node.raw("0.0.0.0", 2), node.raw("::", packets::ICMPV6));
    let wire = stranger.wire("eth0");

    let query = [0x11, 1, 0xee, 0xfe, 0, 0, 0, 0];
    wire.send(
        &Packet::new(ip("0.0.0.0"), ip("224.0.0.1"), 2, &query)
            .with_hop_limit(1)
            .frame([1, 0, 0x5e, 0, 0, 1]),
    );
    assert!(igmp.receive(true).unwrap().0.ends_with(&query));

    let query = Packet::icmp(ip("fe80::99"), ip("ff02::1"), [130, 0], &[0; 20]).with_hop_limit(1);
    let router_alert = [5, 2, 0, 0, 1, 0];
    wire.send(&query.clone().behind(HOP_BY_HOP, &router_alert).frame([0x33, 0x33, 0, 0, 0, 1]));
    assert!(
        std::iter::from_fn(|| mld.receive(true))
            .any(|(message, from)| message == query.payload && from.ip() == query.source)
    );
    agent.assert_drops(&[]);
}
