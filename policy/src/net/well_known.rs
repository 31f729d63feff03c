//! The ports that Kubernetes and the usual CNIs use, and who has business with each.

use super::port::ProtoPort;
use super::protocol::{IPIP, TCP, UDP};
use super::range::{Range, RangeSet};

pub const SSH_PORT: u16 = 22;
pub const HTTP_PORT: u16 = 80;
pub const HTTPS_PORT: u16 = 443;
pub const ETCD_CLIENT_PORT: u16 = 2379;
pub const ETCD_PEER_PORT: u16 = 2380;
pub const API_PORT: u16 = 6443;
/// By default, Linux gives clients the ports from this one up.
pub const FIRST_EPHEMERAL_PORT: u16 = 32768;
pub const KUBELET_PORT: u16 = 10250;

pub struct WellKnownPort {
    /// What a message calls the component that listens there.
    pub name: &'static str,
    pub proto_port: ProtoPort,
    /// Whether the cluster needs the port between its nodes, so that a drop of a node's packet
    /// is worth an alert.
    pub is_between_nodes: bool,
    /// Who alone should reach the port, if it is dangerous to open it to anyone else.
    pub only_for: Option<Audience>,
}

#[derive(Clone, Copy)]
pub enum Audience {
    ControlPlane,
    Nodes,
    NodesAndPods,
}

const fn between_nodes(
    name: &'static str,
    protocol: u8,
    port: u16,
    only_for: Option<Audience>,
) -> WellKnownPort {
    WellKnownPort { name, proto_port: ProtoPort { protocol, port }, is_between_nodes: true, only_for }
}

const fn optional(name: &'static str, protocol: u8, port: u16, only_for: Option<Audience>) -> WellKnownPort {
    WellKnownPort { is_between_nodes: false, ..between_nodes(name, protocol, port, only_for) }
}

/// The ports of one name stand together.
static WELL_KNOWN_PORTS: [WellKnownPort; 14] = [
    between_nodes("etcd", TCP, ETCD_CLIENT_PORT, Some(Audience::ControlPlane)),
    between_nodes("etcd", TCP, ETCD_PEER_PORT, Some(Audience::ControlPlane)),
    between_nodes("the API server", TCP, API_PORT, None),
    between_nodes("the kubelet", TCP, KUBELET_PORT, Some(Audience::NodesAndPods)),
    optional("the kubelet", TCP, 10255, Some(Audience::Nodes)),
    between_nodes("VXLAN", UDP, 4789, Some(Audience::Nodes)),
    between_nodes("VXLAN", UDP, 8472, Some(Audience::Nodes)),
    between_nodes("Geneve", UDP, 6081, None),
    between_nodes("WireGuard", UDP, 51820, None),
    between_nodes("WireGuard", UDP, 51871, None),
    between_nodes("BGP", TCP, 179, None),
    between_nodes("Cilium's health checks", TCP, 4240, None),
    between_nodes("Typha", TCP, 5473, None),
    optional("the journal gateway", TCP, 19531, Some(Audience::Nodes)),
];

/// The ports that a stranger must never reach.
pub fn sensitive_ports() -> impl Iterator<Item = &'static WellKnownPort> {
    WELL_KNOWN_PORTS.iter().filter(|known| known.only_for.is_some())
}

/// The ports that the cluster needs between its nodes, and IPIP, which has none.
pub fn cluster_ports() -> RangeSet<ProtoPort> {
    let between_nodes = WELL_KNOWN_PORTS.iter().filter(|known| known.is_between_nodes);
    between_nodes.map(|known| Range::one(known.proto_port)).chain([ProtoPort::all_of(IPIP)]).collect()
}

/// The ports of a node that no Service and no pod can open: SSH, etcd, the API, the kubelet and the overlays.
pub fn protected_ports() -> RangeSet<ProtoPort> {
    let is_protected = |known: &&WellKnownPort| {
        ["etcd", "the API server", "the kubelet", "VXLAN", "Geneve", "WireGuard"].contains(&known.name)
    };
    let known = WELL_KNOWN_PORTS.iter().filter(is_protected).map(|known| known.proto_port);
    RangeSet::of_keys(known.chain([ProtoPort::tcp(SSH_PORT)]))
}

/// The ports and protocols in which a CNI may carry its pods' packets between nodes.
pub fn overlay_ports() -> impl Iterator<Item = ProtoPort> {
    let tunnels =
        WELL_KNOWN_PORTS.iter().filter(|known| ["VXLAN", "Geneve", "WireGuard"].contains(&known.name));
    tunnels.map(|known| known.proto_port).chain([ProtoPort::all_of(IPIP).first])
}

/// What usually listens on a port, if that is well known.
pub fn usual_listener(port: ProtoPort) -> Option<&'static str> {
    let ssh = (port == ProtoPort::tcp(SSH_PORT)).then_some("SSH");
    WELL_KNOWN_PORTS.iter().find(|known| known.proto_port == port).map(|known| known.name).or(ssh)
}
