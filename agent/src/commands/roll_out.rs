//! `rolewall roll-out`: patches a DaemonSet and waits for every node. The chart's hook uses it to have each
//! node uninstall before the DaemonSet goes.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::core::Request;
use kube::core::params::{GetParams, Patch, PatchParams};
use rolewall_sources::kubernetes::{Access, Kubeconfig, is_not_found};
use serde_json::Value;

use super::daemon::Daemon;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// A DaemonSet in this pod's namespace
    daemon_set: String,
    /// A strategic merge patch, as JSON
    #[arg(long, value_parser = |text: &str| serde_json::from_str::<Value>(text))]
    patch: Value,
    #[command(flatten)]
    access: Access,
    #[command(flatten)]
    daemon: Daemon,
}

pub fn run(
    Arguments { daemon_set, patch, access, daemon }: Arguments,
    cluster: &Kubeconfig,
) -> Result<ExitCode> {
    let mut is_done = false;
    let roll_out = async {
        let api = access.connect(cluster).await?;
        let requests =
            Request::new(format!("/apis/apps/v1/namespaces/{}/daemonsets", api.client().default_namespace()));
        let patch = requests.patch(&daemon_set, &PatchParams::default(), &Patch::Strategic(patch))?;
        match api.request::<Value>(patch).await {
            Err(error) if is_not_found(&error) => return anyhow::Ok(()),
            patched => patched.context("cannot patch the DaemonSet")?,
        };
        let mut reported = None;
        loop {
            let object: Value = api.request(requests.get(&daemon_set, &GetParams::default())?).await?;
            let count = |field| object["status"][field].as_i64().unwrap_or(0);
            let left =
                count("desiredNumberScheduled") - count("updatedNumberScheduled").min(count("numberReady"));
            if object["metadata"]["generation"] == count("observedGeneration") && left == 0 {
                return Ok(());
            }
            if reported.replace(left) != Some(left) {
                tracing::info!("waiting for {left} nodes; delete the Node of any that is gone for good");
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    let code = daemon.run(async { roll_out.await.inspect(|()| is_done = true) })?;
    // After a signal, Helm must not go on to delete the agents of nodes that still have their firewall.
    Ok(if is_done { code } else { ExitCode::FAILURE })
}
