//! Turning the names on the command line into a packet's two addresses.

use std::net::IpAddr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ipnet::IpNet;
use rolewall_policy::cluster::{Node, NodeFields, Snapshot};
use rolewall_policy::diagnostic::suggestion;
use rolewall_policy::net::{ICMPV6, ProtoPort, looks_like_address, parse_prefix};

#[derive(Clone, Debug)]
pub enum Host {
    Address(IpAddr),
    Node(String),
    /// A pod or a Service, as `NAMESPACE/NAME`.
    Object(String),
}

pub fn host(text: &str) -> Result<Host, &'static str> {
    let text = text.trim();
    match (text.parse(), text.split_once('/')) {
        (Ok(address), _) => Ok(Host::Address(address)),
        (_, Some((namespace, _))) if !looks_like_address(namespace) && parse_prefix(text).is_none() => {
            Ok(Host::Object(text.into()))
        }
        _ if looks_like_address(text) => {
            Err("write one address, such as 10.0.0.1, or a Node's name, or NAMESPACE/NAME")
        }
        _ => Ok(Host::Node(text.into())),
    }
}

pub fn named<'a>(name: &str, nodes: &'a [Node], instead: &str) -> Result<&'a Node> {
    nodes.iter().find(|node| node.name == name).ok_or_else(|| {
        let fix = suggestion(name, nodes.iter().map(|node| node.name.as_str()));
        anyhow!("no Node is named {name:?}; {}", fix.unwrap_or(format!("check --nodes, or {instead}")))
    })
}

/// The source and the destination, in a family that both have: IPv4, if there is a choice and `port` is not
/// ICMPv6. An end that is not given is one of the node's `own` addresses.
pub fn ends(
    [from, to]: [Option<&Host>; 2],
    port: ProtoPort,
    own: &[IpAddr],
    cluster: &Snapshot,
) -> Result<[Option<IpAddr>; 2]> {
    let of_node = |name: &str| {
        let addresses = &named(name, cluster.nodes(), "give an address")?.addresses;
        ensure!(!addresses.is_empty(), "Node {name:?} has no address; give one in place of its name");
        Ok(addresses.clone())
    };
    let choices = |host: Option<&Host>, is_destination: bool| match host {
        Some(Host::Address(address)) => Ok(vec![*address]),
        Some(Host::Node(name)) => of_node(name),
        Some(Host::Object(name)) => {
            let objects = &cluster.objects;
            let service =
                objects.services.iter().find(|service| is_destination && service.meta.to_string() == *name);
            match (service, objects.pods.iter().find(|pod| pod.meta.to_string() == *name)) {
                (Some(service), _) if service.ports.contains(&port) && !service.addresses.is_empty() => {
                    Ok(service.addresses.to_vec())
                }
                (Some(service), _) if service.node_ports.contains(&port) => Ok(own.to_vec()),
                (Some(service), _) => {
                    let at_addresses = service.ports.iter().filter(|_| !service.addresses.is_empty());
                    let ports: Vec<_> =
                        at_addresses.chain(&service.node_ports).map(ToString::to_string).collect();
                    bail!("the Service {name:?} does not publish {port}; it publishes [{}]", ports.join(", "))
                }
                // Such a pod is on the host's network.
                (_, Some(pod)) if pod.addresses.is_empty() => of_node(&pod.node),
                (_, Some(pod)) => Ok(pod.addresses.clone()),
                _ => bail!(
                    "no running pod or published Service is named {name:?}; check --objects, or give an address"
                ),
            }
        }
        None => Ok(own.to_vec()),
    };
    let choices = [choices(from, false)?, choices(to, true)?];
    let mut pairs = [IpAddr::is_ipv4, IpAddr::is_ipv6]
        .map(|is_of_family| choices.each_ref().map(|addresses| addresses.iter().copied().find(is_of_family)));
    if port.protocol == ICMPV6 {
        pairs.reverse();
    }
    // Only the node's own address may stay unknown.
    let has_those_given = |[source, destination]: &[Option<IpAddr>; 2]| {
        (source.is_some() || from.is_none()) && (destination.is_some() || to.is_none())
    };
    let best = pairs.into_iter().filter(has_those_given).min_by_key(|pair| pair.contains(&None));
    best.context("--from and --to must both be IPv4 or both IPv6; a Node needs an address of that family")
}

/// Gives the Node of a pod at one of `addresses` that address as a podCIDR. Its node takes it for a pod, wherever
/// its address lies.
pub fn with_pods_at(addresses: [Option<IpAddr>; 2], cluster: &Snapshot) -> Snapshot {
    let with_pods = |node: &Node| {
        let is_its =
            |&address: &IpAddr| cluster.objects.pod_at(address).is_some_and(|pod| pod.node == node.name);
        let mut fields = NodeFields::clone(node);
        fields.pod_cidrs.extend(addresses.into_iter().flatten().filter(is_its).map(IpNet::from));
        Node::from(fields)
    };
    Snapshot::of_nodes(cluster.nodes().iter().map(with_pods).collect::<Vec<_>>())
        .with_objects(cluster.objects.clone())
}
