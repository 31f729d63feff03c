//! `NodeStatus`: what one agent says of its own node. The comments on [`NodeState`] are what `kubectl explain` prints.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use kube::core::params::{Patch, PatchParams};
use rolewall_policy::api::API_VERSION;
use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::api::{Api, in_words};
use super::resource::{OWN_API, Resource};

pub const KIND: &str = "NodeStatus";
/// An agent is silent once this many of its heartbeats are missing.
const MISSED_HEARTBEATS: i64 = 3;

/// What the node's agent last said.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeState {
    /// Enforce, Audit, or None if the kernel does not hold a policy on every uplink.
    pub mode: NodeMode,
    /// A digest of all the policies in force.
    pub revision: String,
    /// A digest of each policy in force, by its name.
    pub policies: BTreeMap<String, String>,
    /// A digest of each policy that the node should hold and does not, by its name.
    pub lacking: BTreeMap<String, String>,
    /// The backends of the uplinks.
    pub backends: Vec<String>,
    /// Why the newest input is not in force.
    pub refusals: Vec<String>,
    /// The live traffic that the node lost by an edit that is on trial or in a rollout.
    pub cuts: Vec<String>,
    /// Whether some of that traffic is SSH.
    pub cuts_ssh: bool,
    /// The agent's version.
    pub version: String,
    /// The agent's pod, as NAMESPACE/NAME.
    pub pod: String,
    /// How often the agent writes this object when nothing changes.
    pub heartbeat_seconds: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum NodeMode {
    Enforce,
    Audit,
    #[default]
    None,
}

impl NodeState {
    /// Whether the kernel holds the version of `policy` that has this digest.
    pub fn holds(&self, policy: &str, digest: &str) -> bool {
        self.mode != NodeMode::None && self.policies.get(policy).is_some_and(|own| own == digest)
    }

    /// Why the node lacks the version of `policy` that has this digest, if it has had its turn and gives a reason.
    pub fn refusal(&self, policy: &str, digest: &str) -> Option<&str> {
        self.refusals
            .first()
            .filter(|_| self.lacking.get(policy).is_some_and(|own| own == digest))
            .map(String::as_str)
    }

    pub async fn publish(&self, api: &Api, node: &str) -> Result<()> {
        let object = json!({
            "apiVersion": API_VERSION,
            "kind": KIND,
            "metadata": {"name": node},
            "status": self,
            // The API server would skip a write that changes nothing.
            "heartbeat": Timestamp::now().strftime("%FT%TZ").to_string(),
        });
        let parameters = PatchParams::apply("rolewall-agent").force();
        let request = NodeStatusObject::requests().patch(node, &parameters, &Patch::Apply(object))?;
        api.request::<IgnoredAny>(request).await.map(drop).map_err(in_words)
    }
}

/// A node's state, and when the API server got it.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeStatus {
    pub state: NodeState,
    pub written: Timestamp,
}

impl NodeStatus {
    /// `now` must be by the API server's clock.
    pub fn is_silent(&self, now: Timestamp) -> bool {
        let longest = self.state.heartbeat_seconds.saturating_mul(MISSED_HEARTBEATS);
        now.duration_since(self.written) > SignedDuration::from_secs(longest)
    }
}

#[derive(Clone, Deserialize)]
pub struct NodeStatusObject {
    metadata: Metadata,
    #[serde(default)]
    status: Value,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    resource_version: String,
    managed_fields: Vec<Write>,
}

/// The API server notes the time of each writer's last change, by its own clock.
#[derive(Clone, Deserialize)]
struct Write {
    time: Option<Timestamp>,
}

impl Resource for NodeStatusObject {
    const API: &str = OWN_API;
    const PLURAL: &str = "nodestatuses";
    const PAGE: u32 = 1000;
    type Kept = Arc<NodeStatus>;

    fn name_and_version(&self) -> (&str, &str) {
        (&self.metadata.name, &self.metadata.resource_version)
    }

    fn keep(self) -> Self::Kept {
        let written = self.metadata.managed_fields.iter().filter_map(|write| write.time).max();
        NodeStatus {
            state: NodeState::deserialize(self.status).unwrap_or_default(),
            written: written.unwrap_or_default(),
        }
        .into()
    }
}
