//! Reading the policies and the Nodes once, for a command.

use anyhow::{Result, ensure};
use rolewall_policy::cluster::Snapshot;
use rolewall_policy::resolve::PolicySet;

use crate::cluster;
use crate::files::Files;
use crate::policies::Policies;
use crate::runtime::block_on;
use crate::update::Nodes;

/// The policies and, unless only policy files are named, the Nodes: from files, or else the cluster.
pub fn read_once(files: &Files) -> Result<(Result<Policies>, Option<Result<Nodes>>)> {
    if !files.policies.is_empty() {
        return Ok((files.read_policies(), files.nodes.is_some().then(|| files.read_nodes())));
    }
    let (policies, nodes) = block_on(cluster::read_once())?;
    Ok((policies, Some(if files.nodes.is_some() { files.read_nodes() } else { nodes })))
}

/// Reads for a command that has nothing to say without a policy, and fails if there is none. The Nodes are
/// `None` if only policy files are named.
pub fn read_some_policies(files: &Files) -> Result<(PolicySet, Option<Snapshot>)> {
    let (policies, nodes) = read_once(files)?;
    let (policies, nodes) = (policies?, nodes.transpose()?);
    ensure!(
        !policies.is_empty(),
        "the cluster has no policy, so nothing is dropped; apply one, or use --policy"
    );
    Ok((policies.set, nodes.map(|nodes| Snapshot::of_nodes(nodes.list))))
}
