//! Nothing around the agent may keep it from applying an edit or making a repair.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rolewall_lab::*;
use rustix::process::{Pid, Resource, Rlimit, prlimit};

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
    let mut launch =
        scene.node.agent(Backend::Auto).with_no_table_owner().with_arguments(&["--log-level=debug"]);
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
    let agent = scene.node.agent(Backend::Nftables).with_no_table_owner().start();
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

#[test]
fn a_shortage_at_any_step_of_an_apply_leaves_the_programs_on_their_hooks() {
    let scene = Scene::new();
    let Scene { node, stranger, .. } = &scene;
    let agent = node.agent(Backend::Tc).start();
    let (program, pid) = (agent.tc_program("eth0"), Pid::from_raw(agent.process.id() as i32));
    let limit = |descriptors| {
        prlimit(pid, Resource::Nofile, Rlimit { current: Some(descriptors), maximum: Some(1024) }).unwrap()
    };
    let mut failures = 0;
    // With each descriptor that is spare, the apply gets further.
    for spare in 1..12 {
        let port = 7000 + spare;
        let is_free =
            |number: &u64| fs::symlink_metadata(format!("/proc/{}/fd/{number}", agent.process.id())).is_err();
        let logged = agent.process.log().len();
        limit((0..).filter(is_free).nth(spare.into()).unwrap());
        write(&agent.launch.policy, policy(&[&format!("name: new, from: [any], ports: [{port}/tcp]")]));
        let news = || agent.process.log()[logged..].to_owned();
        wait_until("the edit is tried", || {
            news().contains("keeping the last good") || news().contains("applied")
        });
        failures += usize::from(news().contains("source=\"kernel\""));
        assert_eq!(agent.tc_program("eth0"), program, "{}", news());

        limit(1024);
        agent.set_policy(&policy(&[&format!("name: again, from: [any], ports: [{port}/tcp]")]));
        stranger.dial(node, CONTROLLER[0], port).assert_open();
    }
    assert!(failures > 0 && !agent.process.log().contains("backend=\"nftables\""));
    scene.assert_protected();
}

#[test]
fn a_repair_that_keeps_failing_leaves_no_more_behind_with_each_try() {
    let scene = Scene::new();
    let node = &scene.node;
    let agent = node
        .agent(Backend::Nftables)
        .with_no_table_owner()
        .with_rules(&["name: new, log: true, from: [any], ports: [7000/tcp]"])
        .start();
    // A `log` rule needs a set of this name, of another type. It is among the last things that an apply makes.
    node.nft("flush ruleset\ntable inet rolewall { set sampled_log_ports4 { type mark; }; }");
    let objects_after = |tries: f64| {
        wait_until("the repair fails", || {
            agent.metrics().get("rolewall_rejections_total{source=\"kernel\"}") >= tries
        });
        node.sh("nft list chains; nft --terse list sets; nft --terse list maps")
    };
    let first = objects_after(1.0);
    assert!(first.contains("chain ingress_"), "{first}");
    assert_eq!(objects_after(4.0), first);

    node.sh("nft flush ruleset");
    wait_for_table(node);
    scene.assert_protected();
}

/// The `ptp` plugin gives the node's end of each pod's link the same address.
#[test]
fn a_pod_that_comes_or_goes_under_ptp_causes_no_apply_and_no_save() {
    let Scene { lab, node, .. } = &Scene::new();
    let add_pod = |link: &str| {
        let pod = lab.bare_host("pod");
        node.cable(link, &pod, "eth0");
        node.address(link, &[&format!("{}/32", POD_GATEWAY[0]), &format!("{}/128", POD_GATEWAY[1])]);
        pod
    };
    let _first = add_pod("veth0");
    let agent = node.agent(Backend::Auto).start();
    let saved = || fs::metadata(node.folder.join("state/state.json")).unwrap().modified().unwrap();
    let work = || (agent.metrics().get("rolewall_applies_total"), saved());
    let before = work();

    let _second = add_pod("veth1");
    node.sh("ip link delete veth0");
    std::thread::sleep(traffic::SILENCE);
    assert_eq!(work(), before);
    // A new address does cause work, which shows that the agent was looking.
    agent.after(|| node.address("veth1", &["10.244.0.9/32"]));
    assert_eq!(work().0, before.0 + 1.0);
}
