//! Putting back what others take away, and applies that fail.

use std::time::Duration;

use nix::sys::signal::Signal;
use rolewall_lab::prober::{DROPS, RULES};
use rolewall_lab::*;

on_each_backend!(damage_to_the_table_is_repaired_and_counted, a_failed_apply_leaves_the_old_policy_whole);
on_backends!(an_uninstall_that_misses_the_agent_is_undone: xdp = Xdp, tc = Tc);
on_backends!(deleted_pins_cost_nothing: xdp = Xdp, tc = Tc);

#[track_caller]
fn wait_for_repair(agent: &Agent, repairs: u32) {
    let is_repaired =
        || agent.metrics().get("rolewall_repairs_total") >= f64::from(repairs) && agent.is_ready();
    wait_until("it is repaired", is_repaired);
}

fn damage_to_the_table_is_repaired_and_counted(backend: Backend) {
    let scene = Scene::new();
    let (Scene { node, stranger, .. }, pod) = (&scene, scene.masqueraded_pod());
    let nat = node.sh("nft list table inet cni");
    let agent = node.agent(backend).with_no_table_owner().start();
    let watch = node.dial(stranger, OUTSIDER[0], 443).open();
    let last_rule = "$(nft -a list chain inet rolewall input | sed -n 's/.*goto.*handle //p')";
    let damages = [
        "nft flush ruleset".to_owned(),
        "nft delete table inet rolewall".into(),
        format!("nft delete rule inet rolewall input handle {last_rule}"),
        format!("nft replace rule inet rolewall input handle {last_rule} accept"),
        "nft 'add table inet rolewall { flags dormant; }'".into(),
        "nft 'add chain inet rolewall postrouting { policy drop; }'".into(),
    ];
    for (damage, round) in damages.iter().zip(1..) {
        node.sh(damage);
        wait_for_repair(&agent, round);
        stranger.dial(node, CONTROLLER[0], 2379).assert_closed();
        pod.dial(node, POD_GATEWAY[0], 2379).assert_closed();
        watch.assert_alive();
        agent.assert_drops(&[("etcd/source-not-allowed", 2 * u64::from(round))]);
        if round == 1 {
            node.nft(&nat);
        }
    }
    assert_eq!(agent.metrics().get("rolewall_repairs_total"), damages.len() as f64);
    let emptied = "for set in $(nft list sets | sed -n 's/.*set \\(set_.*\\) {/\\1/p'); do ! nft flush set inet rolewall $set; echo refused; done";
    assert!(node.sh(&format!("({emptied}) 2>&1")).contains("busy"));

    agent.kill().uninstall();
    assert_eq!(node.sh("nft list ruleset"), nat);
}

#[test]
fn no_other_program_can_flush_or_change_the_table_where_the_kernel_has_owners() {
    let scene = Scene::new();
    let mut agent = scene.node.agent(Backend::Nftables).with_rules(&RULES).start();
    if kernel_is_before([6, 9]) {
        scene.node.sh("nft flush ruleset");
        return wait_for_repair(&agent, 1);
    }
    // The second agent takes over a table that has lost its owner.
    for _ in 0..2 {
        scene.while_probing(Duration::from_millis(1), || {
            scene
                .node
                .sh("nft flush ruleset; ! nft delete table inet rolewall; ! nft flush table inet rolewall");
        });
        assert_eq!(agent.metrics().get("rolewall_repairs_total"), 0.0);
        agent = agent.kill().start();
    }
    agent.kill().uninstall();
    assert_eq!(scene.node.sh("nft list ruleset"), "");
}

fn deleted_pins_cost_nothing(backend: Backend) {
    let scene = Scene::new();
    let agent = scene.node.agent(backend).with_rules(&RULES).start();
    let pins = || scene.node.sh("find /run/bpf -type f | sort");
    let (before, folder) = (pins(), agent.launch.pin_dir.display());
    let probes = scene.while_probing(Duration::from_millis(1), || {
        for (damage, round) in ["rolewall_counters_v1", "rolewall_filter_v1", "*"].into_iter().zip(1..) {
            agent.process.signal(Signal::SIGSTOP);
            scene.node.sh(&format!("find {folder} -type f -name '{damage}' | xargs rm"));
            agent.process.signal(Signal::SIGCONT);
            wait_for_repair(&agent, round);
            assert_eq!(pins(), before);
        }
    });
    agent.wait_for_backend("eth0", backend);
    agent.kill().start().assert_drops(&[(DROPS, probes.to_closed_port)]);
}

fn an_uninstall_that_misses_the_agent_is_undone(backend: Backend) {
    let scene = Scene::new();
    let (Scene { node, stranger, .. }, pod) = (&scene, scene.masqueraded_pod());
    stranger.sh(&format!("ip route add {} via {}", POD[0], CONTROLLER[0]));
    let agent = node.agent(backend).with_no_table_owner().start();
    let mut elsewhere = agent.launch.clone();
    elsewhere.host.folder.clone_from(&stranger.folder);
    agent.process.signal(Signal::SIGSTOP);
    assert_eq!(elsewhere.command("uninstall", &[elsewhere.pin_flag()]).wait().code(), Some(1));
    stranger.dial(&pod, POD[0], 80).assert_open();

    agent.process.signal(Signal::SIGCONT);
    wait_for_repair(&agent, 1);
    // Only eBPF filters what goes on to a pod.
    stranger.dial(&pod, POD[0], 80).assert_closed();
    scene.assert_protected();
}

/// A `log` rule needs a set of this name, of another type. The sweep after an apply takes it away.
fn obstruct_log_rules(node: &Host) {
    wait_until("the last sweep is over", || {
        node.sh("nft 'add set inet rolewall sampled_log_ports4 { type mark; }'");
        std::thread::sleep(traffic::SILENCE);
        node.sh("nft list sets").contains("sampled_log")
    });
}

/// Its policy opens port 7000, and the kernel has just refused one that opens port 7001.
fn agent_with_a_refused_policy(node: &Host, backend: Backend) -> Agent {
    let agent = node
        .agent(backend)
        .with_no_table_owner()
        .with_rules(&["name: old, from: [any], ports: [7000/tcp]"])
        .start();
    obstruct_log_rules(node);
    write(&agent.launch.policy, policy(&["name: new, log: true, from: [any], ports: [7001/tcp]"]));
    let rejections = || agent.metrics().get("rolewall_rejections_total{source=\"kernel\"}");
    wait_until("the apply has failed", || rejections() >= 1.0);
    agent
}

fn a_failed_apply_leaves_the_old_policy_whole(backend: Backend) {
    let Scene { node, stranger, .. } = &Scene::new();
    let agent = agent_with_a_refused_policy(node, backend);
    assert!(
        agent.is_ready()
            && agent.status()["rejected"]["kernel"].as_str().unwrap().contains("nftables refused")
    );
    stranger.dial(node, CONTROLLER[0], 7000).assert_open();
    stranger.dial(node, CONTROLLER[0], 7001).assert_closed();

    // The agent tries again by itself.
    wait_until("the new policy is in force", || {
        agent.metrics().get("rolewall_rejected{source=\"kernel\"}") == 0.0
    });
    stranger.dial(node, CONTROLLER[0], 7000).assert_closed();
    stranger.dial(node, CONTROLLER[0], 7001).assert_open();
}

#[test]
fn while_the_kernel_refuses_a_policy_nodes_change_the_old_one() {
    let Scene { lab, node, .. } = &Scene::new();
    let far = lab.machine("far", FAR_WORKER);
    let agent = agent_with_a_refused_policy(node, Backend::Auto);
    obstruct_log_rules(node);
    write(&agent.launch.nodes, EXAMPLE_NODES.replace("10.20.5.1", "10.20.5.2"));
    let mut saved = String::new();
    wait_until("the Nodes are saved", || {
        saved = node.sh("cat state/state.json");
        saved.contains("10.20.5.2")
    });
    assert!(saved.contains("7000/tcp") && !saved.contains("7001/tcp"), "{saved}");
    far.dial(node, CONTROLLER[0], 10250).assert_closed();
}
