//! This machine's links, and where a plan goes among them.

use std::collections::BTreeSet;

use anyhow::Result;
use rolewall_policy::cluster::Node;

use super::identity::own_addresses;
use super::links;
use super::timeouts::timeouts;
use super::uplinks::{Hints, UplinkSelector};
use crate::model::{Choice, Compiled, Desired, Links, Routes, Turn};

pub struct Network {
    pub links: Links,
    pub routes: Routes,
    /// The indexes of the links that were last chosen as uplinks.
    chosen: Vec<u32>,
    selector: UplinkSelector,
}

impl Network {
    pub fn new(selector: UplinkSelector) -> Result<Self> {
        Ok(Self { links: links::links()?, routes: links::routes()?, chosen: Vec::new(), selector })
    }

    pub fn read_again(&mut self, with_routes: bool) -> Result<()> {
        if with_routes {
            self.routes = links::routes()?;
        }
        self.links = links::links()?;
        Ok(())
    }

    /// The uplinks' indexes. Until there is a policy to choose them for, they are the links of the default routes.
    pub fn uplinks(&self) -> Vec<u32> {
        self.chosen
            .iter()
            .chain(self.routes.default_links.iter().filter(|_| self.chosen.is_empty()))
            .copied()
            .collect()
    }

    /// Builds the desired state for the links as they are. `node` is this machine's Node.
    pub fn desired(&mut self, compiled: &Compiled, node: Option<&Node>) -> Desired {
        let hints = Hints {
            default_routes: &self.routes.default_links,
            is_node_address: &|address| node.is_some_and(|node| node.addresses.contains(&address)),
            is_in_a_role: &|address| compiled.policies.set.is_in_a_role(address),
        };
        let uplinks = self.selector.choose(&self.links, &hints);
        self.chosen = uplinks.filtered.iter().map(|link| link.index).collect();
        Desired {
            plan: compiled.plan.clone(),
            without_members: compiled.without_members.clone(),
            enforcing: compiled.policies.set.enforcing_names().into(),
            own_addresses: own_addresses(&self.links, &uplinks),
            uplinks,
            timeouts: timeouts(),
            overlay_ports: tunnel_ports(&self.links),
            labelled_backend: node.and_then(|node| Choice::of_label(node).ok().flatten()),
            turn: Turn::AtOnce,
            is_monitored: false,
            fingerprint: compiled.fingerprint.clone(),
        }
    }
}

/// The UDP ports of the VXLAN and Geneve links that are up.
pub fn tunnel_ports(links: &Links) -> BTreeSet<u16> {
    links.values().filter(|link| link.is_up).filter_map(|link| link.overlay_port).collect()
}
