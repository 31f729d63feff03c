//! The lock-out guard, with real listeners.

use std::net::TcpListener;

use rolewall_lab::traffic::at;
use rolewall_lab::*;

const REJECTED: &str = "rolewall_rejected{source=\"policy\"}";
const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane: \"\"";
/// It shows whether the policy that holds it is in force.
const MARKER: &str = "name: marker, from: [any], ports: [7000/tcp]";

on_each_backend!(the_last_good_policy_stays_and_follows_membership);

/// A node with every lifeline. The friend is a second controller.
struct Guarded {
    scene: Scene,
    _listeners: [TcpListener; 5],
}

impl Guarded {
    fn new() -> Self {
        let scene = Scene::new();
        let listen = |port| scene.node.enter(|| TcpListener::bind(at("::", port))).unwrap();
        Self { _listeners: [22, 2379, 2380, 6443, 10250].map(listen), scene }
    }

    fn launch(&self, backend: Backend) -> Launch {
        self.scene.node.agent(backend).with_nodes(&nodes(&[]))
    }
}

/// The example's, the second controller, and more by name, labels and address.
fn nodes(more: &[(&str, &str, &str)]) -> String {
    let node = |(name, labels, address): &(&str, &str, &str)| {
        let status = format!("{{addresses: [{{type: InternalIP, address: {address}}}]}}");
        format!("---\n{{kind: Node, metadata: {{name: {name}, labels: {{{labels}}}}}, status: {status}}}\n")
    };
    let all = [("controller-b", CONTROL_PLANE, JOINER[0])].iter().chain(more).map(node);
    EXAMPLE_NODES.to_owned() + &all.collect::<String>()
}

fn denying(port: u16) -> String {
    policy(&[MARKER, &format!("name: no, action: deny, from: [any], ports: [{port}/tcp]")])
}

fn wait_for_lockout(agent: &Agent, lifeline: &str, mode: &str) {
    let series = format!("rolewall_lockout{{lifeline=\"{lifeline}\",mode=\"{mode}\"}}");
    wait_until(&series, || agent.metrics().0.get(&series) == Some(&1.0));
}

fn assert_refuses(agent: &Agent, policy: &str, lifeline: &str) {
    write(&agent.launch.policy, policy);
    wait_for_lockout(agent, lifeline, "Enforce");
    wait_until("it is refused", || agent.metrics().get(REJECTED) == 1.0);
}

#[test]
fn each_lifeline_is_guarded_until_it_is_waived() {
    let guarded = Guarded::new();
    let (Scene { node, friend, .. }, agent) = (&guarded.scene, guarded.launch(Backend::Auto).start());
    for (lifeline, port) in [("ssh", 22), ("api", 6443), ("kubelet", 10250), ("etcd", 2379), ("etcd", 2380)] {
        assert_refuses(&agent, &denying(port), lifeline);
        let (cut, packet) = (format!("cuts lifeline {lifeline} "), format!("to 10.20.0.1 on {port}/tcp"));
        let says_all = |line: &str| [&cut, &packet, "allowLockout"].iter().all(|part| line.contains(part));
        wait_until("the log says why", || agent.process.log().lines().any(says_all));
        let status = agent.launch.run("status", &[]);
        assert!(status.lines().any(says_all), "{status}");
        assert_eq!(friend.reaches(CONTROLLER[0], port), lifeline != "ssh");
        friend.dial(node, CONTROLLER[0], 7000).assert_closed();

        agent.set_policy(&allowing_lockout(&denying(port), lifeline));
        assert!(friend.is_kept_from(CONTROLLER[0], port) && agent.metrics().get(REJECTED) == 0.0);
        agent.set_policy(EXAMPLE_POLICY);
    }
    // A waiver does not outlive its policy.
    agent.set_policy(&allowing_lockout(&denying(22), "ssh"));
    assert_refuses(&agent, &denying(22), "ssh");
}

#[test]
fn a_lifeline_is_judged_on_the_link_that_leads_to_its_peer() {
    let guarded = Guarded::new();
    let Scene { node, friend, .. } = &guarded.scene;
    node.cable("vpn0", friend, "vpn0");
    node.address("vpn0", &["100.64.0.1/24"]);
    node.sh("ip route add 10.30.0.0/24 dev vpn0; ip link add cni0 up type bridge; ip address add 10.244.0.1/24 dev cni0");
    let agent = guarded.launch(Backend::Auto).start();
    let edited = |old: &str, new: &str| EXAMPLE_POLICY.replace(old, new);
    let etcd_on = |link| edited("from: [controller],", &format!("from: [controller], interfaces: [{link}],"));
    let ssh = |keys| edited("from: [office],", keys);

    assert_refuses(&agent, &etcd_on("vpn0"), "etcd");
    wait_until("the log names the link", || agent.process.log().contains("on 2379/tcp by interface"));
    agent.set_policy(&etcd_on("eth0"));
    assert!(friend.reaches(CONTROLLER[0], 2379));
    for (refused, sound) in [
        ("from: [office], interfaces: [vpn0],", "from: [office], interfaces: [eth0],"),
        ("from: [10.30.0.0/24], interfaces: [eth0],", "from: [10.30.0.0/24], interfaces: [vpn0],"),
        ("from: [any], interfaces: [cni0],", "from: [any], interfaces: [\"e*\"],"),
        ("from: [any], interfaces: [wg0],", "from: [any], interfaces: [vpn0],"),
    ] {
        assert_refuses(&agent, &ssh(refused), "ssh");
        agent.set_policy(&ssh(sound));
    }
}

#[test]
fn a_port_that_listens_only_on_loopback_is_no_lifeline() {
    let Scene { node, .. } = &Scene::new();
    let _listener = node.enter(|| TcpListener::bind("127.0.0.1:22")).unwrap();
    node.agent(Backend::Auto).start().set_policy(&denying(22));
}

fn the_last_good_policy_stays_and_follows_membership(backend: Backend) {
    let guarded = Guarded::new();
    let (Scene { friend, stranger, .. }, agent) = (&guarded.scene, guarded.launch(backend).start());
    assert_refuses(&agent, &denying(2379), "etcd");
    assert!(friend.reaches(CONTROLLER[0], 2379));
    // The guard opens nothing.
    assert!([22, 2379, 2380, 10250].iter().all(|&port| stranger.is_kept_from(CONTROLLER[0], port)));

    agent.after(|| write(&agent.launch.nodes, nodes(&[("controller-c", CONTROL_PLANE, OUTSIDER[0])])));
    assert!(stranger.reaches(CONTROLLER[0], 2379) && agent.metrics().get(REJECTED) == 1.0);
}

#[test]
fn losing_its_label_does_not_close_a_running_etcd() {
    let guarded = Guarded::new();
    let Scene { friend, stranger, .. } = &guarded.scene;
    let by_label_alone = EXAMPLE_POLICY.replace("cidrs: [10.20.0.0/28, \"fd20::/124\"]", "");
    let agent = guarded.launch(Backend::Auto).with_policy(&by_label_alone).start();
    let unlabelled = |more| nodes(more).replacen(CONTROL_PLANE, "", 1);

    write(&agent.launch.nodes, unlabelled(&[]));
    wait_for_lockout(&agent, "etcd", "Enforce");
    assert!(friend.reaches(CONTROLLER[0], 2379) && stranger.is_kept_from(CONTROLLER[0], 2379));

    write(&agent.launch.nodes, unlabelled(&[("controller-c", CONTROL_PLANE, OUTSIDER[0])]));
    wait_until("the old roles follow the Nodes", || stranger.reaches(CONTROLLER[0], 2379));
}

#[test]
fn neither_an_outsider_nor_an_odd_node_holds_up_a_change() {
    let guarded = Guarded::new();
    let Scene { node, stranger, .. } = &guarded.scene;
    let agent = guarded.launch(Backend::Auto).start();
    let for_the_lan =
        |rules| policy(rules).replace("[any], ports: [6443", "[10.20.0.0/18, pods], ports: [6443");

    let _connection = stranger.enter(|| std::net::TcpStream::connect(at(CONTROLLER[0], 6443))).unwrap();
    agent.set_policy(&for_the_lan(&[]));
    let warnings = agent.status()["warnings"].to_string();
    assert!(warnings.contains("from 10.20.99.1 on 6443/tcp"), "{warnings}");

    agent.after(|| write(&agent.launch.nodes, nodes(&[("odd", "", "203.0.113.9")])));
    agent.set_policy(&for_the_lan(&[MARKER]));
    stranger.dial(node, CONTROLLER[0], 7000).assert_open();
    assert_eq!(agent.metrics().get(REJECTED), 0.0);

    // Nor does it keep an agent from starting afresh.
    let launch = agent.kill();
    launch.uninstall();
    let agent = launch.start();
    assert!(
        agent.status()["warnings"].to_string().contains("odd") && stranger.is_kept_from(CONTROLLER[0], 6443)
    );
}

#[test]
fn audit_reports_what_would_be_refused() {
    let guarded = Guarded::new();
    let agent = guarded.launch(Backend::Auto).start();
    agent.set_policy(&in_audit_mode(&denying(22)));
    wait_for_lockout(&agent, "ssh", "Audit");
    assert!(agent.process.log().contains("would cut lifeline ssh"));
    assert!(agent.metrics().get(REJECTED) == 0.0 && guarded.scene.stranger.reaches(CONTROLLER[0], 22));
}

#[test]
fn an_overlay_in_use_is_a_lifeline() {
    let guarded = Guarded::new();
    guarded.scene.node.sh("ip link add flannel.1 up type vxlan id 1 dstport 8472");
    let agent = guarded.launch(Backend::Auto).start();
    let without = policy(&["name: no, action: deny, from: [any], ports: [8472/udp]"]);
    write(&guarded.scene.node.folder.join("policy.yaml"), &without);
    wait_for_lockout(&agent, "overlay", "Enforce");
    assert!(agent.launch.run("status", &[]).contains("ports: [8472/udp]}, or list overlay in allowLockout"));

    agent.set_policy(&allowing_lockout(&without, "overlay"));
    assert_eq!(agent.metrics().get(REJECTED), 0.0);
}
