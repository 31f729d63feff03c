//! A large cluster around the example policy.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde_json::json;

use crate::{EXAMPLE_NODES, EXAMPLE_POLICY};

/// Each is a role, and every Node is in one.
pub const POOLS: usize = 50;
pub const FIRST_PORT: u16 = 20_000;
const LISTS: usize = 10;
const FULL_NODE: &str = include_str!("scale-node.yaml");

/// Scattered, so that they do not merge into a few ranges.
pub fn node_addresses(number: usize) -> (Ipv4Addr, Ipv6Addr) {
    let scattered = (number as u32).wrapping_mul(0x9e37_79b1) & 0x3f_ffff;
    let ipv6 = 0xfd64 << 112 | u128::from(scattered & 0xff) << 64 | (u128::from(scattered) * 0x1_0001_0001);
    (Ipv4Addr::from_bits(0x6440_0000 | scattered), ipv6.into())
}

fn pod_cidrs(number: usize) -> [String; 2] {
    [format!("172.{}.{}.0/25", 16 + number / 256, number % 256), format!("fd72:{number:x}::/64")]
}

/// The example's Nodes and `count` more. Node `n` is in pool `n % POOLS`.
pub fn nodes(count: usize) -> String {
    let node = |number| {
        let (ipv4, ipv6) = node_addresses(number);
        json!({
            "metadata": {"name": format!("node-{number}"), "labels": {"pool": format!("p{}", number % POOLS)}},
            "spec": {"podCIDRs": pod_cidrs(number)},
            "status": {"addresses": [{"type": "InternalIP", "address": ipv4}, {"type": "InternalIP", "address": ipv6}]},
        })
    };
    format!(
        "{EXAMPLE_NODES}---\n{}\n",
        json!({"kind": "List", "items": (0..count).map(node).collect::<Vec<_>>()})
    )
}

/// The same Nodes as `kubectl get nodes -o yaml` prints them, with all that a kubelet reports.
pub fn nodes_in_full(count: usize) -> String {
    let items: String = (0..count).map(node_in_full).collect();
    format!(
        "{EXAMPLE_NODES}---\napiVersion: v1\nitems:\n{items}kind: List\nmetadata:\n  resourceVersion: \"\"\n"
    )
}

/// As an item of a YAML list.
pub fn node_in_full(number: usize) -> String {
    let ((ipv4, ipv6), [pods4, pods6]) = (node_addresses(number), pod_cidrs(number));
    let fields = [
        ("NAME", format!("node-{number}")),
        ("POOL", format!("p{}", number % POOLS)),
        ("IPV4", ipv4.to_string()),
        ("IPV6", ipv6.to_string()),
        ("PODS4", pods4),
        ("PODS6", pods6),
    ];
    fields.iter().fold(FULL_NODE.to_owned(), |text, (key, value)| text.replace(&format!("${key}"), value))
}

/// The example's rules and `count` more. Rule `n` opens TCP port `FIRST_PORT + n` to pool `n % POOLS`,
/// and every third also to the office.
pub fn policy(count: usize) -> String {
    with_rules(count, |rule| {
        let (pool, port) = (rule % POOLS, usize::from(FIRST_PORT) + rule);
        let office = if rule % 3 == 0 { ", office" } else { "" };
        format!("from: [pool-{pool}{office}], ports: [{port}/tcp]")
    })
}

/// The example's rules and `count` more, of which each pool has its own. Their ports overlap, some deny
/// a part of what others allow, and some name a destination.
pub fn policy_by_pool(count: usize) -> String {
    with_rules(count, |rule| {
        let (pool, turn, peer) = (rule % POOLS, rule / POOLS, rule * 7 % (POOLS - 1));
        let (port, subnet) =
            (usize::from(FIRST_PORT) + pool * 100 + turn * 3, format!("10.{}.{turn}", 100 + pool));
        let rest = match turn % 5 {
            0 => format!("from: [nodes, {subnet}.0/24]"),
            1 => format!("action: deny, from: [pool-{peer}, 10.{}.{}.7]", 100 + pool, turn - 1),
            2 => format!("from: [pool-{peer}, office], to: [{subnet}.0/28]"),
            3 => format!("from: [pods], to: [pool-{pool}, pods]"),
            _ => format!("priority: 500, from: [pool-{peer}]"),
        };
        format!("roles: [pool-{pool}], {rest}, ports: [{port}-{}/tcp]", port + 4)
    })
}

/// An address and a length, in each family by turns. No two overlap or touch a Node's.
pub fn prefix(number: usize) -> (IpAddr, usize) {
    let (scattered, variety) = ((number as u32).wrapping_mul(0x9e37_79b1), number / 2 % 5);
    if number.is_multiple_of(2) {
        (Ipv4Addr::from_bits((16 << 24) + ((scattered & 0x3f_ffff) << 8)).into(), 24 + 2 * variety)
    } else {
        (Ipv6Addr::from_bits(0x2a00 << 112 | u128::from(scattered) << 80).into(), 48 + 4 * variety)
    }
}

/// `base` with the added rules of [`policy`], and `prefixes` in ten lists. Half of the lists are denied
/// everything, and each of the others may reach a port.
pub fn enlarged(base: &str, rules: usize, prefixes: usize) -> String {
    let mut text = policy(rules).replacen(EXAMPLE_POLICY, base, 1);
    for list in 0..LISTS {
        let port = usize::from(FIRST_PORT) - 1 - list;
        let rule =
            if list % 2 == 0 { "action: deny, ports: [any]".into() } else { format!("ports: [{port}/tcp]") };
        writeln!(text, "    - {{name: list-{list}, from: [list-{list}], {rule}}}").unwrap();
    }
    text += "  networks:\n";
    for list in 0..LISTS {
        writeln!(text, "    list-{list}:").unwrap();
        for (address, length) in (prefixes * list / LISTS..prefixes * (list + 1) / LISTS).map(prefix) {
            writeln!(text, "      - \"{address}/{length}\"").unwrap();
        }
    }
    text
}

fn with_rules(count: usize, fields: impl Fn(usize) -> String) -> String {
    let mut text = format!("{EXAMPLE_POLICY}---\napiVersion: rolewall.dev/v1alpha1\nkind: RolePolicy\n");
    text += "metadata: {name: large}\nspec:\n  roles:\n";
    for pool in 0..POOLS {
        writeln!(text, "    pool-{pool}: {{nodeSelector: {{matchLabels: {{pool: p{pool}}}}}}}").unwrap();
    }
    text += "  ingress:\n";
    for rule in 0..count {
        writeln!(text, "    - {{name: rule-{rule}, {}}}", fields(rule)).unwrap();
    }
    text
}
