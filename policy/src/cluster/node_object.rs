//! A Node as the API server and `kubectl` print it, with only the fields that we read.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use serde::Deserialize;

use super::node::{CONTROL_PLANE, Node, NodeFields};
use crate::api::{Labels, Text, empty_if_null};
use crate::net::parse_prefix;

/// The older name of the control-plane label, which some distributions still set alone.
/// A kubelet can set neither.
const MASTER: &str = "node-role.kubernetes.io/master";

/// `Items` is for a file, where the same object may be a list of Nodes.
#[derive(Clone, Deserialize)]
pub struct NodeObject<Items = ()> {
    pub kind: Option<String>,
    #[serde(default, deserialize_with = "empty_if_null")]
    pub metadata: NodeMetadata,
    #[serde(default, deserialize_with = "empty_if_null")]
    spec: NodeSpec,
    #[serde(default, deserialize_with = "empty_if_null")]
    status: NodeStatus,
    pub items: Option<Items>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeMetadata {
    #[serde(deserialize_with = "empty_if_null")]
    pub name: String,
    #[serde(deserialize_with = "empty_if_null")]
    pub resource_version: String,
    #[serde(deserialize_with = "empty_if_null")]
    labels: Labels,
}

#[derive(Clone, Default, Deserialize)]
struct NodeSpec {
    #[serde(rename = "podCIDR")]
    pod_cidr: Option<Text>,
    #[serde(rename = "podCIDRs", default, deserialize_with = "empty_if_null")]
    pod_cidrs: Vec<Text>,
}

#[derive(Clone, Default, Deserialize)]
struct NodeStatus {
    #[serde(default, deserialize_with = "empty_if_null")]
    addresses: Vec<NodeAddress>,
}

#[derive(Clone, Deserialize)]
struct NodeAddress {
    r#type: String,
    address: Text,
}

impl<Items> NodeObject<Items> {
    /// A kubelet writes its Node's addresses itself. So what is no address goes to `leave_out`, and does not
    /// hold up the other Nodes.
    pub fn into_node(self, mut leave_out: impl FnMut(&Text)) -> Node {
        let Self { metadata, spec, status, .. } = self;
        let mut labels: BTreeMap<_, _> =
            metadata.labels.into_iter().map(|(key, value)| (key, value.unwrap_or_default())).collect();
        if let Some(value) = labels.get(MASTER).cloned() {
            labels.entry(CONTROL_PLANE.into()).or_insert(value);
        }
        let mut node = NodeFields { name: metadata.name, labels: labels.into(), ..NodeFields::default() };
        let mut seen = HashSet::<IpAddr>::new();
        for claim in
            status.addresses.iter().filter(|claim| matches!(&*claim.r#type, "InternalIP" | "ExternalIP"))
        {
            match claim.address.value.trim().parse() {
                Ok(address) => node.addresses.extend(seen.insert(address).then_some(address)),
                Err(_) => leave_out(&claim.address),
            }
        }
        for text in if spec.pod_cidrs.is_empty() { spec.pod_cidr.as_slice() } else { &spec.pod_cidrs } {
            match parse_prefix(text.value.trim()) {
                Some(cidr) => node.pod_cidrs.push(cidr),
                None => leave_out(text),
            }
        }
        node.into()
    }
}
