use fastrand::Rng;
use serde_json::{Value, json};

use super::cluster::{CIDRS, Packet, Who, compare, holds, is_from_stranger_to_pod, items, pick, some};

/// One machine's documents.
fn config(rng: &mut Rng, kind: &str) -> Value {
    let mut documents = vec![
        json!({"version": "v1alpha1", "machine": {"type": kind}, "cluster": {"network": {"podSubnets": ["10.244.0.0/16"]}}}),
        json!({"apiVersion": "v1alpha1", "kind": "NetworkDefaultActionConfig", "ingress": pick(rng, &["accept", "block"])}),
    ];
    for number in 0..rng.u8(..5) {
        let ports = some(rng, 2, |rng| pick(rng, &[json!(22), json!(53), json!("80-90"), json!("1-80")]));
        let ingress = some(
            rng,
            3,
            |rng| json!({"subnet": pick(rng, &CIDRS), "except": (rng.u8(..3) == 0).then(|| pick(rng, &CIDRS))}),
        );
        documents.push(json!({
            "apiVersion": "v1alpha1", "kind": "NetworkRuleConfig", "name": number.to_string(), "ingress": ingress,
            "portSelector": {"ports": ports, "protocol": pick(rng, &["tcp", "udp"])},
        }));
    }
    json!(documents)
}

fn passes(files: &[Value], packet: &Packet) -> bool {
    let config = if packet.node == 0 { &files[0] } else { &files[files.len() - 1] };
    if !packet.is_ingress || matches!(packet.own.0, Who::Pod(_)) || packet.link == "kubespan" {
        return true;
    }
    let blocks = config[1]["ingress"] == "block";
    if blocks && [1, 58].contains(&packet.protocol) {
        return packet.protocol == 58 || ![13, 14, 17, 18].contains(&packet.port);
    }
    for rule in items(config).skip(2) {
        let has_port = |entry: &Value| match entry.as_str().and_then(|range| range.split_once('-')) {
            Some((first, last)) => (first.parse().unwrap()..=last.parse().unwrap()).contains(&packet.port),
            None => entry == packet.port,
        };
        let protocol = if rule["portSelector"]["protocol"] == "tcp" { 6 } else { 17 };
        let is_in = |key| items(&rule["ingress"]).any(|entry| holds(&entry[key], packet.peer.1));
        let is_listed = is_in("subnet") && !is_in("except");
        if protocol == packet.protocol
            && items(&rule["portSelector"]["ports"]).any(has_port)
            && is_listed == blocks
        {
            return blocks;
        }
    }
    !blocks
}

#[test]
fn an_import_decides_as_talos_does() {
    let files = |rng: &mut Rng| {
        ["controlplane", "worker"][..rng.usize(1..=2)].iter().map(|kind| config(rng, kind)).collect()
    };
    compare(40, files, passes, is_from_stranger_to_pod);
}
