//! Which Node this machine is, and which addresses are its own.

use std::net::IpAddr;

use rolewall_policy::{Identity, Node};

use crate::sources::links::{Link, Links};
use crate::uplinks::Uplinks;

/// kube-proxy in IPVS mode puts every Service's addresses here, and anyone may make a Service.
const SERVICE_ADDRESSES: &str = "kube-ipvs0";

#[derive(Clone, Debug, clap::Args)]
pub struct Claims {
    /// This machine's Node [default: the one with its host name, or else with one of its addresses]
    #[arg(long, value_name = "NAME", env = "ROLEWALL_NODE_NAME")]
    node_name: Option<String>,
    /// A role that this machine has, beside those it qualifies for; may be repeated
    #[arg(long = "role", value_name = "ROLE", env = "ROLEWALL_ROLE", value_delimiter = ',')]
    roles: Vec<String>,
}

impl Claims {
    /// What to call this machine.
    pub fn name(&self) -> String {
        let host_name = || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().to_lowercase();
        self.node_name.clone().unwrap_or_else(host_name)
    }

    /// Whether a Node that this machine once had can still be its own.
    pub fn may_be(&self, node: &Node) -> bool {
        self.node_name.as_ref().is_none_or(|name| *name == node.name)
    }

    pub fn node<'a>(&self, nodes: &'a [Node], links: &Links) -> Option<&'a Node> {
        let name = self.name();
        nodes.iter().find(|node| node.name == name).or_else(|| {
            if self.node_name.is_some() {
                return None;
            }
            let own = machine_addresses(links);
            let mut claimants = nodes.iter().filter(|node| node.addresses.iter().any(|a| own.contains(a)));
            claimants.next().filter(|_| claimants.next().is_none())
        })
    }

    pub fn identity(&self, node: Option<&Node>, nodes: &[Node], links: &Links) -> Identity {
        let mut identity = node.map(Identity::from).unwrap_or_default();
        // Claiming another Node's address must not bring its roles.
        identity
            .addresses
            .retain(|claim| nodes.iter().filter(|node| node.addresses.contains(claim)).count() <= 1);
        identity.addresses.extend(machine_addresses(links));
        identity.shared_addresses = links.values().flat_map(|link| &link.shared_addresses).copied().collect();
        identity.roles.clone_from(&self.roles);
        identity
    }
}

pub fn machine_addresses(links: &Links) -> Vec<IpAddr> {
    links.values().filter(|link| link.name != SERVICE_ADDRESSES).flat_map(Link::routable_addresses).collect()
}

/// Every address at which a packet on an uplink reaches the node. The link-local addresses of other
/// links are left out, so that a pod's coming and going changes nothing.
pub fn own_addresses(links: &Links, uplinks: &Uplinks) -> Vec<IpAddr> {
    let on_uplinks = uplinks.judged.iter().flat_map(|link| link.addresses.iter().copied());
    let mut addresses: Vec<_> = links.values().flat_map(Link::routable_addresses).chain(on_uplinks).collect();
    addresses.sort();
    addresses.dedup();
    addresses
}
