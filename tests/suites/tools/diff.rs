use std::net::TcpListener;
use std::process::Command;

use rolewall_lab::{EXAMPLE_POLICY, Lab, binary, write};
use serde_json::json;

use crate::Desk;
use crate::matrix::{document, lines};
use crate::watches::{answer, kubeconfig, page, request_line};

const NOTHING: &str = "Nothing opens or closes.\n";

pub fn diff(desk: &Desk, old: &str, new: &str, options: &str) -> Vec<String> {
    desk.write("old.yaml", old);
    desk.write("new.yaml", new);
    let outcome = desk.run(format!("diff old.yaml new.yaml --exit-code {options}").trim());
    assert_eq!((outcome.status, &*outcome.err), (i32::from(outcome.out != NOTHING), ""));
    lines(&outcome.out)
}

pub fn edited(edits: &[(&str, &str)]) -> String {
    edits.iter().fold(EXAMPLE_POLICY.into(), |text: String, (old, new)| {
        assert!(text.contains(old), "{old}");
        text.replace(old, new)
    })
}

#[test]
fn a_change_is_shown_in_each_format() {
    let new = edited(&[
        ("10.20.8.0/24", "10.20.9.0/24"),
        ("from: [controller]", "from: [nodes]"),
        ("80/tcp, ", ""),
    ]);
    let expected = [
        "opens | every node | ingress | 10.20.9.0/24 | self | 22/tcp",
        "opens | controller | ingress | worker | self | 2379-2380/tcp",
        "closes | every node | ingress | 10.20.8.0/24 | self | 22/tcp",
        "closes | worker | ingress | any | self | 80/tcp",
    ];
    let desk = Desk::new();
    for options in ["", "--nodes nodes.yaml"] {
        assert_eq!(diff(&desk, EXAMPLE_POLICY, &new, options), expected);
    }
    let markdown = desk.run("diff old.yaml new.yaml --output markdown");
    assert_eq!(markdown.status, 0);
    assert!(markdown.out.starts_with("| CHANGE | ON |"), "{}", markdown.out);
    assert!(markdown.out.ends_with("| closes | `worker` | ingress | `any` | `self` | `80/tcp` |\n"));
    let row = &desk.json("diff old.yaml new.yaml")["rows"][1];
    assert_eq!((&row["change"], &row["from"]["include"]), (&json!("opens"), &json!(["worker"])));
}

#[test]
fn other_words_for_the_same_are_no_difference() {
    let desk = Desk::new();
    for edits in [
        &[("controller", "master"), ("office", "lan"), ("name: cluster", "name: main"), ("ssh", "shell")][..],
        &[(
            "[2379-2380/tcp]}",
            "[2380/TCP]}\n    - {name: b, roles: [controller], from: [controller], ports: [2379/tcp]}",
        )],
        &[("[office]", "[10.20.8.0/25, 10.20.8.128/25, \"fd20::8:0/112\"]")],
        &[("from: [any], ports: [6443", "log: true, from: [0.0.0.0/0, \"::/0\"], ports: [6443")],
        &[("action: deny, priority: 0", "expires: 2001-01-01T00:00:00Z")],
        // No packet goes from one family to the other.
        &[("action: deny, priority: 0, from: [any]", "from: [10.0.0.0/8], to: [\"fd00::/8\"]")],
    ] {
        for options in ["", "--nodes nodes.yaml"] {
            assert_eq!(diff(&desk, EXAMPLE_POLICY, &edited(edits), options), [""; 0], "{edits:?}");
        }
    }
}

#[test]
fn a_change_of_members_shows_with_or_without_nodes() {
    let policy = |values: &str| {
        let role = format!(
            "{{nodeSelector: {{matchExpressions: [{{key: pool, operator: In, values: {values}}}]}}}}"
        );
        document("p", &format!("roles: {{db: {role}}}, ingress: [{{name: a, from: [db], ports: [22/tcp]}}]"))
    };
    let desk = Desk::new();
    let (narrow, wide) = (policy("[a]"), policy("[a, b]"));
    let expected = ["opens | every node | ingress | db (new) except db (old) | self | 22/tcp"];
    assert_eq!(diff(&desk, &narrow, &wide, ""), expected);
    // None of these Nodes has the label.
    assert_eq!(diff(&desk, &narrow, &wide, "--nodes nodes.yaml"), [""; 0]);

    let wider =
        diff(&desk, EXAMPLE_POLICY, &edited(&[("10.20.0.0/28", "10.20.0.0/27")]), "--nodes nodes.yaml");
    assert!(
        wider.contains(&"opens | machines in 10.20.0.16/28 | ingress | any | self | 6443/tcp".into()),
        "{wider:?}"
    );
    let no_selector = edited(&[("operator: DoesNotExist", "operator: In, values: [x]")]);
    let narrower = diff(&desk, EXAMPLE_POLICY, &no_selector, "--nodes nodes.yaml");
    assert_eq!(narrower, ["closes | worker-b | ingress | any | self | 80/tcp, 443/tcp"]);
}

#[test]
fn audit_policies_only_would_open_and_close() {
    let desk = Desk::new();
    let trial =
        document("trial", "mode: Audit, egress: [{name: a, to: [any], ports: [25/tcp], action: deny}]");
    let added = diff(&desk, EXAMPLE_POLICY, &format!("{EXAMPLE_POLICY}{trial}"), "");
    assert_eq!(added[..added.len() - 1], ["would close | every node | egress | any | any | 25/tcp"]);

    let policy =
        |mode| document("p", &format!("mode: {mode}, ingress: [{{name: a, from: [any], ports: [22/tcp]}}]"));
    let enforced = diff(&desk, &policy("Audit"), &policy("Enforce"), "");
    assert_eq!(
        enforced,
        [
            "closes | every node | ingress | any | any | any except 22/tcp",
            "closes | every node | ingress | any | any except self | 22/tcp"
        ]
    );
}

#[test]
fn forward_only_is_a_difference() {
    let policy = |only| {
        let rule = format!("{{name: a, from: [any], to: [192.0.2.1], ports: [tcp], forwardOnly: {only}}}");
        document("p", &format!("ingress: [{rule}]"))
    };
    let desk = Desk::new();
    let expected = ["opens | every node | ingress (local) | any | 192.0.2.1 | tcp"];
    assert_eq!(diff(&desk, &policy(true), &policy(false), ""), expected);
    let expected = ["closes | every node | ingress (forwarded) | any | 192.0.2.1 | tcp"];
    assert_eq!(diff(&desk, &policy(true), &document("p", ""), ""), expected);
}

#[test]
fn a_side_may_be_a_folder_and_bad_input_is_no_empty_diff() {
    let desk = Desk::new();
    std::fs::create_dir(desk.0.join("folder")).unwrap();
    desk.write("folder/policy.yaml", EXAMPLE_POLICY);
    desk.write("typo.yaml", edited(&[("[office]", "[ofice]")]));
    assert_eq!(desk.run("diff folder policy.yaml").out, NOTHING);
    for (arguments, status, message) in [
        ("typo.yaml policy.yaml", 1, "typo.yaml:22:"),
        ("policy.yaml missing.yaml", 1, "cannot read \"missing.yaml\""),
        ("policy.yaml", 2, "<OLD>"),
        ("--cluster policy.yaml policy.yaml", 2, "--cluster"),
    ] {
        let outcome = desk.run(&format!("diff {arguments}"));
        assert!(outcome.status == status && outcome.err.contains(message), "{arguments}: {}", outcome.err);
        assert_eq!(outcome.out, "");
    }
}

#[test]
fn the_cluster_may_be_the_old_side() {
    let host = Lab::new().bare_host("desk");
    let server = host.enter(|| TcpListener::bind("127.0.0.1:8080")).unwrap();
    std::thread::spawn(move || {
        // It is asked for the policies, for the controller's slices and for the Nodes.
        for stream in server.incoming().take(3).map(Result::unwrap) {
            let is_for_nodes = request_line(&stream).contains("/nodes?");
            let spec = json!({"ingress": [{"name": "a", "from": ["10.0.0.0/31"], "ports": ["22/tcp"]}]});
            let policies = json!({"metadata": {"resourceVersion": "1"}, "items": [{"metadata": {"name": "p"}, "spec": spec}]});
            answer(stream, 200, if is_for_nodes { page("a", "10.0.0.1", "") } else { policies });
        }
    });
    write(&host.folder.join("kubeconfig"), kubeconfig("http://127.0.0.1:8080").to_string());
    write(
        &host.folder.join("new.yaml"),
        document("p", "ingress: [{name: a, from: [nodes], ports: [22/tcp]}]"),
    );
    let mut command = Command::new(binary());
    command.args(["diff", "--cluster", "new.yaml"]).env_clear().env("KUBECONFIG", "kubeconfig");
    let output = host.enter(|| command.current_dir(&host.folder).output()).unwrap();
    let found = lines(&String::from_utf8_lossy(&output.stdout));
    assert_eq!(found, ["closes | every node | ingress | 10.0.0.0 | self | 22/tcp"], "{output:?}");
}

#[test]
fn the_node_itself_is_told_from_what_passes_through() {
    let desk = Desk::new();
    let policy = |to: &str| {
        let rule = format!("{{name: a, from: [any], {to} ports: [443/tcp]}}");
        document("p", &format!("networks: {{vips: [192.0.2.0/24]}}, ingress: [{rule}]"))
    };
    for (to, expected) in [
        ("to: [self],", &[][..]),
        ("to: [any],", &["opens | every node | ingress | any | any except self | 443/tcp"]),
        ("to: [self, pods],", &["opens | every node | ingress | any | pods | 443/tcp"]),
        (
            "to: [vips],",
            &[
                "opens | every node | ingress | any | vips except self | 443/tcp",
                "closes | every node | ingress | any | self except vips | 443/tcp",
            ],
        ),
    ] {
        assert_eq!(diff(&desk, &policy(""), &policy(to), "--nodes nodes.yaml"), expected, "{to}");
    }
}
