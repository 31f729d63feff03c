//! How far a Node is believed. Its kubelet writes its addresses, and may register it with any podCIDRs.

use std::net::IpAddr;

use ipnet::IpNet;

use super::node::Node;
use super::node_index::Roster;
use crate::net::{Span, Spans};
use crate::resolve::Definitions;

/// No node needs a wider podCIDR than these.
const SHORTEST_IPV4_PREFIX: u8 = 16;
const SHORTEST_IPV6_PREFIX: u8 = 48;

/// The podCIDRs that count, each with its Node's position.
pub fn pod_cidrs(roster: &Roster<'_>) -> impl Iterator<Item = (IpNet, usize)> {
    claimed_pod_cidrs(roster).filter(|&(cidr, owner)| objection(roster, cidr, owner).is_none())
}

/// Whether a podCIDR that counts holds `address`.
pub fn is_in_a_pod_cidr(address: IpAddr, nodes: &[Node]) -> bool {
    let roster = Roster::new([], nodes);
    let mut holding = claimed_pod_cidrs(&roster).filter(|(cidr, _)| cidr.contains(&address));
    holding.any(|(cidr, owner)| objection(&roster, cidr, owner).is_none())
}

/// A warning for each podCIDR that does not count.
pub fn ignored_pod_cidrs(roster: &Roster<'_>) -> impl Iterator<Item = String> {
    claimed_pod_cidrs(roster).filter_map(|(cidr, owner)| {
        let why = match objection(roster, cidr, owner)? {
            Objection::ShorterThan(shortest) => format!("it is shorter than /{shortest}"),
            Objection::Covers(address, other) => {
                format!("it covers the address {address} of Node {:?}", roster.nodes[other].name)
            }
        };
        Some(format!(
            "the podCIDR {cidr} of Node {:?} is ignored, because {why}; mend or delete the Node at fault, or \
             define spec.networks.pods",
            roster.nodes[owner].name
        ))
    })
}

fn claimed_pod_cidrs(roster: &Roster<'_>) -> impl Iterator<Item = (IpNet, usize)> {
    let nodes = roster.nodes.iter().enumerate();
    nodes.flat_map(|(owner, node)| node.pod_cidrs.iter().map(move |&cidr| (cidr, owner)))
}

enum Objection {
    ShorterThan(u8),
    /// Another Node's address, and that Node's position.
    Covers(IpAddr, usize),
}

fn objection(roster: &Roster<'_>, cidr: IpNet, owner: usize) -> Option<Objection> {
    let shortest = if cidr.addr().is_ipv4() { SHORTEST_IPV4_PREFIX } else { SHORTEST_IPV6_PREFIX };
    if cidr.prefix_len() < shortest {
        return Some(Objection::ShorterThan(shortest));
    }
    let &(address, other) = roster.claims_within(cidr.into()).iter().find(|&&(_, other)| other != owner)?;
    Some(Objection::Covers(address, other))
}

/// What Nodes claim and someone else holds. A deny rule does not take a Node's word for these addresses.
///
/// Two kinds of list are where Nodes belong, and so dispute nothing: the `cidrs` of a role that selects the
/// Node, and a network that holds other Nodes too. Otherwise a network for the whole LAN would switch
/// off every deny rule that names a role.
#[derive(Default)]
pub struct Disputes {
    /// What the name `nodes` leaves out.
    pub for_nodes: Spans<IpAddr>,
    /// What a role leaves out: the same, and each address that two Nodes claim.
    pub for_roles: Spans<IpAddr>,
    /// What the name `pods` leaves out.
    pub for_pods: Spans<IpAddr>,
}

impl Disputes {
    pub fn new(definitions: &Definitions, roster: &Roster<'_>) -> Self {
        let mut addresses = Vec::new();
        for role in definitions.roles.iter().filter(|role| !role.cidrs.is_empty()) {
            let selected = roster.selected_by(role);
            let claims = role.cidrs.iter().flat_map(|span| roster.claims_within(span));
            let by_others = claims.filter(|&&(_, owner)| !selected[owner]);
            addresses.extend(by_others.map(|&(address, _)| Span::one(address)));
        }

        let mut pod_cidrs: Vec<_> = pod_cidrs(roster).map(|(cidr, owner)| (cidr.network(), owner)).collect();
        pod_cidrs.sort_unstable();
        let pod_cidrs_within = |span: Span<IpAddr>| {
            let start = pod_cidrs.partition_point(|&(first, _)| first < span.first);
            pod_cidrs[start..].iter().take_while(move |&&(first, _)| first <= span.last)
        };
        let mut networks_of_others = Vec::new();
        let named = definitions.networks.iter().chain(&definitions.pods).filter(|n| n.name.is_some());
        for spans in named.map(|network| &network.addresses) {
            let claims =
                spans.iter().flat_map(|span| roster.claims_within(span).iter().chain(pod_cidrs_within(span)));
            let mut owners = claims.map(|&(_, owner)| owner);
            let first = owners.next();
            if owners.all(|owner| Some(owner) == first) {
                networks_of_others.extend(spans.iter());
            }
        }
        let in_networks = networks_of_others.iter().flat_map(|&span| roster.claims_within(span));
        addresses.extend(in_networks.map(|&(address, _)| Span::one(address)));

        let claimed_twice = roster.claims().windows(2).filter(|pair| pair[0].0 == pair[1].0);
        let for_nodes: Spans<_> = addresses.into_iter().collect();
        let role_cidrs = definitions.roles.iter().flat_map(|role| role.cidrs.iter());
        Self {
            for_roles: for_nodes.iter().chain(claimed_twice.map(|pair| Span::one(pair[0].0))).collect(),
            for_pods: role_cidrs.chain(networks_of_others).collect(),
            for_nodes,
        }
    }
}
