//! The state of each node and each policy, from what the agents and the controller have published.

use anyhow::Result;
use rolewall_policy::diagnostic::{printable, some_of};
use rolewall_sources::kubernetes::policy_status::Status;
use rolewall_sources::kubernetes::{NodeMode, NodeState, WholePolicy, watch};
use serde::Serialize;

use crate::agents::{Cluster, Presence, group};
use crate::style::{BAD, CAUTION, paint};
use crate::table;

#[derive(Serialize)]
pub struct ClusterStatus {
    nodes: Vec<NodeRow>,
    policies: Vec<PolicyRow>,
}

#[derive(Serialize)]
struct NodeRow {
    name: String,
    /// One of `enforcing`, `auditing`, `refusing`, `not enforcing`, `silent` and `no agent`.
    state: &'static str,
    /// What the agent last said, however long ago.
    #[serde(flatten)]
    said: Option<NodeState>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PolicyRow {
    name: String,
    mode: String,
    generation: i64,
    in_force: bool,
    nodes: String,
    message: String,
}

impl ClusterStatus {
    pub async fn read(cluster: &Cluster) -> Result<Self> {
        let (nodes, (policies, _)) =
            tokio::try_join!(cluster.nodes(), watch::list::<WholePolicy>(&cluster.api))?;
        let node = |(name, presence): (String, Presence)| {
            let state = match &presence {
                Presence::Absent => "no agent",
                Presence::Silent(_) => "silent",
                Presence::Live(said) if !said.refusals.is_empty() => "refusing",
                Presence::Live(said) => match said.mode {
                    NodeMode::Enforce => "enforcing",
                    NodeMode::Audit => "auditing",
                    NodeMode::None => "not enforcing",
                },
            };
            let said = match presence {
                Presence::Absent => None,
                Presence::Silent(said) | Presence::Live(said) => Some(said),
            };
            NodeRow { name, state, said }
        };
        let mut rows = Vec::new();
        for (name, policy) in policies {
            let (status, generation) = (policy.status(), policy.metadata.generation);
            let in_force = status
                .condition(Status::IN_FORCE)
                .filter(|condition| condition.observed_generation == generation);
            rows.push(PolicyRow {
                name,
                mode: policy.spec["mode"].as_str().unwrap_or("Enforce").into(),
                generation,
                in_force: in_force.is_some_and(|condition| condition.holds()),
                nodes: in_force.map_or("?".into(), |_| status.nodes.clone()),
                message: in_force.map_or("the controller has not seen this generation".into(), |condition| {
                    condition.message.clone()
                }),
            });
        }
        Ok(Self { nodes: nodes.into_iter().map(node).collect(), policies: rows })
    }

    pub fn as_text(&self) -> String {
        let node = |NodeRow { name, state, said }: &NodeRow| {
            let mode = said.as_ref().map(|said| format!("{:?}", said.mode)).unwrap_or_default();
            let NodeState { revision, backends, version, .. } = said.clone().unwrap_or_default();
            vec![name.clone(), state.to_string(), mode, revision, backends.join(", "), version]
        };
        let policy = |row: &PolicyRow| {
            vec![row.name.clone(), row.mode.clone(), row.generation.to_string(), row.nodes.clone()]
        };
        let mut parts = vec![table::plain(
            &["NODE", "STATE", "MODE", "REVISION", "BACKENDS", "VERSION"],
            6,
            self.nodes.iter().map(node),
        )];
        parts.push(match self.policies.is_empty() {
            true => "The cluster has no policy.".into(),
            false => {
                table::plain(&["POLICY", "MODE", "GENERATION", "NODES"], 2, self.policies.iter().map(policy))
            }
        });

        let lacking = self.policies.iter().filter(|row| !row.in_force);
        let mut lines: Vec<_> = lacking
            .map(|row| paint(CAUTION, printable(&format!("policy {}: {}", row.name, row.message))))
            .collect();
        let refusals = self.nodes.iter().flat_map(|row| {
            row.said.iter().flat_map(|said| &said.refusals).map(|refusal| (row.name.clone(), refusal.clone()))
        });
        for (refusal, nodes) in group(refusals) {
            lines.push(paint(BAD, format!("refused by {}: {}", some_of(&nodes), printable(&refusal))));
        }
        parts.extend((!lines.is_empty()).then(|| lines.join("\n")));
        parts.join("\n\n")
    }
}
