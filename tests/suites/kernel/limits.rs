//! A rule's `limit` holds back each source's new flows, and nothing else.

use std::net::{IpAddr, Ipv4Addr};

use rolewall_lab::neighbour::Neighbour;
use rolewall_lab::packets::{Packet, SYN, TCP, UDP};
use rolewall_lab::traffic::{at, ip};
use rolewall_lab::*;

on_each_backend!(
    each_source_has_its_own_allowance,
    an_allowance_comes_back,
    audit_counts_what_a_limit_would_drop,
    a_flood_of_sources_cuts_nothing_and_frees_nobody,
    what_leaves_and_what_a_pod_sends_are_limited,
    pings_to_a_routed_pod_are_limited,
);

const LIMITED: &str = "name: app, from: [any], ports: [8080/tcp, 8080/udp], limit: 2/hour";

fn send_syns(scene: &Scene, sources: impl Iterator<Item = IpAddr>) {
    let (wire, mac) = (scene.stranger.wire("eth0"), scene.node.mac("eth0"));
    let syn = |(number, source): (usize, IpAddr)| {
        let node = ip(CONTROLLER[usize::from(source.is_ipv6())]);
        Packet::tcp(source, node, [1024 + (number % 60_000) as u16, 8080], SYN, &[]).frame(mac)
    };
    Vec::from_iter(sources.enumerate().map(syn)).chunks(64).for_each(|batch| wire.send_all(batch));
}

fn each_source_has_its_own_allowance(backend: Backend) {
    // Beside another tool's program, eBPF must tell an open flow of datagrams by itself.
    for has_neighbour in [false, true] {
        let Scene { node, friend, stranger, .. } = &Scene::new();
        let _neighbour = has_neighbour.then(|| Neighbour::bystander(node));
        let agent = node.agent(backend).with_rules(&[LIMITED]).start();
        for (own, outside) in CONTROLLER.into_iter().zip(OUTSIDER) {
            let open = stranger.dial(node, own, 8080).open();
            stranger.dial(node, own, 8080).listening_on(own).from(outside, 0).over(UDP).assert_open();
            let (client, server) = stranger.dial(node, own, 8080).over(UDP).datagram_ends();
            client.assert_reaches(&server, at(own, 8080));
            stranger.udp(outside, 0).assert_misses(&server, at(own, 8080));
            for _ in 0..5 {
                client.assert_reaches(&server, at(own, 8080));
            }
            friend.udp(JOINER[usize::from(ip(own).is_ipv6())], 0).assert_reaches(&server, at(own, 8080));

            stranger.assert_reaches(own, 8080);
            assert!(stranger.is_kept_from(own, 8080));
            open.assert_alive();
            friend.assert_reaches(own, 8080);
        }
        agent.assert_drops(&[("app/rate-limited", 4)]);
        let drops = || agent.launch.run("drops", &[]);
        wait_until("the drops are listed", || drops().contains("rate-limited"));
        assert!(node.sh("nft list ruleset; nft --json list ruleset").contains("limit rate over 2/hour"));
    }
}

fn an_allowance_comes_back(backend: Backend) {
    let scene = Scene::new();
    let agent = scene.node.agent(backend).with_rules(&[&LIMITED.replace("2/hour", "10/second")]).start();
    let started = std::time::Instant::now();
    wait_until("more than one burst gets in", || {
        send_syns(&scene, std::iter::repeat_n(ip("192.0.2.1"), 30));
        agent.counts().packets("app") >= 20
    });
    let counts = agent.counts();
    assert!(counts.packets("app") as f64 <= 11.0 + 10.0 * started.elapsed().as_secs_f64(), "{counts:?}");
    assert!(counts.packets("app/rate-limited") > 0);
}

fn audit_counts_what_a_limit_would_drop(backend: Backend) {
    let Scene { node, stranger, .. } = &Scene::new();
    let enforced = policy(&["name: open, priority: 2000, from: [any], ports: [8080/tcp, 8080/udp]"]);
    let audited = named_policy("next", &format!("{{mode: Audit, ingress: [{{{LIMITED}}}]}}"));
    let beside = format!("{enforced}---\n{audited}");
    let agent = node.agent(backend).with_policy(&beside).start();
    let dial_thrice = |address| {
        for protocol in [TCP, UDP].repeat(3) {
            stranger.dial(node, address, 8080).over(protocol).assert_open();
        }
    };
    dial_thrice(CONTROLLER[0]);
    assert_eq!(agent.counts().audits(), [("app~rate-limited", 2)]);
    let before = agent.counts();
    agent.set_policy(&in_audit_mode(&policy(&[&LIMITED.replace("app", "alone")])));
    dial_thrice(CONTROLLER[1]);
    assert_eq!(agent.counts().since(&before).audits(), [("alone~rate-limited", 2)]);
    agent.assert_drops(&[]);
}

fn a_flood_of_sources_cuts_nothing_and_frees_nobody(backend: Backend) {
    let scene = Scene::new();
    let Scene { node, friend, stranger, .. } = &scene;
    // Conntrack's table is the whole machine's, and must not fill.
    node.nft("table inet raw { chain raw { type filter hook prerouting priority raw; ip saddr 11.0.0.0/8 notrack; }; }");
    let agent = node.agent(backend).with_rules(&[LIMITED]).start();
    let open = stranger.dial(node, CONTROLLER[0], 8080).open();
    stranger.assert_reaches(CONTROLLER[0], 8080);

    // There are more of these than any table has room for. None ends as the friend's address does.
    let spoofed =
        (0..rounds(200_000) as u32).map(|number| Ipv4Addr::from_bits(11 << 24 | number << 1 | 1).into());
    send_syns(&scene, spoofed);
    open.assert_alive();
    assert!(stranger.is_kept_from(CONTROLLER[0], 8080));
    friend.assert_reaches(CONTROLLER[0], 8080);
    let before = agent.counts();
    send_syns(&scene, std::iter::repeat_n(ip("192.0.2.4"), 100));
    wait_until("a new source is limited", || agent.counts().since(&before).packets("app/rate-limited") == 98);
}

fn what_leaves_and_what_a_pod_sends_are_limited(backend: Backend) {
    let scene = Scene::new();
    let (Scene { node, stranger, .. }, pod) = (&scene, scene.masqueraded_pod());
    let policy =
        egress_policy(&[LIMITED], &["name: mail, to: [any], ports: [25/tcp, 25/udp], limit: 2/hour"]);
    let agent = node.agent(backend).with_policy(&policy).start();
    for (family, protocol) in [(0, TCP), (1, UDP)] {
        let to_mail = |client| Host::dial(client, stranger, OUTSIDER[family], 25);
        for dial in [to_mail(node), to_mail(&pod), pod.dial(node, CONTROLLER[family], 8080)] {
            (0..2).for_each(|_| dial.over(protocol).assert_open());
            dial.over(protocol).assert_closed();
        }
    }
    agent.assert_drops(&[("app/rate-limited", 2), ("mail/rate-limited", 4)]);
}

fn pings_to_a_routed_pod_are_limited(backend: Backend) {
    for has_neighbour in [false, true] {
        let scene = Scene::new();
        let (Scene { node, stranger, .. }, pod) = (&scene, scene.lab.pod(&scene.node, POD, POD_GATEWAY));
        stranger.route_through(CONTROLLER);
        let _neighbour = has_neighbour.then(|| Neighbour::bystander(node));
        let rule = "name: pings, from: [any], to: [pods], ports: [ping], limit: 2/hour";
        let agent = node.agent(backend).with_rules(&[rule]).start();
        for (address, outside) in POD.into_iter().zip(OUTSIDER) {
            assert!(stranger.pings(address, true) && stranger.pings(address, true));
            assert!(!stranger.pings(address, false));
            assert!(pod.pings(outside, true));
        }
        agent.assert_drops(&[("pings/rate-limited", 2)]);
    }
}
