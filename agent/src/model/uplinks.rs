//! The links that face the network, and where programs attach to them.

use std::collections::{BTreeMap, BTreeSet};

use super::link::Link;

/// The kinds of link that, like physical links, are taken for uplinks until the agent has seen them.
pub const UPLINK_KINDS: [&str; 3] = ["bond", "team", "vlan"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Uplinks {
    /// The lowest links of each stack, where a program sees its frames first.
    pub attach_points: Vec<AttachPoint>,
    /// The attach points, and all that is stacked on them.
    pub filtered: Vec<Link>,
    /// The tunnels and other links that are no uplinks, and that lead to other machines all the same.
    pub other_exits: Vec<Link>,
    /// Whether physical links and [`UPLINK_KINDS`] are uplinks.
    pub by_default: bool,
    /// A link that appears under one of these names, or with one of these prefixes, is an uplink.
    pub names: BTreeSet<String>,
    pub name_prefixes: Vec<String>,
    /// Links that the three fields above would take for uplinks, and that are not.
    pub lookalikes: Vec<u32>,
    /// The filtered links that belong to a VRF.
    pub vrf_ports: Vec<u32>,
    /// The node's own hardware addresses on the filtered bridges and their ports.
    pub bridge_macs: Vec<[u8; 6]>,
}

impl Uplinks {
    /// Each attach point's name and hardware address.
    pub fn attach_point_ids(&self) -> Vec<(String, Option<[u8; 6]>)> {
        self.attach_points
            .iter()
            .map(|attach_point| (attach_point.link.name.clone(), attach_point.mac))
            .collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AttachPoint {
    pub link: Link,
    /// The hardware address that the node's frames carry here.
    pub mac: Option<[u8; 6]>,
    /// The link on which the IP stack meets the frames that have no VLAN tag: this one, or its bridge.
    pub ip_link: Link,
    /// The same for the frames of each VLAN id.
    pub ip_links_of_vlans: BTreeMap<u16, Link>,
    /// The link's members, if it is a bond or the like.
    pub members: Vec<u32>,
    /// All the links that are stacked on this one.
    pub uppers: Vec<u32>,
    /// The VLANs on the link that share its hardware address.
    pub vlans: Vec<u32>,
    /// Whether a frame sent to `mac` may reach the IP stack on a link other than this one and its `vlans`.
    pub is_shared: bool,
    /// Whether Open vSwitch takes the frames of the link or of its VLANs, and so may steer them
    /// past the host.
    pub is_switch_port: bool,
}
