use rolewall_lab::{EXAMPLE_POLICY, egress_policy, in_audit_mode};
use serde_json::{Value, json};

use crate::Desk;

const EXPLAIN: &str = "explain --policy policy.yaml --nodes nodes.yaml";

#[test]
fn the_example_is_explained() {
    let desk = Desk::new();
    for (question, verdict, policy, rule, reason) in [
        ("--node controller-a --from 10.20.0.2 --port 2379/tcp", "allow", "cluster", "etcd", None),
        (
            "--node controller-a --from 10.20.1.1 --port 2379/tcp",
            "drop",
            "cluster",
            "etcd",
            Some("source-not-allowed"),
        ),
        ("--node worker-b --from 10.20.0.1 --port 2379/tcp", "drop", "", "default", Some("no-rule")),
        ("--role worker --from fd20::5:1 --port PING", "allow", "cluster", "health", None),
        (
            "--role worker --from 10.244.2.9 --to 10.20.1.1 --port 10250/tcp",
            "allow",
            "cluster",
            "kubelet",
            None,
        ),
        (
            "--role worker --from 10.20.0.1 --port 10255/tcp",
            "drop",
            "cluster",
            "kubelet-read-only",
            Some("denied"),
        ),
        (
            "--role controller --from ::ffff:10.20.0.1 --port 2379/tcp",
            "drop",
            "cluster",
            "etcd",
            Some("source-not-allowed"),
        ),
    ] {
        let answer = desk.json(&format!("{EXPLAIN} {question}"));
        let found = ["verdict", "policy", "rule", "reason"].map(|key| answer[key].clone());
        assert_eq!(json!(found), json!([verdict, policy, rule, reason]), "{question}");
    }
    let outcome = desk.run(&format!("{EXPLAIN} --node controller-a --from 10.20.1.1 --port 2379/tcp"));
    let words = r#"drop (source-not-allowed): rule "etcd" of policy "cluster" opens 2379/tcp, but not to 10.20.1.1
  from:    10.20.1.1 (worker-a: worker)
  to:      10.20.0.1 (controller-a: controller)
  node:    has the role controller
  nearly:  rule "etcd" of policy "cluster" would allow it, but is for other sources: controller
"#;
    assert_eq!((outcome.status, &*outcome.out), (0, words));
}

#[test]
fn the_nodes_own_addresses_get_a_note() {
    let desk = Desk::new();
    desk.write(
        "policy.yaml",
        egress_policy(
            &["name: routed, from: [pods], to: [pods], ports: [any]"],
            &["name: no, action: deny, to: [any], ports: [25/tcp]"],
        ),
    );
    let (own, gateway) =
        (Some(("own-traffic", "never filtered")), Some(("may-be-own-address", "own address on")));
    for (question, note) in [
        ("--node worker-a --from worker-a --port 10255/tcp", own),
        ("--role worker --from 127.0.0.1 --port 2379/tcp", own),
        ("--node worker-a --from ::1 --port 2379/tcp", own),
        ("--node worker-a --egress --to worker-a --port 25/tcp", own),
        ("--node worker-a --from 10.244.2.9 --to 10.244.1.1 --port 22/tcp", gateway),
        ("--role worker --from fd44::9 --to fd44:0:0:1::1 --port 22/tcp", gateway),
        ("--node worker-a --from 10.244.2.9 --to 10.244.1.2 --port 22/tcp", None),
        ("--node worker-a --from 10.244.2.9 --to 10.244.0.1 --port 22/tcp", None),
        ("--node worker-a --from 10.244.2.9 --to 10.244.1.1 --port 10250/tcp", None),
    ] {
        let command = format!("{EXPLAIN} {question}");
        let (answer, text) = (desk.json(&command), desk.run(&command).out);
        assert_eq!(
            json!([answer["verdict"], answer["note"]]),
            json!(["allow", note.map(|note| note.0)]),
            "{text}"
        );
        assert!(note.map_or(!text.contains("note:"), |note| text.contains(note.1)), "{text}");
    }
}

#[test]
fn a_bad_question_is_told_the_fix() {
    let desk = Desk::new();
    for (question, status, message) in [
        ("--node controler-a --from 10.0.0.1 --port 22/tcp", 1, "did you mean \"controller-a\"?"),
        ("--role wokrer --from 10.0.0.1 --port 22/tcp", 1, "did you mean \"worker\"?"),
        ("--role worker --from 10.0.0.1 --to ::1 --port 22/tcp", 1, "both be IPv4"),
        ("--role worker --from 10.0.0.1 --port 22", 2, "write 22/tcp"),
        ("--from 10.0.0.1 --port 22/tcp", 2, "--node"),
        ("--role worker --port 22/tcp", 2, "--from"),
        ("--role worker --egress --port 22/tcp", 2, "--to"),
        ("--role worker --from 10.0.0.256 --port 22/tcp", 2, "one address"),
        ("--role worker --from wroker-a --port 22/tcp", 1, "did you mean \"worker-a\"?"),
    ] {
        let outcome = desk.run(&format!("{EXPLAIN} {question}"));
        assert!(outcome.status == status && outcome.err.contains(message), "{question}: {}", outcome.err);
    }
}

/// A desk whose policy is the example's, with `more` after its last ingress rule.
fn desk_with(more: &str) -> Desk {
    let desk = Desk::new();
    desk.write("policy.yaml", format!("{EXAMPLE_POLICY}{more}"));
    desk
}

fn ask(desk: &Desk, question: &str, pointers: &[&str]) -> Value {
    let answer = desk.json(&format!("{EXPLAIN} {question}"));
    pointers.iter().map(|pointer| answer.pointer(pointer).cloned().unwrap_or_default()).collect()
}

#[track_caller]
fn assert_says(desk: &Desk, question: &str, words: &str) {
    let out = desk.run(&format!("{EXPLAIN} {question}")).out;
    assert!(out.contains(words), "{question}: {out}");
}

#[test]
fn a_name_stands_for_an_address_of_the_other_end_s_family() {
    let desk = Desk::new();
    for (ends, from, to) in [
        ("--from worker-a", "10.20.1.1", "10.20.0.1"),
        ("--from worker-a --to fd20::1", "fd20::1:1", "fd20::1"),
        ("--from fd20::9 --to worker-b", "fd20::9", "fd20::5:1"),
        ("--egress --to worker-b", "10.20.0.1", "10.20.5.1"),
        ("--egress --to fd20::9", "fd20::1", "fd20::9"),
    ] {
        let question = format!("--node controller-a {ends} --port ping");
        assert_eq!(ask(&desk, &question, &["/from/address", "/to/address"]), json!([from, to]), "{ends}");
    }
    let ends = ask(&desk, "--node worker-b --from 10.20.8.1 --port ping", &["/from/networks", "/to"]);
    let to = json!({"address": "10.20.5.1", "node": "worker-b", "roles": ["worker"], "networks": []});
    assert_eq!(ends, json!([["office"], to]));
}

#[test]
fn the_rule_that_nearly_matched_fails_on_one_thing() {
    let desk = desk_with(
        "    - {name: old, from: [office], ports: [7000/tcp], expires: 2020-01-01T00:00:00Z}
    - {name: late, from: [office], ports: [10255/tcp]}
    - {name: vip, from: [any], to: [10.9.9.9], ports: [7100/tcp]}
    - {name: guests, action: deny, from: [10.20.8.66], ports: [22/tcp]}
",
    );
    for (from, port, rule, miss, why) in [
        ("10.20.8.1", "7000/tcp", "old", "expired", "expired at 2020-01-01T00:00:00Z"),
        (
            "10.20.8.1",
            "10255/tcp",
            "late",
            "outranked",
            "\"kubelet-read-only\": priority 0 comes before 1000",
        ),
        ("10.20.8.66", "22/tcp", "ssh", "outranked", "at equal priority, deny wins"),
        (
            "10.20.8.1",
            "22/tcp",
            "guests",
            "source",
            "would deny it, but is for other sources: the addresses at",
        ),
        ("10.20.8.1", "6443/tcp", "apiserver", "role", "other roles: controller"),
        ("10.20.8.1", "7100/tcp", "vip", "destination", "other destinations"),
        ("worker-b", "8472/tcp", "vxlan", "protocol", "is for 8472/udp, not 8472/tcp"),
        ("worker-b", "9791/tcp", "metrics", "port", "is for 9790/tcp, not 9791/tcp"),
    ] {
        let question = format!("--node worker-a --from {from} --port {port}");
        assert_eq!(
            ask(&desk, &question, &["/nearMiss/rule", "/nearMiss/miss"]),
            json!([rule, miss]),
            "{port}"
        );
        assert_says(&desk, &question, why);
    }
    for port in ["7000/tcp", "10255/tcp", "2379/tcp", "9791/tcp"] {
        let question = format!("--node worker-a --from 192.0.2.1 --port {port}");
        assert_eq!(ask(&desk, &question, &["/nearMiss"]), json!([null]), "{port}");
    }
}

#[test]
fn egress_passes_unless_a_rule_denies_it() {
    let outcome = ["/verdict", "/policy", "/rule", "/reason"];
    let by_default = json!(["allow", "", "default", null]);
    assert_eq!(
        ask(&Desk::new(), "--role worker --egress --to 192.0.2.1 --port 25/tcp", &outcome),
        by_default
    );
    let desk = desk_with(
        "  egress:
    - {name: relay, priority: 1, to: [office], ports: [25/tcp]}
    - {name: mail, action: deny, to: [any], ports: [25/tcp]}
",
    );
    for (rest, expected, words) in [
        (
            "192.0.2.1 --port 25/tcp",
            json!(["drop", "cluster", "mail", "denied"]),
            "denies 25/tcp to 192.0.2.1",
        ),
        (
            "10.20.8.1 --port 25/tcp",
            json!(["allow", "cluster", "relay", null]),
            "lets out 25/tcp to 10.20.8.1",
        ),
        ("192.0.2.1 --port 53/udp", by_default, "passes by default"),
    ] {
        let question = format!("--node worker-a --egress --to {rest}");
        assert_eq!(ask(&desk, &question, &outcome), expected);
        assert_says(&desk, &question, words);
    }
}

#[test]
fn what_is_audited_is_allowed() {
    let outcome = ["/verdict", "/rule", "/reason", "/audit"];
    let desk = Desk::new();
    desk.write("policy.yaml", in_audit_mode(EXAMPLE_POLICY));
    let etcd = "--node controller-a --from worker-a --port 2379/tcp";
    let audit = json!({"policy": "cluster", "rule": "etcd", "reason": "source-not-allowed"});
    assert_eq!(ask(&desk, etcd, &outcome), json!(["allow", "etcd", "source-not-allowed", audit]));
    assert_says(&desk, etcd, "allow, but would be dropped (source-not-allowed)");
    let web = "--node worker-a --from 192.0.2.1 --port 80/tcp";
    assert_eq!(ask(&desk, web, &outcome), json!(["allow", "web", null, null]));

    let desk = desk_with(
        "---
apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata: {name: trial}
spec: {mode: Audit, ingress: [{name: closed, action: deny, from: [any], ports: [80/tcp, 2379/tcp]}]}
",
    );
    let audit = json!({"policy": "trial", "rule": "closed", "reason": "denied"});
    assert_eq!(ask(&desk, web, &outcome), json!(["allow", "web", null, audit]));
    assert_says(&desk, web, "audit:   would be dropped (denied)");
    assert_eq!(ask(&desk, etcd, &outcome), json!(["drop", "etcd", "source-not-allowed", null]));
}

#[test]
fn forward_only_does_not_open_the_node_itself() {
    let desk =
        desk_with("    - {name: vips, from: [any], to: [10.20.1.0/24], ports: [tcp], forwardOnly: true}\n");
    for (ends, verdict, rule) in [
        ("--node worker-a --to 10.20.1.200", "allow", "vips"),
        ("--role worker --to 10.20.1.200", "allow", "vips"),
        ("--node worker-a", "drop", "default"),
        ("--node worker-a --to 10.20.1.1", "drop", "default"),
        ("--role worker --to worker-a", "drop", "default"),
    ] {
        let question = format!("{ends} --from 192.0.2.1 --port 7000/tcp");
        let answer = ask(&desk, &question, &["/verdict", "/rule", "/forwardOnly/rule"]);
        assert_eq!(answer, json!([verdict, rule, "vips"]), "{ends}");
        assert_says(&desk, &question, "is forwardOnly");
    }
    let web = ask(&desk, "--node worker-a --from 192.0.2.1 --port 80/tcp", &["/verdict", "/forwardOnly"]);
    assert_eq!(web, json!(["allow", null]));
}
