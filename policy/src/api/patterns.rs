//! What the API server checks of single fields: regular expressions, and rules in CEL.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use crate::net::{PERIODS, port_words};

/// A rule in CEL, which the API server checks.
pub fn cel_rule(rule: &str, message: &str) -> Value {
    json!({"rule": rule, "message": message})
}

/// These patterns catch most mistakes at `kubectl apply`. The parser has the last word.
pub struct Ports;

pub struct Prefix;

pub struct NameOrPrefix;
pub struct Interface;
pub struct Limit;

const OCTET: &str = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";

impl JsonSchema for Ports {
    fn schema_name() -> Cow<'static, str> {
        "Ports".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let port = r"(\d{1,4}|[0-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])";
        let words = in_any_case(&port_words().collect::<Vec<_>>().join("|"));
        let (protocols, ip) = (in_any_case("tcp|udp|sctp"), in_any_case("ip"));
        let icmp = format!("{}([vV]6)?( */ *{OCTET}){{1,2}}", in_any_case("icmp"));
        let pattern =
            format!(r"^ *({port}( *- *{port})? */ *({protocols})|{words}|{ip} */ *{OCTET}|{icmp}) *$");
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
        let name = r"[^:/.]+|[^:/]*[^:/\d.* -][^:/]*";
        json_schema!({"type": "string", "pattern": format!("^({name}|{})$", prefix_pattern())})
    }
}

impl JsonSchema for Interface {
    fn schema_name() -> Cow<'static, str> {
        "Interface".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "pattern": r"^ *[^\s/:,]+ *$"})
    }
}

impl JsonSchema for Limit {
    fn schema_name() -> Cow<'static, str> {
        "Limit".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let periods = in_any_case(&PERIODS.map(|(name, _)| name).join("|"));
        json_schema!({"type": "string", "pattern": format!(r"^ *([1-9]\d{{0,5}}|1000000) */ *({periods}) *$")})
    }
}

/// Makes `words` match in either case. JSON Schema's patterns have no flag for that.
fn in_any_case(words: &str) -> String {
    let class = |c: char| {
        if !c.is_ascii_alphabetic() { c.into() } else { format!("[{c}{}]", c.to_ascii_uppercase()) }
    };
    words.chars().map(class).collect()
}

fn prefix_pattern() -> String {
    let (ipv4, ipv6) = (format!(r"{OCTET}(\.{OCTET}){{3}}"), "[0-9a-fA-F]*:[0-9a-fA-F:.]+");
    let ipv4 = format!(r"{ipv4}(/(3[0-2]|[0-2]?\d)| *- *{ipv4})?");
    let ipv6 = format!(r"{ipv6}(/(12[0-8]|1[01]\d|\d?\d)| *- *{ipv6})?");
    format!(" *({ipv4}|{ipv6}) *")
}
