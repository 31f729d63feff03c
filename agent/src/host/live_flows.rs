//! Listing the flows that cross an uplink or end at the node, for judging them by another policy.

use std::collections::{BTreeMap, HashSet};
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use rolewall_analysis::traffic::{Flow, Path};
use rolewall_datapath::layout;
use rolewall_datapath::link_control::{DHCP_CLIENT, DHCP_SERVER, DHCPV6_CLIENT, DHCPV6_SERVER};
use rolewall_datapath::packet::{ICMP, ICMPV6, TCP, UDP};
use rolewall_policy::net::{ProtoPort, RangeSet, for_the_whole_link};

use super::conntrack::{Entry, conntrack_entries};
use super::links::Route;
use super::peer_links::PeerLinks;
use super::sockets::{tcp_sockets, udp_sockets};

/// Where an address is, as the node's routes have it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Own,
    /// It is behind an uplink.
    Outside,
    /// It is behind some other link, as a pod is.
    Inside,
}

struct Sides<'a> {
    peer_links: &'a PeerLinks<'a>,
    uplinks: &'a [u32],
}

impl Sides<'_> {
    fn of(&self, address: IpAddr) -> Side {
        match self.peer_links.route_to(address) {
            Some(Route::Local) => Side::Own,
            Some(Route::Link(index)) if !self.uplinks.contains(&index) => Side::Inside,
            Some(Route::Link(_)) | None => Side::Outside,
        }
    }
}

/// Each kind of flow that is open or has just closed, and how many there are. `uplinks` are links' indexes.
pub fn live_flows(uplinks: &[u32], peer_links: &PeerLinks<'_>) -> Result<BTreeMap<Flow, u64>> {
    let (tcp, udp) = (tcp_sockets()?, udp_sockets()?);
    let served = |protocol, sockets: &[(SocketAddr, SocketAddr)]| {
        let listeners = sockets.iter().filter(|(_, remote)| remote.port() == 0);
        listeners.map(|(local, _)| ProtoPort { protocol, port: local.port() }).collect::<Vec<_>>()
    };
    let served: HashSet<_> = [served(TCP, &tcp), served(UDP, &udp)].concat().into_iter().collect();

    let mut entries = conntrack_entries()?;
    entries.retain(|entry| entry.phase != layout::Flow::OPENING);
    // Conntrack lacks a connection that has been idle since before it began to track, and takes whoever then speaks
    // first for the client. So the sockets overrule it.
    let connected: HashSet<_> = tcp.iter().copied().filter(|(_, remote)| remote.port() != 0).collect();
    entries.retain(|Entry { protocol, original: (from, to), reply, .. }| {
        let is_translated = *reply != (*to, *from);
        *protocol != TCP
            || is_translated
            || !connected.contains(&(*from, *to)) && !connected.contains(&(*to, *from))
    });
    let translated: HashSet<_> = entries
        .iter()
        .flat_map(|entry| [entry.original, entry.reply])
        .filter(|ends| connected.contains(ends))
        .collect();
    for &(local, remote) in connected.difference(&translated) {
        let (from, to) =
            if served.contains(&ProtoPort::tcp(local.port())) { (remote, local) } else { (local, remote) };
        entries.push(Entry {
            protocol: TCP,
            original: (from, to),
            reply: (to, from),
            phase: layout::Flow::OPEN,
        });
    }

    let sides = Sides { peer_links, uplinks };
    let (whole_link, mut flows) = (RangeSet::from_iter(for_the_whole_link()), BTreeMap::new());
    for entry in entries {
        // DHCP and the discovery of neighbours need no rule.
        let is_link_control = entry.original.0.ip().is_unspecified()
            || is_of_own_dhcp_client(&entry, |address| sides.of(address) == Side::Own)
            || whole_link.contains(entry.original.1.ip()) && entry.protocol == ICMPV6;
        if let Some(flow) = classify(&entry, &sides, &served).filter(|_| !is_link_control) {
            *flows.entry(flow).or_default() += 1;
        }
    }
    Ok(flows)
}

/// A DHCP server on the node does need a rule.
fn is_of_own_dhcp_client(entry: &Entry, is_own: impl Fn(IpAddr) -> bool) -> bool {
    let (from, to) = entry.original;
    let is_from_client = |client: SocketAddr, server: SocketAddr| {
        let ports =
            if client.is_ipv4() { (DHCP_CLIENT, DHCP_SERVER) } else { (DHCPV6_CLIENT, DHCPV6_SERVER) };
        (client.port(), server.port()) == ports && is_own(client.ip())
    };
    entry.protocol == UDP && (is_from_client(from, to) || is_from_client(to, from))
}

/// What arrives by an uplink is judged before NAT, and what the node or a pod sends is judged after it.
fn classify(entry: &Entry, sides: &Sides<'_>, served: &HashSet<ProtoPort>) -> Option<Flow> {
    let Entry { protocol, original: (source, dialled), reply: (reached, _), .. } = *entry;
    let is_icmp = matches!(protocol, ICMP | ICMPV6);
    let is_translated = dialled.ip() != reached.ip() || !is_icmp && dialled.port() != reached.port();
    let (path, to) = match (sides.of(source.ip()), sides.of(reached.ip())) {
        (Side::Outside, Side::Own) if !is_translated => (Path::ToSocket, dialled),
        (Side::Outside, _) => (Path::Through, dialled),
        (Side::Inside, Side::Own) => (Path::PodToSocket, reached),
        (Side::Inside, Side::Outside) => (Path::FromPod, reached),
        (Side::Own, Side::Outside) => (Path::FromNode, reached),
        (Side::Own | Side::Inside, Side::Inside) | (Side::Own, Side::Own) => return None,
    };
    // An ICMP entry has its type and code in place of the source port.
    let port = ProtoPort { protocol, port: if is_icmp { source.port() } else { to.port() } };
    let peer = if matches!(path, Path::FromNode | Path::FromPod) { to } else { source };
    let link = sides.peer_links.link_to(peer.ip());
    let is_unanswered = matches!(path, Path::ToSocket | Path::PodToSocket)
        && matches!(protocol, TCP | UDP)
        && !served.contains(&port);
    (!is_unanswered).then_some(Flow { path, source: source.ip(), destination: to.ip(), port, link })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_nodes_own_lease_needs_no_rule() {
        let needs_no_rule = |from: &str, to: &str| {
            let (from, to) = (from.parse().unwrap(), to.parse().unwrap());
            let entry =
                Entry { protocol: UDP, original: (from, to), reply: (to, from), phase: layout::Flow::OPEN };
            is_of_own_dhcp_client(&entry, |address| ["10.0.0.5", "fe80::5"].contains(&&*address.to_string()))
        };
        assert!(needs_no_rule("10.0.0.5:68", "10.0.0.1:67"));
        assert!(needs_no_rule("[fe80::1]:547", "[fe80::5]:546"));
        assert!(!needs_no_rule("10.0.0.9:68", "10.0.0.5:67"));
        assert!(!needs_no_rule("10.0.0.5:68", "10.0.0.1:53"));
    }
}
