use std::net::IpAddr;

use fastrand::Rng;
use serde_json::{Value, json};

use super::cluster::{
    CIDRS, NODES, PODS, Packet, Who, as_map, compare, holds, is_from_stranger_to_pod, items, node_addresses,
    pick, some,
};
use super::messages::{CALICO, run};

const DEFAULT_ALLOW: &str = "projectcalico-default-allow";
const EXTERNAL_NODES: &str = "192.0.2.128/25";

type Test = fn(&Value) -> bool;

/// Selectors with their meanings. The last is only for HostEndpoints.
const SELECTORS: [(&str, Test); 9] = [
    ("all()", |_| true),
    ("zone == 'a'", |labels| labels["zone"] == "a"),
    ("zone != \"a\"", |labels| labels["zone"] != "a"),
    ("has(app)", |labels| labels["app"].is_string()),
    ("!has(app) && zone in {'a', 'c'}", |labels| labels["app"].is_null() && labels["zone"] == "a"),
    ("zone == 'b' || has(app) && zone == 'a'", |labels| {
        labels["zone"] == "b" || labels["app"] == "web" && labels["zone"] == "a"
    }),
    ("!(zone not in {'a'} || app == 'web')", |labels| labels["zone"] == "a" && labels["app"] != "web"),
    ("has(zone) && !(zone == 'b')", |labels| labels["zone"] == "a"),
    ("app starts with 'w'", |labels| labels["app"] == "web"),
];

fn object(kind: &str, name: &str, labels: Value, spec: Value) -> Value {
    json!({"apiVersion": "projectcalico.org/v3", "kind": kind, "metadata": {"name": name, "labels": labels}, "spec": spec})
}

fn rule(rng: &mut Rng, is_ingress: bool, may_name_own_end: bool) -> Value {
    let (peer, own) = if is_ingress { ("source", "destination") } else { ("destination", "source") };
    let mut rule = json!({"action": pick(rng, &["Allow", "Allow", "Allow", "Deny", "Deny", "Pass", "Log"])});
    for key in ["nets", "notNets"] {
        if rng.u8(..4) == 0 {
            rule[peer][key] = some(rng, 2, |rng| json!(pick(rng, &CIDRS)));
        }
    }
    // A choice of pods cannot be a destination, and only a rule that can do without them is imported.
    for key in ["selector", "notSelector"] {
        let choices = match key {
            _ if is_ingress => 8,
            "notSelector" if rule["action"] == "Pass" => 1,
            _ => 3,
        };
        if rng.u8(..5) == 0 {
            rule[peer][key] = json!(pick(rng, &SELECTORS[..choices]).0);
        }
    }
    if !is_ingress && rule["action"] != "Allow" && rule[peer]["selector"].is_string() {
        rule[peer]["namespaceSelector"] = json!("global()");
    }
    if may_name_own_end && rng.u8(..8) == 0 {
        rule[own]["nets"] = json!(["10.0.0.2/31"]);
    }
    let ports = |rng: &mut Rng| some(rng, 2, |rng| pick(rng, &[json!(53), json!(80), json!("80:90")]));
    match rng.u8(..8) {
        0..4 => {
            rule["protocol"] = json!(pick(rng, &["TCP", "UDP"]));
            rule["destination"][pick(rng, &["ports", "ports", "notPorts"])] = ports(rng);
        }
        4 => {
            (rule["protocol"], rule["icmp"]) =
                (json!("ICMP"), json!({"type": 3, "code": rng.bool().then_some(4)}))
        }
        5 => rule["protocol"] = pick(rng, &[json!(112), json!("ICMP"), json!("ICMPv6")]),
        6 => rule["ipVersion"] = json!(pick(rng, &[4, 6])),
        _ => {}
    }
    rule
}

fn objects(rng: &mut Rng) -> Vec<Value> {
    let has_endpoints = rng.bool();
    let mut objects = vec![
        object(
            "Tier",
            "first",
            json!({}),
            json!({"order": 5, "defaultAction": pick(rng, &["Deny", "Pass"])}),
        ),
        object("GlobalNetworkSet", "a", json!({"zone": "a"}), json!({"nets": ["192.0.2.0/25"]})),
        object(
            "GlobalNetworkSet",
            "b",
            json!({"zone": "b"}),
            json!({"nets": [pick(rng, &["8.8.0.0/16", "2001:db8::/32"])]}),
        ),
    ];
    for (node, link) in (0..3).flat_map(|node| [(node, "*"), (node, "eth0")]).filter(|_| has_endpoints) {
        if rng.bool() || objects.len() == 3 {
            let profiles = Vec::from_iter(["own", DEFAULT_ALLOW].into_iter().filter(|_| rng.bool()));
            let spec = json!({"node": format!("n{}", node + 1), "interfaceName": link, "expectedIPs": node_addresses(node), "profiles": profiles});
            objects.push(object("HostEndpoint", &format!("{node}{link}"), as_map(pick(rng, &NODES)), spec));
        }
    }
    for name in ["c", "a", "d", "b"].into_iter().take(rng.usize(1..=4)) {
        let (is_pre_dnat, forwards) =
            pick(rng, &[(false, false), (false, false), (false, true), (true, true)]);
        let spec = json!({
            "tier": pick(rng, &[None, None, Some("first")]),
            "order": pick(rng, &[None, None, Some(1.5), Some(1.25), Some(99900.0)]),
            "selector": if rng.bool() { "all()" } else { pick(rng, &SELECTORS[..8 + usize::from(has_endpoints)]).0 },
            "preDNAT": is_pre_dnat,
            "applyOnForward": forwards,
            "types": (!is_pre_dnat && rng.u8(..4) == 0).then(|| pick(rng, &[json!(["Egress"]), json!(["Ingress", "Egress"])])),
            "ingress": (is_pre_dnat || rng.u8(..4) > 0).then(|| some(rng, 3, |rng| rule(rng, true, !forwards))),
            "egress": (!is_pre_dnat && rng.bool()).then(|| some(rng, 3, |rng| rule(rng, false, !forwards))),
        });
        objects.push(object("GlobalNetworkPolicy", name, json!({}), spec));
    }
    let profile =
        json!({"ingress": some(rng, 2, |rng| rule(rng, true, true)), "egress": [rule(rng, false, true)]});
    objects.push(object("Profile", "own", json!({}), profile));
    let felix = json!({"bpfEnabled": rng.u8(..4) == 0, "externalNodesList": [EXTERNAL_NODES]});
    objects.push(object("FelixConfiguration", "default", json!({}), felix));
    if rng.bool() {
        let pool = |cidr| object("IPPool", cidr, json!({}), json!({"cidr": cidr, "vxlanMode": "Always"}));
        objects.extend(["10.244.0.0/16", "fd10::/64"].map(pool));
    }
    objects
}

fn of_kind<'a>(objects: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    objects.iter().filter(move |object| object["kind"] == kind)
}

fn selects(selector: &Value, labels: &Value) -> bool {
    SELECTORS.iter().find(|(text, _)| selector == text).unwrap().1(labels)
}

/// The labels of each endpoint and set that has an address.
fn labels_at(objects: &[Value], (who, address): (Who, IpAddr)) -> Vec<Value> {
    let has_it = |object: &&Value| {
        items(&object["spec"]["nets"]).any(|cidr| holds(cidr, address))
            || items(&object["spec"]["expectedIPs"]).any(|expected| *expected == address.to_string())
    };
    let mut labels: Vec<_> =
        objects.iter().filter(has_it).map(|object| object["metadata"]["labels"].clone()).collect();
    match who {
        Who::Node(node) if of_kind(objects, "HostEndpoint").next().is_none() => {
            labels.push(as_map(NODES[node]))
        }
        Who::Pod(pod) => labels.push(as_map(PODS[pod].1)),
        _ => {}
    }
    labels
}

fn matches(objects: &[Value], rule: &Value, packet: &Packet) -> bool {
    let is_ipv4 = packet.peer.1.is_ipv4();
    let matches_end = |end: &Value, party: (Who, IpAddr)| {
        let is_in = |key| items(&end[key]).any(|cidr| holds(cidr, party.1));
        let is_selected = |key| labels_at(objects, party).iter().any(|labels| selects(&end[key], labels));
        let has_family = items(&end["notNets"]).any(|cidr| cidr.as_str().unwrap().contains('.') == is_ipv4);
        let has_port = |key| {
            items(&end[key])
                .any(|port| *port == packet.port || *port == "80:90" && (80..=90).contains(&packet.port))
        };
        (end["nets"].is_null() || is_in("nets"))
            && (end["notNets"].is_null() || has_family && !is_in("notNets"))
            && (end["selector"].is_null() || is_selected("selector"))
            && (end["namespaceSelector"].is_null() || !matches!(party.0, Who::Pod(_)))
            && (end["notSelector"].is_null() || !is_selected("notSelector"))
            && (end["ports"].is_null() || has_port("ports"))
            && !has_port("notPorts")
    };
    let (source, destination) =
        if packet.is_ingress { (packet.peer, packet.own) } else { (packet.own, packet.peer) };
    let name = [(6, "TCP"), (17, "UDP"), (1, "ICMP"), (58, "ICMPv6")]
        .into_iter()
        .find(|(number, _)| *number == packet.protocol);
    let is = |field: &Value, value: Value| field.is_null() || *field == value;
    is(&rule["protocol"], name.map_or(json!(packet.protocol), |(_, name)| json!(name)))
        && is(&rule["ipVersion"], json!(if is_ipv4 { 4 } else { 6 }))
        && is(&rule["icmp"]["type"], json!(packet.port))
        && is(&rule["icmp"]["code"], json!(packet.code))
        && matches_end(&rule["source"], source)
        && matches_end(&rule["destination"], destination)
}

fn passes(objects: &[Value], packet: &Packet) -> bool {
    let on_link = |link: &str| {
        let is_it =
            |spec: &Value| spec["node"] == format!("n{}", packet.node + 1) && spec["interfaceName"] == link;
        of_kind(objects, "HostEndpoint").find(|endpoint| is_it(&endpoint["spec"]))
    };
    let is_forwarded = packet.own.0 != Who::Node(packet.node);
    let is_overlay = (packet.protocol, packet.port) == (17, 4789)
        && !is_forwarded
        && of_kind(objects, "IPPool").next().is_some();
    let is_host = matches!(packet.peer.0, Who::Node(_)) || holds(&json!(EXTERNAL_NODES), packet.peer.1);
    if is_overlay && packet.is_ingress && !is_host {
        return false;
    }
    let (labels, profiles) = match on_link(packet.link).or(on_link("*")) {
        Some(endpoint) => (endpoint["metadata"]["labels"].clone(), endpoint["spec"]["profiles"].clone()),
        None if of_kind(objects, "HostEndpoint").next().is_some() => return true,
        None => (as_map(NODES[packet.node]), json!([DEFAULT_ALLOW])),
    };
    let (key, kind, failsafe) =
        if packet.is_ingress { ("ingress", "Ingress", (6, 22)) } else { ("egress", "Egress", (17, 53)) };
    if (packet.protocol, packet.port) == failsafe && !is_forwarded {
        return true;
    }
    let applies = |spec: &Value| {
        let has_type = match spec["types"].as_array() {
            Some(types) => types.contains(&json!(kind)),
            None => spec[key].is_array() || packet.is_ingress && spec["egress"].is_null(),
        };
        has_type && selects(&spec["selector"], &labels) && (!is_forwarded || spec["applyOnForward"] == true)
    };
    let mut policies: Vec<_> =
        of_kind(objects, "GlobalNetworkPolicy").filter(|policy| applies(&policy["spec"])).collect();
    policies.sort_by_key(|policy| {
        (
            (policy["spec"]["order"].as_f64().unwrap_or(1e9) * 100.0) as u64,
            policy["metadata"]["name"].as_str(),
        )
    });
    for (is_pre_dnat, tier) in
        [(true, json!("first")), (true, json!(null)), (false, json!("first")), (false, json!(null))]
    {
        if is_overlay && is_host && !is_pre_dnat {
            return true;
        }
        let specs = policies.iter().map(|policy| &policy["spec"]);
        let specs: Vec<_> =
            specs.filter(|spec| spec["preDNAT"] == is_pre_dnat && spec["tier"] == tier).collect();
        let mut rules = specs.iter().flat_map(|spec| items(&spec[key]));
        let tier_passes = is_pre_dnat
            || specs.is_empty()
            || tier == "first" && objects[0]["spec"]["defaultAction"] == "Pass";
        match rules.find(|rule| rule["action"] != "Log" && matches(objects, rule, packet)) {
            Some(rule) if rule["action"] != "Pass" => return rule["action"] == "Allow",
            None if !tier_passes => return false,
            _ => {}
        }
    }
    let spec = |kind| &of_kind(objects, kind).next().unwrap()["spec"];
    let mut own = items(&spec("Profile")[key]).filter(|_| profiles[0] == "own");
    match own.find(|rule| rule["action"] != "Log" && matches(objects, rule, packet)) {
        _ if is_forwarded => true,
        Some(rule) if rule["action"] != "Pass" || spec("FelixConfiguration")["bpfEnabled"] == true => {
            rule["action"] == "Allow"
        }
        _ => items(&profiles).any(|name| name == DEFAULT_ALLOW),
    }
}

#[test]
fn an_import_decides_as_calico_does() {
    // The import says that it keeps pods out of selectors of hosts, and that it closes what a node only forwards.
    let may_close = |packet: &Packet| matches!(packet.peer.0, Who::Pod(_)) || is_from_stranger_to_pod(packet);
    compare(120, objects, passes, may_close);
}

/// The policy for all nodes with `rest` in its spec, and more objects by their kinds and specs.
fn run_with(rest: &str, others: &[(&str, Value)]) -> (Option<String>, String) {
    let document = |(kind, spec): &(&str, Value)| {
        format!("\n---\n{}", object(kind, "default", json!({"app": "db"}), spec.clone()))
    };
    run(&format!("{CALICO}  {rest}{}", String::from_iter(others.iter().map(document))))
}

#[test]
fn strangers_are_kept_out_of_the_overlay_in_its_family_but_not_out_of_wireguard() {
    let pool = ("IPPool", json!({"cidr": "10.244.0.0/16", "ipipMode": "Always"}));
    let felix = ("FelixConfiguration", json!({"wireguardEnabled": true}));
    let policy = run_with("ingress: [{action: Allow, protocol: 4}]", &[pool, felix]).0.unwrap();
    let has = |parts: &[&str]| policy.lines().any(|line| parts.iter().all(|part| line.contains(part)));
    assert!(has(&["from: [0.0.0.0/0]", "except: [nodes]", "ports: [ipip]", "action: deny"]), "{policy}");
    assert!(has(&["name: wireguard", "from: [any]", "ports: [51820/udp]"]), "{policy}");
    let policy =
        run_with("ingress: [{action: Allow}]", &[("FelixConfiguration", json!({"vxlanEnabled": true}))])
            .0
            .unwrap();
    assert!(policy.contains("from: [any], to: [self], except: [nodes], ports: [4789/udp]"), "{policy}");
}

#[test]
fn the_settings_that_change_what_pods_reach_are_told() {
    let pool = |masquerades| ("IPPool", json!({"cidr": "10.244.0.0/16", "natOutgoing": masquerades}));
    let felix = |action| ("FelixConfiguration", json!({"defaultEndpointToHostAction": action}));
    for (other, message, is_told) in [
        (pool(true), "with natOutgoing", true),
        (pool(false), "with natOutgoing", false),
        (felix("Accept"), "with natOutgoing", true),
        (felix("Accept"), "Felix drops all that a pod sends", false),
        (felix("Drop"), "Felix drops all that a pod sends", true),
    ] {
        let (_, found) = run_with("", &[other]);
        assert_eq!(found.contains(message), is_told, "{found}");
    }
}

#[test]
fn a_pass_in_a_profile_is_told_to_go_on_if_the_files_do_not_name_the_data_plane() {
    let endpoint = json!({"node": "n1", "interfaceName": "*", "profiles": ["default", DEFAULT_ALLOW]});
    let others = [("HostEndpoint", endpoint), ("Profile", json!({"ingress": [{"action": "Pass"}]}))];
    let (policy, found) = run_with("types: [Egress]", &others);
    assert!(
        policy.unwrap().contains("default-then-default-allow") && found.contains("next profile"),
        "{found}"
    );
}

#[test]
fn a_deny_fails_if_it_would_lose_the_pods_that_its_selector_matches() {
    let others = [
        ("GlobalNetworkSet", json!({"nets": ["192.0.2.0/24"]})),
        ("HostEndpoint", json!({"node": "n1", "interfaceName": "*", "expectedIPs": ["10.0.0.1"]})),
    ];
    for (rest, fails) in [
        ("egress: [{action: Deny, destination: {selector: app == 'db'}}]\n  applyOnForward: true", true),
        ("egress: [{action: Pass, destination: {selector: app == 'db'}}]", true),
        ("egress: [{action: Pass, destination: {notSelector: app == 'db'}}]", true),
        ("ingress: [{action: Deny, source: {selector: app contains 'db'}}]", true),
        ("ingress: [{action: Deny, destination: {selector: app == 'db'}}]\n  applyOnForward: true", true),
        ("ingress: [{action: Deny, destination: {selector: app == 'db'}}]", false),
        (
            "egress: [{action: Deny, destination: {selector: app == 'db', namespaceSelector: global()}}]",
            false,
        ),
        ("egress: [{action: Allow, destination: {notSelector: app == 'db'}}]", false),
    ] {
        let (policy, found) = run_with(rest, &others);
        assert_eq!((policy.is_none(), found.contains("global()")), (fails, fails), "{rest}\n{found}");
    }
    let (policy, found) = run_with("egress: [{action: Deny, destination: {selector: app == 'db'}}]", &others);
    assert!(found.contains("denies the nodes all pods"), "{found}");
    assert!(policy.unwrap().lines().any(|line| line.contains("deny") && line.contains("pods")));
}
