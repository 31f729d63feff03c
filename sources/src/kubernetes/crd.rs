//! The CustomResourceDefinition, from the Rust types.

use rolewall_policy::api::{spec_schema, structural_schema};
use serde_json::{Value, json};

use super::objects::{GROUP, KIND, PolicyObject, Resource, VERSION};
use super::status::Status;

pub fn crd_definition() -> Value {
    let accepted = |field| format!(".status.conditions[?(@.type==\"Accepted\")].{field}");
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{}.{GROUP}", PolicyObject::PLURAL)},
        "spec": {
            "group": GROUP,
            "scope": "Cluster",
            "names": {"kind": KIND, "plural": PolicyObject::PLURAL, "singular": KIND.to_lowercase()},
            "versions": [{
                "name": VERSION,
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "additionalPrinterColumns": [
                    {"name": "Mode", "type": "string", "jsonPath": ".spec.mode"},
                    {"name": "Accepted", "type": "string", "jsonPath": accepted("status")},
                    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
                    {"name": "Message", "type": "string", "jsonPath": accepted("message"), "priority": 1},
                ],
                "schema": {"openAPIV3Schema": {
                    "description": "A firewall policy for the cluster's nodes, by role. All policies are merged.",
                    "type": "object",
                    "required": ["spec"],
                    "properties": {"spec": spec_schema(), "status": structural_schema::<Status>()},
                }},
            }],
        },
    })
}
