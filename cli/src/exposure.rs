//! `rolewall exposure`, which shows what listens or is published on each node, and who can reach it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::process::ExitCode;

use anyhow::Result;
use jiff::Timestamp;
use rolewall_analysis::exposure::{Access, Exposure, Offer};
use rolewall_analysis::traffic::Machine;
use rolewall_control::protocol::Request;
use rolewall_policy::api::Mode;
use rolewall_policy::cluster::{Membership, Snapshot};
use rolewall_policy::diagnostic::some_of;
use rolewall_policy::resolve::{Kinds, PolicySet};
use rolewall_sources::kubernetes::Kubeconfig;
use rolewall_sources::once::{settled_policies, snapshot};
use rolewall_sources::runtime::block_on;
use serde::Serialize;

use crate::agents::{Cluster, Missing};
use crate::output::{print_warning, print_warnings};
use crate::table::{Format, Quote, TableOutput, add_column};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Show only these nodes
    #[arg(long = "node", value_name = "NAME", value_delimiter = ',')]
    nodes: Vec<String>,
    #[command(flatten)]
    output: TableOutput,
}

#[derive(Serialize)]
struct ExposureReport {
    time: Timestamp,
    /// The revision of the policies that the rows go by.
    revision: String,
    rows: Vec<Row>,
    unanswered: Vec<Missing>,
    /// The nodes that hold another revision, so that their rows may be wrong.
    differing: Vec<String>,
}

/// What is alike on some nodes.
#[derive(Serialize)]
struct Row {
    nodes: Vec<String>,
    port: String,
    /// This is `None` for all of a node's addresses.
    address: Option<IpAddr>,
    what: String,
    #[serde(flatten)]
    access: Access,
}

pub fn run(Arguments { nodes, output }: Arguments, kubeconfig: &Kubeconfig) -> Result<ExitCode> {
    let (policies, (cluster, objects), machines) = block_on(async {
        let agents = Cluster::connect(kubeconfig, &nodes).await?;
        let kinds = Kinds { pods: true, services: true, namespaces: true };
        tokio::try_join!(
            settled_policies(&agents.api),
            snapshot(&agents.api, kinds),
            agents.ask::<Machine>(Request::Machine)
        )
    })?;
    print_warnings(&objects.warnings);
    let is_behind = |(_, machine): &(&String, &Machine)| {
        machine.revision.as_ref().is_some_and(|own| *own != policies.revision)
    };
    let report = ExposureReport {
        time: Timestamp::now(),
        rows: rows(&policies.set, &cluster, &machines.given),
        differing: machines.given.iter().filter(is_behind).map(|(node, _)| node.clone()).collect(),
        revision: policies.revision,
        unanswered: machines.missing,
    };

    let mut notes =
        vec![format!("This is as of {}, for revision {}.", report.time.strftime("%FT%TZ"), report.revision)];
    notes.extend(
        (!policies.set.has(Mode::Enforce))
            .then(|| "No policy is in Enforce mode, so nothing is dropped.".into()),
    );
    let unanswered: Vec<_> = report.unanswered.iter().map(|missing| missing.node.clone()).collect();
    notes.extend(
        (!unanswered.is_empty())
            .then(|| format!("These nodes gave no answer, and are left out: {}.", some_of(&unanswered))),
    );
    if !report.differing.is_empty() {
        print_warning("some nodes hold another revision; see `rolewall status`");
        notes.push(format!(
            "These nodes hold another revision, so their rows may be wrong: {}.",
            some_of(&report.differing)
        ));
    }
    let is_brief = output.output == Format::Text;
    output.print(
        &report,
        |quote| cells(&report.rows, machines.given.len(), is_brief, quote),
        Some(&notes.join("\n")),
    )?;
    Ok(ExitCode::SUCCESS)
}

fn rows(policies: &PolicySet, cluster: &Snapshot, machines: &BTreeMap<String, Machine>) -> Vec<Row> {
    let now = Timestamp::now();
    let enforced = policies
        .views
        .iter()
        .find(|view| view.mode == Mode::Enforce)
        .map(|view| Membership::new(view, cluster));
    let mut of_pods = BTreeMap::<_, Vec<_>>::new();
    cluster
        .objects
        .pods
        .iter()
        .for_each(|pod| of_pods.entry(&pod.node).or_default().extend(Offer::of_pod(pod)));
    let of_services: Vec<_> =
        cluster.objects.services.iter().flat_map(|service| Offer::of_service(service)).collect();

    let mut by_roles = BTreeMap::<_, (Vec<Vec<Access>>, Vec<String>)>::new();
    let mut rows = BTreeMap::<_, Vec<String>>::new();
    for (node, machine) in machines {
        // A node with no policy in force, as after `rolewall uninstall`, drops nothing.
        let membership = enforced.as_ref().filter(|_| machine.revision.is_some());
        let identity = &machine.identity;
        let exposure = membership.map(|membership| Exposure::new(membership, identity, now));
        let access = |offer: &Offer| match exposure.as_ref().map(|exposure| exposure.access(offer)) {
            None => vec![Access::of_anyone()],
            Some(accesses) if accesses.is_empty() => vec![Access::default()],
            Some(accesses) => accesses,
        };

        let of_pods = of_pods.remove(node).unwrap_or_default();
        // A pod on the host's network shows as a listener too.
        let listeners = Offer::of_listeners(machine)
            .filter(|listener| of_pods.iter().all(|pod| pod.port != listener.port));
        for mut offer in listeners.chain(of_pods.iter().cloned()).collect::<BTreeSet<_>>() {
            let accesses = access(&offer);
            // A socket at the node's only address of a family is the same thing on each node.
            offer.address.take_if(|address| {
                machine.addresses.iter().filter(|own| own.is_ipv4() == address.is_ipv4()).eq([&*address])
            });
            for access in accesses {
                let nodes = rows.entry((offer.clone(), access)).or_default();
                nodes.extend((nodes.last() != Some(node)).then(|| node.clone()));
            }
        }
        // A Service is the same on all nodes that have the same roles.
        let roles = membership.map(|membership| membership.view.held_by(identity));
        by_roles
            .entry(roles)
            .or_insert_with(|| (of_services.iter().map(access).collect(), Vec::new()))
            .1
            .push(node.clone());
    }
    for (accesses, nodes) in by_roles.into_values() {
        for (offer, accesses) in of_services.iter().zip(accesses) {
            for access in accesses {
                rows.entry((offer.clone(), access)).or_default().extend(nodes.iter().cloned());
            }
        }
    }
    let row = |((Offer { port, address, what, .. }, access), mut nodes): (_, Vec<String>)| {
        nodes.sort();
        Row { nodes, port: port.to_string(), address, what, access }
    };
    rows.into_iter().map(row).collect()
}

/// The header, and then the rows. If it `is_brief`, a long list of nodes is cut short.
fn cells(rows: &[Row], node_count: usize, is_brief: bool, quote: Quote) -> Vec<Vec<String>> {
    let list = |words: &[String]| words.iter().map(|word| quote(word)).collect::<Vec<_>>().join(", ");
    let cells = |Row { nodes, port, address, what, access }: &Row| {
        let nodes = match nodes.len() {
            count if count == node_count && count > 3 => format!("all {count}"),
            _ if is_brief => some_of(nodes),
            _ => list(nodes),
        };
        let from = match (access.from.is_empty(), access.except.is_empty()) {
            (true, _) => "nobody".into(),
            (_, true) => list(&access.from),
            _ => format!("{} except {}", list(&access.from), list(&access.except)),
        };
        let address = address.map_or("the node's".into(), |address| quote(&address.to_string()));
        vec![nodes, quote(port), address, quote(what), from, list(&access.rules)]
    };
    let header = ["NODES", "PORT", "ADDRESS", "WHAT", "REACHABLE FROM", "RULES"].map(String::from).into();
    let mut table: Vec<_> = [header].into_iter().chain(rows.iter().map(cells)).collect();
    let links = rows.iter().map(|row| Some(list(&row.access.interfaces)).filter(|links| !links.is_empty()));
    add_column(&mut table, "INTERFACES", &quote("*"), links);
    add_column(&mut table, "LIMIT", "-", rows.iter().map(|row| row.access.limit.clone()));
    table
}
