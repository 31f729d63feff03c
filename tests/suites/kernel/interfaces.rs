//! A rule's `interfaces` choose among the links, as the IP stack knows them.

use rolewall_lab::traffic::carries;
use rolewall_lab::*;

on_each_backend!(
    each_uplink_has_its_own_rules,
    a_bridge_goes_by_its_own_name,
    a_macvlan_goes_by_its_own_name,
    egress_is_filtered_on_a_link_that_a_rule_names,
    a_rule_for_one_link_lends_a_pod_nothing_on_another,
    a_link_that_comes_with_no_agent_is_known_by_its_name,
);

const NEAR_END: Addresses = ["192.168.1.1", "fd68::1"];
const FAR_END: Addresses = ["192.168.1.2", "fd68::2"];

/// Cables a host to the node's `link`.
fn cabled(scene: &Scene, link: &str) -> Host {
    let host = scene.lab.bare_host("private");
    scene.node.cable(link, &host, "eth0");
    scene.node.join(link, NEAR_END);
    host.join("eth0", FAR_END);
    host
}

fn each_uplink_has_its_own_rules(backend: Backend) {
    let scene = Scene::new();
    let (Scene { node, stranger, .. }, private) = (&scene, cabled(&scene, "enp1s0f1"));
    let with = |glob: &str| {
        egress_policy(
            &[
                &format!("name: app, from: [any], interfaces: ['{glob}'], ports: [8080/tcp]"),
                "name: public, action: deny, from: [any], interfaces: [eth0], ports: [8081/tcp]",
                "name: all, from: [any], ports: [8081/tcp]",
            ],
            &[&format!("name: mail, action: deny, to: [any], interfaces: ['{glob}'], ports: [25/tcp]")],
        )
    };
    let launch = node.agent(backend).with_arguments(&["--interface=e*"]);
    let agent = launch.with_policy(&with("en*f[01]")).start();
    for family in 0..2 {
        for port in [8080, 8081] {
            private.dial(node, NEAR_END[family], port).assert_open();
            stranger.dial(node, CONTROLLER[family], port).assert_closed();
        }
        node.dial(&private, FAR_END[family], 25).assert_closed();
        node.dial(stranger, OUTSIDER[family], 25).assert_open();
    }
    agent.assert_drops(&[("default/no-rule", 2), ("mail/denied", 2), ("public/denied", 2)]);
    assert!(node.sh("nft list ruleset; nft --json list ruleset").contains("iifname \"eth0\""));

    let open = private.dial(node, NEAR_END[0], 8080).open();
    open.assert_alive();
    agent.set_policy(&with("eth?"));
    assert!(!carries(&open.client, &open.server, false), "an open connection is cut too");
    stranger.assert_reaches(CONTROLLER[0], 8080);
}

fn a_bridge_goes_by_its_own_name(backend: Backend) {
    let scene = Scene::unplugged();
    let Scene { lab, node, stranger, .. } = &scene;
    lab.plug(node, "eth0");
    node.sh("ip link add br0 up type bridge; ip link set eth0 master br0");
    node.join("br0", CONTROLLER);
    let rules = [
        "name: bridge, from: [any], interfaces: [br0], ports: [8080/tcp]",
        "name: port, from: [any], interfaces: [eth0], ports: [8081/tcp]",
    ];
    let _agent = node.agent(backend).with_rules(&rules).start();
    for own in CONTROLLER {
        stranger.dial(node, own, 8080).assert_open();
        stranger.dial(node, own, 8081).assert_closed();
    }
}

fn a_macvlan_goes_by_its_own_name(backend: Backend) {
    let Scene { node, stranger, .. } = &Scene::new();
    node.sh("ip link add link eth0 name vrrp up type macvlan");
    // Otherwise eth0 would answer for the macvlan's address too.
    node.set("ipv4/conf/eth0/arp_ignore", "1");
    node.join("vrrp", NEAR_END);
    stranger.join("eth0", FAR_END);
    let policy = egress_policy(
        &["name: app, from: [any], interfaces: [vrrp], ports: [8080/tcp]"],
        &["name: mail, action: deny, to: [any], interfaces: [eth0], ports: [25/tcp]"],
    );
    let agent = node.agent(backend).with_policy(&policy).start();
    for family in 0..2 {
        stranger.dial(node, NEAR_END[family], 8080).assert_open();
        stranger.dial(node, NEAR_END[family], 8081).assert_closed();
        stranger.dial(node, CONTROLLER[family], 8080).assert_closed();
        node.dial(stranger, FAR_END[family], 25).assert_open();
        node.dial(stranger, OUTSIDER[family], 25).assert_closed();
    }
    agent.assert_drops(&[("default/no-rule", 4), ("mail/denied", 2)]);
}

fn egress_is_filtered_on_a_link_that_a_rule_names(backend: Backend) {
    let scene = Scene::new();
    let (node, private) = (&scene.node, cabled(&scene, "vpn0"));
    let denying_on = |link: &str| {
        let mail = format!("name: mail, action: deny, to: [any], interfaces: [{link}], ports: [25/tcp]");
        egress_policy(&[], &[&mail, "name: http, action: deny, to: [any], ports: [80/tcp]"])
    };
    let agent = node.agent(backend).with_policy(&denying_on("eth0")).start();
    node.dial(&private, FAR_END[0], 80).assert_open();
    agent.set_policy(&denying_on("vpn0"));
    for far in FAR_END {
        node.dial(&private, far, 25).assert_closed();
        node.dial(&private, far, 80).assert_closed();
        node.dial(&private, far, 443).assert_open();
    }
    agent.assert_drops(&[("http/denied", 2), ("mail/denied", 2)]);
}

fn a_rule_for_one_link_lends_a_pod_nothing_on_another(backend: Backend) {
    let scene = Scene::new();
    let (Scene { node, friend, .. }, pod) = (&scene, scene.masqueraded_pod());
    let with = |rule: &str| format!("{EXAMPLE_POLICY}    - {{name: more, {rule}}}\n");
    let agent = node.agent(backend).with_policy(EXAMPLE_POLICY).start();
    for (rule, port, is_open) in [
        ("from: [any], interfaces: [storage0], ports: [any]", 2379, false),
        ("from: [any], interfaces: [eth0], ports: [any]", 2379, true),
        // Only the receiver has a link of this name, and no other rule opens the port there.
        ("from: [pods], interfaces: [eno1], ports: [8080/tcp]", 8080, true),
        ("action: deny, from: [nodes, pods], interfaces: [public0], ports: [any]", 10250, true),
        ("action: deny, from: [pods], interfaces: [eth0], ports: [10250/tcp]", 10250, false),
    ] {
        agent.set_policy(&with(rule));
        for address in JOINER {
            let dial = pod.dial(friend, address, port);
            if is_open { dial.assert_open() } else { dial.assert_closed() }
        }
    }
}

fn a_link_that_comes_with_no_agent_is_known_by_its_name(backend: Backend) {
    let scene = Scene::new();
    let rules = [
        "name: guests, action: deny, from: [any], interfaces: ['*guest?'], ports: [8080/tcp]",
        "name: app, from: [any], ports: [8080/tcp]",
    ];
    scene.node.agent(backend).with_rules(&rules).start().kill();
    for (link, is_open) in [("a-guest1", false), ("a-guest", true), ("guest12", true), ("guest1", false)] {
        let host = cabled(&scene, link);
        let dial = host.dial(&scene.node, NEAR_END[0], 8080);
        if is_open {
            dial.assert_open()
        } else {
            dial.assert_closed()
        }
        scene.node.sh(&format!("ip link delete {link}"));
    }
}
