//! A `RolePolicy` as written, before any name is resolved. The comments on `Spec` and its parts are
//! what `kubectl explain` prints.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_saphyr::{Location, Spanned};

use crate::diagnostic::{Diagnostic, Place, Source};
use crate::lifelines::Lifeline;
use crate::limits::MAX_NAME_BYTES;
use crate::schema::{EgressRule, IngressRule, NameOrPrefix, Ports, Prefix, check};
use crate::selector::Selector;
use crate::series::Direction;
use crate::writer::{flow_list, flow_maps, if_present, styled};
use crate::yaml::{self, Entries, empty_if_null, present};

pub(crate) const API_VERSION: &str = "rolewall.dev/v1alpha1";
pub(crate) const KIND: &str = "RolePolicy";

pub(crate) type Text = Spanned<String>;

/// A key that may be left out, but is ambiguous with no value after it.
pub(crate) type Optional<T> = Option<Spanned<Option<T>>>;

/// A value that no file holds.
pub(crate) fn made<T>(value: T) -> Spanned<T> {
    Spanned::new(value, Location::UNKNOWN, Location::UNKNOWN)
}

pub(crate) type Labels = BTreeMap<String, Option<String>>;

pub(crate) struct Policy {
    pub file: Arc<str>,
    pub name: Text,
    pub labels: Labels,
    pub annotations: Labels,
    pub spec: Spec,
}

impl Policy {
    pub fn place<T>(&self, of: &Spanned<T>) -> Place {
        Place { file: self.file.clone(), location: of.referenced }
    }

    pub fn mode(&self) -> Mode {
        self.spec.mode.as_ref().map_or(Mode::Enforce, |mode| mode.value)
    }

    pub fn rules(&self) -> impl Iterator<Item = (Direction, &Rule)> {
        let ingress = self.spec.ingress.iter().map(|rule| (Direction::Ingress, rule));
        ingress.chain(self.spec.egress.iter().map(|rule| (Direction::Egress, rule)))
    }

    /// The names of its roles and networks.
    pub fn definitions(&self) -> impl Iterator<Item = &str> {
        let roles = self.spec.roles.0.iter().map(|(name, _)| name);
        roles.chain(self.spec.networks.0.iter().map(|(name, _)| name)).map(|name| name.value.as_str())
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
    #[serde(default, deserialize_with = "empty_if_null")]
    labels: Labels,
    #[serde(default, deserialize_with = "empty_if_null")]
    annotations: Labels,
}

/// Who may reach what on the nodes. What no rule allows is dropped.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Spec {
    /// Enforce drops what is not allowed. Audit drops nothing, and counts what would be dropped.
    #[schemars(with = "Option<Mode>", extend("default" = "Enforce"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<Spanned<Mode>>,
    /// Groups of nodes, by name. All policies share these names.
    #[serde(default, deserialize_with = "empty_if_null")]
    #[schemars(with = "Option<BTreeMap<String, Role>>", extend("x-kubernetes-validations" =
        [check("!('any' in self || 'nodes' in self || 'pods' in self)", "any, nodes and pods are built in")]))]
    #[serde(skip_serializing_if = "Entries::is_empty", serialize_with = "styled")]
    pub roles: Entries<Option<Role>>,
    /// Lists of addresses and CIDRs, by name. All policies share these names.
    #[serde(default, deserialize_with = "empty_if_null")]
    #[schemars(with = "Option<BTreeMap<String, Option<Vec<Prefix>>>>", extend("x-kubernetes-validations" =
        [check("!('any' in self || 'nodes' in self)", "any and nodes are built in")]))]
    #[serde(skip_serializing_if = "Entries::is_empty", serialize_with = "styled")]
    pub networks: Entries<Option<Vec<Text>>>,
    /// Rules for what arrives. Replies to the node's own connections need none.
    #[serde(default, deserialize_with = "empty_if_null")]
    #[schemars(with = "Vec<IngressRule>")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "flow_maps")]
    pub ingress: Vec<Rule>,
    /// Rules for what leaves. What none matches passes, and so do replies to what was let in.
    #[serde(default, deserialize_with = "empty_if_null")]
    #[schemars(with = "Vec<EgressRule>")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "flow_maps")]
    pub egress: Vec<Rule>,
    /// Lifelines that the policy may cut. An agent refuses a policy that cuts any other.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_lockout: Option<Vec<Lifeline>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Mode {
    Enforce,
    Audit,
}

/// A node has the role if its Node matches the selector, or one of its addresses lies in cidrs.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" =
    [check("has(self.nodeSelector) || has(self.cidrs)", "a role needs nodeSelector, cidrs or both")]))]
pub(crate) struct Role {
    /// The Nodes that have the role. An empty selector is every Node.
    #[serde(default, deserialize_with = "present")]
    #[schemars(with = "Option<Selector>")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_selector: Optional<Selector>,
    /// Addresses that have the role, so that a machine can join before it has a Node.
    #[schemars(with = "Option<Vec<Prefix>>")]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "flow_list")]
    pub cidrs: Option<Vec<Text>>,
}

/// Allows or denies some traffic. An empty list matches nothing.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Rule {
    /// Unique in its policy. It is the rule label of the metrics.
    #[schemars(with = "String", length(min = 1, max = MAX_NAME_BYTES))]
    #[serde(serialize_with = "styled")]
    pub name: Text,
    /// The roles of the nodes that enforce the rule. Left out, every node.
    #[serde(default, deserialize_with = "present")]
    #[schemars(with = "Option<Vec<String>>")]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "if_present")]
    pub roles: Optional<Vec<Text>>,
    /// The packet's source: roles, networks, addresses, CIDRs, or the built-in any, nodes and pods.
    /// Left out of an egress rule, any address.
    #[serde(default, deserialize_with = "present")]
    #[schemars(with = "Vec<NameOrPrefix>")]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "if_present")]
    pub from: Optional<Vec<Text>>,
    /// The packet's destination, written like from. In an ingress rule, self is the node itself. Left out,
    /// an ingress rule that allows is for self, and one that denies is for any address.
    #[serde(default, deserialize_with = "present")]
    #[schemars(with = "Vec<NameOrPrefix>")]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "if_present")]
    pub to: Optional<Vec<Text>>,
    /// Ports such as 22/tcp and 2379-2380/tcp; protocols such as udp, esp and ip/89; ping; or any.
    #[serde(default, deserialize_with = "present")]
    #[schemars(with = "Vec<Ports>")]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "if_present")]
    pub ports: Optional<Vec<Text>>,
    /// allow, the default, or deny. At equal priority, deny wins.
    #[serde(default, deserialize_with = "present")]
    #[schemars(with = "Option<Action>")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Optional<Action>,
    /// The matching rule with the lowest priority wins. The default is 1000.
    #[schemars(with = "Option<i32>", range(min = 0, max = 65535))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<Spanned<i64>>,
    /// Whether to write matches to the agent's log, at a limited rate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<bool>,
    /// When the rule stops applying, such as 2030-01-31T12:00:00Z.
    #[serde(default, deserialize_with = "present")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "if_present")]
    pub expires: Optional<String>,
    /// Whether what this ingress rule lets in is dropped if it turns out to be for one of the node's own
    /// sockets. It keeps a rule for floating addresses from opening the node that holds them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forward_only: Option<bool>,
}

impl Rule {
    /// One that allows, at the default priority. `None` leaves a key out.
    pub fn allowing(name: String, [roles, from, to, ports]: [Option<Vec<String>>; 4]) -> Self {
        let list = |words: Option<Vec<_>>| Some(made(Some(words?.into_iter().map(made).collect())));
        let (roles, from, to, ports) = (list(roles), list(from), list(to), list(ports));
        let (action, priority, log, expires, forward_only) = Default::default();
        Self { name: made(name), roles, from, to, ports, action, priority, log, expires, forward_only }
    }
}

// In order of precedence at equal priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Action {
    Deny,
    Allow,
}

/// The policies in one file. A file without any is an error: it may be half written.
pub(crate) fn parse(source: &Source) -> Result<Vec<Policy>, Diagnostic> {
    crate::bare_keys::check(source)?;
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
            // A list has room for four at least, and there may be a network for each prefix.
            spec.networks.0.iter_mut().flat_map(|(_, list)| list).for_each(Vec::shrink_to_fit);
            policies.push(Policy { file: file.clone(), name, labels, annotations, spec });
            Ok(())
        }
        other => Err(at(kind.referenced).error(format!("kind {other:?} is not a policy; write RolePolicy"))),
    }
}
