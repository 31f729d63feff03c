//! Reading policy documents from their text.

use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_saphyr::Spanned;

use super::bare_keys;
use super::document::{API_VERSION, KIND, Policy, Spec};
use super::foreign::point_to_import;
use super::size::ExpandedSize;
use super::yaml::{self, Labels, Text, empty_if_null};
use crate::diagnostic::{Diagnostic, Diagnostics, Place, Source};
use crate::limits::MAX_POLICY_BYTES;

/// A policy, or the list of them that `kubectl get` prints.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Object {
    api_version: Text,
    kind: Text,
    #[serde(default, deserialize_with = "empty_if_null")]
    metadata: Metadata,
    spec: Option<Spec>,
    #[serde(default, deserialize_with = "empty_if_null")]
    items: Vec<Spanned<Object>>,
    #[serde(rename = "status")]
    _status: Option<IgnoredAny>,
}

/// The other fields of `metadata` belong to Kubernetes.
#[derive(Default, Deserialize)]
struct Metadata {
    name: Option<Text>,
    #[serde(default, deserialize_with = "empty_if_null")]
    labels: Labels,
    #[serde(default, deserialize_with = "empty_if_null")]
    annotations: Labels,
}

/// The policies in one file. A file without any is an error: it may be half written.
pub fn parse_file(source: &Source) -> Result<Vec<Policy>, Diagnostic> {
    parse_policies(source).map_err(|error| point_to_import(source).unwrap_or(error))
}

fn parse_policies(source: &Source) -> Result<Vec<Policy>, Diagnostic> {
    bare_keys::check(source)?;
    let (file, mut policies) = (source.name.as_str().into(), Vec::new());
    for object in yaml::documents(source)? {
        collect(&file, object, &mut policies)?;
    }
    if policies.is_empty() {
        return Err(Place::start_of(&source.name).error("the file holds no policy; write one or remove it"));
    }
    Ok(policies)
}

fn collect(file: &Arc<str>, object: Spanned<Object>, policies: &mut Vec<Policy>) -> Result<(), Diagnostic> {
    let at = |location| Place { file: file.clone(), location };
    let Object { api_version, kind, metadata, spec, items, .. } = object.value;
    match kind.value.as_str() {
        "List" | "RolePolicyList" if spec.is_none() => {
            items.into_iter().try_for_each(|item| collect(file, item, policies))
        }
        KIND if api_version.value != API_VERSION => Err(at(api_version.referenced)
            .error(format!("unknown apiVersion {:?}; write {API_VERSION}", api_version.value))),
        KIND if !items.is_empty() => {
            Err(at(object.referenced).error("a RolePolicy has no items; put its rules under spec"))
        }
        KIND => {
            let missing = |field| at(object.referenced).error(format!("the policy has no {field}; add it"));
            let Metadata { name, labels, annotations } = metadata;
            let name = name.ok_or_else(|| missing("metadata.name"))?;
            let mut spec = spec.ok_or_else(|| missing("spec"))?;
            // A growing `Vec` reserves at least four entries, and there may be a network for each prefix.
            spec.networks.0.iter_mut().flat_map(|(_, list)| list).for_each(Vec::shrink_to_fit);
            policies.push(Policy { file: file.clone(), name, labels, annotations, spec });
            Ok(())
        }
        other => Err(at(kind.referenced).error(format!("kind {other:?} is not a policy; write RolePolicy"))),
    }
}

/// The policies of all `sources`, sorted by name so that the order of files never decides anything.
pub fn parse_documents(sources: &[Source]) -> Result<Vec<Policy>, Diagnostics> {
    let mut diagnostics = Diagnostics::default();
    let mut policies = Vec::new();
    let (mut bytes, mut size) = (0, ExpandedSize::default());
    for source in sources {
        bytes += source.text.len();
        if bytes > MAX_POLICY_BYTES {
            let message = format!("the policies are past the limit of {} MiB", MAX_POLICY_BYTES >> 20);
            return Err(Place::start_of(&source.name).error(message).into());
        }
        size.admit(source)?;
        match parse_file(source) {
            Ok(parsed) => policies.extend(parsed),
            Err(error) => diagnostics.push(error),
        }
    }
    policies.sort_by(|a, b| a.name.value.cmp(&b.name.value));
    if diagnostics.has_errors() { Err(diagnostics) } else { Ok(policies) }
}
