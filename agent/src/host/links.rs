//! The node's links, addresses and default routes, by rtnetlink.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::StreamExt;
use ipnet::IpNet;
use rtnetlink::MulticastGroup;
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use rtnetlink::packet_route::link::{
    InfoData, InfoGeneve, InfoVlan, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteType,
};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use tracing::{info, warn};

use super::netlink::Netlink;
use crate::model::{Address, Framing, Link, Links, Routes};

pub fn links() -> Result<Links> {
    let netlink = Netlink::open(libc::NETLINK_ROUTE)?;
    let found = netlink.dump_messages(&Message::GetLink(LinkMessage::default()), |answer| match answer {
        Some(Message::NewLink(message)) => Some(link(message)),
        _ => {
            tracing::warn!("the kernel describes a link in a way that we cannot read; nftables guards it");
            None
        }
    });
    let mut links: Links =
        found.context("cannot list the links")?.into_iter().map(|l| (l.index, l)).collect();

    let found =
        netlink.dump_messages(&Message::GetAddress(AddressMessage::default()), |answer| match answer? {
            Message::NewAddress(message) => {
                Some((message.header.index, local_address(&message)?, shared_addresses(&message)))
            }
            _ => None,
        });
    for (index, address, shared) in found.context("cannot list the addresses")? {
        links.entry(index).and_modify(|link| {
            link.addresses.push(address);
            link.shared_addresses.extend(shared);
        });
    }
    Ok(links)
}

pub fn routes() -> Result<Routes> {
    let request = Message::GetRoute(RouteMessage::default());
    let found = Netlink::open(libc::NETLINK_ROUTE)?.dump_messages(&request, |answer| match answer? {
        Message::NewRoute(route) if is_default(&route) || is_added_as_local(&route) => Some(route),
        _ => None,
    });
    let mut routes = Routes::default();
    for route in found.context("cannot list the routes")? {
        let (is_default, length) = (is_default(&route), route.header.destination_prefix_length);
        for attribute in route.attributes {
            match attribute {
                RouteAttribute::Oif(index) if is_default => routes.default_links.extend([index]),
                RouteAttribute::MultiPath(hops) if is_default => {
                    routes.default_links.extend(hops.iter().map(|hop| hop.interface_index));
                }
                RouteAttribute::Destination(RouteAddress::Inet(first)) => {
                    routes.local.extend(IpNet::new(first.into(), length));
                }
                RouteAttribute::Destination(RouteAddress::Inet6(first)) => {
                    routes.local.extend(IpNet::new(first.into(), length));
                }
                _ => {}
            }
        }
    }
    Ok(routes)
}

#[derive(Clone, Copy)]
pub enum Route {
    /// The address is the node's own, or is for a whole link.
    Local,
    Link(u32),
}

/// How the node would send a packet to `address`, if it could.
pub fn route_to(netlink: &Netlink, address: IpAddr) -> Option<Route> {
    let mut request = RouteMessage::default();
    request.header.address_family =
        if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    request.header.destination_prefix_length = IpNet::from(address).prefix_len();
    request.attributes.push(RouteAttribute::Destination(address.into()));
    let Message::NewRoute(route) =
        netlink.ask_message(&Message::GetRoute(request), libc::RTM_NEWROUTE).ok()??
    else {
        return None;
    };
    if route.header.kind != RouteType::Unicast {
        return Some(Route::Local);
    }
    route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Oif(index) => Some(Route::Link(*index)),
        _ => None,
    })
}

/// Whether a link is up and has a carrier. One that is gone has none.
pub fn has_carrier(index: u32) -> Result<bool> {
    let request = Message::GetLink(LinkMessage::default());
    let found = Netlink::open(libc::NETLINK_ROUTE)?.dump_messages(&request, |answer| match answer? {
        Message::NewLink(link) if link.header.index == index => Some(link.header.flags),
        _ => None,
    });
    Ok(found.context("cannot list the links")?.iter().any(|flags| flags.contains(LinkFlags::LowerUp)))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Links,
    /// Routes may have changed. Listing them is slow on a node that holds a full table, so only
    /// this change causes it.
    Routes,
}

/// Subscribes to changes of links and routes at once. The future reports each for as long as it is polled.
pub fn follow(report: impl Fn(Change)) -> Result<impl Future<Output = ()>> {
    use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route};
    let groups = [MulticastGroup::Link, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route];
    let (connection, handle, mut messages) =
        rtnetlink::new_multicast_connection(&groups).context("cannot subscribe to changes of links")?;
    tokio::spawn(connection);
    Ok(async move {
        let _keeps_the_connection_open = handle;
        while let Some((message, _)) = messages.next().await {
            match message.payload {
                NetlinkPayload::InnerMessage(Message::NewRoute(route) | Message::DelRoute(route)) => {
                    if is_default(&route) || is_added_as_local(&route) {
                        report(Change::Routes);
                    }
                }
                NetlinkPayload::InnerMessage(_) => report(Change::Links),
                // The socket has overrun, so we may have missed anything.
                _ => report(Change::Routes),
            }
        }
    })
}

fn is_default(route: &RouteMessage) -> bool {
    let RouteHeader { destination_prefix_length, table, kind, .. } = route.header;
    (destination_prefix_length, table, kind) == (0, RouteHeader::RT_TABLE_MAIN, RouteType::Unicast)
}

/// The kernel's own local routes are those of the links' addresses.
fn is_added_as_local(route: &RouteMessage) -> bool {
    let RouteHeader { table, kind, protocol, .. } = route.header;
    (table, kind) == (libc::RT_TABLE_LOCAL, RouteType::Local) && protocol != RouteProtocol::Kernel
}

fn link(message: LinkMessage) -> Link {
    let header = message.header;
    let mut link =
        Link { index: header.index, is_up: header.flags.contains(LinkFlags::Up), ..Link::default() };
    let (mut mac, mut lower_is_elsewhere) = (None, false);
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Address(address) => mac = address.try_into().ok(),
            LinkAttribute::Controller(index) => link.master = Some(index),
            LinkAttribute::Link(index) => link.lower = Some(index),
            LinkAttribute::LinkNetNsId(_) => lower_is_elsewhere = true,
            LinkAttribute::LinkInfo(infos) => {
                link.kind = infos.iter().find_map(|info| match info {
                    LinkInfo::Kind(kind) => Some(kind.to_string()),
                    _ => None,
                });
                link.overlay_port = infos.iter().find_map(overlay_port);
                link.vlan_id = infos.iter().find_map(vlan_id);
            }
            _ => {}
        }
    }
    // Only a stacked link has a lower link. For a veth or a tunnel, the same attribute names
    // its peer or its underlay.
    let is_stacked = ["vlan", "macvlan", "macvtap", "ipvlan", "macsec"].iter().any(|kind| link.is(kind));
    link.lower = link.lower.filter(|_| is_stacked && !lower_is_elsewhere);
    link.framing = match (header.link_layer_type, mac) {
        (LinkLayerType::Ether, Some(mac)) => Framing::Ethernet(mac),
        (LinkLayerType::None, _) => Framing::Bare,
        (LinkLayerType::Loopback, _) => Framing::Loopback,
        _ => Framing::Other,
    };
    link
}

fn vlan_id(info: &LinkInfo) -> Option<u16> {
    let LinkInfo::Data(InfoData::Vlan(settings)) = info else { return None };
    settings.iter().find_map(|setting| if let InfoVlan::Id(id) = setting { Some(*id) } else { None })
}

fn overlay_port(info: &LinkInfo) -> Option<u16> {
    match info {
        LinkInfo::Data(InfoData::Vxlan(settings)) => settings
            .iter()
            .find_map(|setting| if let InfoVxlan::Port(port) = setting { Some(*port) } else { None }),
        LinkInfo::Data(InfoData::Geneve(settings)) => settings
            .iter()
            .find_map(|setting| if let InfoGeneve::Port(port) = setting { Some(*port) } else { None }),
        _ => None,
    }
}

/// Reads the node's own address. On a point-to-point link, the `Address` attribute is the far end's.
fn local_address(message: &AddressMessage) -> Option<Address> {
    let (mut local, mut either) = (None, None);
    for attribute in &message.attributes {
        match *attribute {
            AddressAttribute::Local(address) => local = Some(address),
            AddressAttribute::Address(address) => either = Some(address),
            _ => {}
        }
    }
    let flags = message.header.flags;
    Some(Address {
        prefix: IpNet::new(local.or(either)?, message.header.prefix_len).ok()?,
        is_permanent: flags.contains(AddressHeaderFlags::Permanent),
        is_secondary: flags.contains(AddressHeaderFlags::Secondary),
    })
}

fn shared_addresses(message: &AddressMessage) -> Vec<IpAddr> {
    let shared = |attribute: &AddressAttribute| match *attribute {
        AddressAttribute::Broadcast(address) => Some(address.into()),
        AddressAttribute::Address(address) => match IpNet::new(address, message.header.prefix_len).ok()? {
            subnet if subnet.max_prefix_len() - subnet.prefix_len() < 2 => None,
            IpNet::V4(subnet) => Some(subnet.broadcast().into()),
            // Every pod's link has a link-local subnet, which is left out so that a new pod is no change.
            IpNet::V6(subnet) => (!subnet.addr().is_unicast_link_local()).then(|| subnet.network().into()),
        },
        _ => None,
    };
    message.attributes.iter().filter_map(shared).collect()
}

const CARRIER_TIMEOUT: Duration = Duration::from_secs(30);

const CARRIER_POLL: Duration = Duration::from_millis(100);

/// Waits until each of the links has its carrier, or for [`CARRIER_TIMEOUT`].
pub fn wait_for_carrier(indices: &[u32]) {
    let is_back = || indices.iter().all(|&index| has_carrier(index).unwrap_or(true));
    if is_back() {
        return;
    }
    info!("XDP has made a driver reset its link; waiting for the carrier");
    let deadline = Instant::now() + CARRIER_TIMEOUT;
    while !is_back() {
        if Instant::now() > deadline {
            return warn!("a link has not come back since its driver reset it for XDP; use the backend tc");
        }
        std::thread::sleep(CARRIER_POLL);
    }
}
