//! `rolewall try`, which applies policies and keeps them only if that is confirmed over a new connection.
//!
//! The new spec goes in an annotation with an end time, and the policy's own spec stays as it is. So the nodes go back
//! with no help from this program, the controller or the API server.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::{SignedDuration, Timestamp};
use rolewall_policy::api::{LAST_APPLIED, parse_documents, to_json};
use rolewall_policy::diagnostic::{printable, some_of};
use rolewall_sources::files::Files;
use rolewall_sources::kubernetes::{Api, Kubeconfig, NodeState, PolicyObject, Trial, annotation, edits};
use rolewall_sources::once::{applied_to, settled_policies};
use rolewall_sources::runtime::block_on;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use crate::agents::{Cluster, Presence, group};
use crate::duration;
use crate::output::{print, print_aside, print_warning};

const INTERVAL: Duration = Duration::from_millis(250);
/// A request that takes longer than this has been cut off.
const TIMEOUT: Duration = Duration::from_secs(5);
/// A node may refuse one policy until it has the next.
const REFUSAL_DELAY: Duration = Duration::from_secs(3);
/// Kubernetes allows 256 KiB for all of an object's annotations, and kubectl's copy is one of them.
const MAX_SPEC_BYTES: usize = 100 << 10;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Policy files or folders
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// How long the nodes keep the policies if they are not confirmed
    #[arg(long = "for", value_name = "TIME", default_value = "60s", value_parser = duration::parse)]
    time: SignedDuration,
    /// Confirm without asking, as is done when standard input is no terminal
    #[arg(long, short)]
    yes: bool,
}

/// One policy of the files.
struct Edit {
    name: String,
    written: Value,
    /// The policy as the API server would store it.
    stored: PolicyObject,
    /// The generation that the trial is laid over, or `None` if the cluster has no such policy.
    generation: Option<i64>,
}

pub fn run(arguments: Arguments, kubeconfig: &Kubeconfig) -> Result<ExitCode> {
    let sources = Files { policies: arguments.files.clone(), ..Files::default() }.read_policy_sources()?;
    block_on(async {
        let cluster = Cluster::connect(kubeconfig, &[]).await?;
        applied_to(&settled_policies(&cluster.api).await?, &sources)?;
        let clock = cluster.api.clock().await?;
        let mut all = Vec::new();
        for policy in parse_documents(&sources)? {
            all.push(Edit::prepare(&cluster.api, to_json(&policy)?, clock.now()).await?);
        }
        let nodes = cluster.nodes().await?;
        let (live, others): (Vec<_>, Vec<_>) =
            nodes.keys().cloned().partition(|node| matches!(nodes[node], Presence::Live(_)));
        ensure!(
            !live.is_empty(),
            "no agent is running, so there is nothing to try on; see `rolewall status`"
        );
        if !others.is_empty() {
            print_warning(&format!(
                "no agent is running on {}, so the policies are not tried there",
                some_of(&others)
            ));
        }

        let (from, end) = (clock.now(), Instant::now() + arguments.time.unsigned_abs());
        let until = from + arguments.time;
        let attempt = async {
            for edit in &all {
                edit.start(&cluster.api, from, until).await?;
            }
            print_aside(&format!(
                "The policies are on trial. Unless confirmed, the nodes go back by themselves in {:#}.",
                arguments.time
            ));
            let states = wait_for_nodes(&cluster, &live, &all).await?;
            decide(&states, arguments.yes).await?;
            // An open connection proves little, since a rule's change may spare it for a moment.
            let api = kubeconfig.connect().await?;
            timeout(TIMEOUT, api.clock()).await.unwrap_or_else(|_| Err(cut_off()))?;
            anyhow::Ok(api)
        };
        let mut kept = 0;
        let confirmed = async {
            let api = timeout_at(end, attempt).await.unwrap_or_else(|_| Err(anyhow!("the time is up")))?;
            for edit in &all {
                timeout(TIMEOUT, edit.confirm(&api)).await.unwrap_or_else(|_| Err(cut_off()))?;
                kept += 1;
                print(&format!("The policy {:?} is confirmed over a new connection, and stays.", edit.name))?;
            }
            anyhow::Ok(())
        };
        match confirmed.await {
            Ok(()) => Ok(ExitCode::SUCCESS),
            Err(error) => {
                print_aside(&format!("Not confirmed: {}", printable(&format!("{error:#}"))));
                withdraw(kubeconfig, &all[kept..], end).await?;
                let but = if kept > 0 { ", but for the policies that were confirmed" } else { "" };
                print_aside(&format!("The trial is over, and the nodes have gone back{but}."));
                Ok(ExitCode::FAILURE)
            }
        }
    })
}

fn cut_off() -> anyhow::Error {
    anyhow!("the API server no longer answers this machine")
}

impl Edit {
    /// Has the API server check the policy, and changes nothing.
    async fn prepare(api: &Api, written: Value, now: Timestamp) -> Result<Self> {
        let name = written["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        let fix = "give it a rollout and use `kubectl apply --server-side`";
        ensure!(
            written["spec"].to_string().len() <= MAX_SPEC_BYTES,
            "the policy {name:?} is past the limit of {} KiB for a trial; {fix}",
            MAX_SPEC_BYTES >> 10
        );
        let Some(present) = edits::get(api, &name).await? else {
            return Ok(Self {
                stored: edits::create(api, &written, true).await?,
                name,
                written,
                generation: None,
            });
        };
        let present: PolicyObject = serde_json::from_value(present)?;
        if let Some(Trial { until, .. }) = present.trial().filter(|trial| now < trial.until) {
            bail!("the policy {name:?} is on trial until {}; wait for that to end", until.strftime("%FT%TZ"));
        }
        let change = |object: &mut Value| {
            object["spec"] = written["spec"].clone();
            Ok(())
        };
        let stored = edits::update(api, &name, true, change).await?;
        Ok(Self { name, written, stored, generation: Some(present.metadata.generation) })
    }

    /// A new policy is made in Audit mode, which is then what the nodes go back to.
    async fn start(&self, api: &Api, from: Timestamp, until: Timestamp) -> Result<()> {
        if self.generation.is_none() {
            let mut audited = self.written.clone();
            audited["spec"]["mode"] = json!("Audit");
            edits::create(api, &audited, false).await?;
        }
        let trial = serde_json::to_string(&Trial {
            from,
            until,
            generation: self.generation.unwrap_or(1),
            spec: self.stored.spec.clone(),
        })?;
        let started =
            timeout(TIMEOUT, edits::annotate(api, &self.name, annotation::TRIAL, Some(&trial))).await;
        started.unwrap_or_else(|_| Err(cut_off()))
    }

    async fn confirm(&self, api: &Api) -> Result<()> {
        let change = |object: &mut Value| {
            let is_as_tried = object["metadata"]["generation"] == self.generation.unwrap_or(1);
            ensure!(
                is_as_tried,
                "someone has edited the policy {:?} during the trial, so it is not confirmed",
                self.name
            );
            object["spec"] = self.stored.spec.clone();
            let metadata = &mut object["metadata"];
            for part in ["labels", "annotations"] {
                for (key, value) in self.written["metadata"][part].as_object().into_iter().flatten() {
                    metadata[part][key] = value.clone();
                }
            }
            // With its copy up to date, a later `kubectl apply` removes what its file leaves out.
            metadata["annotations"][LAST_APPLIED] = json!(self.written.to_string());
            metadata["annotations"][annotation::CONFIRMED] = json!(self.stored.newest().digest_text());
            metadata["annotations"].as_object_mut().map(|annotations| annotations.remove(annotation::TRIAL));
            Ok(())
        };
        edits::update(api, &self.name, false, change).await.map(drop)
    }

    async fn withdraw(&self, api: &Api) -> Result<()> {
        match self.generation {
            Some(_) => edits::annotate(api, &self.name, annotation::TRIAL, None).await,
            // A policy that may be the last in Enforce mode cannot be deleted, so this one stays in Audit mode.
            None if edits::get(api, &self.name).await?.is_some() => {
                edits::annotate(api, &self.name, annotation::TRIAL, None).await?;
                print_warning(&format!("the new policy {:?} is left in Audit mode", self.name));
                Ok(())
            }
            None => Ok(()),
        }
    }
}

/// Waits until each of the `nodes` holds every edit, and returns what each then says.
async fn wait_for_nodes(
    cluster: &Cluster,
    nodes: &[String],
    edits: &[Edit],
) -> Result<Vec<(String, NodeState)>> {
    let digests: Vec<_> = edits.iter().map(|edit| (&edit.name, edit.stored.newest().digest_text())).collect();
    let (started, mut told) = (Instant::now(), 0);
    loop {
        sleep(INTERVAL).await;
        let mut all = timeout(TIMEOUT, cluster.nodes()).await.unwrap_or_else(|_| Err(cut_off()))?;
        let state = |node: &String| match all.remove(node)? {
            Presence::Live(state) | Presence::Silent(state) => Some((node.clone(), state)),
            Presence::Absent => None,
        };
        let (holding, lacking): (Vec<_>, Vec<_>) = nodes
            .iter()
            .filter_map(state)
            .partition(|(_, state)| digests.iter().all(|(name, digest)| state.holds(name, digest)));
        if std::mem::replace(&mut told, holding.len()) != holding.len() {
            print_aside(&format!("{} of {} nodes hold them.", holding.len(), holding.len() + lacking.len()));
        }
        if lacking.is_empty() {
            return Ok(holding);
        }
        let refusal = |(node, state): (String, NodeState)| {
            Some((node, digests.iter().find_map(|(name, digest)| state.refusal(name, digest))?.to_owned()))
        };
        let refusals = lacking.into_iter().filter_map(refusal);
        if let Some((refusal, nodes)) =
            group(refusals).pop_first().filter(|_| started.elapsed() > REFUSAL_DELAY)
        {
            bail!("refused by {}: {refusal}", some_of(&nodes));
        }
    }
}

/// Fails unless the policies are to be kept.
async fn decide(states: &[(String, NodeState)], is_told_yes: bool) -> Result<()> {
    let cuts = states
        .iter()
        .flat_map(|(node, state)| state.cuts.iter().map(move |cut| format!("{node} has lost {cut}")));
    cuts.take(10).for_each(|cut| print_warning(&printable(&cut)));
    if is_told_yes || !io::stdin().is_terminal() {
        ensure!(
            is_told_yes || states.iter().all(|(_, state)| !state.cuts_ssh),
            "they cut SSH that was in use; to keep them all the same, add --yes"
        );
        return Ok(());
    }
    print_aside("Check that you can still log in to a node. Keep the policies? Type yes:");
    let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next()).await?;
    let answer = answer.context("there was no answer")??;
    ensure!(["yes", "y"].iter().any(|yes| answer.trim().eq_ignore_ascii_case(yes)), "the answer was not yes");
    Ok(())
}

/// Ends the trial at once if the API server answers, and otherwise waits for its `end`.
async fn withdraw(kubeconfig: &Kubeconfig, edits: &[Edit], end: Instant) -> Result<()> {
    let attempt = async || {
        let api = kubeconfig.connect().await?;
        for edit in edits {
            timeout(TIMEOUT, edit.withdraw(&api)).await??;
        }
        anyhow::Ok(())
    };
    if attempt().await.is_err() {
        print_aside(&format!(
            "The nodes go back by themselves in {} s.",
            end.saturating_duration_since(Instant::now()).as_secs()
        ));
        sleep_until(end).await;
        let mut attempts = 0..3;
        while let Err(error) = attempt().await {
            attempts
                .next()
                .ok_or(error)
                .context("the trial has ended, but the API server still does not answer")?;
            sleep(INTERVAL * 4).await;
        }
    }
    Ok(())
}
