//! What Felix does with the packets of its own tunnels, whatever a normal policy says.

use rolewall_policy::api::Action;
use rolewall_policy::net::Direction::{Egress, Ingress};
use rolewall_policy::net::protocol::UDP;
use rolewall_policy::net::{ALL_IPV4, ALL_IPV6};

use crate::import::draft::{Origin, Rule};
use crate::import::findings::Findings;
use crate::import::peers::{Group, Peers};
use crate::import::ports::{Ports, of_entries, span};
use crate::import::tree::{Result, Tree, addresses};

pub struct Overlay {
    /// These are for every node and link. Nothing gets past them, not even what a pre-DNAT policy has allowed.
    pub denies: Vec<Rule>,
    /// These come before the normal policies.
    pub allows: Vec<Rule>,
}

/// `felix` and `pools` are the specs of the default FelixConfiguration and of the IPPools.
pub fn read(felix: Option<&Tree>, pools: &[&Tree], first: &Tree, findings: &mut Findings) -> Result<Overlay> {
    let external = addresses(felix.map_or(Ok(&[][..]), |spec| spec.list("externalNodesList"))?)?;
    let hosts = Peers::of([Group::nodes(), Group::named("external-nodes", external)]);
    let [ipv4, ipv6] = tunnel_ports(felix, pools)?;
    let tunnels = ipv4.union(&ipv6);
    if pools.is_empty() {
        let fix = "pass the IPPools to get rules for that";
        findings.warn(
            first,
            format!("Felix lets its IPIP and VXLAN overlays in from its hosts, and from no one else; {fix}"),
        );
    }
    if !tunnels.is_empty() {
        let fix = "if Calico uses others, add them to the rules \"overlay\" and \"overlay-strangers\"";
        findings.warn(
            first,
            format!("the overlay is taken to run between the addresses that the Nodes list; {fix}"),
        );
    }

    let mut allows = Vec::new();
    for (name, peer, ports, why) in [
        ("overlay", hosts.clone(), tunnels, "Felix allows its overlay between nodes"),
        (
            "wireguard",
            Peers::any(),
            wireguard_ports(felix)?,
            "Felix leaves it to WireGuard to check its peers",
        ),
    ] {
        allows.extend([Ingress, Egress].map(|direction| Rule {
            peer: peer.clone(),
            ports: ports.clone(),
            ..Rule::unwritten(Origin::Implied, name, direction, Action::Allow, why)
        }));
    }
    let why = "Felix drops its overlay's packets from other hosts";
    let deny = |(sources, ports): (Group, Ports)| Rule {
        peer: Peers::of([sources]).without(hosts.include.clone()),
        ports,
        ..Rule::unwritten(Origin::Implied, "overlay-strangers", Ingress, Action::Deny, why)
    };
    let denies = match ipv4 == ipv6 {
        true => vec![deny((Group::any(), ipv4))],
        false => [(ALL_IPV4.into(), ipv4), (ALL_IPV6.into(), ipv6)].map(deny).into(),
    };
    Ok(Overlay { denies, allows })
}

/// The ports of IPIP and VXLAN in IPv4 and in IPv6. Felix's own switches override the pools.
fn tunnel_ports(felix: Option<&Tree>, pools: &[&Tree]) -> Result<[Ports; 2]> {
    let a_pool_has = |key, is_ipv6| {
        let is_of_family = |pool: &&&Tree| {
            pool.need("cidr").and_then(Tree::text).is_ok_and(|cidr| cidr.contains(':') == is_ipv6)
        };
        pools
            .iter()
            .filter(is_of_family)
            .filter_map(|pool| pool.filled(key))
            .any(|mode| mode.text() != Ok("Never"))
    };
    let vxlan = udp_port(felix, "vxlanPort", 4789)?;
    let ipip =
        only_if(flag(felix, "ipipEnabled")?.unwrap_or(a_pool_has("ipipMode", false)), of_entries("ipip"));
    let switch = flag(felix, "vxlanEnabled")?;
    let [ipv4, ipv6] = [false, true]
        .map(|is_ipv6| only_if(switch.unwrap_or(a_pool_has("vxlanMode", is_ipv6)), vxlan.clone()));
    Ok([ipv4.union(&ipip), ipv6])
}

fn wireguard_ports(felix: Option<&Tree>) -> Result<Ports> {
    let mut ports = Ports::default();
    for (switch, key, default) in [
        ("wireguardEnabled", "wireguardListeningPort", 51820),
        ("wireguardEnabledV6", "wireguardListeningPortV6", 51821),
    ] {
        ports = ports.union(&only_if(flag(felix, switch)? == Some(true), udp_port(felix, key, default)?));
    }
    Ok(ports)
}

fn flag(felix: Option<&Tree>, key: &str) -> Result<Option<bool>> {
    felix.map_or(Ok(None), |spec| spec.flag(key))
}

fn udp_port(felix: Option<&Tree>, key: &str, default: u16) -> Result<Ports> {
    let port = felix.and_then(|spec| spec.get(key)).map_or(Ok(default), |port| port.number("a port"))?;
    Ok([span(UDP, port, port)].into_iter().collect())
}

fn only_if(is_on: bool, ports: Ports) -> Ports {
    if is_on { ports } else { Ports::default() }
}
