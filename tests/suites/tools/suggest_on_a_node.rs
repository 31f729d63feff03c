//! `suggest`, where only the node can tell what a rule would open.

use rolewall_lab::traffic::at;
use rolewall_lab::*;
use serde_json::{Value, json};

const NODE: &str = CONTROLLER[0];
const NETWORKS: &str = "  networks:
    clients: [198.51.100.0/24]
    banned: [203.0.113.0/24]
    lan: [10.0.0.0/8]
    vips: [10.20.9.0/28]
";

/// Sends a SYN for each source, destination and port. Returns the new rules, and why each port is set apart.
fn suggested(ingress: &[&str], egress: &[&str], packets: &[(&str, &str, u16)]) -> (Value, Value) {
    let Scene { node, stranger, .. } = &Scene::new();
    node.sh("ip address add 10.20.9.1/32 dev eth0");
    let policy = in_audit_mode(&egress_policy(ingress, egress)).replace("  networks:\n", NETWORKS);
    let agent = node.agent(Backend::Tc).with_policy(&policy).start();
    for &(from, to, port) in packets {
        let (host, other) = if from == NODE { (node, stranger) } else { (stranger, node) };
        host.sh(&format!(
            "ip address replace {from}/32 dev lo; ip route replace {to} dev eth0
             ip neighbour replace {to} dev eth0 lladdr {}",
            other.link("eth0")["address"].as_str().unwrap()
        ));
        let socket = host.socket(at(from, 0), socket2::Type::STREAM.nonblocking(), packets::TCP);
        assert!(socket.connect(&at(to, port).into()).is_err(), "it does not wait for an answer");
    }
    let mut answer = Value::Null;
    let has = |answer: &Value, port| {
        answer["observations"]
            .as_array()
            .unwrap()
            .iter()
            .any(|seen| seen["sample"]["service"]["port"] == port)
    };
    wait_until("the samples have come", || {
        answer = serde_json::from_str(&agent.launch.run("suggest", &["--output=json".into()])).unwrap();
        packets.iter().all(|packet| has(&answer, packet.2))
    });
    let rules = ["ingress", "egress"].iter().flat_map(|way| answer["rules"][way].as_array().unwrap());
    let apart =
        answer["setApart"].as_array().unwrap().iter().filter(|apart| apart["reason"] != "stray-reply");
    (
        rules.map(|rule| json!([rule["from"], rule["to"], rule["ports"]])).collect(),
        apart.map(|apart| (apart["port"].as_str().unwrap(), apart["reason"].clone())).collect(),
    )
}

#[test]
fn what_was_not_for_the_node_opens_none_of_its_ports() {
    let (rules, apart) = suggested(
        &["name: vips, from: [clients], to: [vips], ports: [tcp], forwardOnly: true"],
        &[],
        &[
            ("198.51.100.1", "10.20.9.1", 22),
            ("10.20.8.1", "192.0.2.5", 5432),
            ("10.20.8.1", "10.9.9.9", 5433),
        ],
    );
    let passing = |to, port| json!([["office"], [to], [port]]);
    assert_eq!(rules, json!([passing("192.0.2.5", "5432/tcp"), passing("10.9.9.9", "5433/tcp")]));
    assert_eq!(apart, json!({"22/tcp": "forward-only"}));
}

#[test]
fn only_a_catch_all_deny_is_outranked() {
    let (rules, apart) = suggested(
        &[
            "name: ban, action: deny, from: [banned], ports: [443/tcp]",
            "name: late, action: deny, priority: 1500, from: [office], ports: [81/tcp]",
            "name: rest, action: deny, priority: 65535, from: [any], ports: [any]",
        ],
        &[
            "name: one, action: deny, priority: 1100, to: [10.9.9.9], ports: [90-91/tcp]",
            "name: out, action: deny, priority: 65535, to: [any], ports: [90-92/tcp]",
        ],
        &[
            ("203.0.113.1", NODE, 80),
            ("10.20.8.1", NODE, 81),
            ("10.20.8.1", NODE, 82),
            (NODE, "10.9.9.9", 90),
            // A rule for `lan` would open the address that is denied.
            (NODE, "10.9.9.8", 91),
            (NODE, "10.9.9.8", 92),
        ],
    );
    assert_eq!(rules, json!([[["office"], null, ["82/tcp"]], [null, ["lan"], ["92/tcp"]]]));
    assert_eq!(
        apart,
        json!({"80/tcp": "stranger", "81/tcp": "denied", "90/tcp": "denied", "91/tcp": "denied"})
    );
}

#[test]
fn what_expired_stays_closed_and_etcd_is_for_its_own_role() {
    let (rules, apart) = suggested(
        &[
            "name: old, from: [office], ports: [80/tcp], expires: 2020-01-01T00:00:00Z",
            "name: new, from: [office], ports: [81/tcp], expires: 2999-01-01T00:00:00Z",
            "name: gone, action: deny, from: [office], ports: [82/tcp], expires: 2020-01-01T00:00:00Z",
        ],
        &[],
        &[("10.20.8.1", NODE, 80), ("10.20.8.1", NODE, 82), (WORKER[0], NODE, 2379)],
    );
    assert_eq!(rules, json!([[["office"], null, ["82/tcp"]]]));
    assert_eq!(apart, json!({"80/tcp": "expired", "2379/tcp": "sensitive"}));
}
