//! `rolewall explain`.

use std::net::IpAddr;
use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use rolewall_policy::{Door, Identity, Node, PolicySet, Reason, Series, Service, compile, suggestion};
use serde::Serialize;

use super::Output;
use crate::sources::{self, files::Files};

#[derive(Debug, clap::Args)]
#[command(group(clap::ArgGroup::new("receiver").required(true).args(["node", "roles"])))]
pub struct Arguments {
    #[command(flatten)]
    files: Files,
    /// The Node that receives the packet
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// The role of the node that receives the packet; may be repeated
    #[arg(long = "role", value_name = "ROLE", value_delimiter = ',')]
    roles: Vec<String>,
    /// The packet's source
    #[arg(long, value_name = "ADDR")]
    from: IpAddr,
    /// The packet's destination [default: the node itself]
    #[arg(long, value_name = "ADDR")]
    to: Option<IpAddr>,
    /// One port or protocol, such as 2379/tcp, ping or esp
    #[arg(long, value_name = "PORT", value_parser = one_port)]
    port: String,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Explanation<'a> {
    verdict: &'static str,
    policy: &'a str,
    rule: &'a str,
    /// Why it is dropped.
    reason: Option<&'static str>,
    /// The receiver's.
    roles: Vec<&'a str>,
}

fn one_port(text: &str) -> Result<String, String> {
    Service::parse_one(text, false).map(|_| text.into())
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { from, to, .. } = arguments;
    ensure!(
        to.is_none_or(|to| to.is_ipv6() == from.is_ipv6()),
        "--from and --to must both be IPv4 or both IPv6"
    );
    let service = Service::parse_one(&arguments.port, from.is_ipv6()).map_err(anyhow::Error::msg)?;
    let (policies, nodes) = sources::read_once(&arguments.files)?;
    let (policies, nodes) = (policies?, nodes.transpose()?.unwrap_or_default().list);
    ensure!(
        !policies.is_empty(),
        "the cluster has no policy, so nothing is dropped; apply one, or use --policy"
    );
    let policies = policies.set;

    let (identity, addresses) = receiver(&arguments, &policies, &nodes)?;
    let plan = compile(&policies, &nodes, &identity, jiff::Timestamp::now())?;
    let to = to.or_else(|| addresses.into_iter().find(|own| own.is_ipv6() == from.is_ipv6()));
    let series = plan.judge(Door::Ingress, Some(from), to, service)[0];
    let explanation = Explanation {
        verdict: if series.allows() { "allow" } else { "drop" },
        policy: &series.policy,
        rule: &series.rule,
        reason: series.reason.map(Reason::name),
        roles: plan.roles.iter().filter(|role| role.held).map(|role| role.name.as_str()).collect(),
    };
    arguments.output.print(&explanation, |_| in_words(series, from, &arguments.port))?;
    Ok(ExitCode::SUCCESS)
}

/// Also returns addresses that the receiver has, or might have.
fn receiver(arguments: &Arguments, policies: &PolicySet, nodes: &[Node]) -> Result<(Identity, Vec<IpAddr>)> {
    let Some(name) = &arguments.node else {
        let addresses = arguments.roles.iter().flat_map(|role| policies.sample_addresses(role, nodes));
        return Ok((Identity { roles: arguments.roles.clone(), ..Identity::default() }, addresses.collect()));
    };
    let node = nodes.iter().find(|node| node.name == *name).ok_or_else(|| {
        let fix = suggestion(name, nodes.iter().map(|node| node.name.as_str()));
        anyhow!("no Node is named {name:?}; {}", fix.as_deref().unwrap_or("check --nodes, or use --role"))
    })?;
    Ok((node.into(), node.addresses.clone()))
}

fn in_words(series: &Series, from: IpAddr, port: &str) -> String {
    let rule = format!("rule {:?} of policy {:?}", series.rule, series.policy);
    let port = port.trim();
    match series.reason {
        None => format!("allow: {rule} admits {port} from {from}"),
        Some(Reason::Denied) => format!("drop (denied): {rule} denies {port} from {from}"),
        Some(Reason::SourceNotAllowed) => {
            format!("drop (source-not-allowed): {rule} opens {port}, but not to {from}")
        }
        Some(reason) => format!("drop ({}): no rule admits {port} from {from}", reason.name()),
    }
}
