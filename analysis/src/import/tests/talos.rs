use fastrand::Rng;
use serde_json::{Value, json};

use super::cluster::{
    CIDRS, Packet, Who, compare, holds, is_from_stranger_to_pod, items, pick, some, source,
};
use super::messages::{run, run_on};

const BLOCK: &str = "apiVersion: v1alpha1\nkind: NetworkDefaultActionConfig\ningress: block\n";
const ETCD: &str = "apiVersion: v1alpha1\nkind: NetworkRuleConfig\nname: etcd\n\
                    portSelector: {ports: [2379], protocol: tcp}\ningress: [{subnet: 10.0.0.0/24}]\n";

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

#[test]
fn pods_keep_the_host_dns_unless_the_files_say_that_it_is_off() {
    let dns = |is_on| format!("features: {{hostDNS: {{forwardKubeDNSToHost: {is_on}}}}}");
    for (machine, has_rule, is_guess) in [
        (String::new(), true, true),
        ("machine: {type: worker}".into(), true, true),
        (format!("machine: {{{}}}", dns(false)), false, false),
        ("version: v1alpha1\nmachine: {type: worker}".into(), false, false),
        (format!("version: v1alpha1\nmachine: {{type: worker, {}}}", dns(true)), true, false),
    ] {
        let (policy, found) = run(&format!("{BLOCK}---\n{machine}"));
        let seen = (policy.unwrap().contains("name: host-dns"), found.contains("took forwardKubeDNSToHost"));
        assert_eq!(seen, (has_rule, is_guess), "{machine}\n{found}");
    }
}

#[test]
fn each_patch_is_told_to_be_for_every_node_until_it_has_a_type() {
    let told = |found: &str| {
        let lines = found.lines().filter(|line| line.contains("has no machine.type"));
        Vec::from_iter(lines.filter_map(|line| Some(line.split_once(':')?.0.to_owned())))
    };
    let (_, found) = run_on(&[source("all", format!("{BLOCK}---\n{ETCD}")), source("cp", ETCD)]);
    assert!(told(&found) == ["all", "cp"] && found.contains("masquerades"), "{found}");
    let (policy, found) = run_on(&[
        source("all", BLOCK),
        source("cp", format!("{ETCD}---\nmachine: {{type: controlplane}}")),
        source("worker", "machine: {type: worker}"),
    ]);
    let policy = policy.unwrap();
    assert_eq!(told(&found), ["all"]);
    assert!(policy.contains("controlplane-etcd") && !policy.contains("worker-etcd"), "{policy}");
}

#[test]
fn what_talosctl_prints_reads_as_the_config_in_it() {
    let resource = |id, spec: &str| {
        format!(
            "---\nnode: 10.0.0.1\nmetadata: {{type: MachineConfigs.config.talos.dev, id: {id}}}\nspec: {spec}\n"
        )
    };
    let block = |text: &str| format!("|\n    {}", text.replace('\n', "\n    "));
    let machine =
        "{version: v1alpha1, machine: {type: worker}, cluster: {network: {podSubnets: [10.9.0.0/16]}}}";
    let config = format!("{machine}\n---\n{BLOCK}---\n{ETCD}");
    let expected = run(&config).0.unwrap();
    for printed in [
        resource("v1alpha1", &block(&config)),
        resource("v1alpha1", &json!(config).to_string()),
        format!("{}---\n{BLOCK}---\n{ETCD}", resource("v1alpha1", machine)),
        resource("v1alpha1", &block(&config)) + &resource("persistent", &block(&config.replace("2379", "1"))),
    ] {
        let (policy, found) = run(&printed);
        assert_eq!(policy.as_ref(), Some(&expected), "{printed}\n{found}");
    }
    let (_, found) = run(&resource("v1alpha1", &block(&config.replace("block", "drop"))));
    assert!(found.contains("in:9:5: error: \"drop\" is not"), "{found}");
}
