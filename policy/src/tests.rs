//! From a policy's text to a packet's outcome.

use jiff::Timestamp;

use crate::cluster::{Identity, Snapshot, parse_nodes};
use crate::diagnostic::{Source, printable};
use crate::net::{Direction, Hook, ProtoPort};
use crate::plan::{Delivery, compile};
use crate::resolve::PolicySet;

const POLICY: &str = include_str!("../../examples/policy.yaml");
const NODES: &str = include_str!("../../examples/nodes.yaml");
const CONTROLLER: &str = "10.20.0.1";
const WORKER: &str = "10.20.1.1";
const OUTSIDER: &str = "10.20.99.1";
const POD: &str = "10.244.0.2";

fn source(text: &str) -> Source {
    Source { name: "policy.yaml".into(), text: text.into() }
}

fn with_rule(rule: &str) -> String {
    format!("{POLICY}    - {{{rule}}}\n")
}

/// The rule and the verdict for a packet that arrives at the example's controller.
fn outcome(policy: &str, from: &str, to: &str, port: &str) -> String {
    let (policies, _) = PolicySet::parse(&[source(policy)]).unwrap();
    let (nodes, _) = parse_nodes(&source(NODES)).unwrap();
    let now = Timestamp::constant(1_800_000_000, 0);
    let plan =
        compile(&policies, &Snapshot::of_nodes(nodes.clone()), &Identity::from(&nodes[0]), now).unwrap();
    let port = ProtoPort::parse_one(port, false).unwrap();
    let ends = [from.parse().ok(), to.parse().ok()];
    let (_, outcome) = plan.evaluate(Direction::Ingress, Delivery::Local, ends, port)[0];
    let reason = outcome.reason.map_or("allowed", |reason| reason.name());
    format!("{} {reason}{}", outcome.rule, if outcome.is_audited { " audited" } else { "" })
}

fn error(policy: &str) -> String {
    PolicySet::parse(&[source(policy)]).unwrap_err().to_string()
}

#[test]
fn a_rule_opens_its_ports_to_its_sources_on_its_roles() {
    for (from, port, expected) in [
        ("10.20.0.2", "2379/tcp", "etcd allowed"),
        (WORKER, "2380/tcp", "etcd source-not-allowed"),
        ("10.20.5.1", "10250/tcp", "kubelet allowed"),
        ("10.244.1.7", "10250/tcp", "kubelet allowed"),
        (OUTSIDER, "10250/tcp", "kubelet source-not-allowed"),
        (WORKER, "10255/tcp", "kubelet-read-only denied"),
        (WORKER, "10250/udp", "default no-rule"),
        (OUTSIDER, "443/tcp", "default no-rule"),
    ] {
        assert_eq!(outcome(POLICY, from, CONTROLLER, port), expected, "{from} to {port}");
    }
}

#[test]
fn a_rule_with_no_destination_opens_nothing_on_a_pod() {
    assert_eq!(outcome(POLICY, OUTSIDER, CONTROLLER, "6443/tcp"), "apiserver allowed");
    assert!(!outcome(POLICY, OUTSIDER, POD, "6443/tcp").ends_with(" allowed"));
}

#[test]
fn the_lower_priority_wins_and_a_deny_wins_a_tie() {
    let deny = "name: no, action: deny, from: [office], ports: [22/tcp]";
    let ssh = |rule: &str| outcome(&with_rule(rule), "10.20.8.1", CONTROLLER, "22/tcp");
    assert_eq!(ssh(deny), "no denied");
    assert_eq!(ssh(&format!("{deny}, priority: 1001")), "ssh allowed");
}

#[test]
fn a_sender_applies_the_deny_that_the_receiver_leaves_to_it() {
    let rules =
        "name: no, action: deny, from: [any], except: [scraper], interfaces: [eth0], ports: [9790/tcp]";
    let policy =
        with_rule(rules).replace("  networks:\n", "  workloads: {scraper: {namespaces: [a]}}\n  networks:\n");
    let (policies, _) = PolicySet::parse(&[source(&policy)]).unwrap();
    let (nodes, _) = parse_nodes(&source(NODES)).unwrap();
    let cluster = Snapshot::of_nodes(nodes.clone());
    let drops = |node: usize, hook, link| {
        let plan =
            compile(&policies, &cluster, &Identity::from(&nodes[node]), Timestamp::UNIX_EPOCH).unwrap();
        let ends = ["10.244.1.7", CONTROLLER].map(|address| address.parse().ok());
        plan.evaluate_at([hook].into_iter(), ends, ProtoPort::tcp(9790), link)[0].1.drops()
    };
    assert!(!drops(0, Hook::Ingress, Some("eth0")) && drops(1, Hook::PodToOtherNode, Some("eth0")));
}

#[test]
fn a_rule_that_has_expired_opens_nothing() {
    let until =
        |time| with_rule(&format!("name: debug, from: [any], ports: [7000/tcp], expires: \"{time}\""));
    assert_eq!(outcome(&until("2030-01-01T00:00:00Z"), OUTSIDER, CONTROLLER, "7000/tcp"), "debug allowed");
    assert_eq!(outcome(&until("2020-01-01T00:00:00Z"), OUTSIDER, CONTROLLER, "7000/tcp"), "default no-rule");
}

#[test]
fn audit_mode_keeps_the_reason_and_drops_nothing() {
    let policy = POLICY.replace("\nspec:\n", "\nspec:\n  mode: Audit\n");
    assert_eq!(outcome(&policy, WORKER, CONTROLLER, "2379/tcp"), "etcd source-not-allowed audited");
}

#[test]
fn an_error_names_its_line_and_the_nearest_known_name() {
    let error = error(&with_rule("name: new, from: [ofice], ports: [80/tcp]"));
    assert!(error.starts_with(&format!("policy.yaml:{}:", POLICY.lines().count() + 1)), "{error}");
    assert!(error.contains("office"), "{error}");
}

#[test]
fn characters_that_reorder_or_break_a_line_are_escaped() {
    assert_eq!(printable("a\u{202e}b\u{2028}\x1b\"é"), r#"a\u{202e}b\u{2028}\u{1b}"é"#);
    let error = error(&with_rule("name: new, from: [\"a\u{202e}b\"], ports: [80/tcp]"));
    assert!(error.contains(r"a\u{202e}b"), "{error:?}");
}

#[test]
fn the_index_gives_each_node_the_roles_that_it_finds_for_itself() {
    let roles = "  roles:
    all: {nodeSelector: {}}
    blank: {nodeSelector: {matchLabels: {node-role.kubernetes.io/control-plane: ''}}}
    listed: {nodeSelector: {matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: In, values: [x, '']}]}}
    unlisted: {nodeSelector: {matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: NotIn, values: ['']}]}}
    far: {cidrs: [10.20.5.0/24]}
";
    let (policies, _) = PolicySet::parse(&[source(&POLICY.replace("  roles:\n", roles))]).unwrap();
    let cluster = Snapshot::of_nodes(parse_nodes(&source(NODES)).unwrap().0);
    let mut member_counts = Vec::new();
    for (_, role, nodes) in policies.memberships(&cluster)[0].own_roles() {
        let held: Vec<_> = cluster.nodes().iter().map(|node| role.is_held_by(&node.into())).collect();
        assert_eq!(held, [0, 1, 2].map(|position| nodes.members()[position]), "{}", role.name);
        member_counts.push(nodes.members().count_ones(..));
    }
    assert_eq!(member_counts, [3, 1, 1, 2, 1, 1, 2]);
}
