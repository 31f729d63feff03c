//! Which link a lifeline uses, as far as that is known.

use std::net::IpAddr;

use ipnet::IpNet;
use rolewall_policy::net::{Key, LinkName, Range, RangeSet};
use serde::{Deserialize, Serialize};

/// Only so many of the ranges that a link admits are looked up.
const MAX_LOOKUPS: usize = 256;

/// The names that CNIs give the links of pods. A node that has just joined has none of them yet.
const USUAL_POD_LINKS: [&str; 7] = [
    "cni0",
    "cali0123456789a",
    "lxc0123456789ab",
    "veth01234567",
    "kube-bridge",
    "ovn-k8s-mp0",
    "antrea-gw0",
];

/// A link that is up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OwnLink {
    pub name: LinkName,
    /// The link's addresses with their subnets, but for those that serve only pods.
    pub subnets: Vec<IpNet>,
    pub may_lead_to_pods: bool,
}

impl OwnLink {
    /// Whether a peer to which no route is known could be behind the link.
    pub(super) fn has_family_of(&self, peer: IpAddr) -> bool {
        self.subnets.iter().any(|subnet| subnet.addr().is_ipv4() == peer.is_ipv4())
    }
}

/// What `stop` gives on the last of `links`, if it gives something on all.
pub fn on_all<T>(links: &[Option<LinkName>], stop: impl Fn(Option<LinkName>) -> Option<T>) -> Option<T> {
    links.iter().try_fold(None, |_, &link| stop(link).map(Some))?
}

/// A machine's links and routes. What they leave unknown may use any link, so that only a sure lock-out is found.
#[derive(Clone, Copy)]
pub struct Links<'a> {
    /// The list is empty if the links are unknown.
    pub own: &'a [OwnLink],
    /// Gives the link that the route to an address leaves by. The address's packets are taken to arrive on it too.
    pub route: &'a dyn Fn(IpAddr) -> Option<LinkName>,
}

impl Links<'_> {
    pub const UNKNOWN: Self = Self { own: &[], route: &|_| None };

    /// The links by which the machine's own pods may come.
    pub(super) fn of_pods(&self) -> Vec<Option<LinkName>> {
        let own = self.own.iter().filter(|link| link.may_lead_to_pods).map(|link| Some(link.name));
        own.chain(USUAL_POD_LINKS.map(|name| LinkName::from(name).ok())).collect()
    }

    /// Whether one of `sources` may be behind `link`. `admitted` is the same with the machine's own addresses, for a
    /// VPN's link may have nothing else to show which addresses it serves.
    pub(super) fn may_bring(
        &self,
        link: &OwnLink,
        sources: &RangeSet<IpAddr>,
        admitted: &RangeSet<IpAddr>,
    ) -> bool {
        // The first address of a subnet may be routed as its broadcast address is.
        let inner = |range: Range<IpAddr>| {
            range.first.next().filter(|&next| next <= range.last).unwrap_or(range.first)
        };
        let mut examples = sources.iter().take(MAX_LOOKUPS).map(inner);
        link.subnets.iter().any(|&subnet| admitted.within(subnet.into()).next().is_some())
            || examples.any(|source| {
                (self.route)(source).map_or(link.has_family_of(source), |name| name == link.name)
            })
    }
}

/// The routes to some addresses, in a form that stays small for thousands of Nodes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Routes(Vec<(IpAddr, IpAddr, LinkName)>);

impl Routes {
    /// Joins the addresses of one /24 or /64 that follow each other and have the same link.
    pub fn to(mut addresses: Vec<IpAddr>, route: impl Fn(IpAddr) -> Option<LinkName>) -> Self {
        let subnet =
            |address: IpAddr| IpNet::new_assert(address, if address.is_ipv4() { 24 } else { 64 }).trunc();
        addresses.sort_unstable();
        let routed: Vec<_> = addresses.into_iter().map(|address| (address, route(address))).collect();
        let runs = routed.chunk_by(|one, next| (subnet(one.0), one.1) == (subnet(next.0), next.1));
        Self(runs.filter_map(|run| Some((run.first()?.0, run.last()?.0, run.first()?.1?))).collect())
    }

    pub fn link_to(&self, address: IpAddr) -> Option<LinkName> {
        let &(first, _, link) = self.0.get(self.0.partition_point(|&(_, last, _)| last < address))?;
        (first <= address).then_some(link)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routes_tell_only_of_the_addresses_near_those_looked_up() {
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        let route = |peer| LinkName::from(if peer == ip("10.0.0.9") { "wg0" } else { "eth0" }).ok();
        let peers = ["10.0.0.1", "10.0.0.9", "10.0.0.3", "10.0.0.20", "203.0.113.1", "fd00::1"].map(ip);
        let routes = Routes::to(peers.into(), route);
        assert!(peers.iter().all(|&peer| routes.link_to(peer) == route(peer)));
        assert_eq!((routes.0.len(), routes.link_to(ip("172.16.0.1"))), (5, None));
    }
}
