//! What each contender enforces.

use std::process::Command;

use anyhow::{Result, ensure};
use rolewall_lab::{EXAMPLE_POLICY, binary, egress_policy, in_audit_mode, policy};

/// The large size.
pub const RULES: usize = 1000;
pub const NODES: usize = 5000;
pub const PREFIXES: usize = 100_000;
pub const FLOWS: u32 = 100_000;

pub const INIT_TYPHOON: &str = "init typhoon --role controller=10.20.0.0/28 --role worker=10.20.1.0/24";

pub fn typhoon() -> Result<String> {
    let output = Command::new(binary()).args(INIT_TYPHOON.split(' ')).output()?;
    ensure!(output.status.success(), "init failed: {}", String::from_utf8_lossy(&output.stderr));
    // The large policy names it.
    Ok(String::from_utf8(output.stdout)?
        .replace("  networks:\n", "  networks:\n    office: [10.20.8.0/24]\n"))
}

pub fn audit_alone() -> String {
    in_audit_mode(EXAMPLE_POLICY)
}

/// A trial of narrower rules, which the benchmark's allowed packets still pass.
pub fn audit_beside_enforce() -> String {
    let trial = "{name: no-office, action: deny, from: [office, pods], ports: [10250/tcp, 8472/udp]}";
    let head = "apiVersion: rolewall.dev/v1alpha1\nkind: RolePolicy\nmetadata: {name: trial}";
    format!("{EXAMPLE_POLICY}---\n{head}\nspec: {{mode: Audit, ingress: [{trial}]}}\n")
}

pub fn with_egress_rules() -> String {
    let rules = [
        "name: cluster, to: [nodes, pods], ports: [any]",
        "name: dns, to: [10.20.8.53], ports: [53/udp, 53/tcp]",
        "name: rest, action: deny, priority: 65535, to: [any], ports: [any]",
    ];
    egress_policy(&[], &rules)
}

/// It logs the SYNs that the benchmark has dropped.
pub fn with_log() -> String {
    policy(&["name: noisy, action: deny, priority: 2000, from: [any], ports: [2379/tcp], log: true"])
}

/// The example policy for a controller, written as the nftables wiki advises for a server.
pub const EXAMPLE_NFTABLES: &str = "
    table inet filter {
        set controllers4 { type ipv4_addr; flags interval; elements = { 10.20.0.0/28 } }
        set controllers6 { type ipv6_addr; flags interval; elements = { fd20::/124 } }
        set nodes4 { type ipv4_addr; flags interval; elements = { 10.20.0.0/28, 10.20.1.0/24, 10.20.5.1 } }
        set nodes6 { type ipv6_addr; flags interval; elements = { fd20::/124, fd20::1:0/112, fd20::5:1 } }
        chain input {
            type filter hook input priority filter; policy drop
            ct state vmap { established : accept, related : accept, invalid : drop }
            iif lo accept
            icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert, nd-router-advert } accept
            tcp dport 10255 counter drop
            tcp dport 6443 counter accept
            tcp dport 22 ip saddr 10.20.8.0/24 counter accept
            tcp dport 22 ip6 saddr fd20::8:0/112 counter accept
            tcp dport 2379-2380 ip saddr @controllers4 counter accept
            tcp dport 2379-2380 ip6 saddr @controllers6 counter accept
            tcp dport { 9790, 10250 } ip saddr 10.244.0.0/16 counter accept
            tcp dport { 9790, 10250 } ip6 saddr fd44::/32 counter accept
            ip saddr @nodes4 jump from_nodes
            ip6 saddr @nodes6 jump from_nodes
            counter
        }
        chain from_nodes {
            udp dport { 4789, 8472 } counter accept
            tcp dport { 4240, 9790, 10250 } counter accept
            icmp type echo-request counter accept
            icmpv6 type echo-request counter accept
        }
    }";

/// The Typhoon profile for a controller, in the same way.
pub const TYPHOON_NFTABLES: &str = "
    table inet filter {
        set workers4 { type ipv4_addr; flags interval; elements = { 10.20.1.0/24, 10.20.5.1 } }
        set workers6 { type ipv6_addr; elements = { fd20::1:1, fd20::5:1 } }
        chain input {
            type filter hook input priority filter; policy drop
            ct state vmap { established : accept, related : accept, invalid : drop }
            iif lo accept
            icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert, nd-router-advert } accept
            tcp dport { 22, 6443 } counter accept
            ip saddr vmap { 10.20.0.0/28 : jump from_controllers, 10.244.0.0/22 : jump scrapes }
            ip saddr @workers4 jump from_workers
            ip6 saddr @workers6 jump from_workers
            ip6 saddr fd44::/63 jump scrapes
            counter
        }
        chain from_controllers {
            udp dport { 4789, 8472 } counter accept
            tcp dport { 2379-2380, 10250 } counter accept
            meta l4proto { icmp, ipv6-icmp } counter accept
        }
        chain from_workers {
            udp dport { 4789, 8472 } counter accept
            meta l4proto { icmp, ipv6-icmp } counter accept
            jump scrapes
        }
        chain scrapes {
            tcp dport { 2381, 9100, 9790, 10249-10252, 10257, 10259 } counter accept
        }
    }";

/// The IPv4 half of the example policy for a controller, as a script.
pub const EXAMPLE_IPTABLES: &str = "
    ipset create controllers hash:net
    ipset add controllers 10.20.0.0/28
    ipset create nodes hash:net
    for network in 10.20.0.0/28 10.20.1.0/24 10.20.5.1; do ipset add nodes $network; done
    iptables -P INPUT DROP
    iptables -A INPUT -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT
    iptables -A INPUT -m conntrack --ctstate INVALID -j DROP
    iptables -A INPUT -i lo -j ACCEPT
    iptables -A INPUT -p tcp --dport 10255 -j DROP
    iptables -A INPUT -p tcp --dport 6443 -j ACCEPT
    iptables -A INPUT -p tcp --dport 22 -s 10.20.8.0/24 -j ACCEPT
    iptables -A INPUT -p tcp --dport 2379:2380 -m set --match-set controllers src -j ACCEPT
    iptables -A INPUT -p tcp -m multiport --dports 9790,10250 -s 10.244.0.0/16 -j ACCEPT
    iptables -A INPUT -p udp -m multiport --dports 4789,8472 -m set --match-set nodes src -j ACCEPT
    iptables -A INPUT -p tcp -m multiport --dports 4240,9790,10250 -m set --match-set nodes src -j ACCEPT
    iptables -A INPUT -p icmp --icmp-type echo-request -m set --match-set nodes src -j ACCEPT";
