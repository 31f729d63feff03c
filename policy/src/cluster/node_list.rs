//! Reading Nodes from a file.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::Spanned;

use super::node::Node;
use super::node_object::NodeObject;
use crate::api::yaml;
use crate::diagnostic::{Diagnostic, Diagnostics, Place, Source};
use crate::limits::MAX_NODES;

/// A Node or a list of them.
type Object = NodeObject<Items>;

/// The items of a list. Reading stops at the limit, so that a longer list costs no more.
struct Items(Vec<Spanned<Object>>);

impl<'de> Deserialize<'de> for Items {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Items {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of Nodes")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element()? {
            if self.0.len() == MAX_NODES {
                return Err(de::Error::custom(too_many()));
            }
            self.0.push(item);
        }
        Ok(self)
    }
}

fn too_many() -> String {
    format!("the list is past the limit of {MAX_NODES} Nodes")
}

/// Reads what `kubectl get nodes -o yaml` or `-o json` prints. Also returns warnings.
pub fn parse_nodes(source: &Source) -> Result<(Vec<Node>, Diagnostics), Diagnostics> {
    let mut reader =
        Reader { file: source.name.as_str().into(), names: HashSet::new(), warnings: Diagnostics::default() };
    let documents = yaml::documents::<Object>(source)?;
    if documents.is_empty() {
        return Err(not_a_node_list(Place::start_of(&source.name)).into());
    }
    let mut nodes = Vec::new();
    for mut document in documents {
        // `kubectl` prints `kind` after `items`, so a list cut short has none.
        match (document.value.kind.as_deref(), document.value.items.take()) {
            (Some("List" | "NodeList"), Some(Items(items))) => {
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

fn not_a_node_list(place: Place) -> Diagnostic {
    place.error("this is not a whole list of Nodes; save the output of `kubectl get nodes -o yaml`")
}

struct Reader {
    file: Arc<str>,
    names: HashSet<String>,
    warnings: Diagnostics,
}

impl Reader {
    fn place<T>(&self, of: &Spanned<T>) -> Place {
        Place { file: self.file.clone(), location: of.referenced }
    }

    fn node(&mut self, object: Spanned<Object>) -> Result<Node, Diagnostic> {
        let place = self.place(&object);
        let object = object.value;
        let name = &object.metadata.name;
        if object.kind.as_ref().is_some_and(|kind| kind != "Node") {
            return Err(not_a_node_list(place));
        }
        if name.is_empty() {
            return Err(place.error("the Node has no metadata.name; add it"));
        }
        if !self.names.insert(name.clone()) {
            return Err(place.error(format!("Node {name:?} is listed twice; remove one")));
        }
        if self.names.len() > MAX_NODES {
            return Err(place.error(too_many()));
        }
        Ok(object.into_node(|text| {
            let message = format!("{:?} is not an address and is left out", text.value);
            self.warnings.push(self.place(text).warning(message));
        }))
    }
}
