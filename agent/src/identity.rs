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
    pub node_name: Option<String>,
    /// A role that this machine has, beside those it qualifies for; may be repeated
    #[arg(long = "role", value_name = "ROLE", env = "ROLEWALL_ROLE", value_delimiter = ',')]
    roles: Vec<String>,
}

impl Claims {
    pub fn node<'a>(&self, nodes: &'a [Node], links: &Links) -> Option<&'a Node> {
        if let Some(name) = &self.node_name {
            return nodes.iter().find(|node| node.name == *name);
        }
        let host_name = nix::unistd::gethostname().unwrap_or_default();
        nodes.iter().find(|node| host_name.eq_ignore_ascii_case(&node.name)).or_else(|| {
            let own = machine_addresses(links);
            let mut claimants = nodes.iter().filter(|node| node.addresses.iter().any(|a| own.contains(a)));
            claimants.next().filter(|_| claimants.next().is_none())
        })
    }

    pub fn identity(&self, node: Option<&Node>, links: &Links) -> Identity {
        let mut identity = node.map(Identity::from).unwrap_or_default();
        identity.addresses.extend(machine_addresses(links));
        identity.roles.clone_from(&self.roles);
        identity
    }
}

fn machine_addresses(links: &Links) -> Vec<IpAddr> {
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
