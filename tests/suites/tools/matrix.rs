use rolewall_lab::{EXAMPLE_POLICY, in_audit_mode, scale};
use serde_json::json;

use crate::Desk;

const EXAMPLE: &str = "\
ON          DIRECTION  FROM         TO    PORTS
controller  ingress    nodes        self  ping, 4240/tcp, 4789/udp, 8472/udp
controller  ingress    office       self  22/tcp
controller  ingress    controller   self  2379-2380/tcp
controller  ingress    any          self  6443/tcp
controller  ingress    nodes, pods  self  9790/tcp, 10250/tcp
worker      ingress    nodes        self  ping, 4240/tcp, 4789/udp, 8472/udp
worker      ingress    office       self  22/tcp
worker      ingress    any          self  80/tcp, 443/tcp
worker      ingress    nodes, pods  self  9790/tcp, 10250/tcp
";

/// `spec` is the inside of a YAML flow mapping.
pub fn document(name: &str, spec: &str) -> String {
    format!(
        "---\n{{apiVersion: rolewall.dev/v1alpha1, kind: RolePolicy, metadata: {{name: {name}}}, spec: {{{spec}}}}}\n"
    )
}

/// The lines after the header, with ` | ` between cells.
pub fn lines(table: &str) -> Vec<String> {
    let cells = |line: &str| {
        line.split("  ").map(str::trim).filter(|c| !c.is_empty()).collect::<Vec<_>>().join(" | ")
    };
    table.lines().skip(1).map(cells).filter(|line| !line.is_empty()).collect()
}

pub fn matrix(desk: &Desk, policy: &str) -> Vec<String> {
    desk.write("other.yaml", policy);
    let outcome = desk.run("matrix --policy other.yaml");
    assert_eq!(outcome.status, 0, "{}", outcome.err);
    lines(&outcome.out)
}

#[test]
fn the_example_is_shown_in_each_format() {
    let desk = Desk::new();
    for command in ["matrix --policy policy.yaml", "matrix --policy policy.yaml --nodes nodes.yaml"] {
        assert_eq!(desk.run(command).out, EXAMPLE);

        let markdown = desk.run(&format!("{command} --output markdown")).out;
        let markdown: Vec<_> = markdown.lines().collect();
        assert_eq!(
            markdown[..2],
            ["| ON | DIRECTION | FROM | TO | PORTS |", "| --- | --- | --- | --- | --- |"]
        );
        assert_eq!(markdown[4], "| `controller` | ingress | `controller` | `self` | `2379-2380/tcp` |");
        let plain: Vec<_> = markdown[2..].iter().map(|row| row.replace('`', "")).collect();
        assert_eq!(plain, lines(EXAMPLE).iter().map(|row| format!("| {row} |")).collect::<Vec<_>>());

        let (answer, all) = (desk.json(command), |words: &[&str]| json!({"include": words, "except": []}));
        let kubelet = json!({
            "on": all(&["worker"]), "direction": "ingress", "only": null,
            "from": all(&["nodes", "pods"]), "to": all(&["self"]), "ports": all(&["9790/tcp", "10250/tcp"]),
        });
        assert_eq!((answer["rows"].as_array().unwrap().len(), &answer["rows"][8]), (9, &kubelet));
    }
}

#[test]
fn rows_are_what_is_left_after_denies_priorities_and_expiry() {
    let spec = "networks: {office: [10.1.0.0/16]}, ingress: [
        {name: a, from: [office], ports: [22/tcp]},
        {name: b, from: [10.1.2.3], ports: [22/tcp], action: deny},
        {name: c, from: [office], ports: [22/tcp], action: deny, priority: 1001},
        {name: d, from: [10.0.0.0/8], ports: [80/tcp]},
        {name: i, from: [office, 192.168.0.0/16], ports: [8080/tcp]},
        {name: j, from: [10.1.0.9, 192.168.0.9], ports: [8080/tcp], action: deny},
        {name: e, from: [any], ports: [23/tcp], expires: 2001-01-01T00:00:00Z},
        {name: f, from: [any], to: [192.0.2.0/24], ports: [443/tcp], forwardOnly: true},
        {name: g, from: ['fd00::/8'], to: [office], ports: [53/udp]}],
      egress: [{name: h, to: [any], ports: [25/tcp], action: deny}]";
    let expected = [
        "every node | ingress | office except 10.1.2.3 | self | 22/tcp",
        "every node | ingress | 10.0.0.0/8 | self | 80/tcp",
        "every node | ingress | office, 192.168.0.0/16 except 10.1.0.9, 192.168.0.9 | self | 8080/tcp",
        "every node | ingress (forwarded) | any | 192.0.2.0/24 | 443/tcp",
        "every node | egress | any | any | any except 25/tcp",
    ];
    let desk = Desk::new();
    assert_eq!(matrix(&desk, &document("p", spec)), expected);

    let closed = document("p", "egress: [{name: a, to: [any], ports: [any], action: deny}]");
    let expected = ["every node | ingress | none | none | none", "every node | egress | none | none | none"];
    assert_eq!(matrix(&desk, &closed), expected);
}

#[test]
fn a_selector_stands_for_its_nodes_whatever_ranges_are_denied() {
    let spec = "roles: {db: {nodeSelector: {matchLabels: {pool: db}}}},
      networks: {bogons: [0.0.0.0/8, 192.0.2.0/24, 198.18.0.0/15, 240.0.0.0/4, '::/8', '2001:db8::/32']},
      ingress: [
        {name: a, from: [bogons], ports: [any], action: deny},
        {name: b, from: [db], ports: [5432/tcp]},
        {name: c, from: [nodes, 0.0.0.0/0], ports: [8080/tcp]},
        {name: d, from: [db], ports: [8080/tcp], action: deny}]";
    let expected = [
        "db | ingress | db | self | 5432/tcp",
        "db | ingress | nodes, 0.0.0.0/0 except db, bogons | self | 8080/tcp",
    ];
    assert_eq!(matrix(&Desk::new(), &document("p", spec)), expected);
}

#[test]
fn audit_policies_are_shown_only_when_there_are_no_others() {
    let desk = Desk::new();
    let alone = matrix(&desk, &in_audit_mode(EXAMPLE_POLICY));
    assert!(alone[..9] == lines(EXAMPLE) && alone[9].contains("as if enforced"), "{alone:?}");

    let trial = document("trial", "mode: Audit, egress: [{name: a, to: [any], ports: [tcp], action: deny}]");
    let beside = matrix(&desk, &format!("{EXAMPLE_POLICY}{trial}"));
    assert!(beside[..9] == lines(EXAMPLE) && beside[9].contains("left out"), "{beside:?}");
}

#[test]
fn a_name_stays_text_in_markdown() {
    let desk = Desk::new();
    desk.write("odd.yaml", EXAMPLE_POLICY.replace("office", "'`a|b` <i> @c'"));
    let markdown = desk.run("matrix --policy odd.yaml --output markdown").out;
    assert!(markdown.contains("| ingress | `` `a\\|b` <i> @c `` | `self` |"), "{markdown}");
}

#[test]
fn what_kubelets_report_besides_addresses_changes_nothing() {
    let desk = Desk::new();
    // What is left of each CIDR shows which addresses were read.
    let spec = "ingress: [{name: a, from: [100.64.0.0/31], ports: [22/tcp]},
        {name: b, from: [nodes], ports: [22/tcp], action: deny}, {name: c, from: [172.16.0.0/24], ports: [80/tcp]},
        {name: d, from: [pods], ports: [80/tcp], action: deny}]";
    desk.write("other.yaml", document("p", spec));
    let expected = [
        "every node | ingress | 100.64.0.1 | self | 22/tcp",
        "every node | ingress | 172.16.0.128/25 | self | 80/tcp",
    ];

    let full = scale::nodes_in_full(3);
    let status =
        json!({"images": [{"names": ["a"]}], "addresses": [{"type": "InternalIP", "address": "100.64.0.0"}]});
    let node = json!({"metadata": {"name": "a"}, "spec": {"podCIDR": "172.16.0.0/25"}, "status": status});
    let two_spaces = format!("{:#}", json!({"kind": "List", "items": [node]}));
    let indent = |line: &str| format!("{}{line}\n", &line[..line.len() - line.trim_start().len()]);
    // An anchor in a field that is never read may be used in one that is.
    let anchored = scale::nodes_in_full(1).replace("architecture: amd64", "architecture: &a amd64");
    let anchored = anchored.replace("resourceVersion: \"\"", "resourceVersion: *a");
    for nodes in [scale::nodes(3), full.clone(), two_spaces.lines().map(indent).collect(), anchored] {
        desk.write("nodes.yaml", &nodes);
        assert_eq!(
            lines(&desk.run("matrix --policy other.yaml --nodes nodes.yaml").out),
            expected,
            "{nodes}"
        );
    }

    let twice = full.replace("name: node-2", "name: node-1");
    let line =
        twice.lines().enumerate().filter(|(_, line)| line.starts_with("- apiVersion")).last().unwrap().0 + 1;
    desk.write("nodes.yaml", twice);
    let error = desk.run("matrix --policy other.yaml --nodes nodes.yaml").err;
    assert!(error.starts_with(&format!("nodes.yaml:{line}:")) && error.contains("twice"), "{error}");
}
