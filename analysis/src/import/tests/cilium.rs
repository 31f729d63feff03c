use fastrand::Rng;
use serde_json::{Value, json};

use super::cluster::{
    CIDRS, NODES, PODS, Packet, Who, as_map, compare, holds, is_from_stranger_to_pod, items, pick, some,
};
use super::messages::{CILIUM, run};

const NAMESPACE: &str = "io.kubernetes.pod.namespace";
const TEAM: &str = "io.cilium.k8s.namespace.labels.team";

fn selector(rng: &mut Rng, source: &str, labels: &[(&str, &str)]) -> Value {
    let mut selector = json!({"matchLabels": {}, "matchExpressions": []});
    for _ in 0..rng.u8(..3) {
        let (key, value) = pick(rng, labels);
        let key = format!("{}{key}", pick(rng, &["", source, "any:"]));
        let expression = match pick(rng, &["=", "=", "In", "NotIn", "Exists", "DoesNotExist"]) {
            "=" => {
                selector["matchLabels"][key] = json!(value);
                continue;
            }
            operator @ ("In" | "NotIn") => {
                json!({"key": key, "operator": operator, "values": [value, "other"]})
            }
            operator => json!({"key": key, "operator": operator}),
        };
        selector["matchExpressions"].as_array_mut().unwrap().push(expression);
    }
    selector
}

fn node_selector(rng: &mut Rng, source: &str) -> Value {
    selector(rng, source, &[("zone", "a"), ("zone", "b"), ("app", "web")])
}

/// A selector that matches nothing but pods, since the import reports any other.
fn pod_selector(rng: &mut Rng) -> Value {
    let mut selector = selector(rng, "k8s:", &[("app", "web"), (NAMESPACE, "red"), (TEAM, "blue")]);
    if selects_endpoint(&selector, &json!({})) {
        selector["matchExpressions"]
            .as_array_mut()
            .unwrap()
            .push(json!({"key": NAMESPACE, "operator": "Exists"}));
    }
    selector
}

fn rule(rng: &mut Rng, side: &str) -> Value {
    let entities = ["all", "world", "world-ipv4", "world-ipv6", "cluster", "remote-node", "host"];
    let (kind, peers) = match rng.u8(..13) {
        0..3 => ("Entities", some(rng, 2, |rng| json!(pick(rng, &entities)))),
        3..5 => ("CIDR", some(rng, 2, |rng| json!(pick(rng, &CIDRS)))),
        5..7 => {
            ("CIDRSet", some(rng, 2, |rng| json!({"cidr": pick(rng, &CIDRS), "except": [pick(rng, &CIDRS)]})))
        }
        7 => ("Nodes", some(rng, 2, |rng| node_selector(rng, "node:"))),
        8..10 if side == "from" => ("Endpoints", some(rng, 2, pod_selector)),
        8..11 => ("Endpoints", pick(rng, &[json!([]), json!([{}])])),
        _ => ("CIDR", Value::Null),
    };
    let mut rule = json!({format!("{side}{kind}"): peers});
    let port = |rng: &mut Rng| {
        let (port, end) = pick(rng, &[("22", None), ("53", None), ("80", None), ("80", Some(85))]);
        json!({"port": port, "endPort": end, "protocol": pick(rng, &[None, Some("TCP"), Some("UDP"), Some("ANY")])})
    };
    let types = [
        json!({"type": 3}),
        json!({"type": "EchoRequest"}),
        json!({"type": "EchoRequest", "family": "IPv6"}),
    ];
    match rng.u8(..5) {
        0..3 => rule["toPorts"] = some(rng, 2, |rng| json!({"ports": some(rng, 2, port)})),
        3 => rule["icmps"] = json!([{"fields": some(rng, 2, |rng| pick(rng, &types))}]),
        _ => {}
    }
    rule
}

fn spec(rng: &mut Rng) -> Value {
    let mut spec = json!({"nodeSelector": node_selector(rng, "k8s:")});
    for (key, side, odds) in
        [("ingress", "from", 3), ("ingressDeny", "from", 1), ("egress", "to", 2), ("egressDeny", "to", 1)]
    {
        if rng.u8(..4) < odds {
            spec[key] = some(rng, 3, |rng| rule(rng, side));
        }
    }
    if rng.bool() {
        spec["enableDefaultDeny"] = json!({"ingress": rng.bool(), "egress": rng.bool()});
    }
    spec
}

fn selects(selector: &Value, labels: &Value) -> bool {
    let label = |key: &str| &labels[key.rsplit(':').next().unwrap()];
    selector["matchLabels"].as_object().into_iter().flatten().all(|(key, value)| label(key) == value)
        && items(&selector["matchExpressions"]).all(|expression| {
            let value = label(expression["key"].as_str().unwrap());
            match expression["operator"].as_str().unwrap() {
                "In" => items(&expression["values"]).any(|listed| listed == value),
                "NotIn" => items(&expression["values"]).all(|listed| listed != value),
                operator => value.is_null() == (operator == "DoesNotExist"),
            }
        })
}

fn selects_endpoint(selector: &Value, labels: &Value) -> bool {
    selects(selector, labels) && (selector.to_string().contains(NAMESPACE) || labels[NAMESPACE].is_string())
}

fn is_peer(kind: &str, entry: &Value, packet: &Packet) -> bool {
    let (who, address) = packet.peer;
    match (kind, entry.as_str(), who) {
        ("Entities", Some("all"), _) | ("Entities", Some("world"), Who::Stranger) => true,
        ("Entities", Some("world-ipv4"), Who::Stranger) => address.is_ipv4(),
        ("Entities", Some("world-ipv6"), Who::Stranger) => address.is_ipv6(),
        ("Entities", Some("cluster"), Who::Node(_) | Who::Pod(_))
        | ("Entities", Some("remote-node"), Who::Node(_)) => true,
        ("CIDR", _, Who::Stranger) => holds(entry, address),
        ("CIDRSet", _, Who::Stranger) => {
            holds(&entry["cidr"], address) && !holds(&entry["except"][0], address)
        }
        ("Nodes", _, Who::Node(node)) => selects(entry, &as_map(NODES[node])),
        ("Endpoints", _, Who::Pod(pod)) => {
            let (namespace, mut labels) = (PODS[pod].0, as_map(PODS[pod].1));
            (labels[NAMESPACE], labels[TEAM]) = (json!(namespace), json!(namespace));
            selects_endpoint(entry, &labels)
        }
        ("Endpoints", ..) => selects_endpoint(entry, &json!({})),
        _ => false,
    }
}

fn matches(rule: &Value, packet: &Packet) -> bool {
    let side = if packet.is_ingress { "from" } else { "to" };
    let peers = ["Entities", "CIDR", "CIDRSet", "Nodes", "Endpoints"].into_iter().find_map(|kind| {
        Some(rule[format!("{side}{kind}")].as_array()?.iter().any(|entry| is_peer(kind, entry, packet)))
    });
    let is_port = |entry: &Value| {
        let protocols: &[u8] = match entry["protocol"].as_str() {
            Some("TCP") => &[6],
            Some("UDP") => &[17],
            _ => &[6, 17, 132],
        };
        let first = entry["port"].as_str().unwrap().parse().unwrap();
        protocols.contains(&packet.protocol)
            && (first..=entry["endPort"].as_u64().unwrap_or(first)).contains(&packet.port.into())
    };
    let is_type = |field: &Value| match (field["family"] == "IPv6", field["type"].as_u64()) {
        (true, _) => (packet.protocol, packet.port) == (58, 128),
        (false, number) => (packet.protocol, packet.port.into()) == (1, number.unwrap_or(8)),
    };
    let ports =
        rule.get("toPorts").map(|list| items(list).flat_map(|part| items(&part["ports"])).any(is_port));
    let ports = ports.or(rule.get("icmps").map(|list| items(&list[0]["fields"]).any(is_type)));
    peers.or(ports).is_some() && peers != Some(false) && ports != Some(false)
}

fn passes(files: &[Value], packet: &Packet) -> bool {
    let key = if packet.is_ingress { "ingress" } else { "egress" };
    let (mut is_closed, mut is_allowed, mut is_denied) = (false, false, false);
    for spec in files.iter().flat_map(|policy| items(&policy["specs"]).chain([&policy["spec"]])) {
        if packet.own.0 == Who::Node(packet.node)
            && selects(&spec["nodeSelector"], &as_map(NODES[packet.node]))
        {
            let (allows, denies) = (&spec[key], &spec[format!("{key}Deny")]);
            is_closed |= (allows.is_array() || denies.is_array()) && spec["enableDefaultDeny"][key] != false;
            is_allowed |= items(allows).any(|rule| matches(rule, packet));
            is_denied |= items(denies).any(|rule| matches(rule, packet));
        }
    }
    !is_denied && (is_allowed || !is_closed)
}

#[test]
fn an_import_decides_as_cilium_does() {
    let policy = |rng: &mut Rng, name: u8| {
        json!({
            "apiVersion": "cilium.io/v2", "kind": "CiliumClusterwideNetworkPolicy", "metadata": {"name": name.to_string()},
            "spec": spec(rng), "specs": rng.bool().then(|| some(rng, 1, spec)),
        })
    };
    compare(
        50,
        |rng| (0..rng.u8(1..3)).map(|name| policy(rng, name)).collect(),
        passes,
        is_from_stranger_to_pod,
    );
}

#[test]
fn a_default_deny_closes_no_direction_that_has_no_rule() {
    let spec = "  enableDefaultDeny: {ingress: true, egress: true}\n  ingress: [{fromEntities: [cluster]}]";
    let policy = run(&format!("{CILIUM}{spec}")).0.unwrap();
    assert!(!policy.contains("egress") && !policy.contains("unselected-nodes"), "{policy}");
}

#[test]
fn a_policy_that_cilium_calls_invalid_fails_with_its_reason() {
    for (status, fails) in [("True", false), ("False", true)] {
        let status =
            format!("status: {{conditions: [{{type: Valid, status: '{status}', message: needs a flag}}]}}");
        let (policy, found) = run(&format!("{CILIUM}  ingress: [{{fromNodes: [{{}}]}}]\n{status}"));
        assert_eq!(
            (policy.is_none(), found.contains("Valid is False: \"needs a flag\"")),
            (fails, fails),
            "{found}"
        );
    }
}

#[test]
fn a_selector_that_also_matches_what_has_no_namespace_is_told_in_an_allow_and_fails_a_deny() {
    let not_in = format!("{{key: {NAMESPACE}, operator: NotIn, values: [red]}}");
    for (expressions, is_wide) in [
        (not_in.clone(), true),
        (format!("{{key: 'k8s:{NAMESPACE}', operator: DoesNotExist}}"), true),
        (format!("{not_in}, {{key: app, operator: DoesNotExist}}"), true),
        (format!("{not_in}, {{key: app, operator: Exists}}"), false),
        (format!("{not_in}, {{key: {NAMESPACE}, operator: Exists}}"), false),
        ("{key: app, operator: DoesNotExist}".into(), false),
    ] {
        for key in ["ingress", "ingressDeny"] {
            let (policy, found) = run(&format!(
                "{CILIUM}  {key}: [{{fromEndpoints: [{{matchExpressions: [{expressions}]}}]}}]"
            ));
            assert_eq!(found.contains("the nodes and the world"), is_wide, "{expressions}\n{found}");
            assert_eq!(policy.is_none(), is_wide && key == "ingressDeny", "{expressions}\n{found}");
        }
    }
}

#[test]
fn a_label_that_cilium_does_not_see_is_told() {
    for (field, key, is_unseen) in [
        ("nodeSelector", "topology.kubernetes.io/zone", true),
        ("nodeSelector", "k8s:kubernetes.io/hostname", true),
        ("nodeSelector", "node-role.kubernetes.io/control-plane", false),
        ("fromEndpoints", "statefulset.kubernetes.io/pod-name", true),
        ("fromEndpoints", "node:app", true),
        ("fromEndpoints", "app.kubernetes.io/name", false),
        ("fromEndpoints", NAMESPACE, false),
        ("fromEndpoints", "io.cilium.k8s.namespace.labels.kubernetes.io/metadata.name", false),
        ("fromNodes", "kubernetes.io/hostname", false),
        ("fromNodes", "k8s:role", true),
    ] {
        let selector = format!("{{matchLabels: {{'{key}': a}}}}");
        let (_, found) = run(&match field {
            "nodeSelector" => format!("{}  ingress: [{{}}]", CILIUM.replace("{}", &selector)),
            _ => format!("{CILIUM}  ingress: [{{{field}: [{selector}]}}]"),
        });
        assert_eq!(
            found.contains(&format!("{key:?}, so the import may select")),
            is_unseen,
            "{key}\n{found}"
        );
    }
}

#[test]
fn icmp_type_0_is_told_and_a_deny_of_it_is_for_every_type() {
    for (key, ports) in [("ingress", "ports: [icmp/0]"), ("ingressDeny", "ports: [ip/1]")] {
        let (policy, found) =
            run(&format!("{CILIUM}  {key}: [{{icmps: [{{fields: [{{type: EchoReply}}]}}]}}]"));
        assert!(policy.unwrap().contains(ports) && found.contains("matches every type"), "{found}");
    }
}

#[test]
fn masquerading_is_told_where_nodes_get_in_and_pods_do_not() {
    for (entity, is_told) in [("remote-node", true), ("cluster", false), ("world", false)] {
        let (_, found) = run(&format!("{CILIUM}  ingress: [{{fromEntities: [{entity}]}}]"));
        assert_eq!(found.contains("masquerades"), is_told, "{found}");
    }
}
