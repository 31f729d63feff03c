//! `NodeSlice`: the Nodes of a large cluster, cut down to what decides membership.
//!
//! A whole Node is large, and its kubelet writes it again every few minutes. So the controller alone watches the
//! Nodes, and the agents watch these slices. One more object, the [`Index`], says that the slices are whole and current.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use jiff::Timestamp;
use rolewall_policy::api::API_VERSION;
use rolewall_policy::cluster::{Node, NodeFields};
use rolewall_policy::net::IndexSet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::resource::{OWN_API, Resource};

pub const KIND: &str = "NodeSlice";
pub const INDEX_NAME: &str = "index";
/// The controller writes the index this often.
pub const HEARTBEAT: Duration = Duration::from_secs(10);
/// A change of one Node sends its whole slice to every agent, so the slices are many and small.
const SLICES: u64 = 128;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Index {
    /// The [`digest`] of all the slices.
    pub digest: String,
    /// The version of the list of Nodes that the slices were made from. An agent can watch the Nodes from there.
    pub nodes_version: String,
    pub renewed: Timestamp,
}

/// Most labels are the same on many Nodes, so a slice holds each once.
#[derive(Serialize, Deserialize)]
struct Slice<Text> {
    labels: Vec<(Text, Text)>,
    nodes: Vec<Entry<Text>>,
}

/// A Node's name, the positions of its labels, its addresses and its podCIDRs.
#[derive(Serialize, Deserialize)]
struct Entry<Text>(Text, Vec<usize>, Vec<IpAddr>, Vec<IpNet>);

/// The `data` of each slice that has a Node, by the slice's name.
pub fn encode<'a>(nodes: impl Iterator<Item = &'a Node>) -> BTreeMap<String, String> {
    let mut slices = BTreeMap::<_, (IndexSet<_>, Vec<_>)>::new();
    for node in nodes {
        let (labels, entries) = slices.entry(xxh3_64(node.name.as_bytes()) % SLICES).or_default();
        let positions = node.labels.iter().map(|label| labels.insert_full(label).0).collect();
        entries.push(Entry(node.name.as_str(), positions, node.addresses.clone(), node.pod_cidrs.clone()));
    }
    let encode = |(number, (labels, nodes)): (u64, (IndexSet<_>, _))| {
        (format!("slice-{number}"), json!(Slice { labels: labels.into_iter().collect(), nodes }).to_string())
    };
    slices.into_iter().map(encode).collect()
}

fn decode(data: &str) -> Option<Arc<[Node]>> {
    let Slice::<String> { labels, nodes } = serde_json::from_str(data).ok()?;
    let node = |Entry(name, positions, addresses, pod_cidrs): Entry<String>| {
        let own: BTreeMap<_, _> =
            positions.iter().map(|&at| labels.get(at).cloned()).collect::<Option<_>>()?;
        Some(NodeFields { name, labels: own.into(), addresses, pod_cidrs }.into())
    };
    nodes.into_iter().map(node).collect()
}

pub fn hash(data: &str) -> u64 {
    xxh3_64(data.as_bytes())
}

/// A digest of the slices that have these hashes.
pub fn digest(hashes: impl Iterator<Item = u64>) -> String {
    format!("{:016x}", hashes.fold(0, u64::wrapping_add))
}

pub fn object(name: &str, data: &str) -> Value {
    json!({"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "data": data})
}

#[derive(Clone, PartialEq)]
pub enum Part {
    Index(Index),
    Slice { hash: u64, nodes: Arc<[Node]> },
    Unreadable,
}

/// The index, and the Nodes, if the slices are those that the index was written for.
pub fn assemble(parts: &BTreeMap<String, Part>) -> Option<(&Index, impl Iterator<Item = &Node>)> {
    let Part::Index(index) = parts.get(INDEX_NAME)? else { return None };
    let slices = || {
        parts.values().filter_map(|part| match part {
            Part::Slice { hash, nodes } => Some((*hash, nodes)),
            Part::Index(_) | Part::Unreadable => None,
        })
    };
    let is_whole = digest(slices().map(|(hash, _)| hash)) == index.digest;
    is_whole.then(|| (index, slices().flat_map(|(_, nodes)| nodes.iter())))
}

#[derive(Clone, Deserialize)]
pub struct NodeSliceObject {
    metadata: Metadata,
    #[serde(default)]
    data: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    resource_version: String,
}

impl Resource for NodeSliceObject {
    const API: &str = OWN_API;
    const PLURAL: &str = "nodeslices";
    const PAGE: u32 = 500;
    type Kept = Part;

    fn name_and_version(&self) -> (&str, &str) {
        (&self.metadata.name, &self.metadata.resource_version)
    }

    fn keep(self) -> Part {
        let part = match self.metadata.name == INDEX_NAME {
            true => serde_json::from_str(&self.data).ok().map(Part::Index),
            false => decode(&self.data).map(|nodes| Part::Slice { hash: hash(&self.data), nodes }),
        };
        part.unwrap_or(Part::Unreadable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slices_give_back_every_node_or_none() {
        let node = |number: u8| {
            let labels =
                BTreeMap::from([("zone".into(), (number % 3).to_string()), ("a\"b".into(), String::new())]);
            Node::from(NodeFields {
                name: format!("node-{number:03}"),
                labels: labels.into(),
                addresses: vec![[10, 0, 0, number].into(), "fd00::1".parse().unwrap()],
                pod_cidrs: vec![format!("10.244.{number}.0/24").parse().unwrap()],
            })
        };
        let nodes: Vec<_> = (0..200).map(node).collect();
        let slices = encode(nodes.iter());
        let index = Index {
            digest: digest(slices.values().map(|data| hash(data))),
            nodes_version: "7".into(),
            renewed: Timestamp::UNIX_EPOCH,
        };
        let read = |(name, data): (String, String)| {
            (name.clone(), serde_json::from_value::<NodeSliceObject>(object(&name, &data)).unwrap().keep())
        };
        let mut parts: BTreeMap<_, _> =
            slices.into_iter().chain([(INDEX_NAME.into(), json!(index).to_string())]).map(read).collect();

        let mut found: Vec<_> = assemble(&parts).unwrap().1.cloned().collect();
        found.sort_by_key(|node| node.name.clone());
        assert_eq!(found, nodes);
        parts.pop_last();
        assert!(assemble(&parts).is_none());
    }
}
