//! How long we remember an idle flow: as long as conntrack does.

use rolewall_datapath::layout::Timeouts;

/// This limit on a timeout keeps its sum with the clock within 32 bits. It is over 30 years.
const LONGEST: u32 = 1 << 30;

pub fn timeouts() -> Timeouts {
    Timeouts {
        tcp: longest(432_000, &["tcp_timeout_established"]),
        tcp_transient: longest(
            120,
            &[
                "tcp_timeout_syn_sent",
                "tcp_timeout_fin_wait",
                "tcp_timeout_close_wait",
                "tcp_timeout_time_wait",
            ],
        ),
        udp: longest(120, &["udp_timeout", "udp_timeout_stream"]),
        sctp: longest(210, &["sctp_timeout_established"]),
        icmp: longest(30, &["icmp_timeout", "icmpv6_timeout"]),
        other: longest(600, &["generic_timeout", "gre_timeout_stream"]),
    }
}

fn longest(default: u32, settings: &[&str]) -> u32 {
    settings.iter().copied().filter_map(conntrack_setting).max().unwrap_or(default).clamp(1, LONGEST)
}

/// Reads a sysctl of conntrack's. It is missing until the module is loaded, and then has the
/// kernel's default.
pub fn conntrack_setting(name: &str) -> Option<u32> {
    std::fs::read_to_string(format!("/proc/sys/net/netfilter/nf_conntrack_{name}")).ok()?.trim().parse().ok()
}
