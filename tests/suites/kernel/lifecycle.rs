//! Starting, stopping, asking and uninstalling.

use nix::sys::signal::Signal;
use rolewall_lab::*;
use serde_json::json;

on_each_backend!(
    enforcement_and_counts_outlive_the_agent,
    uninstall_leaves_no_trace,
    uninstall_pauses_a_running_agent
);

fn enforcement_and_counts_outlive_the_agent(backend: Backend) {
    let scene = Scene::new();
    let mut agent = scene.node.agent(backend).start();
    let watch = scene.node.dial(&scene.stranger, OUTSIDER[0], 8443).open();
    for (signal, rounds) in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGKILL].into_iter().zip(1..) {
        let launch = agent.stop(signal);
        scene.assert_protected();
        agent = launch.start();
        assert!(traffic::carries(&watch.server, &watch.client, true));
        agent.assert_drops(&[("etcd/source-not-allowed", 2 * rounds)]);
    }
}

#[test]
fn a_change_of_backend_keeps_connections_and_counts() {
    use Backend::{Nftables, Tc, Xdp};
    let scene = Scene::new();
    let mut launch = scene.node.agent(Xdp);
    let mut watches = Vec::new();
    for (backend, round) in [Xdp, Tc, Nftables, Tc, Xdp, Nftables, Xdp].into_iter().zip(1..) {
        launch.backend = backend;
        let agent = launch.start();
        assert_eq!(scene.node.link("eth0")["xdp"].is_null(), backend != Xdp);
        watches.push(scene.node.dial(&scene.stranger, OUTSIDER[0], 8000 + round).open());
        assert!(watches.iter().all(|watch| traffic::carries(&watch.server, &watch.client, true)));
        scene.assert_protected();
        agent.assert_drops(&[("etcd/source-not-allowed", 2 * u64::from(round))]);
    }
}

fn traces(node: &Host) -> String {
    node.sh("nft list ruleset; ip -d link | grep xdp || true; tc qdisc; tc filter show dev eth0 ingress; find /run/bpf . -mindepth 1 ! -name 'log*'")
}

fn uninstall_leaves_no_trace(backend: Backend) {
    let Scene { node, stranger, .. } = &Scene::new();
    let launch = node.agent(backend);
    let before = traces(node);
    launch.start().kill();
    assert_ne!(traces(node), before);
    for _ in 0..2 {
        launch.uninstall();
        assert_eq!(traces(node), before);
        stranger.dial(node, CONTROLLER[0], 2379).assert_open();
    }
}

fn uninstall_pauses_a_running_agent(backend: Backend) {
    let scene = Scene::new();
    let agent = scene.node.agent(backend).start();
    agent.launch.uninstall();
    write(&agent.launch.policy, policy(&["name: app, from: [any], ports: [7000/tcp]"]));
    std::thread::sleep(2 * traffic::SILENCE);
    scene.stranger.dial(&scene.node, CONTROLLER[0], 2379).assert_open();
    assert_eq!((agent.get("/healthz").unwrap().0, agent.get("/readyz").unwrap().0), (200, 503));
    assert_eq!(agent.metrics().get("rolewall_enforcing"), 0.0);
    assert_eq!(agent.status()["paused"], true);

    let _agent = agent.kill().start();
    scene.assert_protected();
}

#[test]
fn status_and_metrics_describe_the_node() {
    let scene = Scene::new();
    let agent = scene.node.agent(Backend::Auto).with_arguments(&["--log-format=json"]).start();
    let metrics = agent.metrics();
    let rule = "policy=\"cluster\",rule=\"etcd\",direction=\"ingress\"";
    for (series, value) in [
        (format!("rolewall_dropped_packets_total{{{rule},reason=\"source-not-allowed\"}}"), 0.0),
        (format!("rolewall_allowed_bytes_total{{{rule}}}"), 0.0),
        ("rolewall_dropped_bytes_total{policy=\"\",rule=\"default\",direction=\"ingress\",reason=\"no-rule\"}".into(), 0.0),
        ("rolewall_interface_info{interface=\"eth0\",backend=\"tc\"}".into(), 1.0),
        ("rolewall_backend_fallback{interface=\"eth0\"}".into(), 0.0),
        ("rolewall_enforcing".into(), 1.0),
        ("rolewall_role_members{role=\"worker\"}".into(), 2.0),
    ] {
        assert_eq!(metrics.get(&series), value, "{series}");
    }
    assert_eq!(agent.get("/").unwrap().0, 404);

    scene.assert_protected();
    let status = agent.status();
    assert_eq!(
        (&status["node"], &status["roles"][0]),
        (&json!("controller-a"), &json!({"name": "controller", "held": true, "members": 1}))
    );
    let text = agent.launch.run("status", &[]);
    assert_eq!(etcd_rows(&text), [["2", "0", "140"]], "{text}");
    assert!(text.contains("mode:      Enforce\n"), "{text}");

    let log = agent.process.log();
    let lines: Vec<serde_json::Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["interface"] == "eth0" && line["backend"] == "tc"));

    let mut unanswered = agent.kill().command("status", &[]);
    assert_eq!(unanswered.wait().code(), Some(1));
    assert!(unanswered.log().contains("no agent is running"));
}

/// What follows the count of allowed packets in each row of the rule `etcd`.
fn etcd_rows(text: &str) -> Vec<Vec<String>> {
    let rows = text.lines().map(|line| line.split_whitespace().map(String::from).collect::<Vec<_>>());
    let of_etcd = rows.filter(|row| row.len() >= 7 && row[..3] == ["cluster", "etcd", "ingress"]);
    of_etcd.map(|row| row[4..].to_vec()).collect()
}

#[test]
fn a_watch_of_status_outlives_the_agent() {
    let scene = Scene::new();
    let agent = scene.node.agent(Backend::Auto).start();
    let watch = |output| agent.launch.command("status", &["--watch".into(), format!("--output={output}")]);
    let (text, json) = (watch("text"), watch("json"));
    wait_until("both have begun", || text.log().contains("enforcing") && json.log().contains("enforcing"));
    let launch = agent.kill();
    wait_until("both miss the agent", || {
        [&text, &json].iter().all(|w| w.log().contains("no agent is running"))
    });

    let _agent = launch.start();
    let etcd = || etcd_rows(&text.log());
    let before = etcd().len();
    wait_until("it is back", || etcd().len() > before);
    scene.assert_protected();
    wait_until("the drops are over", || etcd().last().is_some_and(|row| row[0] == "2" && row[4] == "0.0"));
    let has_drop_rate = |row: &Vec<String>| row[4].parse().is_ok_and(|rate: f64| rate > 0.0);
    assert!(etcd().iter().any(has_drop_rate) && !text.log().contains('\x1b'), "{}", text.log());

    let log = json.log();
    let whole_lines = log.rsplit_once('\n').unwrap().0.lines();
    let objects: Vec<serde_json::Value> =
        whole_lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(objects.last().unwrap()["enforcing"], true);
}

#[test]
fn a_start_that_fails_changes_nothing() {
    let Scene { node, .. } = &Scene::new();
    let assert_fails = |launch: Launch, message: &str| {
        let before = node.sh("nft list ruleset; ls /run/bpf");
        let mut process = launch.spawn();
        assert_eq!(process.wait().code(), Some(1));
        assert!(process.log().contains(message), "{}", process.log());
        assert_eq!(node.sh("nft list ruleset; ls /run/bpf"), before);
    };
    let egress = format!("{EXAMPLE_POLICY}  egress: [{{name: out, ports: [any]}}]\n");
    assert_fails(node.agent(Backend::Auto).with_policy(&egress), "has no \"to\"");
    assert_fails(
        node.agent(Backend::Auto).with_arguments(&["--role=controler"]),
        "did you mean \"controller\"?",
    );
    assert_fails(Launch { pin_dir: node.folder.join("pins"), ..node.agent(Backend::Tc) }, "mount -t bpf");

    let _first = node.agent(Backend::Auto).start();
    assert_fails(node.agent(Backend::Auto), "another agent");
}

#[test]
fn without_a_bpffs_nftables_enforces() {
    let scene = Scene::new();
    let agent = Launch { pin_dir: scene.node.folder.join("pins"), ..scene.node.agent(Backend::Auto) }.start();
    let (backend, reason) = agent.placement("eth0").unwrap();
    assert!(backend == "nftables" && reason.contains("not on a bpffs"), "{backend}: {reason}");
    assert_eq!(agent.metrics().get("rolewall_backend_fallback{interface=\"eth0\"}"), 1.0);
    scene.assert_protected();
}

#[test]
fn a_machine_with_no_node_has_roles_by_address_or_by_flag() {
    let Scene { lab, friend, node: controller, stranger } = &Scene::new();
    let _joiner = friend.agent(Backend::Auto).start();
    controller.dial(friend, JOINER[0], 2379).assert_open();
    stranger.dial(friend, JOINER[0], 2379).assert_closed();

    let etcd = lab.machine("etcd", OFFICE);
    let _agent = etcd.agent(Backend::Auto).with_arguments(&["--role=controller"]).start();
    controller.dial(&etcd, OFFICE[0], 2379).assert_open();
    stranger.dial(&etcd, OFFICE[0], 2379).assert_closed();
}
