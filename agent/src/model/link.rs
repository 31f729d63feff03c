//! A network link, its addresses, and the routes that bear on the firewall.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

/// The kernel gives the loopback link this index in every namespace.
pub const LOOPBACK_INDEX: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// The link's kind, as in `ip link add type KIND`. A physical link has none.
    pub kind: Option<String>,
    pub framing: Framing,
    pub is_up: bool,
    /// The bond or bridge that this link is a port of.
    pub master: Option<u32>,
    /// The link that this one is stacked on, if that is in our namespace.
    pub lower: Option<u32>,
    /// The UDP port of a VXLAN or Geneve link.
    pub overlay_port: Option<u16>,
    pub vlan_id: Option<u16>,
    pub addresses: Vec<Address>,
    /// The broadcast addresses of the link's subnets, and their routers' anycast addresses.
    pub shared_addresses: Vec<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The address, with the length of its subnet's prefix.
    pub prefix: IpNet,
    /// The address has no lifetime, unlike one from DHCP or a router.
    pub is_permanent: bool,
    /// The link had another IPv4 address in the same subnet first.
    pub is_secondary: bool,
}

impl Address {
    pub fn ip(&self) -> IpAddr {
        self.prefix.addr()
    }

    /// Whether the address means something beyond one link.
    pub fn is_routable(&self) -> bool {
        match self.ip() {
            IpAddr::V4(address) => !address.is_loopback() && !address.is_link_local(),
            IpAddr::V6(address) => !address.is_loopback() && !address.is_unicast_link_local(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Framing {
    Ethernet([u8; 6]),
    /// A frame starts with its IP header.
    Bare,
    Loopback,
    #[default]
    Other,
}

impl Link {
    pub fn is(&self, kind: &str) -> bool {
        self.kind.as_deref() == Some(kind)
    }

    pub fn is_physical(&self) -> bool {
        self.kind.is_none() && self.framing != Framing::Loopback
    }

    /// Whether this is a tunnel of IP in IP. What leaves by one starts with its IP header.
    pub fn is_ip_tunnel(&self) -> bool {
        ["ipip", "ip6tnl", "sit"].iter().any(|kind| self.is(kind))
    }

    pub fn is_bond(&self) -> bool {
        self.is("bond") || self.is("team")
    }

    /// Whether this link, as a master, takes in all its ports' frames as its own. Hyper-V's synthetic link
    /// and virtio's failover link, which have no kind, do that for an SR-IOV function.
    pub fn aggregates(&self) -> bool {
        self.is_bond() || self.is_physical()
    }

    /// Whether this link is the master of all Open vSwitch's ports, or one of its internal links.
    pub fn is_open_vswitch(&self) -> bool {
        self.is("openvswitch")
    }

    pub fn mac(&self) -> Option<[u8; 6]> {
        match self.framing {
            Framing::Ethernet(mac) => Some(mac),
            _ => None,
        }
    }

    pub fn routable_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().filter(|address| address.is_routable()).map(Address::ip)
    }
}

/// The machine's links, by index.
pub type Links = BTreeMap<u32, Link>;

/// The routes that bear on the firewall.
#[derive(Default)]
pub struct Routes {
    /// The links that a default route of the main table leaves by.
    pub default_links: BTreeSet<u32>,
    /// What `ip route add local` has made the node's own, with no address on any link.
    pub local: Vec<IpNet>,
}
