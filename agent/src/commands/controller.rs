//! `rolewall controller`: keeps each policy's status up to date. Enforcement does not depend on it.

use std::cell::RefCell;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use kube::core::params::{Patch, PatchParams};
use rolewall_policy::cluster::{NodeObject, Snapshot};
use rolewall_sources::kubernetes::{Access, Api, PolicyObject, Resource, endpoints, status, watch};
use rolewall_sources::policies::Policies;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::daemon::Daemon;

/// However fast Nodes come and go, a policy is written no more often than this.
const PAUSE: Duration = Duration::from_secs(1);
/// Statuses are reviewed at least this often, because a rule expires with no change to any object, and that
/// is worth a warning too.
const MAX_REST: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    daemon: Daemon,
}

/// A policy that is kept with its status.
#[derive(Clone, Deserialize)]
struct PolicyWithStatus(PolicyObject);

impl Resource for PolicyWithStatus {
    const API: &str = PolicyObject::API;
    const PLURAL: &str = PolicyObject::PLURAL;
    type Kept = PolicyObject;

    fn name_and_version(&self) -> (&str, &str) {
        self.0.name_and_version()
    }

    fn keep(self) -> PolicyObject {
        self.0
    }
}

pub fn run(Arguments { access, daemon }: Arguments) -> Result<ExitCode> {
    daemon.run(async {
        let api = access.connect().await?;
        let (policies, nodes, changed) = (RefCell::new(None), RefCell::new(None), Notify::new());
        let on_policies = |objects: &watch::Objects<PolicyWithStatus>| {
            policies.replace(Some(objects.values().cloned().collect::<Vec<_>>()));
            changed.notify_one();
        };
        let on_nodes = |objects: &watch::Objects<NodeObject>| {
            nodes.replace(Some(objects.values().cloned().collect::<Vec<_>>()));
            changed.notify_one();
        };
        let write = async {
            let mut api_servers = Vec::new();
            loop {
                let _ = tokio::time::timeout(MAX_REST, changed.notified()).await;
                let (Some(policies), Some(nodes)) = (policies.borrow().clone(), nodes.borrow().clone())
                else {
                    continue;
                };
                api_servers = endpoints::api_servers(&api).await.unwrap_or(api_servers);
                let mut cluster = Snapshot::of_nodes(nodes);
                cluster.api_servers.clone_from(&api_servers);
                if let Err(error) = write_statuses(&api, &policies, &cluster).await {
                    tracing::warn!("cannot write a policy's status: {error:#}");
                    changed.notify_one();
                }
                tokio::time::sleep(PAUSE).await;
            }
        };
        let (_, _, written) = tokio::join!(
            watch::follow::<PolicyWithStatus>(&api, on_policies, drop),
            watch::follow::<NodeObject>(&api, on_nodes, drop),
            write
        );
        written
    })
}

/// Writes each status that is out of date. It goes on after an error, and returns the first.
async fn write_statuses(api: &Api, policies: &[PolicyObject], cluster: &Snapshot) -> Result<()> {
    let merged = Policies::parse(policies.iter().map(PolicyObject::source).collect::<Vec<_>>());
    let review = merged.as_ref().map(|merged| status::Review::new(merged, cluster));
    let mut result = Ok(());
    for policy in policies {
        let Some(status) = status::correction(policy, &review) else { continue };
        let (name, patch) = (&policy.metadata.name, Patch::Merge(json!({"status": status})));
        let request = PolicyWithStatus::requests().patch_subresource(
            "status",
            name,
            &PatchParams::default(),
            &patch,
        )?;
        result = result.and(api.request::<Value>(request).await.map(drop));
    }
    Ok(result?)
}
