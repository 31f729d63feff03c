//! The ways in which a newcomer gets started.

use nix::sys::signal::Signal;
use rolewall_lab::*;

#[test]
fn the_binary_from_cargo_install_enforces_the_example() {
    let scene = Scene::new();
    assert!(binary().ends_with("install/bin/rolewall"), "`cargo xtask test` installs it for this tier");
    let agent = scene.node.agent(Backend::Auto).start();
    agent.wait_for_backend("eth0", Backend::Tc);
    scene.assert_protected();
    agent.assert_drops(&[("etcd/source-not-allowed", 2)]);
}

fn demo(machine: &Host) -> Process {
    machine.spawn([artifact("LAB_XTASK").to_str().unwrap(), "--in-lab", "demo"])
}

#[test]
fn the_demo_shows_a_drop_and_leaves_its_machine_alone() {
    let machine = Lab::new().bare_host("machine");
    let state = || machine.sh("ip link; nft list ruleset; ls /run /run/bpf /sys/fs/bpf");
    let before = state();
    let mut demo = demo(&machine);
    assert!(demo.wait().success());
    assert!(demo.log().contains("rule=\"etcd\",direction=\"ingress\",reason=\"source-not-allowed\"} 2\n"));
    assert_eq!(state(), before);
}

#[test]
fn an_interrupted_demo_leaves_no_agent() {
    let machine = Lab::new().bare_host("machine");
    let mut demo = demo(&machine);
    wait_until("its agents run", || demo.log().contains("RESULT"));
    let children = format!("grep -sl '^PPid:.{}$' /proc/[0-9]*/status", demo.id());
    let agents = machine.sh(&format!("{children} | xargs grep -sl '^Name:.rolewall$' || true"));
    assert_eq!(agents.lines().count(), 2);
    demo.signal(Signal::SIGINT);
    demo.wait();
    let is_alive = |status| std::fs::read_to_string(status).is_ok_and(|status| !status.contains("zombie"));
    wait_until("its agents are gone", || !agents.lines().any(is_alive));
}
