//! A large cluster around the example policy.

use std::fmt::Write;
use std::net::{Ipv4Addr, Ipv6Addr};

use serde_json::json;

use crate::{EXAMPLE_NODES, EXAMPLE_POLICY};

/// Each is a role, and every Node is in one.
pub const POOLS: usize = 50;
pub const FIRST_PORT: u16 = 20_000;

/// Scattered, so that they do not merge into a few ranges.
pub fn node_addresses(number: usize) -> (Ipv4Addr, Ipv6Addr) {
    let scattered = (number as u32).wrapping_mul(0x9e37_79b1) & 0x3f_ffff;
    let ipv6 = 0xfd64 << 112 | u128::from(scattered & 0xff) << 64 | (u128::from(scattered) * 0x1_0001_0001);
    (Ipv4Addr::from_bits(0x6440_0000 | scattered), ipv6.into())
}

/// The example's Nodes and `count` more. Node `n` is in pool `n % POOLS`.
pub fn nodes(count: usize) -> String {
    let node = |number| {
        let (ipv4, ipv6) = node_addresses(number);
        json!({
            "metadata": {"name": format!("node-{number}"), "labels": {"pool": format!("p{}", number % POOLS)}},
            "spec": {"podCIDRs": [format!("172.{}.{}.0/25", 16 + number / 256, number % 256), format!("fd72:{number:x}::/64")]},
            "status": {"addresses": [{"type": "InternalIP", "address": ipv4}, {"type": "InternalIP", "address": ipv6}]},
        })
    };
    format!(
        "{EXAMPLE_NODES}---\n{}\n",
        json!({"kind": "List", "items": (0..count).map(node).collect::<Vec<_>>()})
    )
}

/// The example's rules and `count` more. Rule `n` opens TCP port `FIRST_PORT + n` to pool `n % POOLS`,
/// and every third also to the office.
pub fn policy(count: usize) -> String {
    let mut text = format!("{EXAMPLE_POLICY}---\napiVersion: rolewall.dev/v1alpha1\nkind: RolePolicy\n");
    text += "metadata: {name: large}\nspec:\n  roles:\n";
    for pool in 0..POOLS {
        writeln!(text, "    pool-{pool}: {{nodeSelector: {{matchLabels: {{pool: p{pool}}}}}}}").unwrap();
    }
    text += "  ingress:\n";
    for rule in 0..count {
        let (pool, port) = (rule % POOLS, usize::from(FIRST_PORT) + rule);
        let office = if rule % 3 == 0 { ", office" } else { "" };
        writeln!(text, "    - {{name: rule-{rule}, from: [pool-{pool}{office}], ports: [{port}/tcp]}}")
            .unwrap();
    }
    text
}
