//! This machine's links, and where a plan goes among them.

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
    selector: UplinkSelector,
}

impl Network {
    pub fn new(selector: UplinkSelector) -> Result<Self> {
        Ok(Self { links: links::links()?, routes: links::routes()?, selector })
    }

    pub fn read_again(&mut self, with_routes: bool) -> Result<()> {
        if with_routes {
            self.routes = links::routes()?;
        }
        self.links = links::links()?;
        Ok(())
    }

    /// Builds the desired state for the links as they are. `node` is this machine's Node.
    pub fn desired(&mut self, compiled: &Compiled, node: Option<&Node>) -> Desired {
        let hints = Hints {
            default_routes: &self.routes.default_links,
            is_node_address: &|address| node.is_some_and(|node| node.addresses.contains(&address)),
            is_in_a_role: &|address| compiled.policies.set.is_in_a_role(address),
        };
        let uplinks = self.selector.choose(&self.links, &hints);
        Desired {
            plan: compiled.plan.clone(),
            enforcing: compiled.policies.set.enforcing_names().into(),
            own_addresses: own_addresses(&self.links, &uplinks),
            uplinks,
            timeouts: timeouts(),
            overlay_ports: self
                .links
                .values()
                .filter(|link| link.is_up)
                .filter_map(|link| link.overlay_port)
                .collect(),
            labelled_backend: node.and_then(|node| Choice::of_label(node).ok().flatten()),
            turn: Turn::AtOnce,
            is_monitored: false,
            fingerprint: compiled.fingerprint.clone(),
        }
    }
}
