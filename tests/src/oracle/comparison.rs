//! Comparing worlds by brute force: every kind of packet, at every kind of receiver.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::{Node, Ports, Probe, Role, World, fits, literal, within};
use crate::packets::{ICMP, ICMPV6, SCTP, TCP, UDP};

pub type Limit = Option<&'static str>;

#[derive(Clone, Debug)]
pub enum Receiver {
    Node(usize),
    /// It has this address, and no Node.
    Machine(IpAddr),
    /// It has this role by `--role`, and nothing else.
    Told(String),
}

impl World {
    pub fn has_role(&self, receiver: &Receiver, name: &str) -> bool {
        self.roles.iter().filter(|role| role.name == name).any(|role| match receiver {
            Receiver::Node(node) => {
                let node = &self.nodes[*node];
                role.selects(node) || node.addresses.iter().any(|&own| within(&role.cidrs, own))
            }
            Receiver::Machine(own) => within(&role.cidrs, *own),
            Receiver::Told(told) => told == name,
        })
    }

    /// Whether `peer` holds `address`, or `None` if it is a name that this world lacks.
    pub fn peer_holds(&self, peer: &str, address: IpAddr) -> Option<bool> {
        let mut names = self.roles.iter().map(|role| &role.name).chain(self.networks.iter().map(|n| &n.0));
        let is_known = ["any", "nodes", "pods"].contains(&peer) || names.any(|name| name == peer);
        is_known.then(|| self.holds(peer, address, false))
    }

    /// Whether `receiver` passes a packet, with every rule enforced, and if so under which limit.
    pub fn passes_at(&self, receiver: &Receiver) -> impl Fn(&Probe) -> Option<Limit> + use<> {
        let mut world = self.clone();
        // Which rule a drop is charged to does not matter here, and is slow to work out.
        world.rules.iter_mut().for_each(|rule| rule.known_width = OnceCell::from(None));
        if let Receiver::Node(node) = receiver {
            world.nodes.swap(0, *node);
        } else {
            world.nodes.insert(0, Node { pool: None, addresses: Vec::new(), pod_cidrs: Vec::new() });
            world.rules.retain_mut(|rule| {
                rule.roles.take().is_none_or(|names| names.iter().any(|name| self.has_role(receiver, name)))
            });
        }
        move |probe| {
            let verdict = world.evaluate(probe);
            let rule = world.rules.iter().find(|rule| rule.name == verdict.rule);
            verdict.reason.is_none().then(|| rule.and_then(|rule| rule.limit))
        }
    }

    fn all_roles(&self) -> impl Iterator<Item = &Role> {
        self.roles.iter().chain(&self.redefined)
    }

    /// Each list of CIDRs that it has, and each Node's addresses one by one.
    fn address_lists(&self) -> Vec<Vec<IpNet>> {
        let peers = self
            .rules
            .iter()
            .flat_map(|rule| rule.from.iter().chain(rule.to.iter().flatten()).chain(&rule.except));
        let own = self.nodes.iter().flat_map(|node| &node.addresses).map(|&address| vec![address.into()]);
        let mut lists: Vec<_> = peers.filter_map(|peer| literal(peer)).chain(own).collect();
        lists.extend(self.all_roles().map(|role| role.cidrs.clone()));
        lists.extend(self.networks.iter().map(|(_, cidrs)| cidrs.clone()));
        lists.push((0..self.nodes.len()).flat_map(|node| self.pod_cidrs(node)).collect());
        lists
    }
}

/// Every Node, a machine at each kind of address that has a role, and each role that only `--role` gives.
pub fn receivers(worlds: &[&World]) -> Vec<Receiver> {
    let roles = || worlds.iter().flat_map(|world| world.all_roles());
    let machines = addresses(worlds).into_iter().filter(|&a| roles().any(|role| within(&role.cidrs, a)));
    let told = roles().filter(|role| role.selector.is_none() && role.cidrs.is_empty());
    let nodes = (0..worlds[0].nodes.len()).map(Receiver::Node);
    nodes.chain(machines.map(Receiver::Machine)).chain(told.map(|r| Receiver::Told(r.name.clone()))).collect()
}

/// One packet of each kind that the worlds can tell apart. A node may hold any address.
pub fn probes(worlds: &[&World]) -> Vec<Probe> {
    let (addresses, services, mut probes) = (addresses(worlds), services(worlds), Vec::new());
    let links = links(worlds);
    for &from in &addresses {
        for &to in addresses.iter().filter(|to| to.is_ipv6() == from.is_ipv6()) {
            for &(protocol, port, code) in &services {
                for (is_egress, is_local) in [(false, false), (false, true), (true, false)] {
                    probes.extend(links.iter().map(|link| Probe {
                        is_egress,
                        from,
                        to,
                        is_local,
                        protocol,
                        port,
                        code,
                        link,
                    }));
                }
            }
        }
    }
    probes
}

/// Both sides of each end of each CIDR, less those that are in the same lists as an earlier one.
fn addresses(worlds: &[&World]) -> Vec<IpAddr> {
    let mut lists: Vec<_> = worlds.iter().flat_map(|world| world.address_lists()).collect();
    lists.extend(["0.0.0.0/0", "::/0"].map(|all| vec![all.parse().unwrap()]));
    let step = |address, by: i8| match address {
        IpAddr::V4(address) => IpAddr::from(Ipv4Addr::from(address.to_bits().wrapping_add_signed(by.into()))),
        IpAddr::V6(address) => IpAddr::from(Ipv6Addr::from(address.to_bits().wrapping_add_signed(by.into()))),
    };
    let ends = |c: &IpNet| [step(c.network(), -1), c.network(), c.broadcast(), step(c.broadcast(), 1)];
    let (all, mut seen) = (lists.iter().flatten().flat_map(ends), HashSet::<Vec<_>>::new());
    all.filter(|&address| seen.insert(lists.iter().map(|list| within(list, address)).collect())).collect()
}

/// Names of links, less those that the same rules are for as an earlier one.
fn links(worlds: &[&World]) -> Vec<&'static str> {
    let (rules, mut seen) = (|| worlds.iter().flat_map(|world| &world.rules), HashSet::<Vec<_>>::new());
    let names = [
        "e", "e0", "e00", "e000", "eth0", "eth1", "eth10", "w", "w0", "w00", "w000", "wan10", "wg0", "wg1",
        "x", "x0", "x000",
    ];
    names.into_iter().filter(|name| seen.insert(rules().map(|rule| rule.is_on(name)).collect())).collect()
}

/// The same for ports and ICMP messages.
fn services(worlds: &[&World]) -> Vec<(u8, u16, u8)> {
    let entries: Vec<_> = worlds.iter().flat_map(|world| &world.rules).flat_map(|rule| &rule.ports).collect();
    let plain = [(ICMP, 99), (ICMP, 8), (ICMPV6, 99), (ICMPV6, 128), (TCP, 0), (UDP, 0), (SCTP, 0), (200, 0)];
    let mut all = plain.map(|(protocol, port)| (protocol, port, 0)).to_vec();
    for &&entry in &entries {
        match entry {
            Ports::Range(protocol, first, last) => {
                all.extend([first - 1, first, last, last.saturating_add(1)].map(|port| (protocol, port, 0)));
            }
            Ports::Protocol(protocol) => all.push((protocol, 0, 0)),
            Ports::Message(protocol, kind, code) => {
                all.extend([code.unwrap_or(0), 99].map(|code| (protocol, kind.into(), code)));
            }
            Ports::Icmp | Ports::Ping | Ports::Any => {}
        }
    }
    let mut seen = HashSet::<Vec<_>>::new();
    all.retain(|&(protocol, port, code)| {
        seen.insert(entries.iter().map(|e| e.hold(protocol, port, code)).collect())
    });
    all
}

/// Whether an entry in a row's INTERFACES holds a link.
pub fn entry_fits(entry: &str, link: &str) -> bool {
    entry
        .split(" and ")
        .all(|part| part.strip_prefix("not ").map_or(fits(part, link), |glob| !fits(glob, link)))
}

/// Whether an entry in a row's PORTS holds a packet.
pub fn entry_holds(entry: &str, &Probe { protocol, port, code, .. }: &Probe) -> bool {
    let whole = Ports::Protocol(protocol).to_string().to_lowercase();
    let holds = |ports: Ports| ports.hold(protocol, port, code);
    match (entry, entry.split_once('/')) {
        ("any", _) => true,
        ("icmp", _) => holds(Ports::Icmp),
        ("icmpv6", _) => protocol == ICMPV6,
        ("ping", _) => holds(Ports::Ping),
        ("icmp (not ping)", _) => holds(Ports::Icmp) && !holds(Ports::Ping),
        (_, Some(("icmp" | "icmpv6", _))) => {
            let spells = |code| Ports::Message(protocol, port as u8, code).to_string() == entry;
            holds(Ports::Icmp) && (spells(None) || spells(Some(code)))
        }
        (_, None) => entry == whole,
        (_, Some(("ip", number))) => number.parse::<u8>().expect(entry) == protocol,
        (_, Some((range, name))) => {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            name == whole && (first.parse().expect(entry)..=last.parse().expect(entry)).contains(&port)
        }
    }
}
