//! Pods, and what masquerade makes of their packets.

use std::net::IpAddr;

use fastrand::Rng;
use ipnet::IpNet;

use super::random::LIMITS;
use super::{Node, Ports, Probe, Role, Rule, Selector, World, literal, within};
use crate::packets::{TCP, UDP};

#[derive(Clone, Debug)]
pub struct Pod {
    pub name: String,
    pub namespace: &'static str,
    /// The value of its label `app`.
    pub app: u8,
    pub node: usize,
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug)]
pub struct Workload {
    pub name: String,
    pub namespace: &'static str,
    pub app: Option<u8>,
    pub role: Option<String>,
}

const NAMESPACES: [&str; 2] = ["shop", "monitoring"];

impl World {
    /// The ports that the rules of [`Self::random_cluster`] are about.
    pub const CLUSTER_PORTS: [(u8, u16); 6] =
        [(TCP, 22), (TCP, 2379), (UDP, 8472), (TCP, 9100), (UDP, 9100), (UDP, 40000)];

    /// A cluster whose roles go by label, and whose rules name pods in every way. `nodes` and `pods` give the
    /// addresses, and the rest is random.
    pub fn random_cluster(rng: &mut Rng, nodes: &[Node], pods: &[(usize, Vec<IpAddr>)]) -> Self {
        let role = |pool: u8| Role {
            name: format!("role-{pool}"),
            selector: Some(Selector::Is(pool)),
            cidrs: Vec::new(),
        };
        let mut world = Self { nodes: nodes.into(), roles: vec![role(0), role(1)], ..Self::default() };
        world.nodes.iter_mut().for_each(|node| node.pool = Some(rng.u8(..2)));
        for (number, (node, addresses)) in pods.iter().cloned().enumerate() {
            let (namespace, app) = (NAMESPACES[rng.usize(..2)], rng.u8(..2));
            world.pods.push(Pod { name: format!("pod-{number}"), namespace, app, node, addresses });
        }
        for number in 0..2 {
            world.workloads.push(Workload {
                name: format!("workload-{number}"),
                namespace: NAMESPACES[rng.usize(..2)],
                app: rng.bool().then(|| rng.u8(..2)),
                role: (rng.u8(..3) == 0).then(|| role(rng.u8(..2)).name),
            });
        }
        let all_pods = nodes.iter().flat_map(|node| node.pod_cidrs.clone());
        world.networks.extend(rng.bool().then(|| ("pods".into(), all_pods.collect())));

        let names = ["any", "nodes", "pods", "pods", "role-0", "role-1", "workload-0", "workload-1"];
        let addresses =
            pods.iter().flat_map(|(_, own)| own).chain(nodes.iter().flat_map(|node| &node.addresses));
        let addresses: Vec<_> =
            addresses.map(IpAddr::clone).map(|address| IpNet::from(address).to_string()).collect();
        for number in 0..rng.usize(4..14) {
            let peer = |rng: &mut Rng| match rng.u8(..6) {
                0 => addresses[rng.usize(..addresses.len())].clone(),
                _ => names[rng.usize(..names.len())].into(),
            };
            let port = |rng: &mut Rng| match rng.choice(Self::CLUSTER_PORTS).unwrap() {
                (protocol, _) if rng.u8(..12) == 0 => Ports::Protocol(protocol),
                (protocol, port) => Ports::Range(protocol, port, port),
            };
            world.rules.push(Rule {
                policy: ["a", "b"][rng.usize(..2)],
                name: format!("rule-{number}"),
                roles: (rng.u8(..3) == 0).then(|| vec![role(rng.u8(..2)).name]),
                from: (0..rng.usize(1..3)).map(|_| peer(rng)).collect(),
                ports: (0..rng.usize(1..3)).map(|_| port(rng)).collect(),
                except: (0..[0, 0, 0, 1, 1, 2][rng.usize(..6)]).map(|_| peer(rng)).collect(),
                interfaces: (rng.u8(..5) == 0).then(|| vec![rng.choice(["eth0", "pod*", "eth1"]).unwrap()]),
                limit: rng.choice(LIMITS).filter(|_| rng.u8(..5) == 0),
                denies: rng.u8(..5) == 0,
                priority: rng.bool().then(|| rng.u16(998..1003)),
                ..Rule::default()
            });
        }
        world
    }

    /// The same world, as the Node at a position filters it.
    pub fn at_node(&self, node: usize) -> Self {
        let mut world = self.clone();
        world.nodes.swap(0, node);
        let swapped = |old| {
            if old == node {
                0
            } else if old == 0 {
                node
            } else {
                old
            }
        };
        world.pods.iter_mut().for_each(|pod| pod.node = swapped(pod.node));
        world
    }

    pub fn after_masquerade(&self) -> Self {
        Self { is_after_masquerade: true, ..self.clone() }
    }

    /// The rules as another node applies them to its pods. There, a deny of a workload is for every link.
    pub fn at_the_sender(&self) -> Self {
        let is_workload = |peer: &String| self.workloads.iter().any(|workload| workload.name == *peer);
        let mut world = self.clone();
        for rule in world.rules.iter_mut().filter(|rule| rule.denies && rule.from.iter().any(is_workload)) {
            rule.interfaces = None;
        }
        world
    }

    pub(super) fn includes(&self, workload: &Workload, pod: &Pod) -> bool {
        workload.namespace == pod.namespace
            && workload.app.is_none_or(|app| app == pod.app)
            && self.may_run(workload, &self.nodes[pod.node])
    }

    fn may_run(&self, workload: &Workload, node: &Node) -> bool {
        let has = |name: &String| self.roles.iter().any(|role| role.name == *name && role.selects(node));
        workload.role.as_ref().is_none_or(has)
    }

    /// Whether `rule` lets a packet in because its source is a Node that may have one of the rule's pods.
    pub(super) fn admits_masqueraded(&self, rule: &Rule, probe: &Probe) -> bool {
        let overlaps = |one: &IpNet, other: &IpNet| one.contains(other) || other.contains(one);
        let network = |name: &str| {
            self.networks.iter().find(|(known, _)| known == name).map(|(_, cidrs)| cidrs.clone())
        };
        let may_have_pods_of = |node: usize, peer: &str| {
            if let Some(workload) = self.workloads.iter().find(|workload| workload.name == peer) {
                return self.may_run(workload, &self.nodes[node]);
            }
            let cidrs = network(peer).or(literal(peer)).unwrap_or_default();
            let pods = network("pods").unwrap_or_else(|| self.pod_cidrs(node));
            peer == "pods" || pods.iter().any(|own| cidrs.iter().any(|cidr| overlaps(own, cidr)))
        };
        let mut senders =
            (0..self.nodes.len()).filter(|&node| self.nodes[node].addresses.contains(&probe.from));
        self.is_after_masquerade
            && !(rule.denies || probe.is_egress || rule.except.contains(&"pods".into()))
            && self.nodes[0].addresses.contains(&probe.to)
            // An address that a deny rule would leave out is disputed, and other nodes do not take it for this one's.
            && self.holds("nodes", probe.to, true)
            && senders.any(|node| rule.from.iter().any(|peer| may_have_pods_of(node, peer)))
    }

    /// Whether `address` is a Node's, or lies in a role's `cidrs`.
    pub fn may_be_a_node(&self, address: IpAddr) -> bool {
        self.nodes.iter().any(|node| node.addresses.contains(&address))
            || self.roles.iter().chain(&self.redefined).any(|role| within(&role.cidrs, address))
    }
}
