//! Finding the links that face the network.

use std::collections::BTreeSet;
use std::net::IpAddr;

use glob::Pattern;

use crate::model::{AttachPoint, Framing, Link, Links, UPLINK_KINDS, Uplinks};

/// What tells an uplink from another virtual link.
pub struct Hints<'a> {
    pub default_routes: &'a BTreeSet<u32>,
    pub is_node_address: &'a dyn Fn(IpAddr) -> bool,
    /// Whether an address is in a role. This is only asked if nothing else finds an uplink.
    pub is_in_a_role: &'a dyn Fn(IpAddr) -> bool,
}

pub struct UplinkSelector {
    globs: Vec<Pattern>,
    /// Whether a bridge must have an attach point even if none of its ports is physical.
    needs_attach_points: bool,
    /// A link stays an uplink when it loses the route or the address that made it one.
    remembered_names: BTreeSet<String>,
    remembered_indices: BTreeSet<u32>,
}

impl UplinkSelector {
    pub fn new(globs: Vec<Pattern>, needs_attach_points: bool) -> Self {
        Self {
            globs,
            needs_attach_points,
            remembered_names: BTreeSet::new(),
            remembered_indices: BTreeSet::new(),
        }
    }

    pub fn remembering(self, names: &[String]) -> Self {
        Self { remembered_names: names.iter().cloned().collect(), ..self }
    }

    pub fn choose(&mut self, links: &Links, hints: &Hints<'_>) -> Uplinks {
        let by_default = self.globs.is_empty();
        let chosen = self.chosen(links, hints);
        let lowest = self.lowest(links, chosen);
        let filtered = with_all_above(links, &lowest);
        let is_attach_point =
            |link: &&Link| !link.is("bridge") && link.lower.is_none_or(|lower| !filtered.contains(&lower));
        let attach_points = lowest.iter().map(|index| &links[index]).filter(is_attach_point);

        let literal_start =
            |glob: &Pattern| glob.as_str().split(['*', '?', '[']).next().unwrap_or_default().into();
        // No link has a longer name, and nftables would refuse to compare one.
        let can_be_a_name = |prefix: &String| prefix.len() < libc::IFNAMSIZ;
        let name_prefixes: Vec<String> = self.globs.iter().map(literal_start).filter(can_be_a_name).collect();
        let looks_like_uplink = |link: &&Link| {
            name_prefixes.iter().any(|prefix| link.name.starts_with(prefix))
                || by_default && UPLINK_KINDS.iter().any(|kind| link.is(kind))
        };
        let others = links.values().filter(|link| !filtered.contains(&link.index));
        let filtered_links = || filtered.iter().map(|index| &links[index]);
        let is_filtered_bridge = |link: &Link| link.is("bridge") && filtered.contains(&link.index);
        let is_on_bridge =
            |link: &&Link| link.is("bridge") || master(links, link).is_some_and(is_filtered_bridge);
        let is_in_a_vrf = |link: &&Link| master(links, link).is_some_and(|master| master.is("vrf"));
        Uplinks {
            attach_points: attach_points.map(|link| attach_point(links, link, &lowest)).collect(),
            filtered: filtered_links().cloned().collect(),
            other_exits: others.clone().filter(|link| is_exit(link)).cloned().collect(),
            by_default,
            names: self.remembered_names.clone(),
            lookalikes: others.filter(looks_like_uplink).map(|link| link.index).collect(),
            name_prefixes,
            vrf_ports: filtered_links().filter(is_in_a_vrf).map(|link| link.index).collect(),
            bridge_macs: filtered_links().filter(is_on_bridge).filter_map(Link::mac).collect(),
        }
    }

    fn chosen<'a>(&mut self, links: &'a Links, hints: &Hints<'_>) -> Vec<&'a Link> {
        self.remembered_indices.retain(|index| links.contains_key(index));
        let candidates =
            || links.values().filter(|link| link.framing != Framing::Loopback && !link.is("dummy"));
        let is_remembered = |link: &Link| {
            self.remembered_indices.contains(&link.index) || self.remembered_names.contains(&link.name)
        };
        let is_chosen = |link: &&Link| match &self.globs[..] {
            [] => {
                link.is_physical()
                    || link.is_bond()
                    || hints.default_routes.contains(&link.index)
                    || link.routable_addresses().any(hints.is_node_address)
            }
            globs => globs.iter().any(|glob| glob.matches(&link.name)),
        };
        let mut chosen: Vec<_> = candidates().filter(|link| is_chosen(link) || is_remembered(link)).collect();
        if self.globs.is_empty() {
            if chosen.is_empty() {
                chosen =
                    candidates().filter(|link| link.routable_addresses().any(hints.is_in_a_role)).collect();
            }
            self.remembered_names.extend(chosen.iter().map(|link| link.name.clone()));
        }
        self.remembered_indices.extend(chosen.iter().map(|link| link.index));
        chosen
    }

    /// Finds the lowest links, by going from a member to its bond, from a VLAN to its trunk, and from a
    /// bridge to its way out.
    fn lowest<'a>(&self, links: &'a Links, mut pending: Vec<&'a Link>) -> BTreeSet<u32> {
        let (mut lowest, mut visited) = (BTreeSet::new(), BTreeSet::new());
        while let Some(link) = pending.pop() {
            if !visited.insert(link.index) {
                continue;
            }
            pending.extend(across_the_switch(links, link));
            let trunk = link.lower.filter(|_| link.is("vlan") && self.globs.is_empty());
            if let Some(next) =
                master(links, link).filter(|master| master.aggregates()).or_else(|| links.get(&trunk?))
            {
                pending.push(next);
                continue;
            }
            lowest.insert(link.index);
            if link.is("bridge") {
                let is_way_out = |port: &&Link| port.is_physical() || port.is_bond() || port.is("vlan");
                let takes_any = self.needs_attach_points && !ports(links, link).any(|port| is_way_out(&port));
                pending.extend(ports(links, link).filter(|port| takes_any || is_way_out(port)));
            }
        }
        lowest
    }
}

/// The links of pods and guests are left out. They come and go often, and what leaves by one is answered by it.
fn is_exit(link: &Link) -> bool {
    const WITHIN_THE_NODE: [&str; 8] =
        ["veth", "netkit", "ifb", "macvtap", "bridge", "dummy", "openvswitch", "vrf"];
    let is_readable = link.is_ip_tunnel() || matches!(link.framing, Framing::Ethernet(_) | Framing::Bare);
    link.is_up && is_readable && link.master.is_none() && !WITHIN_THE_NODE.iter().any(|kind| link.is(kind))
}

fn master<'a>(links: &'a Links, link: &Link) -> Option<&'a Link> {
    links.get(&link.master?)
}

fn ports<'a>(links: &'a Links, master: &Link) -> impl Iterator<Item = &'a Link> {
    links.values().filter(|link| link.master == Some(master.index))
}

fn is_switch_port(links: &Links, link: &Link) -> bool {
    !link.is_open_vswitch() && master(links, link).is_some_and(Link::is_open_vswitch)
}

/// The kernel does not say which port and which internal link are of one Open vSwitch bridge. But the
/// bridge takes its hardware address from a port.
fn across_the_switch<'a>(links: &'a Links, link: &'a Link) -> impl Iterator<Item = &'a Link> {
    let is_pair = |port: &Link, internal: &Link| is_switch_port(links, port) && internal.is_open_vswitch();
    links
        .values()
        .filter(move |other| other.mac() == link.mac() && (is_pair(link, other) || is_pair(other, link)))
}

/// `lowest`, and each link on which their frames can reach the IP stack.
fn with_all_above(links: &Links, lowest: &BTreeSet<u32>) -> BTreeSet<u32> {
    let mut found = BTreeSet::new();
    let mut pending: Vec<_> = lowest.iter().map(|index| &links[index]).collect();
    while let Some(link) = pending.pop() {
        if found.insert(link.index) {
            pending.extend(links.values().filter(|upper| upper.lower == Some(link.index)));
            pending.extend(master(links, link).filter(|master| master.is("bridge") || master.aggregates()));
            // A member is an uplink of its own from the moment that it leaves.
            pending.extend(ports(links, link).filter(|_| link.aggregates()));
        }
    }
    found
}

fn attach_point(links: &Links, link: &Link, lowest: &BTreeSet<u32>) -> AttachPoint {
    let members: Vec<_> =
        ports(links, link).filter(|_| link.aggregates()).map(|member| member.index).collect();
    let stack = with_all_above(links, &[link.index].into());
    let stack = || stack.iter().filter(|index| !members.contains(index)).map(|index| &links[index]);
    let is_plain_vlan =
        |upper: &Link| upper.is("vlan") && upper.index != link.index && upper.mac() == link.mac();
    // What Open vSwitch gives the host arrives by an internal link, which is an attach point of its own.
    let is_shared = |upper: &Link| {
        upper.master.is_some() && !master(links, upper).is_some_and(Link::is_open_vswitch)
            || upper.index != link.index && upper.mac() == link.mac() && !upper.is("vlan")
    };
    let bridge_has_another_mac =
        is_switch_port(links, link) && across_the_switch(links, link).next().is_none();
    let bridge = match bridge_has_another_mac {
        true => lowest.iter().map(|index| &links[index]).find(|other| other.is_open_vswitch()),
        false => master(links, link).filter(|master| master.is("bridge")),
    };
    let of_vlan = |vlan: &Link| {
        let is_outermost = vlan.index != link.index
            && vlan.lower.is_some_and(|lower| {
                lower == link.index || links.get(&lower).is_some_and(|lower| !lower.is("vlan"))
            });
        let bridge = master(links, vlan).filter(|master| master.is("bridge"));
        Some((vlan.vlan_id.filter(|_| is_outermost)?, bridge.unwrap_or(vlan).clone()))
    };
    let internal = across_the_switch(links, link).find(|other| other.is_open_vswitch());
    AttachPoint {
        link: link.clone(),
        ip_link: bridge.or(internal).unwrap_or(link).clone(),
        ip_links_of_vlans: stack().filter_map(of_vlan).collect(),
        mac: bridge.unwrap_or(link).mac(),
        is_switch_port: stack().any(|upper| is_switch_port(links, upper)),
        uppers: stack().map(|upper| upper.index).filter(|&upper| upper != link.index).collect(),
        vlans: stack().filter(|upper| is_plain_vlan(upper)).map(|vlan| vlan.index).collect(),
        is_shared: stack().any(is_shared),
        members,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(index: u32, kind: Option<&str>, master: Option<u32>, mac: u8) -> (u32, Link) {
        let (name, kind, framing) =
            (format!("link{index}"), kind.map(String::from), Framing::Ethernet([mac; 6]));
        (index, Link { index, name, kind, master, framing, ..Link::default() })
    }

    fn attach_points(links: Links, default_route: u32) -> Vec<AttachPoint> {
        let default_routes = &[default_route].into();
        let hints = Hints { default_routes, is_node_address: &|_| false, is_in_a_role: &|_| false };
        UplinkSelector::new(Vec::new(), false).choose(&links, &hints).attach_points
    }

    #[test]
    fn a_synthetic_link_is_the_one_attach_point_for_its_function() {
        let found = attach_points([link(2, None, None, 1), link(3, None, Some(2), 1)].into(), 2);
        let [synthetic] = &found[..] else { panic!("{found:?}") };
        assert_eq!((synthetic.link.index, &synthetic.members[..], synthetic.is_shared), (2, &[3][..], false));
    }

    #[test]
    fn a_port_of_open_vswitch_takes_its_bridges_hardware_address() {
        let switch = Some("openvswitch");
        for bridge_mac in [1, 7] {
            let (nic, datapath) = (link(2, None, Some(3), 1), link(3, switch, None, 5));
            let (bridge, pods) = (link(4, switch, None, bridge_mac), link(5, switch, None, 9));
            let found = attach_points([nic, datapath, bridge, pods].into(), 4);
            let found: Vec<_> = found.iter().map(|e| (e.link.index, e.mac, e.is_switch_port)).collect();
            assert_eq!(found, [(2, Some([bridge_mac; 6]), true), (4, Some([bridge_mac; 6]), false)]);
        }
    }
}
