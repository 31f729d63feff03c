//! Audit mode, rules that expire, and rules that only forward.

use std::time::Duration;

use rolewall_lab::packets::{TCP, UDP};
use rolewall_lab::traffic::{at, carries};
use rolewall_lab::*;

use crate::egress::DENY;

on_each_backend!(
    audit_drops_nothing_and_counts_what_it_would,
    an_audit_policy_beside_others_opens_and_closes_nothing,
    a_rule_expires_with_no_reload,
    a_forward_only_rule_opens_no_socket_of_the_node,
);

fn audit_drops_nothing_and_counts_what_it_would(backend: Backend) {
    let scene = Scene::new();
    let (Scene { node, friend, stranger, .. }, pod) = (&scene, scene.masqueraded_pod());
    let policy = egress_policy(&[], &[DENY]);
    let agent = node.agent(backend).with_policy(&in_audit_mode(&policy)).start();
    for family in 0..2 {
        let own = CONTROLLER[family];
        friend.dial(node, own, 2379).open();
        stranger.dial(node, own, 2379).open();
        stranger.dial(node, own, 9999).over(UDP).assert_open();
        pod.dial(node, POD_GATEWAY[family], 10255).open();
        node.dial(stranger, OUTSIDER[family], 53).over(UDP).assert_open();
        let short = stranger.raw(OUTSIDER[family], TCP);
        short.assert_reaches(&node.raw(own, TCP), at(own, 0));
    }
    let audited = [
        ("default~malformed", 2),
        ("default~no-rule", 2),
        ("etcd~source-not-allowed", 6),
        ("kubelet-read-only~denied", 6),
        ("no-egress~denied", 2),
    ];
    let counts = agent.counts();
    assert_eq!((counts.audits(), counts.drops(), counts.packets("etcd")), (audited.into(), vec![], 6));

    // It is still auditing after a restart, and what it let in is cut once it enforces.
    let agent = agent.kill().start();
    let connection = stranger.dial(node, CONTROLLER[0], 22).open();
    let (client, server) = stranger.dial(node, CONTROLLER[0], 9999).datagram_ends();
    server.assert_reaches(&client, client.assert_reaches(&server, at(CONTROLLER[0], 9999)));
    agent.set_policy(EXAMPLE_POLICY);
    client.assert_misses(&server, at(CONTROLLER[0], 9999));
    assert!(!carries(&connection.client, &connection.server, false));
    scene.assert_protected();
    assert_eq!(agent.counts().packets("etcd~source-not-allowed"), 6);
}

fn an_audit_policy_beside_others_opens_and_closes_nothing(backend: Backend) {
    let scene = Scene::new();
    let (Scene { node, friend, stranger, .. }, pod) = (&scene, scene.masqueraded_pod());
    let trial = "
---
apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata: {name: trial}
spec:
  mode: Audit
  roles: {controller: {cidrs: [10.20.0.1, 'fd20::1']}}
  ingress:
    - {name: open-etcd, from: [10.20.99.0/24, 'fd20::99:0/112'], ports: [2379/tcp]}
    - {name: no-pods, action: deny, from: [pods], ports: [10250/tcp]}
";
    let agent = node.agent(backend).with_policy(&format!("{EXAMPLE_POLICY}{trial}")).start();
    for family in 0..2 {
        friend.dial(node, CONTROLLER[family], 2379).open();
        stranger.dial(node, CONTROLLER[family], 2379).assert_closed();
        stranger.dial(node, CONTROLLER[family], 6443).open();
        pod.dial(node, POD_GATEWAY[family], 10250).open();
    }
    let counts = agent.counts();
    assert_eq!(counts.drops(), [("etcd/source-not-allowed", 2)]);
    assert_eq!(counts.audits(), [("no-pods~denied", 6), ("open-etcd~source-not-allowed", 6)]);
    assert_eq!(["etcd", "apiserver", "kubelet"].map(|rule| counts.packets(rule)), [6; 3]);

    agent.set_policy(EXAMPLE_POLICY);
    scene.assert_protected();
    wait_until("its chains are gone", || !node.sh("nft list chains").contains("_audit"));
}

/// In RFC 3339, with a fraction.
pub fn from_now(host: &Host, wait: Duration) -> String {
    let then = std::time::UNIX_EPOCH.elapsed().unwrap() + wait;
    host.sh(&format!("date -u -d @{} +%Y-%m-%dT%H:%M:%S.{:03}Z", then.as_secs(), then.subsec_millis()))
        .trim()
        .into()
}

/// Starts with a policy whose rules expire in the time that a start takes, twice over.
pub fn start_expiring(launch: &Launch, policy: impl Fn(&str) -> String) -> Agent {
    let started = std::time::Instant::now();
    let agent = launch.clone().with_policy(&policy("2999-01-01T00:00:00Z")).start();
    agent.set_policy(&policy(&from_now(&launch.host, 2 * started.elapsed() + Duration::from_millis(1500))));
    agent
}

fn a_rule_expires_with_no_reload(backend: Backend) {
    let Scene { node, stranger, .. } = &Scene::new();
    let agent = start_expiring(&node.agent(backend), |time| {
        policy(&[
            &format!("name: visit, from: [any], ports: [7000/tcp], expires: '{time}'"),
            &format!("name: ban, action: deny, from: [any], ports: [6443/tcp], expires: '{time}'"),
        ])
    });
    let visit = agent.after(|| {
        stranger.dial(node, CONTROLLER[0], 6443).assert_closed();
        stranger.dial(node, CONTROLLER[1], 7000).open()
    });
    assert!(!carries(&visit.client, &visit.server, false));
    stranger.dial(node, CONTROLLER[0], 7000).assert_closed();
    stranger.dial(node, CONTROLLER[0], 6443).assert_open();
    assert_eq!(["visit", "ban/denied"].map(|series| agent.counts().packets(series)), [2, 1]);
}

fn a_forward_only_rule_opens_no_socket_of_the_node(backend: Backend) {
    let scene = Scene::new();
    let (Scene { node, stranger, .. }, pod) = (&scene, scene.masqueraded_pod());
    let vip = "10.20.13.1";
    node.address("eth0", &[vip]);
    node.nft(NODE_PORT);
    let rule = format!("name: vips, forwardOnly: true, from: [any], to: [{vip}], ports: [tcp, udp]");
    let agent = node.agent(backend).with_rules(&[&rule]).start();
    stranger.dial(&pod, vip, 30080).translated_to(80).assert_open();
    stranger.dial(node, vip, 6443).assert_open();
    node.dial(stranger, OUTSIDER[0], 443).from(vip, 0).assert_open();
    stranger.dial(node, vip, 2379).assert_closed();
    stranger.dial(node, vip, 8472).over(UDP).assert_closed();
    pod.dial(node, vip, 2379).assert_closed();
    agent.assert_drops(&[("default/no-rule", 3)]);
}
