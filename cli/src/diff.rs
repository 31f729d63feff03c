//! `rolewall diff`, which shows what a change of policy opens and closes.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use rolewall_analysis::reach::{Change, diff};
use rolewall_policy::cluster::Snapshot;
use rolewall_sources::files::Files;
use rolewall_sources::kubernetes::Kubeconfig;
use rolewall_sources::once::{read_objects, read_once};

use crate::output::print_warnings;
use crate::review::Review;
use crate::table::TableOutput;

#[derive(Debug, clap::Args)]
#[command(allow_missing_positional = true)]
pub struct Arguments {
    /// The policies before the change: a file or a folder
    #[arg(required_unless_present = "cluster")]
    old: Option<PathBuf>,
    /// All the policies after it
    new: PathBuf,
    /// Take the cluster's policies as OLD, and its Nodes
    #[arg(long, conflicts_with = "old")]
    cluster: bool,
    /// The output of `kubectl get nodes -o yaml` or `-o json`
    #[arg(long, value_name = "FILE", env = "ROLEWALL_NODES")]
    nodes: Option<PathBuf>,
    /// The output of `kubectl get services,pods,namespaces -A -o yaml`; may be repeated
    #[arg(long, value_name = "FILE")]
    objects: Vec<PathBuf>,
    /// Exit with 1 if there is a difference
    #[arg(long)]
    exit_code: bool,
    #[command(flatten)]
    output: TableOutput,
}

pub fn run(arguments: Arguments, kubeconfig: &Kubeconfig) -> Result<ExitCode> {
    let files = Files {
        policies: arguments.old.into_iter().collect(),
        nodes: arguments.nodes,
        objects: arguments.objects,
    };
    let new = Files { policies: vec![arguments.new], ..files.clone() }.read_policies()?;
    let (old, nodes) = read_once(&files, kubeconfig)?;
    let (old, cluster) = (old?, nodes.transpose()?.map(|nodes| Snapshot::of_nodes(nodes.list)));

    let objects = read_objects(&files, kubeconfig, old.set.kinds().union(new.set.kinds()))?;
    print_warnings(&objects.warnings);

    let rows = diff(&old.set, &new.set, cluster.as_ref(), &objects.objects, jiff::Timestamp::now())?;
    let note = match rows.last().and_then(|row| row.change) {
        None => Some("Nothing opens or closes."),
        Some(Change::WouldOpen | Change::WouldClose | Change::WouldChangeLimit) => {
            Some("What would open or close does so once the Audit policies are enforced.")
        }
        Some(Change::Opens | Change::Closes | Change::ChangesLimit) => None,
    };
    let fails = arguments.exit_code && !rows.is_empty();
    Review { rows, note }.print(&arguments.output)?;
    Ok(if fails { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
