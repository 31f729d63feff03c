//! The schema of a policy's `spec`, in the form that a CustomResourceDefinition takes, and of a whole
//! document, for editors.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Value, json};

use super::bare_keys::{RULE_KEYS, SELECTOR_KEYS, SERVICES_KEYS, WORKLOAD_KEYS};
use super::document::{API_VERSION, KIND, Spec};

/// The schema of `T`, written out in full, as the API server wants it.
pub fn structural_schema<T: JsonSchema>() -> Value {
    let tidy = |schema: &mut Schema| {
        // A CRD cannot forbid unknown fields: kubectl refuses them, and the API server drops them.
        schema.as_object_mut().into_iter().for_each(|keywords| {
            keywords.retain(|keyword, value| match keyword.as_str() {
                "$schema" | "title" => false,
                "additionalProperties" => value.is_object(),
                "default" => value.is_string(),
                _ => true,
            });
            let variants = keywords.get_mut("enum").and_then(Value::as_array_mut);
            variants.into_iter().for_each(|variants| variants.retain(|variant| !variant.is_null()));
        });
    };
    let settings = SchemaSettings::openapi3().with(|settings| settings.inline_subschemas = true);
    settings.with_transform(RecursiveTransform(tidy)).into_generator().into_root_schema_for::<T>().into()
}

pub fn spec_schema() -> Value {
    let mut spec = structural_schema::<Spec>();
    let fields = &mut spec["properties"];
    keep_nulls(&mut fields["workloads"]["additionalProperties"], &WORKLOAD_KEYS);
    for direction in ["ingress", "egress"] {
        keep_nulls(&mut fields[direction]["items"], &RULE_KEYS);
        keep_nulls(&mut fields[direction]["items"]["properties"]["services"], &SERVICES_KEYS);
    }
    keep_nulls(&mut fields["roles"]["additionalProperties"]["properties"]["nodeSelector"], &SELECTOR_KEYS);
    // A bare entry confines its policy to nothing. If the server dropped it, that policy would be free.
    fields["confine"]["additionalProperties"]["nullable"] = true.into();
    spec
}

/// Marks the optional `keys` as `nullable`. The API server drops any other null, and no agent could then
/// refuse it. If a key is required, the server refuses the object itself.
fn keep_nulls(object: &mut Value, keys: &[&str]) {
    for &key in keys {
        let is_required = object["required"].as_array().is_some_and(|all| all.contains(&key.into()));
        if !is_required {
            object["properties"][key]["nullable"] = true.into();
        }
        if key.to_lowercase().ends_with("selector") {
            keep_nulls(&mut object["properties"][key], &SELECTOR_KEYS);
        }
    }
}

/// A JSON Schema of one policy document. It refuses a key with no value, which `kubectl apply` would drop.
pub fn editor_schema() -> Value {
    let tidy = |schema: &mut Schema| {
        let Some(keywords) = schema.as_object_mut() else { return };
        keywords.retain(|keyword, value| match keyword.as_str() {
            "$schema" | "title" => false,
            "default" => value.is_string(),
            "format" => value == "date-time",
            other => !other.starts_with("x-kubernetes-"),
        });
        for keyword in ["type", "enum"] {
            let choices = keywords.get_mut(keyword).and_then(Value::as_array_mut);
            choices.into_iter().for_each(|all| all.retain(|choice| !choice.is_null() && choice != "null"));
        }
    };
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let generator = settings.with_transform(RecursiveTransform(tidy)).into_generator();
    let mut spec = Value::from(generator.into_root_schema_for::<Spec>());
    let fields = &mut spec["properties"];
    fields["roles"]["propertyNames"] = json!({"not": {"enum": ["any", "nodes", "pods"]}});
    fields["roles"]["additionalProperties"]["minProperties"] = json!(1);
    fields["workloads"]["propertyNames"] = fields["roles"]["propertyNames"].clone();
    let one_required = |keys: &[&str]| keys.iter().map(|key| json!({"required": [key]})).collect::<Value>();
    fields["workloads"]["additionalProperties"]["anyOf"] = one_required(&["namespaces", "namespaceSelector"]);
    fields["ingress"]["items"]["oneOf"] = one_required(&["ports", "services", "hostPorts"]);
    for direction in ["ingress", "egress"] {
        fields[direction]["items"]["dependencies"] =
            json!({"limit": {"properties": {"action": {"const": "allow"}}}});
    }
    fields["networks"]["propertyNames"] = json!({"not": {"enum": ["any", "nodes"]}});
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": KIND,
        "type": "object",
        "additionalProperties": false,
        "required": ["apiVersion", "kind", "metadata", "spec"],
        "properties": {
            "apiVersion": {"const": API_VERSION},
            "kind": {"const": KIND},
            "metadata": {
                "type": "object",
                "required": ["name"],
                "properties": {"name": {"type": "string", "minLength": 1}},
            },
            "spec": spec,
            "status": {"description": "The cluster writes it."},
        },
    })
}
