//! The log, `monitor` and `suggest`, which get samples of packets from the kernel.

use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::time::Instant;

use rolewall_lab::packets::{Packet, SYN, UDP};
use rolewall_lab::traffic::ip;
use rolewall_lab::*;
use serde_json::{Value, json};

use crate::egress::DENY;

on_each_backend!(
    a_rule_logs_its_matches,
    a_flood_is_counted_in_full_and_logged_in_part,
    monitor_shows_drops_and_audited_packets,
    drops_are_remembered_with_no_monitor_and_after_a_flood,
    suggest_admits_what_members_need_even_under_a_scan,
);

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

fn logged(agent: &Agent) -> Vec<Value> {
    json_lines(&agent.process.log()).into_iter().filter(|line| line["message"] == "packet").collect()
}

/// Waits for as many lines as `expected` has, and compares their values of `keys`.
#[track_caller]
fn assert_lines(lines: impl Fn() -> Vec<Value>, keys: &[&str], expected: Value) {
    let mut expected = expected.as_array().unwrap().clone();
    wait_until("the lines are written", || lines().len() >= expected.len());
    let values =
        |line: &Value| keys.iter().map(|key| line.pointer(key).cloned().unwrap_or_default()).collect();
    let mut found: Vec<Value> = lines().iter().map(values).collect();
    [&mut found, &mut expected].into_iter().for_each(|lines| lines.sort_by_key(Value::to_string));
    assert_eq!(found, expected);
}

fn a_rule_logs_its_matches(backend: Backend) {
    let scene = Scene::new();
    let (Scene { node, friend, stranger, .. }, pod) = (&scene, scene.masqueraded_pod());
    let policy = egress_policy(
        &[
            "name: app, log: true, from: [controller, pods], ports: [7000/udp]",
            "name: \"ban \\\"x\\\"\", log: true, action: deny, from: [any], ports: [7001/tcp]",
        ],
        &["name: dns, log: true, to: [any], ports: [53/udp]"],
    );
    let trial = "---\n{apiVersion: rolewall.dev/v1alpha1, kind: RolePolicy, metadata: {name: trial},
        spec: {mode: Audit, ingress: [{name: no-pods, log: true, action: deny, from: [pods], ports: [udp]}]}}";
    let agent =
        node.agent(backend).with_policy(&(policy + trial)).with_arguments(&["--log-format=json"]).start();
    stranger.dial(node, CONTROLLER[0], 7000).over(UDP).assert_closed();
    friend.dial(node, CONTROLLER[0], 2379).assert_open();
    friend.dial(node, CONTROLLER[0], 7000).from(JOINER[0], 5001).over(UDP).assert_open();
    pod.dial(node, POD_GATEWAY[1], 7000).from(POD[1], 5002).over(UDP).assert_open();
    stranger.dial(node, CONTROLLER[1], 7001).from(OUTSIDER[1], 5003).assert_closed();
    node.dial(stranger, OUTSIDER[0], 53).from(CONTROLLER[0], 5004).over(UDP).assert_open();
    assert_lines(
        || logged(&agent),
        &["/verdict", "/rule", "/direction", "/source", "/source_port", "/destination", "/port", "/peer"],
        json!([
            ["allow", "app", "ingress", JOINER[0], 5001, CONTROLLER[0], "7000/udp", "controller"],
            ["allow", "app", "ingress", POD[1], 5002, POD_GATEWAY[1], "7000/udp", "pods"],
            ["audit", "no-pods", "ingress", POD[1], 5002, POD_GATEWAY[1], "7000/udp", "pods"],
            ["drop", "ban \"x\"", "ingress", OUTSIDER[1], 5003, CONTROLLER[1], "7001/tcp", ""],
            ["allow", "dns", "egress", CONTROLLER[0], 5004, OUTSIDER[0], "53/udp", ""],
        ]),
    );
}

/// SYNs to the node. Returns how many.
fn flood(Scene { node, stranger, .. }: &Scene, packet: impl Fn(u32) -> (Ipv4Addr, u16)) -> u64 {
    let (wire, mac) = (stranger.wire("eth0"), node.mac("eth0"));
    let frame = |number| {
        let (source, port) = packet(number);
        Packet::tcp(source.into(), ip(CONTROLLER[0]), [40_000, port], SYN, &[]).frame(mac)
    };
    let frames: Vec<_> = (0..rounds(50_000) as u32).map(frame).collect();
    frames.chunks(50).for_each(|batch| wire.send_all(batch));
    frames.len() as u64
}

fn lost(agent: &Agent, kind: &str) -> u64 {
    let of_kind = |series: &String| {
        [kind, "any"]
            .iter()
            .any(|kind| series.starts_with(&format!("rolewall_lost_events_total{{kind=\"{kind}\"")))
    };
    agent.metrics().0.iter().filter(|(series, _)| of_kind(series)).map(|(_, count)| *count as u64).sum()
}

fn a_flood_is_counted_in_full_and_logged_in_part(backend: Backend) {
    let scene = Scene::new();
    let rule = "name: ban, log: true, action: deny, from: [any], ports: [7000-7001/tcp]";
    let agent = scene.node.agent(backend).with_rules(&[rule]).with_arguments(&["--log-format=json"]).start();
    let started = Instant::now();
    // One busy flow must not hide the one packet in its middle.
    let mut sent =
        flood(&scene, |number| (Ipv4Addr::new(10, 20, 99, 1), if number == 3000 { 7001 } else { 7000 }));
    sent += flood(&scene, |number| (Ipv4Addr::from_bits(11 << 24 | number), 7000));
    let seconds = started.elapsed().as_secs_f64();

    wait_until("each packet is logged or counted as lost", || {
        logged(&agent).len() as u64 + lost(&agent, "log") == sent
    });
    agent.assert_drops(&[("ban/denied", sent)]);
    let lines = logged(&agent);
    assert!(lines.len() as f64 <= 30.0 * (seconds + 2.2), "{} lines in {seconds} s", lines.len());
    assert!(lines.iter().any(|line| line["port"] == "7001/tcp"));
}

fn monitor(agent: &Agent, arguments: &str) -> Process {
    let process =
        agent.launch.command("monitor", &arguments.split(' ').map(String::from).collect::<Vec<_>>());
    wait_until("the monitor is watching", || process.log().contains("Watching"));
    process
}

fn monitor_shows_drops_and_audited_packets(backend: Backend) {
    let Scene { lab, node, stranger, .. } = &Scene::new();
    let worker = lab.machine("worker", WORKER);
    let trial = format!(
        "---\n{{apiVersion: rolewall.dev/v1alpha1, kind: RolePolicy, metadata: {{name: trial}}, spec: {{mode: Audit, egress: [{{{DENY}}}]}}}}"
    );
    let agent = node.agent(backend).with_policy(&format!("{EXAMPLE_POLICY}{trial}")).start();
    let socket = node.folder.join("state/agent.sock").metadata().unwrap();
    assert_eq!(socket.permissions().mode() & 0o777, 0o600);

    let all = monitor(&agent, "--output=json");
    let mut one =
        monitor(&agent, "--count=1 --verdict=drop --peer=worker --port=icmp,2379-2380/TCP --rule=ssh,etcd");
    stranger.dial(node, CONTROLLER[1], 2379).assert_closed();
    node.dial(&worker, WORKER[1], 53).over(UDP).assert_open();
    worker.dial(node, CONTROLLER[0], 22).assert_closed();
    worker.dial(node, CONTROLLER[0], 2379).from(WORKER[0], 5000).assert_closed();
    assert_lines(
        || json_lines(&all.log()),
        &["/verdict", "/policy", "/rule", "/reason", "/port", "/peer/node", "/peer/roles"],
        json!([
            ["drop", "cluster", "etcd", "source-not-allowed", "2379/tcp", null, []],
            ["audit", "trial", "no-egress", "denied", "53/udp", "worker-a", ["worker"]],
            ["drop", "cluster", "ssh", "source-not-allowed", "22/tcp", "worker-a", ["worker"]],
            ["drop", "cluster", "etcd", "source-not-allowed", "2379/tcp", "worker-a", ["worker"]],
        ]),
    );
    assert!(one.wait().success());
    let line = "drop  ingress 10.20.1.1:5000 (worker-a: worker) > 10.20.0.1 2379/tcp source-not-allowed: cluster/etcd\n";
    assert!(one.log().ends_with(line) && one.log().lines().count() == 2, "{}", one.log());

    let samples_drops = || node.sh("nft list chain inet rolewall dropped").contains("sample_drop");
    assert!(samples_drops());
    drop(all);
    wait_until("drops are only thinly sampled again", || !samples_drops());
}

fn drops_are_remembered_with_no_monitor_and_after_a_flood(backend: Backend) {
    let scene = Scene::new();
    let (agent, worker) = (scene.node.agent(backend).start(), scene.lab.machine("worker", WORKER));
    worker.dial(&scene.node, CONTROLLER[1], 2379).assert_closed();
    let started = Instant::now();
    flood(&scene, |_| (Ipv4Addr::new(10, 20, 99, 1), 7000));
    let seconds = started.elapsed().as_secs_f64();
    std::thread::sleep(traffic::SILENCE);
    worker.dial(&scene.node, CONTROLLER[0], 22).assert_closed();

    let report: Value = serde_json::from_str(&agent.launch.run("drops", &["--output=json".into()])).unwrap();
    let row =
        |port: &str| report["drops"].as_array().unwrap().iter().find(|row| row["port"] == port).expect(port);
    for (port, rule) in [("2379/tcp", "etcd"), ("22/tcp", "ssh")] {
        let row = row(port);
        assert_eq!(json!([row["rule"], row["peer"]["node"], row["samples"]]), json!([rule, "worker-a", 1]));
    }
    let samples = row("7000/tcp")["samples"].as_f64().unwrap();
    assert!(samples <= 100.0 * (seconds + 2.2), "{samples} samples in {seconds} s");
    wait_until("the port is among the top ones", || {
        agent.metrics().0.contains_key("rolewall_top_dropped_ports{port=\"7000/tcp\"}")
    });
}

fn suggest_admits_what_members_need_even_under_a_scan(backend: Backend) {
    let scene = Scene::new();
    let Scene { lab, node, stranger, .. } = &scene;
    let worker = lab.machine("worker", WORKER);
    let agent = node.agent(backend).with_policy(&in_audit_mode(EXAMPLE_POLICY)).start();
    stranger.dial(node, CONTROLLER[0], 2379).assert_open();
    flood(&scene, |number| (Ipv4Addr::from_bits(11 << 24 | number), 1 + (number % 6000) as u16));
    std::thread::sleep(traffic::SILENCE);
    worker.dial(node, CONTROLLER[0], 9100).assert_open();
    worker.dial(node, CONTROLLER[1], 123).over(UDP).assert_open();

    let suggest = || agent.launch.run("suggest", &[]);
    wait_until("the samples have come", || {
        ["9100/tcp", "123/udp"].iter().all(|port| suggest().contains(port))
    });
    let mut proposal = agent.launch.host.sh(&format!("{} suggest --state-dir=state", binary().display()));
    assert!(proposal.contains("mode: Audit") && proposal.len() < 10_000, "{proposal}");
    proposal = proposal.replace("mode: Audit", "mode: Enforce");
    agent.set_policy(&proposal);
    worker.dial(node, CONTROLLER[1], 9100).assert_open();
    worker.dial(node, CONTROLLER[0], 123).over(UDP).assert_open();
    stranger.dial(node, CONTROLLER[0], 9100).assert_closed();
    scene.assert_protected();
}
