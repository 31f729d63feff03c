//! A `RolePolicy` as written, before any name is resolved.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_saphyr::Spanned;

use crate::diagnostic::{Diagnostic, Place, Source};
use crate::selector::Selector;
use crate::yaml::{self, Entries, empty_if_null, present};

const API_VERSION: &str = "rolewall.dev/v1alpha1";

pub(crate) type Text = Spanned<String>;

/// A key that may be left out, but is ambiguous with no value after it.
pub(crate) type Optional<T> = Option<Spanned<Option<T>>>;

pub(crate) struct Policy<'a> {
    pub file: &'a str,
    pub name: Text,
    pub spec: Spec,
}

impl<'a> Policy<'a> {
    pub fn place<T>(&self, of: &Spanned<T>) -> Place<'a> {
        Place { file: self.file, location: of.referenced }
    }
}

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
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Spec {
    pub mode: Option<Spanned<Mode>>,
    #[serde(default, deserialize_with = "empty_if_null")]
    pub roles: Entries<Option<Role>>,
    #[serde(default, deserialize_with = "empty_if_null")]
    pub networks: Entries<Option<Vec<Text>>>,
    #[serde(default, deserialize_with = "empty_if_null")]
    pub ingress: Vec<Rule>,
    #[serde(default, deserialize_with = "empty_if_null")]
    pub egress: Vec<Rule>,
    #[serde(rename = "allowLockout")]
    _allow_lockout: Option<Vec<Lifeline>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
pub(crate) enum Mode {
    Enforce,
    Audit,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Lifeline {
    Api,
    Kubelet,
    Etcd,
    Ssh,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Role {
    #[serde(default, deserialize_with = "present")]
    pub node_selector: Optional<Selector>,
    pub cidrs: Option<Vec<Text>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rule {
    pub name: Text,
    #[serde(default, deserialize_with = "present")]
    pub roles: Optional<Vec<Text>>,
    #[serde(default, deserialize_with = "present")]
    pub from: Optional<Vec<Text>>,
    #[serde(default, deserialize_with = "present")]
    pub to: Optional<Vec<Text>>,
    #[serde(default, deserialize_with = "present")]
    pub ports: Optional<Vec<Text>>,
    #[serde(default, deserialize_with = "present")]
    pub action: Optional<Action>,
    pub priority: Option<Spanned<i64>>,
    #[serde(rename = "log")]
    _log: Option<bool>,
    pub expires: Option<Text>,
}

/// In order of precedence at equal priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Action {
    Deny,
    Allow,
}

/// The policies in one file. A file without any is an error: it may be half written.
pub(crate) fn parse(source: &Source) -> Result<Vec<Policy<'_>>, Diagnostic> {
    let mut policies = Vec::new();
    for object in yaml::documents(source)? {
        collect(&source.name, object, &mut policies)?;
    }
    if policies.is_empty() {
        return Err(Place::start_of(&source.name).error("the file holds no policy; write one or remove it"));
    }
    Ok(policies)
}

fn collect<'a>(
    file: &'a str,
    object: Spanned<Object>,
    policies: &mut Vec<Policy<'a>>,
) -> Result<(), Diagnostic> {
    let at = |location| Place { file, location };
    let Object { api_version, kind, metadata, spec, items, .. } = object.value;
    match kind.value.as_str() {
        "List" | "RolePolicyList" if spec.is_none() => {
            items.into_iter().try_for_each(|item| collect(file, item, policies))
        }
        "RolePolicy" if api_version.value != API_VERSION => Err(at(api_version.referenced)
            .error(format!("unknown apiVersion {:?}; write {API_VERSION}", api_version.value))),
        "RolePolicy" if !items.is_empty() => {
            Err(at(object.referenced).error("a RolePolicy has no items; put its rules under spec"))
        }
        "RolePolicy" => {
            let missing = |field| at(object.referenced).error(format!("the policy has no {field}; add it"));
            let name = metadata.name.ok_or_else(|| missing("metadata.name"))?;
            policies.push(Policy { file, name, spec: spec.ok_or_else(|| missing("spec"))? });
            Ok(())
        }
        other => Err(at(kind.referenced).error(format!("kind {other:?} is not a policy; write RolePolicy"))),
    }
}
