//! Writing policy documents as YAML.

use serde::Serialize;
use serde_saphyr::SerializeError;

use super::document::{API_VERSION, KIND, LAST_APPLIED, Policy, Spec};
use super::style::{Styled, styled};
use super::yaml::Labels;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Object<'a> {
    api_version: &'static str,
    kind: &'static str,
    metadata: Metadata<'a>,
    spec: &'a Spec,
}

#[derive(Serialize)]
struct Metadata<'a> {
    name: Styled<'a, String>,
    #[serde(skip_serializing_if = "Labels::is_empty", serialize_with = "styled")]
    labels: Labels,
    #[serde(skip_serializing_if = "Labels::is_empty", serialize_with = "styled")]
    annotations: Labels,
}

/// Writes a YAML document for each policy.
pub fn to_yaml(policies: &[Policy]) -> Result<String, SerializeError> {
    let document = |policy: &Policy| {
        let mut annotations = policy.annotations.clone();
        annotations.remove(LAST_APPLIED);
        let metadata =
            Metadata { name: Styled(&policy.name.value), labels: policy.labels.clone(), annotations };
        let object = Object { api_version: API_VERSION, kind: KIND, metadata, spec: &policy.spec };
        let options = serde_saphyr::ser_options! { compact_list_indent: false, prefer_block_scalars: false };
        serde_saphyr::to_string_with_options(&object, options)
    };
    Ok(policies.iter().map(document).collect::<Result<Vec<_>, _>>()?.join("---\n"))
}
