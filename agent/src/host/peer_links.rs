//! Finding the link that a peer's packets use, by the route to it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use rolewall_analysis::lockout::OwnLink;
use rolewall_policy::net::LinkName;

use super::links::{Route, route_to};
use super::netlink::Netlink;
use crate::model::{Framing, Link, Links};

/// Asks the kernel about each address only once.
pub struct PeerLinks<'a> {
    netlink: Netlink,
    links: &'a Links,
    known: RefCell<HashMap<IpAddr, Option<Route>>>,
}

impl<'a> PeerLinks<'a> {
    pub fn new(links: &'a Links) -> Result<Self> {
        Ok(Self { netlink: Netlink::open(libc::NETLINK_ROUTE)?, links, known: RefCell::default() })
    }

    pub fn route_to(&self, peer: IpAddr) -> Option<Route> {
        *self.known.borrow_mut().entry(peer).or_insert_with(|| route_to(&self.netlink, peer))
    }

    pub fn link_to(&self, peer: IpAddr) -> Option<LinkName> {
        let Route::Link(index) = self.route_to(peer)? else { return None };
        LinkName::from(&self.links.get(&index)?.name).ok()
    }

    /// The links on which another machine's packets can arrive.
    pub fn own(&self) -> Vec<OwnLink> {
        let own = |link: &Link| {
            let routable = link.addresses.iter().filter(|address| address.is_routable());
            let subnets: Vec<_> = routable
                .map(|address| address.prefix)
                .filter(|subnet| !self.is_for_pods(link, subnet))
                .collect();
            let may_lead_to_pods = subnets.is_empty()
                && link.master.is_none()
                && ["veth", "netkit", "bridge"].iter().any(|kind| link.is(kind));
            Some(OwnLink { name: LinkName::from(&link.name).ok()?, subnets, may_lead_to_pods })
        };
        let is_open = |link: &&Link| link.is_up && link.framing != Framing::Loopback && !link.is("dummy");
        self.links.values().filter(is_open).filter_map(own).collect()
    }

    /// A CNI gives the node a subnet on a bridge of pods, or one address on a virtual link.
    fn is_for_pods(&self, link: &Link, subnet: &IpNet) -> bool {
        let is_of_a_cni =
            |link: &Link| ["veth", "netkit", "vxlan", "geneve", "ipip"].iter().any(|kind| link.is(kind));
        let mut ports = self.links.values().filter(|port| port.master == Some(link.index));
        link.is("bridge") && ports.all(is_of_a_cni)
            || is_of_a_cni(link) && subnet.prefix_len() == subnet.max_prefix_len()
    }
}
