use serde_json::json;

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
    let words = "drop (source-not-allowed): rule \"etcd\" of policy \"cluster\" opens 2379/tcp, but not to 10.20.1.1\n";
    assert_eq!((outcome.status, &*outcome.out), (0, words));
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
    ] {
        let outcome = desk.run(&format!("{EXPLAIN} {question}"));
        assert!(outcome.status == status && outcome.err.contains(message), "{question}: {}", outcome.err);
    }
}
