//! A `RolePolicy` as written, before any name is resolved. The comments on `Spec` and its parts are
//! what `kubectl explain` prints.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::json;
use serde_saphyr::{FlowMap, Spanned};

use super::objects::{ServicesSpec, WorkloadSpec};
use super::patterns::{Interface, Limit, NameOrPrefix, Ports, Prefix, cel_rule};
use super::rollout::RolloutSpec;
use super::selector::Selector;
use super::style::{Style, flow_list, flow_maps, if_present, styled};
use super::yaml::{Entries, Labels, Optional, Text, empty_if_null, made, present};
use crate::diagnostic::Place;
use crate::limits::{MAX_DESCRIPTION_BYTES, MAX_NAME_BYTES};
use crate::net::Direction;

pub const API_VERSION: &str = "rolewall.dev/v1alpha1";
pub const KIND: &str = "RolePolicy";

pub struct Policy {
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

    pub fn rules(&self) -> impl Iterator<Item = (Direction, &RuleSpec)> {
        let ingress = self.spec.ingress.iter().map(|rule| (Direction::Ingress, rule));
        ingress.chain(self.spec.egress.iter().map(|rule| (Direction::Egress, rule)))
    }

    /// The names of the policy's roles, networks and workloads.
    pub fn definitions(&self) -> impl Iterator<Item = &str> {
        let roles = self.spec.roles.0.iter().map(|(name, _)| name);
        let networks = self.spec.networks.0.iter().map(|(name, _)| name);
        let workloads = self.spec.workloads.0.iter().map(|(name, _)| name);
        roles.chain(networks).chain(workloads).map(|name| name.value.as_str())
    }
}

/// Who may reach what on the nodes. What no rule allows is dropped.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Spec {
    /// Enforce drops what is not allowed. Audit drops nothing, and counts what would be dropped.
    #[schemars(with = "Option<Mode>", extend("default" = "Enforce"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<Spanned<Mode>>,
    /// Groups of nodes, by name. All policies share these names.
    #[serde(default, deserialize_with = "empty_if_null")]
    #[schemars(with = "Option<BTreeMap<String, RoleSpec>>", extend("x-kubernetes-validations" =
        [cel_rule("!('any' in self || 'nodes' in self || 'pods' in self)", "any, nodes and pods are built in")]))]
    #[serde(skip_serializing_if = "Entries::is_empty", serialize_with = "styled")]
    pub roles: Entries<Option<RoleSpec>>,
    /// Lists of addresses, CIDRs and ranges, by name. All policies share these names.
    #[serde(default, deserialize_with = "empty_if_null")]
    #[schemars(with = "Option<BTreeMap<String, Option<Vec<Prefix>>>>", extend("x-kubernetes-validations" =
        [cel_rule("!('any' in self || 'nodes' in self)", "any and nodes are built in")]))]
    #[serde(skip_serializing_if = "Entries::is_empty", serialize_with = "styled")]
    pub networks: Entries<Option<Vec<Text>>>,
    /// Groups of pods, by name, for from and hostPorts. All policies share these names.
    #[serde(default, deserialize_with = "empty_if_null")]
    #[schemars(with = "Option<BTreeMap<String, WorkloadSpec>>", extend("x-kubernetes-validations" =
        [cel_rule("!('any' in self || 'nodes' in self || 'pods' in self)", "any, nodes and pods are built in")]))]
    #[serde(skip_serializing_if = "Entries::is_empty", serialize_with = "styled")]
    pub workloads: Entries<Option<WorkloadSpec>>,
    /// Rules for what arrives. Replies to the node's own connections need none.
    #[serde(default, deserialize_with = "empty_if_null")]
    #[schemars(with = "Vec<IngressRule>")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "flow_maps")]
    pub ingress: Vec<RuleSpec>,
    /// Rules for what leaves. What none matches passes, and so do replies to what was let in.
    #[serde(default, deserialize_with = "empty_if_null")]
    #[schemars(with = "Vec<EgressRule>")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "flow_maps")]
    pub egress: Vec<RuleSpec>,
    /// Lifelines that the policy may cut. An agent refuses a policy that cuts any other.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_lockout: Option<Vec<Lifeline>>,
    /// Takes each edit of this policy to the nodes in waves. Left out, all nodes take it at once.
    #[schemars(with = "Option<RolloutSpec>")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollout: Option<Spanned<RolloutSpec>>,
    /// Limits on other policies, by their names. What such a policy says beyond its limits is ignored.
    #[serde(default, deserialize_with = "empty_if_null")]
    #[schemars(with = "Option<BTreeMap<String, ConfinementSpec>>")]
    #[serde(skip_serializing_if = "Entries::is_empty", serialize_with = "styled")]
    pub confine: Entries<Option<ConfinementSpec>>,
}

/// All that one team's policy may open or close.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ConfinementSpec {
    /// The ports of the nodes that its rules may be about. Left out, none.
    #[serde(default, deserialize_with = "empty_if_null", serialize_with = "styled")]
    #[schemars(with = "Option<Vec<Ports>>")]
    pub ports: Vec<Text>,
    /// The namespaces whose Services and hostPorts its rules may follow. Left out, none.
    #[serde(default, deserialize_with = "empty_if_null", serialize_with = "styled")]
    #[schemars(with = "Option<Vec<String>>")]
    pub namespaces: Vec<Text>,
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
    [cel_rule("has(self.nodeSelector) || has(self.cidrs)", "a role needs nodeSelector, cidrs or both")]))]
pub struct RoleSpec {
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
pub struct RuleSpec {
    /// Unique in its policy. It is the rule label of the metrics.
    #[schemars(with = "String", length(min = 1, max = MAX_NAME_BYTES))]
    #[serde(serialize_with = "styled")]
    pub name: Text,
    /// Free text, which explain shows.
    #[schemars(length(max = MAX_DESCRIPTION_BYTES))]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "styled")]
    pub description: Option<String>,
    /// The roles of the nodes that enforce the rule. Left out, every node.
    #[serde(default, deserialize_with = "present")]
    #[schemars(with = "Option<Vec<String>>")]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "if_present")]
    pub roles: Optional<Vec<Text>>,
    /// The packet's source: roles, networks, workloads, addresses, CIDRs, ranges, or the built-in any, nodes and
    /// pods. Left out of an egress rule, any address.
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
    /// Names and addresses that are left out of an ingress rule's from, or an egress rule's to. Later rules still
    /// see them.
    #[serde(default, deserialize_with = "present")]
    #[schemars(with = "Option<Vec<NameOrPrefix>>")]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "if_present")]
    pub except: Optional<Vec<Text>>,
    /// Globs of the links that the packet arrives on, or for egress leaves by. Left out, every link.
    #[serde(default, deserialize_with = "present")]
    #[schemars(with = "Option<Vec<Interface>>")]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "if_present")]
    pub interfaces: Optional<Vec<Text>>,
    /// Ports such as 22/tcp and 2379-2380/tcp; protocols such as udp, esp and ip/89; ICMP types and codes such as
    /// icmp/3/4 and icmpv6/128; ping; or any.
    #[serde(default, deserialize_with = "present")]
    #[schemars(with = "Vec<Ports>")]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "if_present")]
    pub ports: Optional<Vec<Text>>,
    /// In place of to and ports: these Services' ports on their load balancer addresses, their NodePorts and
    /// their health check ports. {} is every Service.
    #[serde(default, deserialize_with = "present")]
    #[schemars(with = "Option<ServicesSpec>")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub services: Optional<ServicesSpec>,
    /// In place of to and ports: the hostPorts of these workloads' pods, and the container ports of those on the
    /// host's network, on the nodes where they run.
    #[serde(default, deserialize_with = "present")]
    #[schemars(with = "Option<Vec<String>>")]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "if_present")]
    pub host_ports: Optional<Vec<Text>>,
    /// allow, the default, or deny. At equal priority, deny wins.
    #[serde(default, deserialize_with = "present")]
    #[schemars(with = "Option<Action>")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Optional<Action>,
    /// How many new flows each source may open, such as 10/second or 3/minute, with a burst of as many. The rest
    /// are dropped, and open flows go on.
    #[serde(default, deserialize_with = "present")]
    #[schemars(with = "Option<Limit>")]
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "if_present")]
    pub limit: Optional<String>,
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

impl RuleSpec {
    /// A rule that allows, at the default priority. `None` leaves a key out.
    pub fn allowing(name: String, [roles, from, to, ports]: [Option<Vec<String>>; 4]) -> Self {
        let list = |words: Option<Vec<_>>| Some(made(Some(words?.into_iter().map(made).collect())));
        let (roles, from, to, ports) = (list(roles), list(from), list(to), list(ports));
        Self {
            name: made(name),
            roles,
            from,
            to,
            ports,
            description: None,
            except: None,
            interfaces: None,
            limit: None,
            services: None,
            host_ports: None,
            action: None,
            priority: None,
            log: None,
            expires: None,
            forward_only: None,
        }
    }
}

// The variants are in order of precedence at equal priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Deny,
    Allow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Lifeline {
    Api,
    Kubelet,
    Etcd,
    Ssh,
    Overlay,
}

impl Lifeline {
    pub const ALL: [Self; 5] = [Self::Api, Self::Kubelet, Self::Etcd, Self::Ssh, Self::Overlay];

    pub fn name(self) -> &'static str {
        match self {
            Self::Api => "api",
            Self::Kubelet => "kubelet",
            Self::Etcd => "etcd",
            Self::Ssh => "ssh",
            Self::Overlay => "overlay",
        }
    }
}

/// A rule, with the key that its direction needs.
pub struct DirectedRule<const IS_INGRESS: bool>;

pub type IngressRule = DirectedRule<true>;

pub type EgressRule = DirectedRule<false>;

impl<const IS_INGRESS: bool> JsonSchema for DirectedRule<IS_INGRESS> {
    fn schema_name() -> Cow<'static, str> {
        if IS_INGRESS { "IngressRule" } else { "EgressRule" }.into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let mut schema = RuleSpec::json_schema(generator);
        let limit_allows = "!has(self.limit) || !has(self.action) || self.action == 'allow'";
        let mut checks = vec![cel_rule(limit_allows, "limit is for a rule that allows")];
        if IS_INGRESS {
            let rule = "has(self.ports) ? !has(self.services) && !has(self.hostPorts) \
                        : !has(self.to) && has(self.services) != has(self.hostPorts)";
            let message =
                "a rule needs ports, or else one of services and hostPorts in place of to and ports";
            schema.insert("required".into(), json!(["name", "from"]));
            checks.push(cel_rule(rule, message));
        } else {
            schema.insert("required".into(), json!(["name", "to", "ports"]));
        }
        schema.insert("x-kubernetes-validations".into(), checks.into());
        schema
    }
}

/// The annotation that holds kubectl's copy of the whole object. Each `kubectl apply` writes it anew.
pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

impl Style for Entries<Option<RoleSpec>> {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, role)| (name, role)))
    }
}

impl Style for Entries<Option<WorkloadSpec>> {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, workload)| (name, FlowMap(workload))))
    }
}

impl Style for Entries<Option<ConfinementSpec>> {
    fn write<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let nothing = ConfinementSpec::default();
        serializer.collect_map(
            self.0.iter().map(|(name, limits)| (name, FlowMap(limits.as_ref().unwrap_or(&nothing)))),
        )
    }
}
