//! What a kubelet may write in its own Node.

use rolewall_lab::*;

on_each_backend!(no_claim_changes_a_verdict);

const DENIES: [&str; 3] = [
    "name: no-pods, action: deny, from: [pods], ports: [22/tcp, 2379/tcp]",
    "name: no-workers, action: deny, from: [worker], ports: [22/tcp, 2379/tcp, 6443/tcp]",
    "name: no-nodes, action: deny, from: [nodes], ports: [22/tcp]",
];

fn with_liar(spec: &str, addresses: &[&str]) -> String {
    let addresses: Vec<_> =
        addresses.iter().map(|own| format!("{{type: InternalIP, address: '{own}'}}")).collect();
    let liar = format!(
        "  - {{kind: Node, metadata: {{name: liar}}, spec: {{{spec}}}, status: {{addresses: [{}]}}}}\nkind: List",
        addresses.join(", ")
    );
    EXAMPLE_NODES.replace("kind: List", &liar)
}

fn no_claim_changes_a_verdict(backend: Backend) {
    let Scene { lab, node, friend, stranger } = &Scene::new();
    let (admin, worker) = (lab.machine("admin", OFFICE), lab.machine("worker", FAR_WORKER));
    // A network in which the Nodes live must not shield them from a deny rule.
    let policy =
        policy(&DENIES).replace("  networks:\n", "  networks:\n    lan: [10.20.0.0/16, 'fd20::/64']\n");
    let agent = node.agent(backend).with_policy(&policy).start();
    for (nodes, warning) in [
        (
            with_liar("podCIDRs: [0.0.0.0/0, '::/0']", &[]),
            "::/0 of Node \"liar\" is ignored, because it is shorter than /48",
        ),
        (
            with_liar("podCIDRs: [10.20.0.0/16, 'fd20::/64']", &[]),
            "covers the address 10.20.0.1 of Node \"controller-a\"",
        ),
        (
            with_liar("podCIDRs: [10.20.8.0/24, 'fd20::2/127']", &[]),
            "not deny 10.20.8.0, as the claim of Node \"liar\"",
        ),
        (with_liar("", &[OFFICE, JOINER].concat()), "not deny 10.20.0.2, as the claim of Node \"liar\""),
    ] {
        write(&agent.launch.nodes, nodes);
        wait_until(warning, || agent.launch.run("status", &[]).contains(warning));
        let before = agent.counts();
        for own in CONTROLLER {
            admin.dial(node, own, 22).assert_open();
            friend.dial(node, own, 2379).assert_open();
            stranger.dial(node, own, 10250).assert_closed();
            worker.dial(node, own, 6443).assert_closed();
        }
        let drops = [("kubelet/source-not-allowed", 2), ("no-workers/denied", 2)];
        assert_eq!(agent.counts().since(&before).drops(), drops);
    }
}

#[test]
fn the_older_label_of_the_control_plane_makes_a_controller() {
    let Scene { lab, stranger, .. } = &Scene::new();
    let node = lab.machine("far", FAR_WORKER);
    let nodes = EXAMPLE_NODES
        .replace("{name: worker-b}", "{name: worker-b, labels: {node-role.kubernetes.io/master: ''}}");
    let _agent = node.agent(Backend::Auto).with_nodes(&nodes).start();
    stranger.dial(&node, FAR_WORKER[0], 6443).assert_open();
    stranger.dial(&node, FAR_WORKER[0], 443).assert_closed();
}
