//! `rolewall preflight`, which shows the live and audited traffic that policies would cut.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use jiff::Timestamp;
use rolewall_analysis::lockout::{self, Facts, Links};
use rolewall_analysis::traffic::{Cut, Machine, Proposed, Traffic};
use rolewall_control::protocol::Request;
use rolewall_policy::api::{Mode, Policy, made, parse_documents, to_json};
use rolewall_policy::cluster::Node;
use rolewall_policy::diagnostic::{Source, printable};
use rolewall_policy::plan::Compiler;
use rolewall_sources::files::Files;
use rolewall_sources::kubernetes::Kubeconfig;
use rolewall_sources::once::{applied_to, settled_policies, snapshot};
use rolewall_sources::runtime::block_on;
use serde::Serialize;

use crate::agents::{Cluster, Missing};
use crate::output::{Output, print_warning, print_warnings};
use crate::style::{BAD, GOOD, paint};
use crate::table;

const MAX_ROWS: usize = 50;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Policy files or folders. Each policy takes the place of the cluster's of its name, and counts as enforced
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Ask only these nodes
    #[arg(long = "node", value_name = "NAME", value_delimiter = ',')]
    nodes: Vec<String>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct PreflightReport {
    passes: bool,
    /// How many nodes have answered.
    nodes: usize,
    cuts: Vec<NodeCut>,
    /// For each lifeline that would be cut, one of the nodes that would refuse the policies.
    lockouts: Vec<NodeLockout>,
    unanswered: Vec<Missing>,
}

#[derive(Serialize)]
struct NodeCut {
    node: String,
    #[serde(flatten)]
    cut: Cut,
}

#[derive(Serialize)]
struct NodeLockout {
    node: String,
    message: String,
}

pub fn run(Arguments { files, nodes, output }: Arguments, kubeconfig: &Kubeconfig) -> Result<ExitCode> {
    let sources = Files { policies: files, ..Files::default() }.read_policy_sources()?;
    let enforced = in_enforce_mode(&sources)?;
    let (current, proposed, (cluster, objects), traffic) = block_on(async {
        let agents = Cluster::connect(kubeconfig, &nodes).await?;
        let current = settled_policies(&agents.api).await?;
        // The files are read as written first, so that an error names its true line.
        applied_to(&current, &sources)?;
        let proposed =
            applied_to(&current, &enforced).context("the policies cannot be enforced by themselves")?;
        let kinds = current.set.kinds().union(proposed.set.kinds());
        let (cluster, traffic) =
            tokio::try_join!(snapshot(&agents.api, kinds), agents.ask::<Traffic>(Request::Traffic))?;
        Ok((current, proposed, cluster, traffic))
    })?;
    print_warnings(&objects.warnings);

    let [before, after] =
        [&current, &proposed].map(|policies| Compiler::new(&policies.set, &cluster, Timestamp::now()));
    let by_name: HashMap<_, _> = cluster.nodes().iter().map(|node| (&node.name, node)).collect();
    let (mut cuts, mut lockouts, mut guarded) = (Vec::new(), BTreeMap::new(), HashSet::new());
    for (node, Traffic { machine, flows, audited, left_out, links, routes }) in &traffic.given {
        let plan = after.compile(&machine.identity)?;
        let proposed =
            Proposed { plan: &plan, policies: &proposed.set, cluster: &cluster, mode: Mode::Enforce };
        cuts.extend(proposed.cuts(flows, audited).into_iter().map(|cut| NodeCut { node: node.clone(), cut }));
        if *left_out > 0 {
            print_warning(&format!(
                "{} had no room to list {left_out} flows and audited packets",
                printable(node)
            ));
        }
        // The guard looks at every other Node, so it runs only once for nodes that are alike.
        let roles: Vec<_> = plan.roles.iter().map(|role| role.held).collect();
        let ports: Vec<_> =
            machine.tcp_listeners.iter().map(|socket| socket.port()).filter(|&port| port < 30000).collect();
        let peers =
            cluster.nodes().iter().flat_map(|node| &node.addresses).filter(|_| plan.depends_on_links());
        let used_links: BTreeSet<_> = peers.filter_map(|&peer| routes.link_to(peer)).collect();
        let addressed = links.iter().filter(|link| plan.depends_on_links() && !link.subnets.is_empty());
        let own_links: BTreeSet<_> = addressed.map(|link| link.name).collect();
        if guarded.insert((roles, ports, machine.tunnel_ports.clone(), used_links, own_links)) {
            let links = Links { own: links, route: &|peer| routes.link_to(peer) };
            for found in find_lockouts([&before, &after], machine, links, by_name.get(node).copied())? {
                lockouts
                    .entry(found.lifeline)
                    .or_insert(NodeLockout { node: node.clone(), message: found.message });
            }
        }
    }
    cuts.sort_by_key(|NodeCut { cut, .. }| Reverse((cut.live_flows, cut.audited_packets)));
    let report = PreflightReport {
        passes: cuts.is_empty()
            && lockouts.is_empty()
            && traffic.missing.iter().all(|missing| !missing.has_agent),
        nodes: traffic.given.len(),
        cuts,
        lockouts: lockouts.into_values().collect(),
        unanswered: traffic.missing,
    };
    output.print(&report, as_text)?;
    Ok(if report.passes { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The policies in Enforce mode. The Audit view would not do, since the cluster's other Audit policies open ports there.
fn in_enforce_mode(sources: &[Source]) -> Result<Vec<Source>> {
    let enforced = |mut policy: Policy| {
        policy.spec.mode = Some(made(Mode::Enforce));
        Ok(Source { name: policy.file.to_string(), text: to_json(&policy)?.to_string() })
    };
    parse_documents(sources)?.into_iter().map(enforced).collect()
}

/// The lifelines for which the node's own guard would refuse the change.
fn find_lockouts(
    [before, after]: [&Compiler<'_>; 2],
    machine: &Machine,
    links: Links<'_>,
    node: Option<&Node>,
) -> Result<Vec<lockout::Lockout>> {
    let facts = Facts {
        node: node.cloned(),
        addresses: machine.addresses.clone(),
        listeners: machine.tcp_listeners.clone(),
        connections: Vec::new(),
        api_servers: after.cluster.api_servers.clone(),
        tunnel_ports: machine.tunnel_ports.clone(),
        reads_cluster: true,
        pods: after.memberships.first().map(lockout::example_pods).unwrap_or_default(),
    };
    let (plan, earlier) = (
        lockout::plan_for_guard(after, &machine.identity)?,
        lockout::plan_for_guard(before, &machine.identity).ok(),
    );
    let earlier = earlier.as_ref().map(|plan| (before.policies, plan));
    Ok(lockout::guard((after.policies, &plan), earlier, after.cluster, &facts, links).refused)
}

fn as_text(report: &PreflightReport) -> String {
    let PreflightReport { cuts, lockouts, unanswered, nodes, .. } = report;
    let mut parts = Vec::new();
    if !cuts.is_empty() {
        let cells = |NodeCut { node, cut }: &NodeCut| {
            let ends = [cut.source, cut.destination].map(|address| address.to_string());
            let counts = [cut.live_flows, cut.audited_packets].map(|count| count.to_string());
            [
                &[node.clone(), cut.port.to_string()][..],
                &ends,
                &[cut.peer.to_string(), cut.rule.clone()],
                &counts,
            ]
            .concat()
        };
        let header = ["NODE", "PORT", "SOURCE", "DESTINATION", "PEER", "RULE", "LIVE FLOWS", "AUDITED"];
        parts.push(table::plain(&header, 6, cuts.iter().take(MAX_ROWS).map(cells)));
    }
    parts.extend(
        (cuts.len() > MAX_ROWS)
            .then(|| format!("There are {} more; --output json lists them.", cuts.len() - MAX_ROWS)),
    );
    parts.extend(
        lockouts
            .iter()
            .map(|NodeLockout { node, message }| printable(&format!("{node} would refuse: {message}"))),
    );
    parts.push(
        match (cuts.len() + lockouts.len(), unanswered.iter().filter(|missing| missing.has_agent).count()) {
            (0, 0) => format!("{}: nothing that {nodes} nodes have seen would be cut", paint(GOOD, "ok")),
            (0, missing) => {
                format!(
                    "{}: {missing} nodes gave no answer, so their traffic is unknown",
                    paint(BAD, "failed")
                )
            }
            _ => format!(
                "{}: add rules for what is wanted; `rolewall suggest` proposes some",
                paint(BAD, "failed")
            ),
        },
    );
    parts.join("\n\n")
}
