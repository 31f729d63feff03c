//! `rolewall monitor`: prints the packets that agents drop or audit.

use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::{Result, bail};
use futures_util::{Stream, StreamExt, stream};
use rolewall_control::protocol::{MonitorMessage, Request};
use rolewall_control::record::{Record, Verdict};
use rolewall_policy::cluster::Whois;
use rolewall_policy::diagnostic::printable;
use rolewall_policy::net::{Direction, ProtoPort, RangeSet, parse_ports, parse_prefix};
use rolewall_policy::plan::Reason;
use rolewall_sources::kubernetes::{Exec, Kubeconfig};
use rolewall_sources::runtime::block_on;
use serde::Serialize;

use crate::agents::{Agents, Target, local_stream};
use crate::output::{Format, Output, print_aside, print_more, print_warning};
use crate::style::{BAD, CAUTION, paint};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    filters: Filters,
    /// Exit after this many packets
    #[arg(long, short = 'n', value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    #[command(flatten)]
    output: Output,
}

/// A packet must meet each filter, by any one of its values.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Filters, each of which takes a list")]
struct Filters {
    #[arg(long, value_delimiter = ',')]
    verdict: Vec<Verdict>,
    /// The rule that the packet is charged to
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    rule: Vec<String>,
    #[arg(long, value_delimiter = ',', value_parser = Reason::ALL.map(Reason::name))]
    reason: Vec<String>,
    #[arg(long, value_delimiter = ',', value_parser = [Direction::Ingress, Direction::Egress].map(Direction::name))]
    direction: Vec<String>,
    /// Ports as a rule names them, such as 2379-2380/tcp, udp, ping or icmp/3
    #[arg(long, value_delimiter = ',', value_parser = |text: &str| parse_ports(text).map(RangeSet::from_iter))]
    port: Vec<RangeSet<ProtoPort>>,
    /// The other end: an address, a CIDR, a Node, a role, a network, a workload or NAMESPACE/POD
    #[arg(long, value_delimiter = ',')]
    peer: Vec<String>,
}

impl Filters {
    fn pass(&self, record: &Record) -> bool {
        fn among<T>(values: &[T], holds: impl Fn(&T) -> bool) -> bool {
            values.is_empty() || values.iter().any(holds)
        }
        let (address, _) = record.direction.peer_and_own(record.source, record.destination);
        let is_peer = |peer: &String| {
            let Whois { node, pod, roles, networks } = &record.peer;
            let mut names = node.iter().chain(pod).chain(roles).chain(networks);
            parse_prefix(peer).is_some_and(|cidr| cidr.contains(&address)) || names.any(|name| name == peer)
        };
        let port = ProtoPort::parse_one(&record.port, address.is_ipv6());
        among(&self.verdict, |verdict| *verdict == record.verdict)
            && among(&self.rule, |rule| *rule == record.rule)
            && among(&self.reason, |reason| record.reason.is_some_and(|own| own.name() == reason))
            && among(&self.direction, |direction| direction == record.direction.name())
            && among(&self.port, |ports| port.as_ref().is_ok_and(|&port| ports.contains(port)))
            && among(&self.peer, is_peer)
    }
}

/// A record, and its node if the monitor is of a cluster.
#[derive(Serialize)]
struct Line<'a> {
    #[serde(skip_serializing_if = "str::is_empty")]
    node: &'a str,
    #[serde(flatten)]
    record: &'a Record,
}

pub fn run(arguments: Arguments, kubeconfig: &Kubeconfig) -> Result<ExitCode> {
    block_on(async {
        match arguments.target.find(kubeconfig).await? {
            Agents::Local(state_dir) => {
                let lines = local_stream(&state_dir, Request::Monitor)?.map(|line| (String::new(), line));
                show(&arguments, stream::iter(lines), "the agent has stopped; its policy stays in force")
                    .await
            }
            Agents::Cluster(cluster) => {
                let relays = cluster.start(Request::Monitor, |(), relay| relay).await?.given;
                let lines = stream::select_all(
                    relays.into_iter().map(|relay| Box::pin(stream::unfold(relay, next_line))),
                );
                show(&arguments, lines, "no agent is left to watch; their policies stay in force").await
            }
        }
    })
}

async fn next_line((node, mut relay): (String, Exec)) -> Option<((String, String), (String, Exec))> {
    let warn =
        |error: &anyhow::Error| print_warning(&printable(&format!("no longer watching {node}: {error:#}")));
    let line = relay.line().await.inspect_err(warn).ok()?;
    Some(((node.clone(), line), (node, relay)))
}

/// Each of the `lines` comes with the name of its node. `ending` is the error when they end.
async fn show(
    Arguments { filters, count, output, .. }: &Arguments,
    lines: impl Stream<Item = (String, String)>,
    ending: &'static str,
) -> Result<ExitCode> {
    print_aside("Watching for dropped and audited packets.");
    let (mut lines, mut left) = (std::pin::pin!(lines), *count);
    while let Some((node, line)) = lines.next().await {
        let prefix = if node.is_empty() { String::new() } else { format!("{} ", printable(&node)) };
        match serde_json::from_str(&line) {
            Ok(MonitorMessage::Missed(missed)) if missed > 0 => {
                print_aside(&format!("{prefix}({missed} more packets came too fast to be shown)"));
            }
            Ok(MonitorMessage::Packet(record)) if filters.pass(&record) => {
                let line = match output.output {
                    Format::Json => serde_json::to_string(&Line { node: &node, record: &record })?,
                    Format::Text => prefix + &as_text(&record),
                };
                left = left.map(|left| left - 1);
                if !print_more(&line)? || left == Some(0) {
                    return Ok(ExitCode::SUCCESS);
                }
            }
            _ => {}
        }
    }
    bail!(ending)
}

fn as_text(record: &Record) -> String {
    let (Record { time, destination, .. }, port) = (record, printable(&record.port));
    let source = match record.source_port {
        0 => record.source.to_string(),
        port => SocketAddr::new(record.source, port).to_string(),
    };
    let peer = Some(record.peer.to_string()).filter(|peer| !peer.is_empty());
    let peer = peer.map(|peer| format!(" ({peer})")).unwrap_or_default();
    let ends = match record.direction {
        Direction::Ingress => format!("{source}{peer} > {destination}"),
        Direction::Egress => format!("{source} > {destination}{peer}"),
    };
    let service =
        record.service.as_deref().map(|name| format!(" (Service {})", printable(name))).unwrap_or_default();
    let style = if record.verdict == Verdict::Drop { BAD } else { CAUTION };
    let verdict = paint(style, format!("{:5}", record.verdict.name()));
    let (direction, reason) = (record.direction.name(), record.reason.map_or("", Reason::name));
    format!(
        "{time:.3} {verdict} {direction:7} {ends} {port}{service} {reason}: {}",
        printable(&record.full_rule_name())
    )
}
