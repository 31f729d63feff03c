//! The host changes while no agent runs.

use rolewall_lab::neighbour::{Neighbour, Position};
use rolewall_lab::packets::UDP;
use rolewall_lab::traffic::{SILENCE, at, carries};
use rolewall_lab::*;

use crate::egress::DENY;

on_each_backend!(a_floating_address_opens_and_nothing_else_does, a_link_that_is_moved_into_a_pod_is_the_pods);
on_backends!(what_is_routed_on_stays_closed_with_no_table: xdp = Xdp, tc = Tc);
on_backends!(what_is_left_to_nftables_is_not_audited_by_stale_tables: xdp = Xdp, tc = Tc);
on_backends!(nothing_is_left_to_nftables_beside_a_program_that_may_skip_it: xdp = Xdp, tc = Tc);

const FLOATING: Addresses = ["10.20.7.1", "fd20::7:1"];
const WEB: &str = "name: http, from: [any], ports: [443/tcp, 443/udp]";

/// Returns once the node answers there, which eBPF lets it do when it has missed the agent.
fn float(Scene { node, stranger, .. }: &Scene) {
    node.address("eth0", &FLOATING);
    stranger.dial(node, FLOATING[0], 443).assert_open();
}

fn a_floating_address_opens_and_nothing_else_does(backend: Backend) {
    let scene = Scene::new();
    let Scene { lab, node, stranger, .. } = &scene;
    let pod = lab.pod(node, POD, POD_GATEWAY);
    stranger.route_through(CONTROLLER);
    let (to_pod, from_pod) =
        ("name: in, from: [any], to: [pods], ports: [80/tcp]", "name: out, to: [any], ports: [80/tcp]");
    let agent = node.agent(backend).with_policy(&egress_policy(&[WEB, to_pod], &[DENY, from_pod])).start();
    let revoked = [stranger.dial(&pod, POD[0], 80).open(), pod.dial(stranger, OUTSIDER[0], 80).open()];
    agent.set_policy(&egress_policy(&[WEB], &[DENY]));
    let launch = agent.kill();

    float(&scene);
    for family in 0..2 {
        stranger.dial(node, FLOATING[family], 443).assert_open();
        stranger.dial(node, FLOATING[family], 443).over(UDP).assert_open();
        stranger.dial(node, FLOATING[family], 2379).assert_closed();
        stranger.dial(&pod, POD[family], 443).assert_closed();
        stranger.dial(&pod, POD[family], 443).over(UDP).assert_closed();
        pod.dial(stranger, OUTSIDER[family], 443).assert_closed();
    }
    assert!(revoked.iter().all(|connection| !carries(&connection.client, &connection.server, false)));
    assert_eq!(launch.start().counts().packets("etcd/source-not-allowed"), 2);
}

fn what_is_routed_on_stays_closed_with_no_table(backend: Backend) {
    let scene = Scene::new();
    let Scene { lab, node, stranger, .. } = &scene;
    let pod = lab.pod(node, POD, POD_GATEWAY);
    stranger.route_through(CONTROLLER);
    let launch = node.agent(backend).with_policy(&egress_policy(&[WEB], &[DENY])).start().kill();
    float(&scene);
    node.sh("nft flush ruleset");
    for family in 0..2 {
        stranger.dial(&pod, POD[family], 443).assert_closed();
        pod.dial(stranger, OUTSIDER[family], 443).assert_closed();
        stranger.dial(node, CONTROLLER[family], 2379).assert_closed();
    }
    assert_eq!(launch.start().counts().packets("etcd/source-not-allowed"), 2);
}

fn what_is_left_to_nftables_is_not_audited_by_stale_tables(backend: Backend) {
    const AUDITED: &str = "
---
apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata: {name: trial}
spec: {mode: Audit, egress: [{name: no-smtp, action: deny, to: [any], ports: [25/tcp]}]}
";
    let scene = Scene::new();
    let Scene { node, stranger, .. } = &scene;
    let policies = egress_policy(&[WEB], &[DENY]) + AUDITED;
    let launch = node.agent(backend).with_policy(&policies).start().kill();
    float(&scene);
    stranger.dial(node, FLOATING[0], 443).assert_open();
    stranger.dial(node, FLOATING[0], 2379).assert_closed();
    node.dial(stranger, OUTSIDER[0], 53).from(FLOATING[0], 0).over(UDP).assert_closed();
    assert_eq!(launch.start().counts().audits(), []);
}

/// As the SR-IOV and host-device plugins do. The link keeps its XDP and tcx programs.
fn a_link_that_is_moved_into_a_pod_is_the_pods(backend: Backend) {
    const GUEST: Addresses = ["10.20.77.1", "fd20::77:1"];
    let scene = Scene::new();
    let Scene { lab, node, stranger, .. } = &scene;
    let pods = [lab.bare_host("pod"), lab.bare_host("pod")];
    lab.plug(node, "eth1");
    lab.plug(node, "eth2");
    // The second pod has the link's index already, so the link gets another.
    pods[1].sh(&format!("ip link add taken index {} type bridge", node.index("eth2")));
    let launch = node.agent(backend).with_policy(&egress_policy(&[WEB], &[DENY]));
    let agent = launch.with_arguments(&["--interface=eth*"]).start();
    agent.wait_for_backend("eth1", backend);
    agent.kill();

    for (pod, link) in pods.iter().zip(["eth1", "eth2"]) {
        node.sh(&format!("ip link set {link} netns {}", pod.path()));
        pod.sh(&format!("ip link set {link} up"));
        pod.join(link, GUEST);
        stranger.forget_neighbours();
        for (address, outside) in GUEST.into_iter().zip(OUTSIDER) {
            stranger.dial(pod, address, 2379).assert_open();
            stranger.dial(pod, address, 7000).over(UDP).assert_open();
            pod.dial(stranger, outside, 443).assert_open();
            assert!(stranger.pings(address, true));
        }
        pod.sh(&format!("ip link set {link} down"));
    }
    stranger.dial(node, CONTROLLER[0], 2379).assert_closed();
}

fn nothing_is_left_to_nftables_beside_a_program_that_may_skip_it(backend: Backend) {
    let scene = Scene::new();
    let Scene { lab, node, stranger, .. } = &scene;
    stranger.route_through(CONTROLLER);
    // The second uplink has no other program, and so shows when the agent has been missed.
    let witness = lab.bare_host("witness");
    node.cable("eth1", &witness, "eth0");
    witness.address("eth0", &["192.0.2.2/24"]);
    let mut neighbour = Neighbour::translator(node, "eth0", Position::Last);
    node.agent(backend).with_rules(&[WEB]).with_arguments(&["--interface=eth*"]).start().kill();
    node.address("eth1", &["192.0.2.1/24"]);
    witness.dial(node, "192.0.2.1", 443).assert_open();

    let seen = neighbour.seen();
    stranger.udp(OUTSIDER[0], 0).send(b"leak", at("10.96.0.1", 443));
    std::thread::sleep(SILENCE);
    assert_eq!(neighbour.seen(), seen);
}
