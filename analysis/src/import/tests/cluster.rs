//! A small cluster, and what an imported policy does to packets in it.

use std::net::IpAddr;

use fastrand::Rng;
use ipnet::IpNet;
use jiff::Timestamp;
use rolewall_policy::api::Mode;
use rolewall_policy::cluster::{Identity, Snapshot, parse_nodes, parse_objects};
use rolewall_policy::diagnostic::Source;
use rolewall_policy::net::{Direction, ProtoPort};
use rolewall_policy::plan::{Compiler, Delivery};
use rolewall_policy::resolve::PolicySet;
use serde_json::{Value, json};

use crate::import::{Import, import};

pub type Labels = &'static [(&'static str, &'static str)];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Who {
    Node(usize),
    Pod(usize),
    Stranger,
}

/// Each node's labels. The n-th is `n`, at 10.0.0.n and fd00::n, from 1.
pub const NODES: [Labels; 3] = [
    &[("node-role.kubernetes.io/control-plane", ""), ("zone", "a")],
    &[("zone", "a"), ("app", "web")],
    &[("zone", "b")],
];

/// Each pod's namespace and labels. The n-th is at 10.244.n.9, from 1. A namespace's label `team` is its name.
pub const PODS: [(&str, Labels); 3] = [("red", &[("app", "web")]), ("red", &[]), ("blue", &[("app", "web")])];

pub const CIDRS: [&str; 7] = [
    "0.0.0.0/0",
    "10.0.0.0/8",
    "10.0.0.0/30",
    "10.9.0.0/16",
    "192.0.2.0/24",
    "192.0.2.128/25",
    "2001:db8::/32",
];

/// Protocols, each with a port or with an ICMP type and code.
const PORTS: [(u8, u16, u8); 14] = [
    (6, 22, 0),
    (6, 53, 0),
    (6, 80, 0),
    (6, 85, 0),
    (17, 53, 0),
    (17, 80, 0),
    (17, 4789, 0),
    (132, 80, 0),
    (112, 0, 0),
    (1, 8, 0),
    (1, 3, 1),
    (1, 3, 4),
    (1, 13, 0),
    (58, 128, 0),
];

#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub node: usize,
    pub is_ingress: bool,
    pub link: &'static str,
    pub peer: (Who, IpAddr),
    /// The node itself, or one of its pods.
    pub own: (Who, IpAddr),
    pub protocol: u8,
    /// The port, or ICMP's type.
    pub port: u16,
    pub code: u8,
}

pub fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

/// From one to `most` of what `make` gives.
pub fn some(rng: &mut Rng, most: usize, mut make: impl FnMut(&mut Rng) -> Value) -> Value {
    (0..rng.usize(1..=most)).map(|_| make(rng)).collect()
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn holds(cidr: &Value, address: IpAddr) -> bool {
    cidr.as_str().is_some_and(|cidr| cidr.parse::<IpNet>().unwrap().contains(&address))
}

pub fn as_map(labels: Labels) -> Value {
    labels.iter().map(|&(key, value)| (key, value)).collect()
}

pub fn node_addresses(node: usize) -> [String; 2] {
    [format!("10.0.0.{}", node + 1), format!("fd00::{}", node + 1)]
}

pub fn source(name: &str, text: impl ToString) -> Source {
    Source { name: name.into(), text: text.to_string() }
}

pub fn snapshot() -> Snapshot {
    let (mut nodes, mut objects) = (Vec::new(), Vec::new());
    for (index, (labels, (namespace, pod_labels))) in NODES.into_iter().zip(PODS).enumerate() {
        let (name, mut labels) = (format!("n{}", index + 1), as_map(labels));
        labels["kubernetes.io/hostname"] = json!(name);
        let addresses =
            node_addresses(index).map(|address| json!({"type": "InternalIP", "address": address}));
        nodes.push(json!({
            "apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels},
            "spec": {"podCIDRs": [format!("10.244.{}.0/24", index + 1)]}, "status": {"addresses": addresses},
        }));
        objects.push(json!({
            "apiVersion": "v1", "kind": "Pod", "spec": {"nodeName": name},
            "metadata": {"name": name, "namespace": namespace, "labels": as_map(pod_labels)},
            "status": {"phase": "Running", "podIPs": [{"ip": format!("10.244.{}.9", index + 1)}]},
        }));
    }
    for name in ["red", "blue"] {
        let metadata = json!({"name": name, "labels": {"team": name, "kubernetes.io/metadata.name": name}});
        objects.push(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}));
    }
    let list = |items| source("list", json!({"apiVersion": "v1", "kind": "List", "items": items}));
    Snapshot::of_nodes(parse_nodes(&list(nodes)).unwrap().0)
        .with_objects(parse_objects(&[list(objects)]).unwrap().0)
}

fn packet(rng: &mut Rng, node: usize, link: &'static str) -> Packet {
    let (protocol, port, code) = pick(rng, &PORTS);
    let is_ipv6 = protocol == 58 || protocol != 1 && rng.u8(..5) == 0;
    let of_node = |node| (Who::Node(node), node_addresses(node)[usize::from(is_ipv6)].parse().unwrap());
    let of_pod = |pod: usize| (Who::Pod(pod), IpAddr::from([10, 244, pod as u8 + 1, 9]));
    let other = (node + rng.usize(1..3)) % 3;
    let strangers: &[_] = if is_ipv6 {
        &["2001:db8::1", "2001:db9::1"]
    } else {
        &["10.9.0.1", "192.0.2.1", "192.0.2.200", "8.8.8.8"]
    };
    let peer = match rng.u8(..4) {
        0 => of_node(other),
        1 if !is_ipv6 => of_pod(other),
        _ => (Who::Stranger, pick(rng, strangers).parse().unwrap()),
    };
    let own = if !is_ipv6 && rng.u8(..5) == 0 { of_pod(node) } else { of_node(node) };
    Packet { node, is_ingress: rng.u8(..3) > 0, link, peer, own, protocol, port, code }
}

/// Imports the files that `make` gives for each seed, and asserts that random packets pass as `naive` says.
/// Where `may_close` holds, the import may also drop what the source lets through.
pub fn compare(
    rounds: u64,
    make: impl Fn(&mut Rng) -> Vec<Value>,
    naive: impl Fn(&[Value], &Packet) -> bool,
    may_close: impl Fn(&Packet) -> bool,
) {
    let (cluster, mut verdicts) = (snapshot(), [0, 0]);
    let first = std::env::var("LAB_SEED").map_or(0, |seed| seed.parse::<u64>().unwrap().wrapping_mul(rounds));
    for seed in (0..rounds).map(|round| first.wrapping_add(round)) {
        let rng = &mut Rng::with_seed(seed);
        let files = make(rng);
        let sources: Vec<_> =
            files.iter().enumerate().map(|(index, file)| source(&index.to_string(), file)).collect();
        let Import { policy, findings } = import(&sources, "imported");
        let policy = policy.unwrap_or_else(|| panic!("seed {seed}: {findings:#?}\n{}", json!(files)));
        let (policies, _) = PolicySet::parse(&[source("imported", &policy)]).unwrap();
        let compiler = Compiler::new(&policies, &cluster, Timestamp::UNIX_EPOCH);
        for (node, identity) in cluster.nodes().iter().map(Identity::from).enumerate() {
            let plan = compiler.compile_rules(&identity, &identity.local_addresses(), |_| true).unwrap();
            for link in ["eth0", pick(rng, &["eth1", "kubespan"])] {
                let plan = plan.on_link(Some(link));
                for packet in (0..40).map(|_| packet(rng, node, link)) {
                    let Packet { peer: (_, peer), own: (who, own), protocol, port, code, .. } = packet;
                    let (direction, ends) = if packet.is_ingress {
                        (Direction::Ingress, [peer, own])
                    } else {
                        (Direction::Egress, [own, peer])
                    };
                    let delivery = if who == Who::Node(node) { Delivery::Local } else { Delivery::Transit };
                    let key = match protocol {
                        1 | 58 => ProtoPort::icmp(protocol, port as u8, code),
                        _ => ProtoPort { protocol, port },
                    };
                    let outcomes = plan.evaluate(direction, delivery, ends.map(Some), key);
                    let (passes, expected) = (
                        !outcomes.iter().any(|(_, outcome)| outcome.stops(Mode::Audit)),
                        naive(&files, &packet),
                    );
                    let is_right = passes == expected || expected && may_close(&packet);
                    assert!(
                        is_right,
                        "seed {seed}: {packet:?} should pass: {expected}\n{}\n{policy}",
                        json!(files)
                    );
                    verdicts[usize::from(passes)] += 1;
                }
            }
        }
    }
    assert!(
        verdicts[0] * 10 > verdicts[1] && verdicts[1] * 10 > verdicts[0],
        "too few of one verdict: {verdicts:?}"
    );
}

/// The import says that it closes what a stranger sends to a pod.
pub fn is_from_stranger_to_pod(packet: &Packet) -> bool {
    packet.is_ingress && packet.peer.0 == Who::Stranger && matches!(packet.own.0, Who::Pod(_))
}
