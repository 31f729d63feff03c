//! Finding keys that were sent to the API server with no value, as an empty template leaves them.
//!
//! Without its `roles`, a rule opens on every node. The server either stores such a key as null, or drops it,
//! and then only kubectl's copy of what was applied still has it.

use serde_json::Value;

use super::document::LAST_APPLIED;
use super::yaml;
use crate::diagnostic::{Diagnostic, Place, Source};

/// The keys whose loss can widen a policy.
pub const RULE_KEYS: [&str; 12] = [
    "roles",
    "from",
    "to",
    "except",
    "interfaces",
    "limit",
    "services",
    "hostPorts",
    "action",
    "priority",
    "expires",
    "forwardOnly",
];
pub const WORKLOAD_KEYS: [&str; 4] = ["namespaces", "namespaceSelector", "podSelector", "roles"];
pub const SERVICES_KEYS: [&str; 4] = ["namespaces", "namespaceSelector", "selector", "types"];
pub const SELECTOR_KEYS: [&str; 2] = ["matchLabels", "matchExpressions"];

/// A message about the first key of a stored `spec` that has no value.
/// `last_applied` is kubectl's annotation.
pub fn find_bare_key(spec: &Value, last_applied: Option<&str>) -> Option<String> {
    let in_annotation = || {
        let applied: Value = serde_json::from_str(last_applied.filter(|text| text.contains("null"))?).ok()?;
        let key = first_bare_key(&applied["spec"], spec)?;
        Some(format!(
            "{key} had no value in the last `kubectl apply`; give it one, or remove the key, and apply again"
        ))
    };
    let in_spec = first_bare_key(spec, spec);
    in_spec.map(|key| format!("{key} has no value; give it one, or remove the key")).or_else(in_annotation)
}

/// Refuses the objects in `source` that were read from a cluster and have a key with no value.
pub fn check(source: &Source) -> Result<(), Diagnostic> {
    // Most texts are spared a second reading. The server and kubectl both spell a null out.
    if !source.text.contains("null") || !source.text.contains("uid") {
        return Ok(());
    }
    // A text that is not YAML is skipped here, because the policy's reader has the better message for it.
    for document in yaml::documents::<Value>(source).unwrap_or_default() {
        let objects = items(&document.value["items"]).chain([&document.value]);
        for object in objects.filter(|object| object["metadata"]["uid"].is_string()) {
            let last_applied = object["metadata"]["annotations"][LAST_APPLIED].as_str();
            if let Some(message) = find_bare_key(&object["spec"], last_applied) {
                return Err(
                    Place { file: source.name.as_str().into(), location: document.referenced }.error(message)
                );
            }
        }
    }
    Ok(())
}

/// Names a key that is null in `sent`, and that `stored` has not been given a value for since.
fn first_bare_key(sent: &Value, stored: &Value) -> Option<String> {
    for direction in ["ingress", "egress"] {
        let may_be_bare =
            |rule: &&Value| rule.get("services").is_some() || RULE_KEYS.iter().any(|key| is_null(rule, key));
        for rule in items(&sent[direction]).filter(may_be_bare) {
            let name = &rule["name"];
            let Some(now) = items(&stored[direction]).find(|now| now["name"] == *name) else { continue };
            let in_services = || bare_part(&rule["services"], &now["services"], &SERVICES_KEYS);
            if let Some(part) = bare_part(rule, now, &RULE_KEYS).or_else(in_services) {
                return Some(format!("{part} of rule {name}"));
            }
        }
    }
    for (field, kind, keys) in
        [("roles", "role", &["nodeSelector"][..]), ("workloads", "workload", &WORKLOAD_KEYS)]
    {
        for (name, definition) in sent[field].as_object().into_iter().flatten() {
            if let Some(part) = bare_part(definition, &stored[field][name], keys) {
                return Some(format!("{part} of {kind} {name:?}"));
            }
        }
    }
    // An entry that is stored as null still confines its policy.
    let is_dropped =
        |name: &&String| is_null(&sent["confine"], name) && stored["confine"].get(name).is_none();
    Some(format!("{:?} of confine", sent["confine"].as_object()?.keys().find(is_dropped)?))
}

/// Names the first of `keys` that is bare, or else the first bare part of a selector under one of them.
fn bare_part(sent: &Value, stored: &Value, keys: &[&str]) -> Option<String> {
    let bare_key = |sent, stored, keys: &[&str]| {
        Some(format!("{:?}", keys.iter().find(|key| is_bare(sent, stored, key))?))
    };
    let in_selector = |key: &&str| {
        let (selector, selector_now) = (&sent[key], &stored[key]);
        // A label that is stored as null still selects, by the empty value.
        let (labels, labels_now) = (&selector["matchLabels"], &selector_now["matchLabels"]);
        let is_dropped = |label: &&String| is_bare(labels, labels_now, label) && !is_null(labels_now, label);
        let label = || Some(format!("the label {:?}", labels.as_object()?.keys().find(is_dropped)?));
        bare_key(selector, selector_now, &SELECTOR_KEYS).or_else(label)
    };
    bare_key(sent, stored, keys).or_else(|| keys.iter().find_map(in_selector))
}

/// Whether `key` was sent as null and still has no value.
/// A mapping that has since been removed as a whole has no bare key.
fn is_bare(sent: &Value, stored: &Value, key: &str) -> bool {
    is_null(sent, key) && stored.is_object() && stored[key].is_null()
}

fn is_null(object: &Value, key: &str) -> bool {
    object.get(key).is_some_and(Value::is_null)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
