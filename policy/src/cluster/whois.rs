//! What the policies and the Nodes call an address.

use std::fmt;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::claims;
use super::snapshot::Snapshot;
use crate::diagnostic::printable;
use crate::resolve::PolicySet;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Whois {
    /// The Node that claims the address.
    pub node: Option<String>,
    /// The roles that hold the address, as peers.
    pub roles: Vec<String>,
    /// The networks that hold the address, `pods` among them.
    pub networks: Vec<String>,
}

impl PolicySet {
    /// Where an Audit policy defines a name again, its definition counts.
    pub fn whois(&self, address: IpAddr, cluster: &Snapshot) -> Whois {
        let claimants: Vec<_> = cluster.claimants(address).collect();
        let mut whois = Whois { node: claimants.first().map(|node| node.name.clone()), ..Whois::default() };
        let Some(definitions) = self.views.last().map(|view| &view.definitions) else { return whois };

        let roles = definitions.roles.iter().filter(|role| {
            role.cidrs.contains(address) || claimants.iter().any(|node| role.selects(&node.labels))
        });
        whois.roles = roles.map(|role| role.name.clone()).collect();
        let networks = definitions.pods.iter().chain(&definitions.networks);
        let networks = networks.filter(|network| network.addresses.contains(address));
        whois.networks = networks.filter_map(|network| network.name.clone()).collect();
        if definitions.pods.is_none() && claims::is_in_a_pod_cidr(address, cluster) {
            whois.networks.insert(0, "pods".into());
        }
        whois
    }
}

/// The text reads like `worker-a: worker, lan`. It is empty for an address that has no name.
impl fmt::Display for Whois {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = printable(&[&self.roles[..], &self.networks].concat().join(", "));
        match &self.node {
            Some(node) if names.is_empty() => write!(f, "{}", printable(node)),
            Some(node) => write!(f, "{}: {names}", printable(node)),
            None => f.write_str(&names),
        }
    }
}
