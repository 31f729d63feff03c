//! The CustomResourceDefinitions, from the Rust types.

use rolewall_policy::api::{self, spec_schema, structural_schema};
use serde_json::{Value, json};

use super::node_slices::{self, NodeSliceObject};
use super::node_status::{self, NodeState, NodeStatusObject};
use super::policy_object::PolicyObject;
use super::policy_status::Status;
use super::resource::{GROUP, Resource, VERSION};

/// The definition of `RolePolicy`, and then those of the objects that rolewall writes for itself.
pub fn crd_definitions() -> [Value; 3] {
    [role_policy(), node_status(), node_slice()]
}

fn role_policy() -> Value {
    let condition = |r#type, field| format!(".status.conditions[?(@.type==\"{type}\")].{field}");
    let version = json!({
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            {"name": "Mode", "type": "string", "jsonPath": ".spec.mode"},
            {"name": "Accepted", "type": "string", "jsonPath": condition(Status::ACCEPTED, "status")},
            {"name": "Nodes", "type": "string", "jsonPath": ".status.nodes"},
            {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
            {"name": "Message", "type": "string", "jsonPath": condition(Status::IN_FORCE, "message"), "priority": 1},
        ],
    });
    let schema = json!({
        "description": "A firewall policy for the cluster's nodes, by role. All policies are merged.",
        "type": "object",
        "required": ["spec"],
        "properties": {"spec": spec_schema(), "status": structural_schema::<Status>()},
    });
    definition(api::KIND, PolicyObject::PLURAL, version, &schema)
}

fn node_status() -> Value {
    let version = json!({
        "additionalPrinterColumns": [
            {"name": "Mode", "type": "string", "jsonPath": ".status.mode"},
            {"name": "Revision", "type": "string", "jsonPath": ".status.revision"},
            {"name": "Heartbeat", "type": "date", "jsonPath": ".heartbeat"},
            {"name": "Refusal", "type": "string", "jsonPath": ".status.refusals[0]"},
        ],
    });
    let mut status = structural_schema::<NodeState>();
    // Otherwise server-side apply turns a map that has become empty into null, which it then refuses.
    status["x-kubernetes-map-type"] = json!("atomic");
    let schema = json!({
        "description": "What one agent says of its own node. It has the Node's name.",
        "type": "object",
        "properties": {
            "heartbeat": {"description": "When the agent last wrote this object.", "type": "string", "format": "date-time"},
            "status": status,
        },
    });
    definition(node_status::KIND, NodeStatusObject::PLURAL, version, &schema)
}

fn node_slice() -> Value {
    let schema = json!({
        "description": "Some of a large cluster's Nodes, cut down to what the agents need. The controller writes it.",
        "type": "object",
        "properties": {"data": {"description": "The Nodes, in a format that is rolewall's own.", "type": "string"}},
    });
    definition(node_slices::KIND, NodeSliceObject::PLURAL, json!({}), &schema)
}

fn definition(kind: &str, plural: &str, mut version: Value, schema: &Value) -> Value {
    version["name"] = json!(VERSION);
    version["served"] = json!(true);
    version["storage"] = json!(true);
    version["schema"] = json!({"openAPIV3Schema": schema});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{GROUP}")},
        "spec": {
            "group": GROUP,
            "scope": "Cluster",
            "names": {"kind": kind, "plural": plural, "singular": kind.to_lowercase()},
            "versions": [version],
        },
    })
}
