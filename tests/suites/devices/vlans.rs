//! Tagged VLANs on an uplink.

use nix::sys::signal::Signal;
use rolewall_lab::packets::UDP;
use rolewall_lab::*;

on_each_backend!(vlans_have_the_same_verdicts_and_count_once, a_vlan_has_its_own_rules);

fn add_vlan(scene: &Scene, id: u16) {
    for (host, end) in [(&scene.node, 1), (&scene.stranger, 2)] {
        host.sh(&format!("ip link add link eth0 name vlan{id} up type vlan id {id}"));
        host.address(
            &format!("vlan{id}"),
            &[&format!("192.168.{id}.{end}/24"), &format!("fd68:{id}::{end}/64")],
        );
    }
}

fn vlans_have_the_same_verdicts_and_count_once(backend: Backend) {
    let scene = Scene::new();
    let Scene { lab, node, stranger, .. } = &scene;
    let pod = lab.pod(node, POD, POD_GATEWAY);
    node.nft(NODE_PORT);
    add_vlan(&scene, 10);
    let mut agent = node.agent(backend).start();
    agent.wait_for_backend("vlan10", backend);

    let probe = |id: u16| {
        for prefix in [format!("192.168.{id}."), format!("fd68:{id}::")] {
            let (own, outside) = (format!("{prefix}1"), format!("{prefix}2"));
            stranger.dial(node, &own, 6443).open();
            stranger.dial(node, &own, 2379).assert_closed();
            node.dial(stranger, &outside, 443).assert_open();
            node.dial(stranger, &outside, 53).over(UDP).assert_open();
        }
        stranger.dial(&pod, &format!("192.168.{id}.1"), 30080).translated_to(80).assert_closed();
    };
    let mut expected = Counts::default();
    for (id, offload) in [(10, "on"), (10, "off"), (20, "off"), (30, "on")] {
        // The switch's ports would put a tag back in its offloaded form.
        let set = format!(
            "for link in $(ip -br link show type veth | cut -d@ -f1); do ethtool -K $link rxvlan {offload} txvlan {offload}; done"
        );
        for host in [node, stranger, &lab.switch] {
            host.sh(&set);
        }
        match id {
            10 => probe(id),
            20 => {
                // The agent then finds the link and its addresses together, so one wait covers both.
                agent.process.signal(Signal::SIGSTOP);
                add_vlan(&scene, id);
                agent.process.signal(Signal::SIGCONT);
                agent.wait_for_backend("vlan20", backend);
                probe(id);
            }
            _ => {
                let launch = agent.kill();
                add_vlan(&scene, id);
                // eBPF drops what comes for the new addresses until the agent's lease has run out.
                std::thread::sleep(std::time::Duration::from_secs(4));
                probe(id);
                agent = launch.start();
            }
        }
        expected.add("etcd/source-not-allowed", 2, 140);
        expected.add("default/no-rule", 1, 60);
        assert_eq!(agent.counts().drops(), expected.drops(), "VLAN {id}, offload {offload}");
        if id != 30 {
            expected.add("apiserver", 6, 388);
            agent.assert_counts(&expected, &format!("VLAN {id}, offload {offload}"));
        }
    }
}

fn a_vlan_has_its_own_rules(backend: Backend) {
    let scene = Scene::new();
    let Scene { node, stranger, .. } = &scene;
    add_vlan(&scene, 10);
    let policy = egress_policy(
        &[
            "name: tagged, from: [any], interfaces: [vlan10], ports: [8080/tcp]",
            "name: untagged, from: [any], interfaces: [eth0], ports: [8081/tcp], limit: 1/hour",
        ],
        &["name: mail, action: deny, to: [any], interfaces: [eth0], ports: [25/tcp]"],
    );
    let agent = node.agent(backend).with_policy(&policy).start();
    agent.wait_for_backend("vlan10", backend);
    stranger.dial(node, "192.168.10.1", 8080).assert_open();
    stranger.dial(node, "192.168.10.1", 8081).assert_closed();
    node.dial(stranger, "192.168.10.2", 25).assert_open();
    stranger.dial(node, CONTROLLER[0], 8080).assert_closed();
    stranger.dial(node, CONTROLLER[0], 8081).assert_open();
    stranger.dial(node, CONTROLLER[0], 8081).assert_closed();
    node.dial(stranger, OUTSIDER[0], 25).assert_closed();
    agent.assert_drops(&[("default/no-rule", 2), ("mail/denied", 1), ("untagged/rate-limited", 1)]);
    assert!(node.sh("nft list ruleset").contains("iifname \"vlan10\""));
}
