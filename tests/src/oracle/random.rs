//! Random worlds and packets, crowded into few addresses and ports so that rules overlap.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fastrand::Rng;
use ipnet::IpNet;

use super::{Node, Ports, Probe, Role, Rule, Selector, World};
use crate::packets::{ICMP, ICMPV6, SCTP, TCP, UDP};

const PORTS: [u16; 10] = [1, 22, 255, 256, 2379, 10250, 32767, 32768, 50000, 65535];
const PORTLESS: [u8; 7] = [4, 47, 50, 51, 89, 112, 255];
/// The ends of the space, an IPv4-mapped address, and both sides of the edge of a /64.
const IPV4_CENTRES: [u32; 5] = [0, 0x0a00_0000, 0x0a00_ff00, 0xc0a8_0100, u32::MAX];
const IPV6_CENTRES: [u128; 5] =
    [0x100, 0xffff_0a00_0000, 0xfd00 << 112, 0xfd00 << 112 | 1 << 64, 0x2001_0db8 << 96 | 1 << 63];

/// The links that random packets use, and globs that tell them apart in several ways.
pub const LINKS: [&str; 2] = ["eth0", "wan10"];
const GLOBS: [&str; 8] = ["eth0", "eth*", "wan10", "w*", "*0", "???0", "[ew]?0", "wg[01]"];
pub(super) const LIMITS: [&str; 2] = ["100000/second", "1000000/minute"];
/// No two of these types are neighbours, nor two of the codes, so that each counts as one in a rule's width.
const MESSAGES: [(u8, u8); 8] =
    [(ICMP, 0), (ICMP, 3), (ICMP, 8), (ICMP, 13), (ICMPV6, 1), (ICMPV6, 128), (ICMPV6, 135), (ICMPV6, 200)];
const CODES: [u8; 4] = [0, 0, 4, 255];

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn several<T>(rng: &mut Rng, count: std::ops::Range<usize>, mut make: impl FnMut(&mut Rng) -> T) -> Vec<T> {
    (0..rng.usize(count)).map(|_| make(rng)).collect()
}

fn address(rng: &mut Rng, is_ipv6: bool) -> IpAddr {
    let reach = pick(rng, &[3, 3, 20, 200]);
    let offset = rng.i32(-reach..=reach);
    match is_ipv6 {
        true => Ipv6Addr::from_bits(pick(rng, &IPV6_CENTRES).wrapping_add_signed(offset.into())).into(),
        false => Ipv4Addr::from_bits(pick(rng, &IPV4_CENTRES).wrapping_add_signed(offset)).into(),
    }
}

fn any_address(rng: &mut Rng) -> IpAddr {
    let is_ipv6 = rng.bool();
    address(rng, is_ipv6)
}

fn cidr(rng: &mut Rng) -> IpNet {
    let address = any_address(rng);
    let bits: u8 = if address.is_ipv6() { 128 } else { 32 };
    let anything = rng.u8(..=bits);
    IpNet::new(address, bits - pick(rng, &[0, 0, 1, 2, 4, 8, bits / 2, anything])).unwrap().trunc()
}

fn range(rng: &mut Rng) -> String {
    let is_ipv6 = rng.bool();
    let (one, other) = (address(rng, is_ipv6), address(rng, is_ipv6));
    // A wide range is hundreds of CIDRs, which makes the oracle slow.
    let is_near = IpNet::new(one, if is_ipv6 { 112 } else { 16 }).unwrap().contains(&other);
    let other = if is_near { other } else { one };
    format!("{}-{}", one.min(other), one.max(other))
}

fn port(rng: &mut Rng) -> u16 {
    pick(rng, &PORTS).saturating_add_signed(rng.i16(-1..=1))
}

fn ports(rng: &mut Rng) -> Ports {
    let (protocol, one, other) = (pick(rng, &[TCP, TCP, UDP, SCTP]), port(rng).max(1), port(rng).max(1));
    match rng.u8(..46) {
        0 => Ports::Any,
        1 | 2 => Ports::Protocol(protocol),
        3 | 4 => Ports::Icmp,
        5..8 => Ports::Ping,
        8..12 => Ports::Protocol(pick(rng, &PORTLESS)),
        12..20 => Ports::Range(protocol, one.min(other), one.max(other)),
        20..26 => {
            let (protocol, kind) = pick(rng, &MESSAGES);
            Ports::Message(protocol, kind, rng.bool().then(|| pick(rng, &CODES)))
        }
        _ => Ports::Range(protocol, one, one),
    }
}

impl World {
    /// `own` are the addresses of the Node that filters. It has from half of `most` rules to `most`.
    pub fn random(rng: &mut Rng, own: &[IpAddr], most: usize) -> Self {
        let mut world = Self::default();
        let node = |rng: &mut Rng| Node {
            pool: rng.bool().then(|| rng.u8(..3)),
            addresses: several(rng, 0..3, any_address),
            pod_cidrs: several(rng, 0..2, cidr),
        };
        world.nodes = several(rng, 1..30, node);
        world.nodes[0].addresses = own.into();
        for number in 0..rng.usize(1..5) {
            let (one, other) = (rng.u8(..3), rng.u8(..3));
            use Selector::{DoesNotExist, Everything, Exists, In, Is, NotIn};
            let selector =
                pick(rng, &[Everything, Is(one), In(one, other), NotIn(one), Exists, DoesNotExist]);
            let selector = (rng.u8(..4) != 0).then_some(selector);
            world.roles.push(Role {
                name: format!("role-{number}"),
                selector,
                cidrs: several(rng, 0..3, cidr),
            });
        }
        for name in &["lan", "partners", "pods"][..rng.usize(..=3)] {
            world.networks.push(((*name).into(), several(rng, 0..12, cidr)));
        }
        let has_third_policy = match rng.u8(..4) {
            0 => true,
            mode => {
                world.is_audit_only = mode == 1;
                false
            }
        };
        if has_third_policy && rng.bool() {
            world.redefined = Some(Role { cidrs: several(rng, 0..3, cidr), ..world.roles[0].clone() });
        }
        let policies = if has_third_policy { &["a", "b", "c"][..] } else { &["a", "b"] };
        let has_egress = rng.bool();
        world.rules =
            (0..rng.usize(most / 2..=most)).map(|number| world.random_rule(rng, number, most)).collect();
        // A policy that tells no links apart takes other paths through the product.
        let has_interfaces = rng.u8(..3) != 0;
        for rule in &mut world.rules {
            rule.interfaces.take_if(|_| !has_interfaces);
            (rule.policy, rule.is_egress) = (pick(rng, policies), has_egress && rng.u8(..3) == 0);
            if rule.is_egress {
                let from = rule.to.take().unwrap_or(vec!["any".into()]);
                rule.to = Some(std::mem::replace(&mut rule.from, from));
            } else if let Some(to) = rule.to.as_mut().filter(|_| rng.u8(..3) == 0) {
                to.push("self".into());
            }
        }
        world
    }

    /// The more rules, the fewer are sweeping, or the first few would decide everything.
    pub fn random_rule(&self, rng: &mut Rng, number: usize, crowd: usize) -> Rule {
        let role = |rng: &mut Rng| self.roles[rng.usize(..self.roles.len())].name.clone();
        let peer = |rng: &mut Rng| match rng.usize(..10 + crowd / 10) {
            0 => "any".into(),
            1 => "nodes".into(),
            2 => "pods".into(),
            3..6 => role(rng),
            6 | 7 if !self.networks.is_empty() => self.networks[rng.usize(..self.networks.len())].0.clone(),
            8 => range(rng),
            _ => cidr(rng).to_string(),
        };
        Rule {
            policy: pick(rng, &["a", "b"]),
            name: format!("rule-{number}"),
            roles: (rng.u8(..4) == 0).then(|| several(rng, 0..3, role)),
            from: several(rng, 0..4, peer),
            to: (rng.u8(..4) == 0).then(|| several(rng, 0..3, peer)),
            except: if rng.u8(..3) == 0 { several(rng, 0..3, peer) } else { Vec::new() },
            interfaces: (rng.u8(..4) == 0).then(|| several(rng, 0..3, |rng| pick(rng, &GLOBS))),
            ports: several(rng, 0..4, ports),
            limit: (rng.u8(..5) == 0).then(|| pick(rng, &LIMITS)),
            description: rng.bool().then(|| format!("about: {number}")),
            denies: rng.u8(..3) == 0,
            priority: rng.bool().then(|| pick(rng, &[0, 999, 1000, 1001, 65535])),
            has_expired: (rng.u8(..6) == 0).then(|| rng.bool()),
            logs: rng.u8(..8) == 0,
            ..Rule::default()
        }
    }

    pub fn random_probe(&self, rng: &mut Rng) -> Probe {
        let is_ipv6 = rng.bool();
        let own = self.nodes[0].addresses.iter().find(|own| own.is_ipv6() == is_ipv6);
        let to = own.copied().filter(|_| rng.bool()).unwrap_or_else(|| address(rng, is_ipv6));
        let (protocol, port) = match rng.u8(..11) {
            0 => (pick(rng, &PORTLESS), 0),
            1 | 2 if is_ipv6 => (ICMPV6, pick(rng, &[1, 128, 128, 129, 135, 200])),
            1 | 2 => (ICMP, pick(rng, &[0, 3, 8, 8, 13, 200])),
            _ => (pick(rng, &[TCP, TCP, UDP, SCTP]), port(rng)),
        };
        let (is_egress, peer) = (rng.u8(..3) == 0, address(rng, is_ipv6));
        let (from, to) = if is_egress { (to, peer) } else { (peer, to) };
        let (code, link) = (pick(rng, &CODES), pick(rng, &LINKS));
        Probe { is_egress, from, to, is_local: !is_egress && self.is_local(to), protocol, port, code, link }
    }
}
