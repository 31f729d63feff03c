//! `rolewall explain`, which says what becomes of one packet, and why.

mod answer;

use std::net::IpAddr;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use rolewall_analysis::explain::{Packet, explain};
use rolewall_policy::cluster::{Identity, Membership, Node, PeerGroup, Snapshot};
use rolewall_policy::diagnostic::suggestion;
use rolewall_policy::net::{ALL_IPV4, ALL_IPV6, Direction, ProtoPort, looks_like_address};
use rolewall_policy::resolve::{Peer, PolicySet};
use rolewall_sources::files::Files;
use rolewall_sources::once::read_some_policies;

use self::answer::Answer;
use crate::output::Output;

#[derive(Debug, clap::Args)]
#[command(group(clap::ArgGroup::new("filtering_node").required(true).args(["node", "roles"])))]
pub struct Arguments {
    #[command(flatten)]
    files: Files,
    /// The Node that filters the packet
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// The role of the node that filters the packet; may be repeated
    #[arg(long = "role", value_name = "ROLE", value_delimiter = ',')]
    roles: Vec<String>,
    /// The packet leaves the node, for --to
    #[arg(long, requires = "to")]
    egress: bool,
    /// The packet's source: an address or a Node's name [default with --egress: the node itself]
    #[arg(long, value_name = "ADDR", value_parser = host, required_unless_present = "egress")]
    from: Option<Host>,
    /// The packet's destination: an address or a Node's name [default: the node itself]
    #[arg(long, value_name = "ADDR", value_parser = host)]
    to: Option<Host>,
    /// One port or protocol, such as 2379/tcp, ping or esp
    #[arg(long, value_name = "PORT", value_parser = one_port)]
    port: String,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Debug)]
enum Host {
    Address(IpAddr),
    Node(String),
}

fn host(text: &str) -> Result<Host, &'static str> {
    match text.trim().parse() {
        Ok(address) => Ok(Host::Address(address)),
        Err(_) if looks_like_address(text) => Err("write one address, such as 10.0.0.1, or a Node's name"),
        Err(_) => Ok(Host::Node(text.trim().into())),
    }
}

fn one_port(text: &str) -> Result<String, String> {
    ProtoPort::parse_one(text, false).map(|_| text.trim().into())
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let (policies, cluster) = read_some_policies(&arguments.files)?;
    let cluster = cluster.unwrap_or_default();

    let (mut identity, own) = receiver(&arguments, &policies, &cluster)?;
    let [from, to] = ends(&arguments, &own, cluster.nodes())?;
    // A node that is known only by its roles may be at any of their addresses.
    let is_in_its_roles =
        |&to: &IpAddr| policies.whois(to, &cluster).roles.iter().any(|role| arguments.roles.contains(role));
    identity.shared_addresses.extend(to.filter(is_in_its_roles));
    let is_ipv6 = from.or(to).is_some_and(|address| address.is_ipv6());
    let packet = Packet {
        direction: if arguments.egress { Direction::Egress } else { Direction::Ingress },
        from,
        to,
        proto_port: ProtoPort::parse_one(&arguments.port, is_ipv6).map_err(anyhow::Error::msg)?,
        is_for_the_node: arguments.to.is_none()
            || to.is_some_and(|to| is_own(to, &identity, &policies, &cluster)),
    };
    let explanation = explain(&policies, &cluster, &identity, packet, Timestamp::now())?;
    let whois = |address| policies.whois(address, &cluster);
    arguments.output.print(&Answer::new(explanation, packet, arguments.port, whois), Answer::in_words)?;
    Ok(ExitCode::SUCCESS)
}

/// The node that filters the packet, and addresses that it has, or might have.
fn receiver(
    arguments: &Arguments,
    policies: &PolicySet,
    cluster: &Snapshot,
) -> Result<(Identity, Vec<IpAddr>)> {
    let Some(name) = &arguments.node else {
        let memberships = policies.memberships(cluster);
        let addresses = arguments.roles.iter().flat_map(|role| sample_addresses(role, &memberships));
        return Ok((Identity { roles: arguments.roles.clone(), ..Identity::default() }, addresses.collect()));
    };
    let node = named(name, cluster.nodes(), "use --role")?;
    Ok((node.into(), node.addresses.clone()))
}

/// An address of each family that a node of `role` might have.
fn sample_addresses(role: &str, memberships: &[Membership<'_>]) -> Vec<IpAddr> {
    let addresses = memberships.iter().find_map(|membership| {
        let (index, ..) = membership.own_roles().find(|(_, known, _)| known.name == role)?;
        Some(membership.addresses(PeerGroup::Peer(Peer::Role(index))))
    });
    let first_in = |family| Some(addresses.as_ref()?.within(family).next()?.first);
    [ALL_IPV4, ALL_IPV6].into_iter().filter_map(first_in).collect()
}

fn named<'a>(name: &str, nodes: &'a [Node], instead: &str) -> Result<&'a Node> {
    nodes.iter().find(|node| node.name == name).ok_or_else(|| {
        let fix = suggestion(name, nodes.iter().map(|node| node.name.as_str()));
        anyhow!("no Node is named {name:?}; {}", fix.unwrap_or(format!("check --nodes, or {instead}")))
    })
}

/// The source and the destination, in a family that both have: IPv4, if there is a choice.
fn ends(arguments: &Arguments, own: &[IpAddr], nodes: &[Node]) -> Result<[Option<IpAddr>; 2]> {
    let choices = |host: &Option<Host>| match host {
        Some(Host::Address(address)) => Ok(vec![*address]),
        Some(Host::Node(name)) => {
            let addresses = &named(name, nodes, "give an address")?.addresses;
            ensure!(!addresses.is_empty(), "Node {name:?} has no address; give one in place of its name");
            Ok(addresses.clone())
        }
        None => Ok(own.to_vec()),
    };
    let choices = [choices(&arguments.from)?, choices(&arguments.to)?];
    let pairs = [IpAddr::is_ipv4, IpAddr::is_ipv6]
        .map(|is_of_family| choices.each_ref().map(|addresses| addresses.iter().copied().find(is_of_family)));
    // Only the node's own address may stay unknown.
    let has_those_given = |[from, to]: &[Option<IpAddr>; 2]| {
        (from.is_some() || arguments.from.is_none()) && (to.is_some() || arguments.to.is_none())
    };
    let best = pairs.into_iter().filter(has_those_given).min_by_key(|pair| pair.contains(&None));
    best.context("--from and --to must both be IPv4 or both IPv6; a Node needs an address of that family")
}

/// A node that is known only by its roles stands for each Node that has one of them.
fn is_own(address: IpAddr, node: &Identity, policies: &PolicySet, cluster: &Snapshot) -> bool {
    let whois = policies.whois(address, cluster);
    node.addresses.contains(&address)
        || whois.node.is_some() && whois.roles.iter().any(|role| node.roles.contains(role))
}
