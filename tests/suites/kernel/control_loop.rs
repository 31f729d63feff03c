//! Nothing around the agent may keep it from applying an edit or making a repair.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rolewall_lab::*;

const RULE: &str = "name: new, from: [any], ports: [7000/tcp]";

#[track_caller]
fn assert_edit_lands(Scene { node, stranger, .. }: &Scene, agent: &Agent) {
    agent.set_policy(&policy(&[RULE]));
    stranger.dial(node, CONTROLLER[0], 7000).assert_open();
}

fn control_socket(node: &Host) -> PathBuf {
    node.folder.join(node.sh("find state -type s").trim())
}

fn wait_for_table(node: &Host) {
    wait_until("the table is back", || {
        node.sh("nft list chain inet rolewall input 2>&1 || true").contains("goto")
    });
}

#[test]
fn a_log_that_nobody_reads_stops_no_edit_and_no_repair() {
    let scene = Scene::new();
    let mut launch = scene.node.agent(Backend::Auto).with_arguments(&["--log-level=debug"]);
    let script = "#!/bin/sh\nmkfifo pipe\nexec 2<>pipe\nhead -c 65536 /dev/zero >&2\n";
    let wrapper = scene.node.folder.join("with-a-full-pipe");
    fs::write(scene.node.folder.join("script"), format!("{script}exec {} \"$@\"\n", launch.binary.display()))
        .unwrap();
    scene.node.sh("install script with-a-full-pipe");
    launch.binary = wrapper;
    let agent = launch.start();

    // Each client that leaves without asking anything is a line.
    let socket = control_socket(&scene.node);
    wait_until("lines are lost", || {
        (0..1000).for_each(|_| drop(UnixStream::connect(&socket).unwrap()));
        agent.metrics().get("rolewall_lost_log_lines_total") > 0.0
    });
    assert_edit_lands(&scene, &agent);
    scene.node.sh("nft flush ruleset");
    wait_for_table(&scene.node);
    assert_eq!(agent.get("/healthz").unwrap().0, 200);
}

#[test]
fn flushes_that_come_during_a_repair_are_no_failure() {
    let scene = Scene::new();
    let agent = scene.node.agent(Backend::Nftables).start();
    for pause in (0..60).step_by(4) {
        scene.node.sh(&format!("for _ in 1 2 3; do nft flush ruleset; sleep 0.{pause:03}; done"));
        wait_for_table(&scene.node);
    }
    scene.assert_protected();
    assert_eq!(agent.metrics().get("rolewall_rejections_total{source=\"kernel\"}"), 0.0);
}

#[test]
fn an_edit_lands_while_the_nodes_file_keeps_changing() {
    let scene = Scene::new();
    let agent = scene.node.agent(Backend::Auto).start();
    let (has_landed, deadline) = (AtomicBool::new(false), Instant::now() + PATIENCE);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !has_landed.load(Ordering::Relaxed) && Instant::now() < deadline {
                write(&agent.launch.nodes, format!("{EXAMPLE_NODES}# {:?}\n", Instant::now()));
                std::thread::sleep(Duration::from_millis(10));
            }
        });
        std::thread::sleep(traffic::SILENCE);
        write(&agent.launch.policy, policy(&[RULE]));
        wait_until("the edit is saved", || scene.node.sh("cat state/state.json").contains("7000/tcp"));
        assert!(Instant::now() < deadline, "the edit waited for the Nodes to settle");
        has_landed.store(true, Ordering::Relaxed);
    });
    scene.stranger.dial(&scene.node, CONTROLLER[0], 7000).assert_open();
}

#[test]
fn a_state_folder_that_is_read_only_is_reported_and_the_policy_enforced() {
    let scene = Scene::new();
    let launch = scene.node.agent(Backend::Nftables).start().kill();
    scene.node.sh("nft flush ruleset; chmod -R a-w state");
    let agent = launch.start();
    scene.assert_protected();
    wait_until("the folder is reported", || agent.process.log().contains("make it writable"));

    scene.node.sh("chmod -R u+w state");
    wait_until("commands reach the agent", || launch.command("status", &[]).wait().success());
}

#[test]
fn idle_clients_of_the_control_socket_are_bounded() {
    let scene = Scene::new();
    let agent = scene.node.agent(Backend::Auto).start();
    let socket = control_socket(&scene.node);
    let _clients: Vec<_> = (0..500).map(|_| UnixStream::connect(&socket).unwrap()).collect();
    let threads = || fs::read_dir(format!("/proc/{}/task", agent.process.id())).unwrap().count();
    agent.launch.run("status", &[]);
    wait_until("the agent has few threads", || threads() < 64);
    assert_edit_lands(&scene, &agent);
}

#[test]
fn a_base_chain_or_a_set_that_another_release_declared_otherwise_is_replaced() {
    let scene = Scene::new();
    let Scene { node, stranger, .. } = &scene;
    node.nft(
        "table inet rolewall {
            set opened4 { type ipv4_addr; size 77; flags dynamic; }
            chain input { type filter hook input priority 777; }
        }",
    );
    let _agent = node.agent(Backend::Nftables).start();
    assert!(!node.sh("nft list chains").contains("priority 777"));
    wait_until("the old set is gone", || !node.sh("nft list sets").contains("size 77\n"));
    scene.assert_protected();
    node.dial(stranger, OUTSIDER[0], 443).assert_open();
}
