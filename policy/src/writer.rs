//! Writing policies as YAML that reads the same to us and to kubectl, which speaks YAML 1.1.

use serde::{Serialize, Serializer};
use serde_saphyr::{DoubleQuoted, FlowMap, FlowSeq, SerializeError, Spanned};

use crate::document::{API_VERSION, KIND, Labels, Optional, Policy, Role, Spec, Text};
use crate::yaml::Entries;

/// kubectl's copy of the whole object, which it writes anew.
pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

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

/// A document for each policy.
pub(crate) fn to_yaml(policies: &[Policy]) -> Result<String, SerializeError> {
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

/// A line for each item.
pub(crate) fn flow_maps<T: Serialize, S: Serializer>(items: &[T], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(items.iter().map(FlowMap))
}

/// One line for the list. Not for use within [`flow_maps`], where the library applies it to the next list too.
pub(crate) fn flow_list<T: Style, S: Serializer>(list: &T, serializer: S) -> Result<S::Ok, S::Error> {
    FlowSeq(Styled(list)).serialize(serializer)
}

pub(crate) fn styled<T: Style, S: Serializer>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
    value.write(serializer)
}

pub(crate) fn if_present<T: Style + Default, S: Serializer>(
    field: &Optional<T>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    field.as_ref().map(Styled).serialize(serializer)
}

/// How the author's text is written, wherever it stands.
pub(crate) trait Style {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error>;
}

struct Styled<'a, T>(&'a T);

impl<T: Style> Serialize for Styled<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.write(serializer)
    }
}

/// The library quotes what reads as a number or a truth. Parsers also disagree on `:` and `?` in a list.
impl Style for String {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-./_".contains(&byte)) {
            true => self.serialize(serializer),
            false => DoubleQuoted(self).serialize(serializer),
        }
    }
}

impl<T: Style> Style for Spanned<T> {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.value.write(serializer)
    }
}

/// Never null, since `kubectl apply` drops a key that has no value.
impl<T: Style + Default> Style for Option<T> {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.as_ref().unwrap_or(&T::default()).write(serializer)
    }
}

impl<T: Style> Style for Vec<T> {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter().map(Styled))
    }
}

impl Style for Labels {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter().map(|(key, value)| (key, Styled(value))))
    }
}

impl Style for Entries<Option<Vec<Text>>> {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, list)| (name, FlowSeq(Styled(list)))))
    }
}

impl Style for Entries<Option<Role>> {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, role)| (name, role)))
    }
}
