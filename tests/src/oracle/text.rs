//! A world as the files that the product reads.

use ipnet::IpNet;
use serde_json::{Value, json};

use super::{Node, Pod, Ports, Role, Rule, Selector, Workload, World};
use crate::packets::{ICMP, SCTP, TCP, UDP};

impl World {
    /// Roles are defined in one policy and networks in another.
    pub fn policy_text(&self) -> String {
        let role = |role: &Role| {
            let mut definition = json!({"cidrs": entries(&role.cidrs)});
            role.selector.into_iter().for_each(|selector| definition["nodeSelector"] = selector.to_json());
            (role.name.clone(), definition)
        };
        let networks = self.networks.iter().map(|(name, cidrs)| (name.clone(), json!(entries(cidrs))));
        let document = |name: &str, key: &str, definitions: Value| {
            let rules = |is_egress| {
                let own = self.rules.iter().filter(|rule| (rule.policy, rule.is_egress) == (name, is_egress));
                own.map(Rule::to_json).collect::<Vec<_>>()
            };
            let mode = if self.is_audit_only || name == "c" { "Audit" } else { "Enforce" };
            let mut spec =
                json!({"mode": mode, key: definitions, "ingress": rules(false), "egress": rules(true)});
            if name == "a" && !self.workloads.is_empty() {
                spec["workloads"] =
                    self.workloads.iter().map(|workload| (&*workload.name, workload.to_json())).collect();
            }
            let document = json!({"apiVersion": "rolewall.dev/v1alpha1", "kind": "RolePolicy", "metadata": {"name": name}, "spec": spec});
            format!("---\n{document}\n")
        };
        let third = document("c", "roles", self.redefined.iter().map(role).collect());
        document("b", "roles", self.roles.iter().map(role).collect())
            + &document("a", "networks", networks.collect())
            + if self.has_third_policy() { &third } else { "" }
    }

    pub fn nodes_text(&self) -> String {
        let node = |(number, node): (usize, &Node)| {
            let addresses: Vec<_> =
                node.addresses.iter().map(|a| json!({"type": "InternalIP", "address": a})).collect();
            let labels: Value = node.pool.iter().map(|pool| ("pool", pool.to_string())).collect();
            json!({
                "metadata": {"name": format!("node-{number}"), "labels": labels},
                "spec": {"podCIDRs": strings(&node.pod_cidrs)},
                "status": {"addresses": addresses},
            })
        };
        json!({"kind": "List", "items": self.nodes.iter().enumerate().map(node).collect::<Vec<_>>()})
            .to_string()
    }

    pub fn objects_text(&self) -> String {
        let pod = |pod: &Pod| {
            let addresses: Vec<_> = pod.addresses.iter().map(|address| json!({"ip": address})).collect();
            json!({
                "kind": "Pod",
                "metadata": {"name": pod.name, "namespace": pod.namespace, "labels": {"app": pod.app.to_string()}},
                "spec": {"nodeName": format!("node-{}", pod.node)},
                "status": {"podIPs": addresses},
            })
        };
        json!({"kind": "List", "items": self.pods.iter().map(pod).collect::<Vec<_>>()}).to_string()
    }
}

impl Workload {
    fn to_json(&self) -> Value {
        let mut workload = json!({"namespaces": [self.namespace]});
        self.app
            .iter()
            .for_each(|app| workload["podSelector"] = json!({"matchLabels": {"app": app.to_string()}}));
        self.role.iter().for_each(|role| workload["roles"] = json!([role]));
        workload
    }
}

/// Writes some of the CIDRs as ranges.
fn entries(cidrs: &[IpNet]) -> Vec<String> {
    let entry = |cidr: &IpNet| match cidr.prefix_len() % 3 {
        0 => format!("{}-{}", cidr.network(), cidr.broadcast()),
        _ => cidr.to_string(),
    };
    cidrs.iter().map(entry).collect()
}

pub(super) fn strings(values: &[impl ToString]) -> Vec<String> {
    values.iter().map(ToString::to_string).collect()
}

impl Selector {
    fn to_json(self) -> Value {
        let expression = |operator, values: &[u8]| json!({"matchExpressions": [{"key": "pool", "operator": operator, "values": strings(values)}]});
        match self {
            Self::Everything => json!({}),
            Self::Is(pool) => json!({"matchLabels": {"pool": pool.to_string()}}),
            Self::In(one, other) => expression("In", &[one, other]),
            Self::NotIn(pool) => expression("NotIn", &[pool]),
            Self::Exists => expression("Exists", &[]),
            Self::DoesNotExist => expression("DoesNotExist", &[]),
        }
    }
}

impl Rule {
    fn to_json(&self) -> Value {
        let action = if self.denies { "deny" } else { "allow" };
        let mut rule = json!({
            "name": self.name, "roles": self.roles, "from": self.from, "to": self.to,
            "ports": strings(&self.ports), "action": action, "priority": self.priority, "log": self.logs,
            "except": (!self.except.is_empty()).then_some(&self.except), "interfaces": self.interfaces,
            "limit": self.limit.filter(|_| !self.denies), "description": self.description,
            "expires": self.has_expired.map(|has| if has { "2001-01-01T00:00:00Z" } else { "2999-01-01T00:00:00+01:00" }),
        });
        rule.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        rule
    }
}

impl std::fmt::Display for Ports {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let names = [
            (TCP, "tcp"),
            (UDP, "UDP"),
            (SCTP, "sctp"),
            (4, "ipip"),
            (47, "gre"),
            (50, "esp"),
            (51, "ah"),
            (112, "vrrp"),
        ];
        let name = |number| {
            names
                .iter()
                .find(|known| known.0 == number)
                .map_or(format!("ip/{number}"), |known| known.1.into())
        };
        match *self {
            Self::Range(protocol, first, last) if first == last => write!(f, "{first}/{}", name(protocol)),
            Self::Range(protocol, first, last) => write!(f, "{first}-{last}/{}", name(protocol)),
            Self::Protocol(protocol) => f.write_str(&name(protocol)),
            Self::Icmp => f.write_str("icmp"),
            Self::Message(protocol, kind, code) => {
                write!(f, "{}/{kind}", if protocol == ICMP { "icmp" } else { "icmpv6" })?;
                code.iter().try_for_each(|code| write!(f, "/{code}"))
            }
            Self::Ping => f.write_str("ping"),
            Self::Any => f.write_str("any"),
        }
    }
}
