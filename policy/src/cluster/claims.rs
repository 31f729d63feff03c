//! Which of a Node's claims are believed. Its kubelet writes its addresses, and may register any podCIDRs.

use std::net::IpAddr;

use ipnet::IpNet;

use super::role_index::RoleNodes;
use super::snapshot::Snapshot;
use crate::net::{Range, RangeSet};
use crate::resolve::Definitions;

/// No node needs a wider podCIDR than these.
const SHORTEST_IPV4_PREFIX: u8 = 16;
const SHORTEST_IPV6_PREFIX: u8 = 48;

/// The podCIDRs that count, each with its Node's position.
pub fn pod_cidrs(cluster: &Snapshot) -> impl Iterator<Item = (IpNet, usize)> {
    claimed_pod_cidrs(cluster).filter(|&(cidr, owner)| objection(cluster, cidr, owner).is_none())
}

/// Whether a podCIDR that counts holds `address`.
pub fn is_in_a_pod_cidr(address: IpAddr, cluster: &Snapshot) -> bool {
    let mut holding = claimed_pod_cidrs(cluster).filter(|(cidr, _)| cidr.contains(&address));
    holding.any(|(cidr, owner)| objection(cluster, cidr, owner).is_none())
}

/// A warning for each podCIDR that does not count.
pub fn ignored_pod_cidrs(cluster: &Snapshot) -> impl Iterator<Item = String> {
    claimed_pod_cidrs(cluster).filter_map(|(cidr, owner)| {
        let why = match objection(cluster, cidr, owner)? {
            Objection::ShorterThan(shortest) => format!("it is shorter than /{shortest}"),
            Objection::Covers(address, other) => {
                format!("it covers the address {address} of Node {:?}", cluster.nodes()[other].name)
            }
        };
        Some(format!(
            "the podCIDR {cidr} of Node {:?} is ignored, because {why}; mend or delete the Node at fault, or \
             define spec.networks.pods",
            cluster.nodes()[owner].name
        ))
    })
}

fn claimed_pod_cidrs(cluster: &Snapshot) -> impl Iterator<Item = (IpNet, usize)> {
    let nodes = cluster.nodes().iter().enumerate();
    nodes.flat_map(|(owner, node)| node.pod_cidrs.iter().map(move |&cidr| (cidr, owner)))
}

enum Objection {
    ShorterThan(u8),
    /// Another Node's address, and that Node's position.
    Covers(IpAddr, usize),
}

fn objection(cluster: &Snapshot, cidr: IpNet, owner: usize) -> Option<Objection> {
    let shortest = if cidr.addr().is_ipv4() { SHORTEST_IPV4_PREFIX } else { SHORTEST_IPV6_PREFIX };
    if cidr.prefix_len() < shortest {
        return Some(Objection::ShorterThan(shortest));
    }
    let &(address, other) = cluster.claims_within(cidr.into()).iter().find(|&&(_, other)| other != owner)?;
    Some(Objection::Covers(address, other))
}

/// The addresses that Nodes claim and someone else holds. A deny rule does not take a Node's word for them.
///
/// Two kinds of list are where Nodes belong, and so dispute nothing: the `cidrs` of a role that selects the
/// Node, and a network that holds other Nodes too. Otherwise a network for the whole LAN would switch
/// off every deny rule that names a role. Nor does a confined policy's network count, as its team could
/// switch off the other policies' denies with it.
#[derive(Default)]
pub struct Disputes {
    /// What the name `nodes` leaves out.
    pub for_nodes: RangeSet<IpAddr>,
    /// What a role leaves out: `for_nodes`, and each address that two Nodes claim.
    pub for_roles: RangeSet<IpAddr>,
    /// What the name `pods` leaves out.
    pub for_pods: RangeSet<IpAddr>,
}

impl Disputes {
    pub fn new(definitions: &Definitions, cluster: &Snapshot, roles: &[RoleNodes]) -> Self {
        let mut addresses = Vec::new();
        for (role, RoleNodes { selected, .. }) in definitions.roles.iter().zip(roles) {
            let claims = role.cidrs.iter().flat_map(|range| cluster.claims_within(range));
            let by_others = claims.filter(|&&(_, owner)| !selected[owner]);
            addresses.extend(by_others.map(|&(address, _)| Range::one(address)));
        }

        let mut pod_cidrs: Vec<_> = pod_cidrs(cluster).map(|(cidr, owner)| (cidr.network(), owner)).collect();
        pod_cidrs.sort_unstable();
        let pod_cidrs_within = |range: Range<IpAddr>| {
            let start = pod_cidrs.partition_point(|&(first, _)| first < range.first);
            pod_cidrs[start..].iter().take_while(move |&&(first, _)| first <= range.last)
        };
        let mut networks_of_others = Vec::new();
        let named = definitions
            .networks
            .iter()
            .chain(&definitions.pods)
            .filter(|network| network.name.is_some() && !network.is_confined);
        for ranges in named.map(|network| &network.addresses) {
            let claims = ranges
                .iter()
                .flat_map(|range| cluster.claims_within(range).iter().chain(pod_cidrs_within(range)));
            let mut owners = claims.map(|&(_, owner)| owner);
            let first = owners.next();
            if owners.all(|owner| Some(owner) == first) {
                networks_of_others.extend(ranges.iter());
            }
        }
        let in_networks = networks_of_others.iter().flat_map(|&range| cluster.claims_within(range));
        addresses.extend(in_networks.map(|&(address, _)| Range::one(address)));

        let claimed_twice = cluster.claims().windows(2).filter(|pair| pair[0].0 == pair[1].0);
        let for_nodes: RangeSet<_> = addresses.into_iter().collect();
        let role_cidrs = definitions.roles.iter().flat_map(|role| role.cidrs.iter());
        Self {
            for_roles: for_nodes.iter().chain(claimed_twice.map(|pair| Range::one(pair[0].0))).collect(),
            for_pods: role_cidrs.chain(networks_of_others).collect(),
            for_nodes,
        }
    }
}
