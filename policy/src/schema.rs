//! The schema of a policy's `spec`, in the form that a CustomResourceDefinition takes, and of a whole
//! document, for editors.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use crate::bare_keys::{RULE_KEYS, SELECTOR_KEYS};
use crate::document::{API_VERSION, KIND, Rule, Spec};
use crate::service::port_words;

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
    keep_nulls(&mut fields["ingress"]["items"], &RULE_KEYS);
    keep_nulls(&mut fields["egress"]["items"], &RULE_KEYS);
    keep_nulls(&mut fields["roles"]["additionalProperties"]["properties"]["nodeSelector"], &SELECTOR_KEYS);
    spec
}

/// The API server drops a null that is not `nullable`, and no agent could then refuse it. If the key is
/// required, the server refuses the object itself.
fn keep_nulls(object: &mut Value, keys: &[&str]) {
    for &key in keys {
        let is_required = object["required"].as_array().is_some_and(|all| all.contains(&key.into()));
        if !is_required {
            object["properties"][key]["nullable"] = true.into();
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

/// A rule in CEL, which the API server checks.
pub(crate) fn check(rule: &str, message: &str) -> Value {
    json!({"rule": rule, "message": message})
}

/// A rule, with the key that its direction needs.
pub(crate) struct DirectedRule<const IS_INGRESS: bool>;
pub(crate) type IngressRule = DirectedRule<true>;
pub(crate) type EgressRule = DirectedRule<false>;

impl<const IS_INGRESS: bool> JsonSchema for DirectedRule<IS_INGRESS> {
    fn schema_name() -> Cow<'static, str> {
        if IS_INGRESS { "IngressRule" } else { "EgressRule" }.into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let mut schema = Rule::json_schema(generator);
        schema.insert("required".into(), json!(["name", if IS_INGRESS { "from" } else { "to" }, "ports"]));
        schema
    }
}

/// These patterns catch most mistakes at `kubectl apply`. The parser has the last word.
pub(crate) struct Ports;
pub(crate) struct Prefix;
pub(crate) struct NameOrPrefix;

const OCTET: &str = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";

impl JsonSchema for Ports {
    fn schema_name() -> Cow<'static, str> {
        "Ports".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let port = r"(\d{1,4}|[0-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])";
        let words = in_any_case(&port_words().collect::<Vec<_>>().join("|"));
        let (protocols, ip) = (in_any_case("tcp|udp|sctp"), in_any_case("ip"));
        let pattern = format!(r"^ *({port}( *- *{port})? */ *({protocols})|{words}|{ip} */ *{OCTET}) *$");
        json_schema!({"type": "string", "pattern": pattern})
    }
}

impl JsonSchema for Prefix {
    fn schema_name() -> Cow<'static, str> {
        "Prefix".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "pattern": format!("^{}$", prefix_pattern())})
    }
}

impl JsonSchema for NameOrPrefix {
    fn schema_name() -> Cow<'static, str> {
        "NameOrPrefix".into()
    }

    /// A name is whatever does not look like an address.
    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let name = r"[^:/.]+|[^:/]*[^:/\d.*-][^:/]*";
        json_schema!({"type": "string", "pattern": format!("^({name}|{})$", prefix_pattern())})
    }
}

/// JSON Schema's patterns have no flag for it.
fn in_any_case(words: &str) -> String {
    let class = |c: char| if c == '|' { c.into() } else { format!("[{c}{}]", c.to_ascii_uppercase()) };
    words.chars().map(class).collect()
}

fn prefix_pattern() -> String {
    let ipv4 = format!(r"{OCTET}(\.{OCTET}){{3}}(/(3[0-2]|[0-2]?\d))?");
    let ipv6 = r"[0-9a-fA-F]*:[0-9a-fA-F:.]+(/(12[0-8]|1[01]\d|\d?\d))?";
    format!(" *({ipv4}|{ipv6}) *")
}
