//! The cluster's Nodes, cut down to what decides membership.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::api::NodeLabels;
use crate::net::parse_prefix;

pub const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
/// The older name of the control-plane label, which some distributions still set alone.
/// A kubelet can set neither.
const MASTER: &str = "node-role.kubernetes.io/master";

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

impl Node {
    /// `claims` are the type and the text of each of `status.addresses`. A kubelet writes those itself,
    /// so what is no address goes to `leave_out`, and does not hold up the other Nodes.
    pub fn new<'a, T: 'a>(
        name: String,
        mut labels: BTreeMap<String, String>,
        claims: impl Iterator<Item = (&'a str, &'a T)>,
        pod_cidrs: &'a [T],
        text: fn(&T) -> &str,
        mut leave_out: impl FnMut(&T),
    ) -> Self {
        if let Some(value) = labels.get(MASTER).cloned() {
            labels.entry(CONTROL_PLANE.into()).or_insert(value);
        }
        let mut node = NodeFields { name, labels: labels.into(), ..NodeFields::default() };
        let mut seen = HashSet::<IpAddr>::new();
        for (_, claim) in claims.filter(|(kind, _)| matches!(*kind, "InternalIP" | "ExternalIP")) {
            match text(claim).trim().parse() {
                Ok(address) => node.addresses.extend(seen.insert(address).then_some(address)),
                Err(_) => leave_out(claim),
            }
        }
        for cidr in pod_cidrs {
            match parse_prefix(text(cidr).trim()) {
                Some(cidr) => node.pod_cidrs.push(cidr),
                None => leave_out(cidr),
            }
        }
        node.into()
    }
}
