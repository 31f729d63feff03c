//! The cluster's Nodes, cut down to what decides membership.

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::api::NodeLabels;

pub const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

/// A Node is shared, because each change makes a new list of Nodes that mostly repeats the last.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Node(Arc<NodeFields>);

impl Deref for Node {
    type Target = NodeFields;

    fn deref(&self) -> &NodeFields {
        &self.0
    }
}

impl From<NodeFields> for Node {
    fn from(mut fields: NodeFields) -> Self {
        fields.addresses.shrink_to_fit();
        fields.pod_cidrs.shrink_to_fit();
        Self(fields.into())
    }
}

/// The agent's saved state holds these fields as they are serialised.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeFields {
    pub name: String,
    pub labels: NodeLabels,
    /// The Node's InternalIP and ExternalIP addresses, each once.
    pub addresses: Vec<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
}
