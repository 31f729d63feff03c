//! One agent after another.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rolewall_lab::prober::{DROPS, RULES};
use rolewall_lab::traffic::at;
use rolewall_lab::*;

use crate::egress::DENY;

on_each_backend!(restarts_and_an_upgrade_neither_leak_nor_lose);

/// The probes' answers pass only as answers.
pub fn strict_policy(more: &[&str]) -> String {
    egress_policy(&[&RULES, more].concat(), &[DENY, "name: out, to: [any], ports: [53/udp, 443/tcp]"])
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
                launch.age_layout(0);
            }
            agent = launch.start();
        }
    });
    agent.assert_drops(&[(DROPS, probes.to_closed_port)]);
    assert_eq!(agent.pinned_link("eth0", "xdp").map(|link| link.id()), xdp_link.map(|link| link.id()));
    // Of the old layout, only what it has counted is kept.
    let is_old_count = |pin: &&str| pin.ends_with("counters_v0") || pin.ends_with("slots_v0");
    assert_eq!(
        pins().lines().filter(|pin| !is_old_count(pin)).collect::<Vec<_>>(),
        before.lines().collect::<Vec<_>>()
    );
    assert!(scene.node.sh("tc filter show dev eth0 egress").matches("handle").count() <= 1);
}

/// The egress program alone takes the node's answers for requests.
#[test]
fn an_agent_killed_between_its_hooks_leaves_no_flow_backwards() {
    let scene = Scene::new();
    let mut launch = scene.node.agent(Backend::Nftables).with_policy(&strict_policy(&[])).start().kill();
    launch.backend = Backend::Xdp;
    let mut process = launch.spawn();
    let is_attached = || {
        let mut pins = std::fs::read_dir(&launch.pin_dir).into_iter().flatten().flatten();
        pins.any(|pin| ["_out", "qdisc"].iter().any(|hook| pin.file_name().to_string_lossy().contains(hook)))
    };
    // The ingress program follows within milliseconds, so there is no time to sleep.
    let deadline = Instant::now() + 6 * traffic::ARRIVAL;
    while !is_attached() {
        assert!(Instant::now() < deadline, "it attached no egress program");
    }
    process.signal(Signal::SIGKILL);
    process.wait();

    let (client, server) = (scene.stranger.udp(OUTSIDER[0], 0), scene.node.udp(CONTROLLER[0], 7000));
    let ask = || server.assert_reaches(&client, client.assert_reaches(&server, at(CONTROLLER[0], 7000)));
    ask();
    let _agent = launch.start();
    ask();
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
