//! A rule's `interfaces` choose among the links, as the IP stack knows them.

use rolewall_lab::traffic::carries;
use rolewall_lab::*;

on_each_backend!(
    each_uplink_has_its_own_rules,
    a_bridge_goes_by_its_own_name,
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
    assert!(stranger.reaches(CONTROLLER[0], 8080));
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
