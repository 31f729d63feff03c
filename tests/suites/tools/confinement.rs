//! A team's policy, within the limits that the cluster's policy sets for it.

use rolewall_lab::objects::{list, load_balancer};
use rolewall_lab::{EXAMPLE_POLICY, in_audit_mode, named_policy, policy};

use crate::Desk;

const FILES: &str = "--policy policy.yaml --policy team.yaml --nodes nodes.yaml --objects objects.yaml";

fn desk_with(spec: &str) -> Desk {
    let desk = Desk::new();
    let limits = "spec:\n  confine: {shop: {ports: [8000-8099/tcp], namespaces: [shop]}}\n";
    let services = [load_balancer("shop/web", &[], 80, 30001), load_balancer("bank/web", &[], 80, 30002)];
    desk.write("policy.yaml", EXAMPLE_POLICY.replace("spec:\n", limits));
    desk.write("objects.yaml", list(&Vec::from_iter(&services)));
    desk.write("team.yaml", named_policy("shop", spec));
    desk
}

#[track_caller]
fn verdict(desk: &Desk, question: &str) -> String {
    desk.json(&format!("explain {FILES} --node controller-a {question}"))["verdict"].as_str().unwrap().into()
}

#[test]
fn a_team_opens_and_closes_only_what_is_its_own() {
    let all_tcp = "{ingress: [{name: all, from: [any], ports: [tcp], priority: 0}]}";
    let services = "{ingress: [{name: all, from: [any], services: {namespaces: [shop, bank]}}]}";
    let rules: Vec<_> =
        (0..33).map(|number| format!("{{name: r{number}, from: [any], ports: [8000/tcp]}}")).collect();
    let too_many = format!("{{ingress: [{}]}}", rules.join(", "));
    let stranger = |port: u16| format!("--from 192.0.2.1 --port {port}/tcp");
    for (spec, question, expected) in [
        (all_tcp, stranger(8000), "allow"),
        (all_tcp, stranger(2379), "drop"),
        (all_tcp, stranger(22), "drop"),
        (services, stranger(30001), "allow"),
        (services, stranger(30002), "drop"),
        ("{ingress: [{name: on, from: [any], to: [any], ports: [8000/tcp]}]}", stranger(8000), "drop"),
        (
            "{ingress: [{name: on, from: [any], interfaces: [eth0], ports: [8000/tcp]}]}",
            stranger(8000) + " --interface eth0",
            "drop",
        ),
        ("{ingress: [{name: none, action: deny, from: [any], ports: [any]}]}", stranger(6443), "allow"),
        (
            "{egress: [{name: none, action: deny, to: [any], ports: [any]}]}",
            "--egress --to 192.0.2.1 --port 53/udp".into(),
            "allow",
        ),
        ("{networks: {pods: [192.0.2.0/24]}}", stranger(10250), "drop"),
        ("{networks: {self: [0.0.0.0/0]}}", stranger(2379), "drop"),
        (&too_many, stranger(8000), "drop"),
        ("{roles: {friends: {cidrs: [192.0.2.0/24]}}}", stranger(10250), "drop"),
    ] {
        let desk = desk_with(spec);
        assert_eq!(verdict(&desk, &question), expected, "{spec} {question}");
        let findings = desk.run(&format!("check {FILES}")).out;
        assert!(findings.contains("because policy \"cluster\" confines this one"), "{spec}\n{findings}");
    }
}

#[test]
fn a_team_can_neither_confine_others_nor_start_enforcement() {
    let refusal = desk_with("{confine: {cluster: {}}}").run(&format!("check {FILES}"));
    assert!(refusal.status == 1 && refusal.out.contains("cannot confine others"), "{}", refusal.out);

    let desk = desk_with("{ingress: [{name: web, from: [any], ports: [8000/tcp]}]}");
    assert_eq!(desk.run(&format!("check {FILES}")).out.matches("confines").count(), 0);
    desk.write("policy.yaml", in_audit_mode(&std::fs::read_to_string(desk.0.join("policy.yaml")).unwrap()));
    assert_eq!(verdict(&desk, "--from 192.0.2.1 --port 2379/tcp"), "allow");
}

#[test]
fn a_teams_network_takes_no_node_out_of_a_deny() {
    let desk = desk_with("{networks: {ours: [10.20.5.1]}}");
    let policy = std::fs::read_to_string(desk.0.join("policy.yaml")).unwrap();
    let deny = "    - {name: not-workers, action: deny, priority: 0, from: [worker], ports: [6443/tcp]}\n";
    desk.write("policy.yaml", policy + deny);
    assert_eq!(verdict(&desk, "--from 10.20.5.1 --port 6443/tcp"), "drop");
}

#[test]
fn the_denies_of_teams_leave_room_for_other_services() {
    const TEAMS: [&str; 2] = ["shop", "blog"];
    let desk = Desk::new();
    let limits = TEAMS.map(|team| format!("{team}: {{namespaces: [{team}]}}")).join(", ");
    let cluster = policy(&["name: bank, from: [any], services: {namespaces: [bank]}"]);
    desk.write("policy.yaml", cluster.replace("spec:\n", &format!("spec:\n  confine: {{{limits}}}\n")));

    // Each of a team's Services has an address and a port of its own, and each of its rules denies them all.
    let (mut services, mut policies) = (vec![load_balancer("bank/web", &[], 80, 30002)], Vec::new());
    for (subnet, team) in TEAMS.into_iter().enumerate() {
        services.extend((1..=32).map(|number| {
            let address = format!("198.18.{subnet}.{number}");
            load_balancer(&format!("{team}/s{number}"), &[&address], 9000 + number, 31000 + number)
        }));
        let deny = |number| {
            format!(
                "{{name: r{number}, action: deny, from: [192.0.2.9], services: {{namespaces: [{team}]}}}}"
            )
        };
        let rules: Vec<_> = (0..32).map(deny).collect();
        policies.push(named_policy(team, &format!("{{ingress: [{}]}}", rules.join(", "))));
    }
    desk.write("objects.yaml", list(&Vec::from_iter(&services)));
    desk.write("team.yaml", policies.join("\n---\n"));
    assert_eq!(verdict(&desk, "--from 192.0.2.1 --port 30002/tcp"), "allow");
}
