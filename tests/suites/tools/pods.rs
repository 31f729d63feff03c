//! What the commands say of pods and Services.

use rolewall_lab::objects::{list, load_balancer, pod};
use rolewall_lab::{EXAMPLE_POLICY, WORKER_POD, in_audit_mode, policy, with_workloads};
use serde_json::{Value, json};

use crate::Desk;

const FILES: &str = "--policy policy.yaml --nodes nodes.yaml --objects objects.yaml";
const WORKLOAD: &str =
    "prometheus: {namespaces: [default], podSelector: {matchLabels: {app: prometheus}}, roles: [worker]}";
const RULES: [&str; 2] = [
    "name: scrape, from: [prometheus], ports: [9100/tcp]",
    "name: shop, from: [any], services: {namespaces: [default]}",
];

fn desk_with(more: &[Value]) -> Desk {
    let desk = Desk::new();
    let usual = [
        pod("default/prometheus", "worker-a", &WORKER_POD),
        pod("default/tenant", "controller-a", &["192.168.7.2"]),
        load_balancer("default/shop", &["10.20.13.1"], 5432, 30432),
    ];
    desk.write("policy.yaml", with_workloads(&policy(&RULES), WORKLOAD));
    desk.write("objects.yaml", list(&Vec::from_iter(usual.iter().chain(more))));
    desk
}

/// The verdict, the rule and the note.
#[track_caller]
fn explain(desk: &Desk, question: &str) -> String {
    let answer = desk.json(&format!("explain {FILES} {question}"));
    ["verdict", "rule", "note"].iter().filter_map(|key| answer[key].as_str()).collect::<Vec<_>>().join(" ")
}

#[test]
fn explain_takes_pods_and_services() {
    let desk = desk_with(&[]);
    for (question, answer) in [
        ("--node controller-a --from default/prometheus --port 9100/tcp", "allow scrape"),
        ("--node worker-a --from default/tenant --port 9100/tcp", "drop scrape"),
        ("--node worker-a --from default/tenant --port 8472/udp", "drop vxlan"),
        (
            "--node worker-a --from default/tenant --to default/prometheus --port 5/tcp",
            "allow default between-pods",
        ),
        (
            "--node controller-a --egress --from default/tenant --to worker-a --port 8472/udp",
            "drop vxlan by-the-receivers-rules",
        ),
        ("--node controller-a --egress --to worker-a --port 8472/udp", "allow default"),
        ("--node worker-a --from 192.0.2.1 --to default/shop --port 5432/tcp", "allow shop"),
        ("--node worker-a --from 192.0.2.1 --to default/shop --port 30432/tcp", "allow shop"),
    ] {
        assert_eq!(explain(&desk, question), answer, "{question}");
    }
    let unpublished = desk
        .run(&format!("explain {FILES} --node worker-a --from 192.0.2.1 --to default/shop --port 80/tcp"));
    assert!(unpublished.err.contains("it publishes [5432/tcp, 30432/tcp]"), "{}", unpublished.err);
}

#[test]
fn one_namespaces_services_crowd_out_neither_a_deny_nor_another_namespace() {
    let service = |namespace: &str, number: u16| {
        let address = format!("198.18.{}.{}", number / 256, number % 256);
        load_balancer(&format!("{namespace}/s{number}"), &[&address], 1024 + number, 0)
    };
    let crowd = (0..2200).map(|number| service("greedy", number));
    let desk =
        desk_with(&Vec::from_iter(crowd.chain((3000..3100).map(|number| service("internal", number)))));
    desk.write(
        "policy.yaml",
        policy(&[
            "name: greedy, priority: 1, from: [any], services: {namespaces: [greedy]}",
            "name: internal, action: deny, from: [any], services: {namespaces: [internal]}",
            "name: wide, from: [any], to: [198.18.11.0/24], ports: [tcp]",
            RULES[1],
        ]),
    );
    assert_eq!(
        explain(&desk, "--node worker-a --from 192.0.2.1 --to internal/s3050 --port 4074/tcp"),
        "drop internal"
    );
    assert_eq!(
        explain(&desk, "--node worker-a --from 192.0.2.1 --to default/shop --port 5432/tcp"),
        "allow shop"
    );
    assert!(
        desk.run("check policy.yaml --objects objects.yaml").out.contains("some Services may stay closed")
    );
}

#[test]
fn no_pods_text_spoils_the_file_but_an_empty_list_does() {
    let mut odd = pod("default/odd", "worker-a", &[]);
    odd["metadata"]["annotations"] = json!({"note": "\u{7f}\u{9b}", "commit": "COMMIT"});
    let desk = desk_with(&[odd]);
    assert_eq!(desk.sh("sed -i 's/\"COMMIT\"/12e4567/' objects.yaml").status, 0);
    assert_eq!(
        explain(&desk, "--node controller-a --from default/prometheus --port 9100/tcp"),
        "allow scrape"
    );
    desk.write("objects.yaml", "{apiVersion: v1, items: [], kind: List}");
    assert!(desk.run("check policy.yaml --objects objects.yaml").out.contains("not a whole list of objects"));
}

#[test]
fn check_finds_typos_in_namespaces_and_labels_and_names_the_rules_that_changed() {
    let desk = desk_with(&[]);
    let check = || desk.run("check policy.yaml --nodes nodes.yaml --objects objects.yaml --strict");
    let clean = check();
    assert_eq!(clean.status, 0, "{}", clean.out);
    assert!(clean.err.contains(r#"no longer gets in as its node by the rules "etcd", "vxlan", "health""#));
    for (right, wrong, message) in [
        ("[default]", "[defaul]", r#"no namespace is named "defaul"; did you mean "default"?"#),
        ("[default]", "['*']", r#""*" is not a namespace's name"#),
        ("app: prometheus", "app: promtheus", "matches no pod"),
    ] {
        desk.write("policy.yaml", with_workloads(&policy(&RULES), WORKLOAD).replace(right, wrong));
        let outcome = check();
        assert!(outcome.status == 1 && outcome.out.contains(message), "{}", outcome.out);
    }
}

#[test]
fn matrix_and_diff_show_workloads_and_what_is_published() {
    let desk = desk_with(&[]);
    let table = |command: &str| desk.run(command).out.split_whitespace().collect::<Vec<_>>().join(" ");
    let matrix = table(&format!("matrix {FILES}"));
    assert!(
        matrix.contains("worker ingress prometheus self 9100/tcp")
            && matrix.contains("any 10.20.13.1 5432/tcp"),
        "{matrix}"
    );

    let wider = [RULES[0], &RULES[1].replace("[default]", "[default, later]")];
    desk.write("new.yaml", with_workloads(&policy(&wider), &WORKLOAD.replace(", roles: [worker]", "")));
    let diff = table("diff policy.yaml new.yaml --nodes nodes.yaml --objects objects.yaml");
    assert!(
        diff.contains("opens every node ingress any Services in default or later those published"),
        "{diff}"
    );
    assert!(diff.contains("prometheus") && diff.contains("9100/tcp") && !diff.contains("10.244."), "{diff}");
}

#[test]
fn diff_follows_the_names_the_action_the_mode_and_the_priority_of_a_rule_for_host_ports() {
    let desk = Desk::new();
    let with = |rules: &[&str], partners: &str| {
        let networks = format!("  networks:\n    partners: [{partners}]\n");
        with_workloads(&policy(rules), WORKLOAD).replace("  networks:\n", &networks)
    };
    let published = |old: &str, new: &str| {
        desk.write("old.yaml", old);
        desk.write("new.yaml", new);
        let diff = desk.run("diff old.yaml new.yaml").out;
        let rows = diff.lines().filter(|row| row.contains("those published"));
        Vec::from_iter(rows.map(|row| {
            row.split_whitespace().take_while(|&word| word != "hostPorts").collect::<Vec<_>>().join(" ")
        }))
    };
    let allow = "name: edge, from: [partners], hostPorts: [prometheus]";
    let deny = "name: no, action: deny, from: [any], hostPorts: [prometheus]";
    let old = with(&[allow], "192.0.2.0/24");
    assert_eq!(
        published(&old, &with(&[allow], "0.0.0.0/0")),
        ["opens every node ingress partners (new)", "closes every node ingress partners (old)"]
    );
    assert_eq!(published(&old, &with(&[allow, deny], "192.0.2.0/24")), ["closes every node ingress any"]);
    assert_eq!(published(&old, &in_audit_mode(&old)), [""; 0]);

    let ban =
        |priority| format!("name: ban, action: deny, priority: {priority}, from: [192.0.2.7], ports: [tcp]");
    let [first, later, last] = [5, 2000, 3000].map(|priority| with(&[allow, &ban(priority)], "192.0.2.0/24"));
    assert_eq!(published(&first, &later), ["opens every node ingress partners"]);
    assert_eq!(published(&later, &first), ["closes every node ingress partners"]);
    assert_eq!(published(&later, &last), [""; 0]);
    let overruling = with(&[&format!("{allow}, priority: 999"), deny], "192.0.2.0/24");
    assert_eq!(
        published(&with(&[allow, deny], "192.0.2.0/24"), &overruling),
        ["opens every node ingress partners", "opens every node ingress any"]
    );
}

#[test]
fn a_host_port_on_one_node_opens_that_port_of_no_other() {
    let mut edge = pod("default/edge", "controller-a", &["192.168.7.3"]);
    let host_ports = [4240, 7000].map(|port| json!({"containerPort": port, "hostPort": port}));
    edge["spec"]["containers"] = json!([{"name": "edge", "ports": host_ports}]);
    let desk = desk_with(&[edge]);
    let rules = ["name: edge, from: [any], hostPorts: [edge]", "name: app, from: [pods], ports: [7000/tcp]"];
    desk.write("policy.yaml", with_workloads(&policy(&rules), "edge: {namespaces: [default]}"));
    let to_worker = |more| explain(&desk, &format!("--node controller-a --egress --to worker-a {more}"));
    assert_eq!(to_worker("--from default/tenant --port 4240/tcp"), "drop health by-the-receivers-rules");
    assert_eq!(to_worker("--port 7000/tcp"), "drop app by-the-receivers-rules");
    assert_eq!(to_worker("--from default/tenant --port 7001/tcp"), "allow default");
}

#[test]
fn audit_shows_what_routed_pods_would_lose() {
    let desk = desk_with(&[]);
    let no_overlay = EXAMPLE_POLICY.replace("4789/udp, 8472/udp", "7/udp");
    desk.write("policy.yaml", in_audit_mode(&no_overlay));
    let question = "--node worker-a --from default/tenant --to default/prometheus --port 5/tcp";
    let answer = desk.json(&format!("explain {FILES} {question}"));
    assert_eq!(answer["audit"]["reason"], "no-rule", "{answer}");
}
