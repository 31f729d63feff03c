//! One agent after another.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rolewall_lab::prober::{DROPS, RULES};
use rolewall_lab::traffic::{Datagrams, at};
use rolewall_lab::*;

use crate::egress::DENY;

on_each_backend!(restarts_and_an_upgrade_neither_leak_nor_lose);

/// The probes' answers pass only as answers.
pub fn strict_policy(more: &[&str]) -> String {
    egress_policy(&[&RULES, more].concat(), &[DENY, "name: out, to: [any], ports: [53/udp, 443/tcp]"])
}

/// Before Linux 6.6, eBPF needs this qdisc, and the kernel drops what the link sends while it is added.
pub fn add_qdisc(node: &Host) {
    node.sh("tc qdisc add dev eth0 clsact");
}

fn restarts_and_an_upgrade_neither_leak_nor_lose(backend: Backend) {
    let scene = Scene::new();
    let launch = scene.node.agent(backend).with_policy(&strict_policy(&[]));
    let mut agent = launch.start();
    let (pins, xdp_link) =
        (|| scene.node.sh("find /run/bpf -type f | sort"), agent.pinned_link("eth0", "xdp"));
    let before = pins();
    let probes = scene.while_probing(Duration::from_millis(1), || {
        for round in 0..rounds(6).max(2) {
            agent.process.signal(if round % 2 == 0 { Signal::SIGKILL } else { Signal::SIGTERM });
            agent.process.wait();
            if round == 1 {
                launch.age_layout();
            }
            agent = launch.start();
        }
    });
    agent.assert_drops(&[(DROPS, probes.to_closed_port)]);
    assert_eq!(agent.pinned_link("eth0", "xdp").map(|link| link.id()), xdp_link.map(|link| link.id()));
    assert_eq!(pins(), before);
    assert!(filters(&scene.node, "egress") <= 1);
}

/// The next step follows within milliseconds, so there is no time to sleep.
fn kill_as_soon_as(launch: &Launch, is_time: impl Fn() -> bool) {
    let (mut process, deadline) = (launch.spawn(), Instant::now() + PATIENCE);
    while !is_time() {
        assert!(Instant::now() < deadline, "the time never came");
    }
    process.signal(Signal::SIGKILL);
    process.wait();
}

fn has_pin(launch: &Launch, part: &str) -> bool {
    let mut pins = std::fs::read_dir(&launch.pin_dir).into_iter().flatten().flatten();
    pins.any(|pin| pin.file_name().to_string_lossy().contains(part))
}

fn filters(node: &Host, side: &str) -> usize {
    node.sh(&format!("tc filter show dev eth0 {side}")).matches("handle").count()
}

fn assert_answers(client: &Datagrams, server: &Datagrams) {
    server.assert_reaches(client, client.assert_reaches(server, at(CONTROLLER[0], 7000)));
}

/// The egress program alone takes the node's answers for requests.
#[test]
fn an_agent_killed_between_attaching_its_hooks_leaves_no_flow_backwards() {
    let scene = Scene::new();
    let mut launch = scene.node.agent(Backend::Nftables).with_policy(&strict_policy(&[])).start().kill();
    launch.backend = Backend::Xdp;
    kill_as_soon_as(&launch, || has_pin(&launch, "_out") || has_pin(&launch, "qdisc"));

    let (client, server) = (scene.stranger.udp(OUTSIDER[0], 0), scene.node.udp(CONTROLLER[0], 7000));
    assert_answers(&client, &server);
    let _agent = launch.start();
    assert_answers(&client, &server);
}

#[test]
fn an_agent_killed_between_detaching_its_hooks_drops_no_answer() {
    let scene = Scene::new();
    let mut launch = scene.node.agent(Backend::Xdp).with_policy(&strict_policy(&[])).start().kill();
    // This one cannot keep the programs, has loaded its own, and has attached none.
    let tables = || launch.pin_dir.join("rolewall_tables").metadata().map(|pin| pin.ino()).ok();
    let attached = tables();
    scene.node.sh(&format!("rmdir {}/rolewall_loaded_*", launch.pin_dir.display()));
    kill_as_soon_as(&launch, || tables().is_some_and(|loaded| Some(loaded) != attached));
    launch.backend = Backend::Nftables;
    kill_as_soon_as(&launch, || !has_pin(&launch, "_xdp"));

    assert_answers(&scene.stranger.udp(OUTSIDER[0], 0), &scene.node.udp(CONTROLLER[0], 7000));
    scene.assert_protected();
}

/// The old ingress program needs the old egress program until its own end.
#[test]
fn an_upgrade_that_is_killed_half_way_loses_nothing() {
    let scene = Scene::new();
    let launch = scene.node.agent(Backend::Xdp).with_policy(&strict_policy(&[])).start().kill();
    let has_tcx = has_pin(&launch, "_out");
    launch.age_layout();
    scene.while_probing(Duration::from_millis(1), || {
        kill_as_soon_as(&launch, || match has_tcx {
            true => has_pin(&launch, "_old"),
            false => filters(&scene.node, "egress") == 2,
        });
        launch.start();
    });
    assert!(!has_pin(&launch, "_old") && filters(&scene.node, "egress") <= 1);
}

/// Adding or deleting the qdisc makes the kernel drop what the link sends for a moment.
#[test]
fn a_change_of_backend_leaves_the_qdisc_in_place() {
    let Scene { node, .. } = &Scene::new();
    let mut launch = node.agent(Backend::Tc).start().kill();
    let qdiscs = node.sh("tc qdisc");
    launch.backend = Backend::Nftables;
    let launch = launch.start().kill();
    assert_eq!((node.sh("tc qdisc"), filters(node, "ingress"), filters(node, "egress")), (qdiscs, 0, 0));
    launch.uninstall();
    assert!(!node.sh("tc qdisc").contains("clsact"));
}

#[test]
fn a_second_agent_leaves_the_node_to_the_first() {
    let scene = Scene::new();
    let first = scene.node.agent(Backend::Auto).start();
    let mut elsewhere = scene.node.clone();
    elsewhere.folder.clone_from(&scene.stranger.folder);
    let open = policy(&["name: all, from: [any], ports: [any]"]);
    let second = elsewhere.agent(Backend::Nftables).with_policy(&open).with_arguments(&["--listen=:9791"]);
    let mut process = second.spawn();
    assert!(process.wait().code() == Some(1) && process.log().contains("another agent"), "{}", process.log());
    assert_eq!(first.metrics().get("rolewall_repairs_total"), 0.0);
    scene.assert_protected();

    let mut process = second.command("uninstall", &[second.pin_flag()]);
    assert!(
        process.wait().code() == Some(1) && process.log().contains("give its --state-dir"),
        "{}",
        process.log()
    );
}
