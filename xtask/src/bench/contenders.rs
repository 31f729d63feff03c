//! A controller for each firewall, with a sender cabled to it.

use aya::programs::TcAttachType;
use rolewall_lab::neighbour::{Neighbour, Position};
use rolewall_lab::packets::Wire;
use rolewall_lab::{Agent, Backend, CONTROLLER, Host, Lab, scale};

pub const XDP_FILTER: &str = "xdp-filter";
pub const STATEFUL_NFTABLES: &str = "stateful nftables";
const XDP_FLOOR: &str = "XDP floor";
const TC_FLOOR: &str = "tc floor";
const NFTABLES_FLOOR: &str = "nftables floor";

/// The example policy for a controller, written as the nftables wiki advises for a server.
const RULESET: &str = "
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Program {
    Xdp(u32),
    Tc(u32),
}

/// Which packets it gives the policy's verdict on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Handles {
    Both,
    Dropped,
    Allowed,
}

pub struct Contender {
    pub name: &'static str,
    /// The contender that does nothing on the same hook.
    pub floor: &'static str,
    pub handles: Handles,
    pub node: Host,
    pub wire: Wire,
    pub program: Option<Program>,
    pub agent: Option<Agent>,
    _sender: Host,
    neighbour: Option<Neighbour>,
}

impl Contender {
    fn new(lab: &Lab, name: &'static str, floor: &'static str, handles: Handles) -> Self {
        let (node, sender) = (lab.bare_host("node"), lab.bare_host("sender"));
        sender.set("ipv6/conf/default/disable_ipv6", "1");
        node.cable("eth0", &sender, "eth0");
        node.join("eth0", CONTROLLER);
        node.sh("ip route add default dev eth0");
        let wire = sender.wire("eth0");
        Self {
            name,
            floor,
            handles,
            node,
            wire,
            program: None,
            agent: None,
            _sender: sender,
            neighbour: None,
        }
    }

    pub fn takes(&self, is_allowed: bool) -> bool {
        self.handles != if is_allowed { Handles::Dropped } else { Handles::Allowed }
    }

    fn xdp_program(&self) -> Option<Program> {
        Some(Program::Xdp(self.node.link("eth0")["xdp"]["prog"]["id"].as_u64()? as u32))
    }
}

pub fn all(lab: &Lab) -> Vec<Contender> {
    let mut contenders = Vec::new();
    for (handles, verb) in [(Handles::Dropped, "drop"), (Handles::Allowed, "pass")] {
        let [mut xdp, mut tc, nftables] =
            [XDP_FLOOR, TC_FLOOR, NFTABLES_FLOOR].map(|name| Contender::new(lab, name, name, handles));
        let neighbour = xdp.neighbour.insert(Neighbour::new(&xdp.node, "eth0"));
        xdp.program = Some(Program::Xdp(neighbour.attach_xdp(&format!("xdp_{verb}_all"))));
        let neighbour = tc.neighbour.insert(Neighbour::new(&tc.node, "eth0"));
        tc.program = Some(Program::Tc(neighbour.attach_tc(
            &format!("tc_{verb}_all"),
            TcAttachType::Ingress,
            Position::First,
        )));
        let policy = if handles == Handles::Dropped { "drop" } else { "accept" };
        nftables.node.nft(&format!("table inet floor {{ chain early {{ type filter hook prerouting priority raw; iif lo accept; {policy}; }}; }}"));
        contenders.extend([xdp, tc, nftables]);
    }

    // It cannot tell sources apart for each port, or replies from requests, so it closes etcd to all.
    let mut xdp_filter = Contender::new(lab, XDP_FILTER, XDP_FLOOR, Handles::Both);
    xdp_filter.node.sh("xdp-filter load eth0 --mode native; xdp-filter port 2379");
    xdp_filter.program = xdp_filter.xdp_program();
    let nftables = Contender::new(lab, STATEFUL_NFTABLES, NFTABLES_FLOOR, Handles::Both);
    nftables.node.nft(RULESET);
    contenders.extend([xdp_filter, nftables]);

    for (name, floor, backend, is_large) in [
        ("rolewall xdp", XDP_FLOOR, Backend::Xdp, false),
        ("rolewall tc", TC_FLOOR, Backend::Tc, false),
        ("rolewall nftables", NFTABLES_FLOOR, Backend::Nftables, false),
        ("rolewall xdp, large", XDP_FLOOR, Backend::Xdp, true),
        ("rolewall tc, large", TC_FLOOR, Backend::Tc, true),
        ("rolewall nftables, large", NFTABLES_FLOOR, Backend::Nftables, true),
    ] {
        let mut contender = Contender::new(lab, name, floor, Handles::Both);
        let mut launch = contender.node.agent(backend);
        if is_large {
            launch = launch.with_policy(&scale::policy(1000)).with_nodes(&scale::nodes(5000));
        }
        let agent = contender.agent.insert(launch.start());
        contender.program = match backend {
            Backend::Tc => Some(Program::Tc(agent.tc_program("eth0"))),
            _ => contender.xdp_program(),
        };
        contenders.push(contender);
    }
    contenders
}
