//! The cluster's Nodes, cut down to what decides membership.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;
use serde_saphyr::Spanned;

use crate::address::parse_prefix;
use crate::diagnostic::{Diagnostic, Diagnostics, Place, Source};
use crate::limits::MAX_NODES;
use crate::yaml::{self, empty_if_null};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Node {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    /// Its InternalIP and ExternalIP addresses, each once.
    pub addresses: Vec<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
}

/// A Node or a list of them.
#[derive(Deserialize)]
struct Object {
    kind: Option<String>,
    #[serde(default, deserialize_with = "empty_if_null")]
    metadata: Metadata,
    #[serde(default, deserialize_with = "empty_if_null")]
    spec: Spec,
    #[serde(default, deserialize_with = "empty_if_null")]
    status: Status,
    items: Option<Vec<Spanned<Object>>>,
}

#[derive(Default, Deserialize)]
struct Metadata {
    name: Option<String>,
    #[serde(default, deserialize_with = "empty_if_null")]
    labels: BTreeMap<String, Option<String>>,
}

#[derive(Default, Deserialize)]
struct Spec {
    #[serde(rename = "podCIDR")]
    pod_cidr: Option<Spanned<String>>,
    #[serde(rename = "podCIDRs", default, deserialize_with = "empty_if_null")]
    pod_cidrs: Vec<Spanned<String>>,
}

#[derive(Default, Deserialize)]
struct Status {
    #[serde(default, deserialize_with = "empty_if_null")]
    addresses: Vec<Address>,
}

#[derive(Deserialize)]
struct Address {
    r#type: String,
    address: Spanned<String>,
}

/// Reads what `kubectl get nodes -o yaml` or `-o json` prints. Also returns warnings.
pub fn parse_nodes(source: &Source) -> Result<(Vec<Node>, Diagnostics), Diagnostics> {
    let mut reader = Reader { file: &source.name, names: HashSet::new(), warnings: Diagnostics::default() };
    let documents = yaml::documents::<Object>(source)?;
    if documents.is_empty() {
        return Err(not_a_node_list(Place::start_of(&source.name)).into());
    }
    let mut nodes = Vec::new();
    for mut document in documents {
        // `kubectl` prints `kind` after `items`, so a list cut short has none.
        match (document.value.kind.as_deref(), document.value.items.take()) {
            (Some("List" | "NodeList"), Some(items)) => {
                for item in items {
                    nodes.push(reader.node(item)?);
                }
            }
            (Some("Node"), None) => nodes.push(reader.node(document)?),
            _ => return Err(not_a_node_list(reader.place(&document)).into()),
        }
    }
    Ok((nodes, reader.warnings))
}

fn not_a_node_list(place: Place<'_>) -> Diagnostic {
    place.error("this is not a whole list of Nodes; save the output of `kubectl get nodes -o yaml`")
}

struct Reader<'a> {
    file: &'a str,
    names: HashSet<String>,
    warnings: Diagnostics,
}

impl<'a> Reader<'a> {
    fn place<T>(&self, of: &Spanned<T>) -> Place<'a> {
        Place { file: self.file, location: of.referenced }
    }

    fn node(&mut self, object: Spanned<Object>) -> Result<Node, Diagnostic> {
        let place = self.place(&object);
        let Object { kind, metadata, spec, status, .. } = object.value;
        let (None | Some("Node"), Some(name)) = (kind.as_deref(), metadata.name) else {
            return Err(not_a_node_list(place));
        };
        if !self.names.insert(name.clone()) {
            return Err(place.error(format!("Node {name:?} is listed twice; remove one")));
        }
        if self.names.len() > MAX_NODES {
            return Err(place.error(format!("the list is past the limit of {MAX_NODES} Nodes")));
        }

        let claimed = status.addresses.iter().filter(|a| matches!(&*a.r#type, "InternalIP" | "ExternalIP"));
        let mut addresses: Vec<_> =
            claimed.filter_map(|a| self.read(&a.address, |t| t.parse().ok())).collect();
        let mut seen = HashSet::new();
        addresses.retain(|&address: &IpAddr| seen.insert(address));
        let pod_cidrs = if spec.pod_cidrs.is_empty() { spec.pod_cidr.as_slice() } else { &spec.pod_cidrs };
        Ok(Node {
            name,
            labels: metadata
                .labels
                .into_iter()
                .map(|(key, value)| (key, value.unwrap_or_default()))
                .collect(),
            addresses,
            pod_cidrs: pod_cidrs.iter().filter_map(|cidr| self.read(cidr, parse_prefix)).collect(),
        })
    }

    /// A kubelet writes its own status, so one bad address must not hold up the whole list.
    fn read<T>(&mut self, text: &Spanned<String>, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        let value = parse(text.value.trim());
        if value.is_none() {
            let message = format!("{:?} is not an address and is left out", text.value);
            self.warnings.push(self.place(text).warning(message));
        }
        value
    }
}
