//! Roles that a new machine cannot join: it needs the role to get a Node, and a Node to get the role.

use std::collections::BTreeMap;

use fixedbitset::FixedBitSet;
use jiff::Timestamp;
use rolewall_policy::cluster::{Membership, Node};
use rolewall_policy::diagnostic::Diagnostic;
use rolewall_policy::net::{
    API_PORT, ETCD_CLIENT_PORT, ETCD_PEER_PORT, HTTPS_PORT, ProtoPort, RangeSet, TCP, covers_all_ports,
};
use rolewall_policy::resolve::{Peer, Role, Rule, View};

use super::cover::{CoverSearch, Shape};
use super::symbol::{PeerSets, families};

/// The ports of the API server and of etcd.
const JOINING_PORTS: [u16; 4] = [API_PORT, HTTPS_PORT, ETCD_CLIENT_PORT, ETCD_PEER_PORT];
/// A rule for all of TCP is taken to be meant for the joining ports only if it admits this role.
const CONTROLLER: &str = "controller";

/// A rule that admits only some sources to a port that a joining machine needs.
type Gate<'a> = (&'a Rule, ProtoPort);

pub fn without_cidrs(
    membership: &Membership<'_>,
    are_nodes_known: bool,
    now: Timestamp,
) -> impl Iterator<Item = Diagnostic> {
    let (view, nodes) = (membership.view, membership.cluster.nodes());
    let roles = &view.definitions.roles;
    let lacks_cidrs = |role: &Role| role.selector.is_some() && role.cidrs.is_empty();
    let gates = if roles.iter().any(lacks_cidrs) { gates(view, now) } else { BTreeMap::new() };
    let all_cidrs: RangeSet<_> = roles.iter().flat_map(|role| role.cidrs.iter()).collect();
    // A Node outside all `cidrs` was not in the group `nodes` before it registered.
    let is_outside = |node: &Node| !node.addresses.iter().any(|&address| all_cidrs.contains(address));
    let outsiders: FixedBitSet = (0..nodes.len()).filter(|&at| is_outside(&nodes[at])).collect();

    roles.iter().enumerate().filter(move |(_, role)| lacks_cidrs(role)).filter_map(move |(index, role)| {
        let gate = |key| {
            let wide = gates.get(&(key, true)).filter(|_| role.name == CONTROLLER);
            gates.get(&(key, false)).or(wide)
        };
        let has_outsiders = || !are_nodes_known || !outsiders.is_disjoint(&membership.roles[index].selected);
        let (rule, port) = gate(Some(index)).or_else(|| gate(None).filter(|_| has_outsiders()))?;
        Some(role.place.warning(format!(
            "role {:?} has no cidrs, so rule {:?} keeps a joining machine from {port} until it has a Node; \
             add the addresses of its machines as cidrs",
            role.name, rule.name
        )))
    })
}

/// The first gate for each role that is admitted (`None` for `nodes`), keyed also by whether
/// the gate's rule is for all of TCP.
fn gates(view: &View, now: Timestamp) -> BTreeMap<(Option<usize>, bool), Gate<'_>> {
    let ports = JOINING_PORTS.map(|port| ProtoPort { protocol: TCP, port });
    let admits = |rule: &&Rule| {
        rule.may_open_a_socket()
            && !rule.has_expired(now)
            && ports.iter().any(|&port| rule.ports.contains(port))
    };
    let mut peers = PeerSets::new(view);
    // A joining machine is taken to come by the links that a rule names, and to be none of its exceptions.
    let mut shape = |rule| Shape::of(rule, &mut peers).without_except().on_every_link();
    let shapes = view.rules.iter().filter(admits).map(|rule| (rule, shape(rule)));
    let (closed, open): (Vec<_>, Vec<_>) = shapes.partition(|(_, shape)| shape.open_families().is_empty());
    let mut to_any = CoverSearch::new();
    open.into_iter().for_each(|(_, shape)| to_any.add(shape));

    let mut gates = BTreeMap::new();
    for (rule, shape) in closed.into_iter().filter(|(rule, _)| rule.mode == view.mode) {
        let mut is_open = |port| {
            families().iter().any(|&family| to_any.find(&shape.with(port, &[family]), |_| true).is_some())
        };
        let Some(port) = ports.into_iter().find(|&port| rule.ports.contains(port) && !is_open(port)) else {
            continue;
        };
        let is_wide = covers_all_ports(&rule.ports, TCP);
        for peer in rule.from.iter().filter(|peer| !rule.except.contains(peer)) {
            let key = match *peer {
                Peer::Role(role) => Some(role),
                Peer::Nodes => None,
                _ => continue,
            };
            gates.entry((key, is_wide)).or_insert((rule, port));
        }
    }
    gates
}
