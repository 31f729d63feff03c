//! The saved state: boots, and starts with nothing good to read.

use std::time::Duration;

use nix::mount::{MsFlags, mount};
use rolewall_lab::prober::{DROPS, RULES};
use rolewall_lab::*;

use crate::upgrades::add_qdisc;

on_each_backend!(a_boot_is_closed_from_the_first_packet, restore_uses_the_saved_backend_on_the_same_links);

const APP: &str = "name: app, from: [any], ports: [7002/tcp]";
/// An API server that nothing answers for.
const KUBECONFIG: &str = "{current-context: c, contexts: [{name: c, context: {cluster: c, user: u}}], users: [{name: u, user: {}}],
    clusters: [{name: c, cluster: {server: 'http://127.0.0.1:1', certificate-authority: /dev/null}}]}";

/// The kernel forgets all, and the state folder stays.
fn reboot(agent: Agent) -> Launch {
    let launch = agent.kill();
    launch.host.sh("mv state disk");
    launch.uninstall();
    launch.host.sh("mv disk state");
    launch
}

/// A state folder on a disk that a test can fill.
pub fn small_disk(node: &Host) {
    node.sh("mkdir state");
    mount(
        Some("tmpfs"),
        &node.folder.join("state"),
        Some("tmpfs"),
        MsFlags::empty(),
        Some("size=256k,mode=700"),
    )
    .unwrap();
}

pub const FILL: &str = "cat /dev/zero >> state/filler 2> /dev/null || true";

fn a_boot_is_closed_from_the_first_packet(backend: Backend) {
    let scene = Scene::new();
    let Scene { lab, node, friend, stranger } = &scene;
    // Only its address makes it a controller, and it has none as it boots.
    let agent = node.agent(backend).with_rules(&RULES).with_nodes("{kind: List, items: []}").start();
    let launch = reboot(agent);
    node.sh("ip link delete eth0");
    assert!(launch.run("restore", &[launch.pin_flag()]).starts_with("Restored cluster"));
    lab.plug(node, "eth0");
    node.join("eth0", CONTROLLER);
    add_qdisc(node);
    [friend, stranger].iter().for_each(|host| drop(host.sh("ip neighbour flush all")));
    scene.assert_protected();

    write(&node.folder.join("kubeconfig"), KUBECONFIG);
    let mut agent = None;
    let probes = scene.while_probing(Duration::from_millis(1), || {
        let (binary, backend) = (launch.binary.display(), backend.name());
        let command = format!(
            "env KUBECONFIG=kubeconfig {binary} agent --state-dir=state --backend={backend} {}",
            launch.pin_flag()
        );
        let offline = Agent { process: node.spawn(command.split(' ')), launch: launch.clone() };
        wait_until("it enforces with no API server", || offline.is_ready());
        offline.wait_for_backend("eth0", launch.backend);
        assert!(launch.run("restore", &[launch.pin_flag()]).contains("An agent is running"));
        stranger.dial(node, CONTROLLER[0], 7002).assert_closed();
        agent = Some(offline.kill().with_rules(&[RULES[0], RULES[1], APP]).start());
    });
    stranger.dial(node, CONTROLLER[0], 7002).assert_open();
    let drops = [("default/no-rule", 1), ("etcd/source-not-allowed", 2), (DROPS, probes.to_closed_port)];
    agent.unwrap().assert_drops(&drops);
}

fn restore_uses_the_saved_backend_on_the_same_links(backend: Backend) {
    let scene = Scene::new();
    let Scene { lab, node, .. } = &scene;
    let far = lab.machine("far", FAR_WORKER);
    let agent = node.agent(backend).start();
    agent.after(|| write(&agent.launch.nodes, EXAMPLE_NODES.replace("10.20.5.1", "10.20.5.2")));
    wait_until("the Nodes are saved", || node.sh("cat state/state.json").contains("10.20.5.2"));
    let launch = reboot(agent);
    node.sh("rm policy.yaml nodes.yaml");
    launch.run("restore", &[launch.pin_flag()]);
    assert_eq!(node.link("eth0")["xdp"].is_null(), backend != Backend::Xdp);
    scene.assert_protected();
    far.dial(node, CONTROLLER[0], 10250).assert_closed();
    far.dial(node, CONTROLLER[1], 10250).assert_open();

    let agent = launch.start();
    assert!(agent.status()["rejected"]["policy"].as_str().unwrap().contains("No such file"));
    scene.assert_protected();
}

/// An agent that may not use eBPF could not take over from programs.
#[test]
fn restore_uses_no_ebpf_where_the_agent_did_not() {
    let scene = Scene::new();
    let launch = scene.node.agent(Backend::Auto);
    reboot(Launch { pin_dir: scene.node.folder.join("no-bpffs"), ..launch.clone() }.start());
    launch.run("restore", &[launch.pin_flag()]);
    scene.assert_protected();
    assert!(!launch.pin_dir.exists());
}

#[test]
fn saved_files_of_each_format_open() {
    let scene = Scene::new();
    let audited = in_audit_mode(EXAMPLE_POLICY).replacen("name: cluster", "name: old", 1);
    let launch = scene.node.agent(Backend::Auto).with_policy(&audited);
    scene.node.sh("mkdir state");
    write(&scene.node.folder.join("state/state.json"), include_str!("../../fixtures/state-v1.json"));
    write(&scene.node.folder.join("state/audited.json"), include_str!("../../fixtures/audited-v1.json"));
    assert!(launch.run("restore", &[launch.pin_flag()]).starts_with("Restored old"));
    scene.assert_protected();

    // What was audited also outlives this agent.
    let agent = launch.start();
    scene.friend.dial(&scene.node, CONTROLLER[0], 9200).assert_open();
    wait_until("it is saved", || scene.node.sh("cat state/audited.json").contains("9200"));
    let proposal = agent.kill().start().launch.run("suggest", &[]);
    assert!(proposal.contains("9100/tcp") && proposal.contains("9200/tcp"), "{proposal}");
}

#[test]
fn saved_files_that_cannot_be_used_are_reported_and_kept() {
    let scene = Scene::new();
    let (node, launch) = (&scene.node, scene.node.agent(Backend::Auto));
    let mut restore = launch.command("restore", &[launch.pin_flag()]);
    assert!(restore.wait().code() == Some(1) && restore.log().contains("no state is saved"));
    launch.start().kill();
    let good = node.sh("cat state/state.json");
    let newer = good.replace("\"version\":1", "\"version\":2");
    for (text, message) in [(&good[..good.len() / 2], "corrupt"), ("", "corrupt"), (&newer, "newer release")]
    {
        write(&node.folder.join("state/state.json"), text);
        let mut restore = launch.command("restore", &[launch.pin_flag()]);
        assert!(restore.wait().code() == Some(1) && restore.log().contains(message), "{}", restore.log());

        let agent = launch.start();
        assert!(
            agent.process.log().contains(message) && agent.status()["warnings"].to_string().contains(message)
        );
        assert_eq!(agent.metrics().get("rolewall_rejections_total{source=\"state\"}"), 1.0);
        assert_eq!(node.sh("cat state/state.json.kept-*; rm state/state.json.kept-*"), text);
    }
    scene.assert_protected();
}

#[test]
fn a_saved_state_never_replaces_a_newer_one() {
    let Scene { node, stranger, .. } = &Scene::new();
    small_disk(node);
    let agent = node.agent(Backend::Auto).with_rules(&[APP]).start();
    node.sh(FILL);
    agent.set_policy(EXAMPLE_POLICY);
    assert_eq!(agent.metrics().get("rolewall_rejected{source=\"state\"}"), 1.0);
    assert!(agent.is_ready() && node.sh("cat state/state.json").contains("7002"));

    let launch = agent.kill().with_policy("not a policy");
    assert!(launch.run("restore", &[launch.pin_flag()]).contains("newer state"));
    let agent = Agent { process: launch.spawn(), launch: launch.clone() };
    wait_until("it has read the file", || agent.process.log().contains("keeping the last good state"));
    stranger.dial(node, CONTROLLER[0], 7002).assert_closed();
    assert!(!agent.is_ready());
    // It is better than nothing, though.
    node.sh("nft flush ruleset");
    wait_until("it enforces the saved state", || agent.is_ready());
    stranger.dial(node, CONTROLLER[0], 2379).assert_closed();

    agent.set_policy(EXAMPLE_POLICY);
    node.sh("rm state/filler");
    wait_until("it has saved", || agent.metrics().get("rolewall_rejected{source=\"state\"}") == 0.0);
    assert!(!node.sh("cat state/state.json").contains("7002"));
}

#[test]
fn a_refused_policy_stays_refused_while_its_listener_restarts() {
    let Scene { lab, node, .. } = &Scene::new();
    let office = lab.machine("office", OFFICE);
    let agent = node.agent(Backend::Auto).start();
    let session = office.dial(node, CONTROLLER[0], 22).open();
    write(&agent.launch.policy, EXAMPLE_POLICY.replace("from: [office]", "from: []"));
    wait_until("the refusal is saved", || node.sh("cat state/state.json").contains("0.0.0.0:22"));
    drop(session);

    let agent = reboot(agent).start();
    assert_eq!(agent.metrics().get("rolewall_lockout{lifeline=\"ssh\",mode=\"Enforce\"}"), 1.0);
    office.dial(node, CONTROLLER[0], 22).assert_open();
}

#[test]
fn a_start_with_other_options_takes_over_or_leaves_all_in_place() {
    let scene = Scene::new();
    let Scene { node, stranger, .. } = &scene;
    let mut launch = node.agent(Backend::Tc).start().kill().with_rules(&[APP]);
    launch.pin_dir.set_file_name("elsewhere");
    launch.start().kill();
    stranger.dial(node, CONTROLLER[0], 7002).assert_open();

    // A tun link has no XDP.
    node.sh("nft flush ruleset; ip tuntap add tun0 mode tun");
    launch.backend = Backend::Xdp;
    assert_eq!(launch.with_arguments(&["--interface=eth0,tun0"]).spawn().wait().code(), Some(1));
    scene.assert_protected();
}
