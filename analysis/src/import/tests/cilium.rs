use fastrand::Rng;
use serde_json::{Value, json};

use super::cluster::{
    CIDRS, NODES, PODS, Packet, Who, as_map, compare, holds, is_from_stranger_to_pod, items, pick, some,
};

const NAMESPACE: &str = "io.kubernetes.pod.namespace";
const TEAM: &str = "io.cilium.k8s.namespace.labels.team";

fn selector(rng: &mut Rng, labels: &[(&str, &str)]) -> Value {
    let mut selector = json!({"matchLabels": {}, "matchExpressions": []});
    for _ in 0..rng.u8(..3) {
        let (key, value) = pick(rng, labels);
        let key = format!("{}{key}", pick(rng, &["", "k8s:", "any:"]));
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

fn node_selector(rng: &mut Rng) -> Value {
    selector(rng, &[("zone", "a"), ("zone", "b"), ("app", "web")])
}

fn rule(rng: &mut Rng, side: &str) -> Value {
    let entities = ["all", "world", "world-ipv4", "world-ipv6", "cluster", "remote-node", "host"];
    let pod_labels = [("app", "web"), (NAMESPACE, "red"), (TEAM, "blue")];
    let (kind, peers) = match rng.u8(..13) {
        0..3 => ("Entities", some(rng, 2, |rng| json!(pick(rng, &entities)))),
        3..5 => ("CIDR", some(rng, 2, |rng| json!(pick(rng, &CIDRS)))),
        5..7 => {
            ("CIDRSet", some(rng, 2, |rng| json!({"cidr": pick(rng, &CIDRS), "except": [pick(rng, &CIDRS)]})))
        }
        7 => ("Nodes", some(rng, 2, node_selector)),
        8..10 if side == "from" => ("Endpoints", some(rng, 2, |rng| selector(rng, &pod_labels))),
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
    let mut spec = json!({"nodeSelector": node_selector(rng)});
    for (key, side, odds) in
        [("ingress", "from", 3), ("ingressDeny", "from", 1), ("egress", "to", 2), ("egressDeny", "to", 1)]
    {
        if rng.u8(..4) < odds {
            spec[key] = some(rng, 3, |rng| rule(rng, side));
        }
    }
    if rng.u8(..4) == 0 {
        spec["enableDefaultDeny"] = json!({"ingress": false, "egress": false});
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
            selects(entry, &labels)
        }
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
