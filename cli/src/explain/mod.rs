//! `rolewall explain`, which says what becomes of one packet, and why.

mod answer;
mod ends;

use std::net::IpAddr;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use rolewall_analysis::explain::{Packet, explain};
use rolewall_policy::cluster::{Identity, Membership, PeerGroup, Snapshot};
use rolewall_policy::net::{ALL_IPV4, ALL_IPV6, Direction, ICMP, ICMPV6, LinkName, MAX_LINK_NAME, ProtoPort};
use rolewall_policy::resolve::{Kinds, Peer, PolicySet};
use rolewall_sources::files::Files;
use rolewall_sources::kubernetes::Kubeconfig;
use rolewall_sources::once::{Reading, read_some_policies};

use self::answer::Answer;
use self::ends::{Host, ends, host, named, with_pods_at};
use crate::output::{Output, print_warning, print_warnings};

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
    /// The packet's source: an address, a Node's name or NAMESPACE/POD [default with --egress: the node itself]
    #[arg(long, value_name = "ADDR", value_parser = host, required_unless_present = "egress")]
    from: Option<Host>,
    /// The packet's destination: an address, a Node's name, NAMESPACE/POD or NAMESPACE/SERVICE [default: the node itself]
    #[arg(long, value_name = "ADDR", value_parser = host)]
    to: Option<Host>,
    /// One port or protocol, such as 2379/tcp, ping, icmp/3/4 or esp
    #[arg(long, value_name = "PORT", value_parser = one_port)]
    port: String,
    /// The link that the packet arrives on, or with --egress leaves by [default: one that no rule names]
    #[arg(long, value_name = "NAME", value_parser = one_link)]
    interface: Option<LinkName>,
    #[command(flatten)]
    output: Output,
}

fn one_port(text: &str) -> Result<String, String> {
    ProtoPort::parse_one(text, false).map(|_| text.trim().into())
}

fn one_link(text: &str) -> Result<LinkName, String> {
    let name = text.trim();
    let is_plain = !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || "*?[/:,".contains(c));
    let name = LinkName::from(name).ok().filter(|_| is_plain);
    name.ok_or(format!("write the name of one link, such as eth0, in at most {MAX_LINK_NAME} bytes"))
}

pub fn run(arguments: Arguments, kubeconfig: &Kubeconfig) -> Result<ExitCode> {
    let hosts = [arguments.from.as_ref(), arguments.to.as_ref()];
    let [from_object, to_object] = hosts.map(|host| matches!(host, Some(Host::Object(_))));
    let kinds = Kinds { pods: from_object || to_object, services: to_object, namespaces: false };
    let Reading { policies, nodes, objects } = read_some_policies(&arguments.files, kubeconfig, kinds)?;
    print_warnings(&objects.warnings);
    let cluster = nodes.unwrap_or_default().with_objects(objects.objects);

    let files = &arguments.files;
    if !files.policies.is_empty() && files.objects.is_empty() && policies.kinds() != Kinds::default() {
        print_warning("without --objects, no pod belongs to a workload and nothing is published");
    }

    let (mut identity, own) = receiver(&arguments, &policies, &cluster)?;
    let port = |is_ipv6| ProtoPort::parse_one(&arguments.port, is_ipv6).map_err(anyhow::Error::msg);
    let [from, to] = ends(hosts, port(false)?, &own, &cluster)?;
    let cluster = if cluster.objects.pods.is_empty() { cluster } else { with_pods_at([from, to], &cluster) };
    // A node that is known only by its roles may be at any of their addresses.
    let is_in_its_roles =
        |&to: &IpAddr| policies.whois(to, &cluster).roles.iter().any(|role| arguments.roles.contains(role));
    identity.shared_addresses.extend(to.filter(is_in_its_roles));
    let is_ipv6 = from.or(to).is_some_and(|address| address.is_ipv6());
    let (foreign, family, fix) = if is_ipv6 { (ICMP, "IPv6", "icmpv6") } else { (ICMPV6, "IPv4", "icmp") };
    ensure!(
        port(is_ipv6)?.protocol != foreign || arguments.port.to_ascii_lowercase().starts_with("ip"),
        "no {family} packet is {:?}; write {fix}/TYPE, or give addresses of the other family",
        arguments.port
    );
    let packet = Packet {
        direction: if arguments.egress { Direction::Egress } else { Direction::Ingress },
        from,
        to,
        proto_port: port(is_ipv6)?,
        link: arguments.interface,
        is_for_the_node: arguments.to.is_none()
            || to.is_some_and(|to| is_own(to, &identity, &policies, &cluster)),
    };
    let explanation = explain(&policies, &cluster, &identity, packet, Timestamp::now())?;
    let whois = |address| policies.whois(address, &cluster);
    let service = to.and_then(|to| cluster.objects.service_at(to, packet.proto_port, packet.is_for_the_node));
    let service = service.map(|service| service.meta.to_string());
    arguments
        .output
        .print(&Answer::new(explanation, packet, arguments.port, service, whois), Answer::in_words)?;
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

/// A node that is known only by its roles stands for each Node that has one of them.
fn is_own(address: IpAddr, node: &Identity, policies: &PolicySet, cluster: &Snapshot) -> bool {
    let whois = policies.whois(address, cluster);
    node.addresses.contains(&address)
        || whois.node.is_some() && whois.roles.iter().any(|role| node.roles.contains(role))
}
