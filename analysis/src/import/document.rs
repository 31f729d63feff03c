//! Writing a draft as a policy.

use rolewall_policy::api::{API_VERSION, Action, KIND, parse_file, to_yaml};
use rolewall_policy::diagnostic::{Severity, Source, printable};
use rolewall_policy::limits::MAX_POLICY_BYTES;
use rolewall_policy::net::Direction;
use rolewall_policy::resolve::{DEFAULT_PRIORITY, PolicySet};
use serde_json::{Value, json};

use super::draft::{Draft, Origin, Rule};
use super::names::{Names, Taken};
use super::peers::Group;
use super::ports;

/// The rules for what no other decides start here, so that a rule added later comes before them.
const LAST_PRIORITY: u16 = 60_000;
/// Each rule repeats its policy's description, so a long one is cut.
const KEPT_OF_A_DESCRIPTION: usize = 300;

/// The policy's YAML, once it has passed the checks that any policy must.
pub fn write<'a>(
    draft: &'a Draft,
    [ingress, egress]: &[Vec<&'a Rule>; 2],
    name: &str,
) -> Result<String, String> {
    let mut writer = Writer { names: Names::new(draft), rule_names: Taken::default(), bytes: 0 };
    let (ingress, egress) = (writer.rules(ingress)?, writer.rules(egress)?);
    let Names { roles, networks, workloads, .. } = writer.names;
    let spec = json!({
        "mode": "Audit", "roles": roles, "networks": networks, "workloads": workloads, "ingress": ingress, "egress": egress,
    });
    let object = json!({"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": name}, "spec": spec});

    // The policy's own reader and writer give it the usual order of keys, and the quotes that kubectl needs.
    let source = |text| Source { name: String::new(), text };
    let policies = parse_file(&source(object.to_string())).map_err(|error| error.message)?;
    let written = [source(to_yaml(&policies).map_err(|error| error.to_string())?)];
    if let Err(errors) = PolicySet::parse(&written) {
        return Err(errors.of(Severity::Error).take(1).map(|error| error.message.as_str()).collect());
    }
    let [Source { text, .. }] = written;
    Ok(text)
}

struct Writer<'a> {
    names: Names<'a>,
    rule_names: Taken,
    /// The size of the rules so far.
    bytes: usize,
}

impl<'a> Writer<'a> {
    /// A deny wins a tie, so the priority only has to rise where one follows an allow.
    fn rules(&mut self, rules: &[&'a Rule]) -> Result<Vec<Value>, String> {
        let defaults_start =
            rules.iter().rposition(|rule| rule.origin == Origin::Written).map_or(0, |last| last + 1);
        let (mut written, mut priority, mut previous) = (Vec::new(), DEFAULT_PRIORITY, Action::Deny);
        for (position, rule) in rules.iter().enumerate() {
            priority += u16::from((previous, rule.action) == (Action::Allow, Action::Deny));
            if position >= defaults_start && rule.origin == Origin::Default {
                priority = priority.max(LAST_PRIORITY);
            }
            previous = rule.action;
            let fields = self.rule(rule, priority);
            self.bytes += fields.to_string().len();
            if self.bytes > MAX_POLICY_BYTES {
                return Err(format!(
                    "it is past the limit of {} MiB; join some rules",
                    MAX_POLICY_BYTES >> 20
                ));
            }
            written.push(fields);
        }
        Ok(written)
    }

    fn rule(&mut self, rule: &'a Rule, priority: u16) -> Value {
        let (name, names) = (self.rule_names.claim(&rule.name), &mut self.names);
        let mut fields = json!({"name": name, "ports": ports::entries(&rule.ports)});
        let (peer, own) = rule.direction.peer_and_own("from", "to");
        fields[peer] = json!(names.entries(&rule.peer.include, &name));
        let is_own_default = match (rule.direction, rule.action) {
            (Direction::Ingress, Action::Allow) => rule.own.include == [Group::Local],
            _ => rule.own.is_any(),
        };
        let roles =
            rule.nodes.0.iter().filter(|term| !term.is_everything()).map(|term| names.role(term)).collect();
        let lists = [
            ("roles", roles),
            (own, if is_own_default { Vec::new() } else { names.entries(&rule.own.include, &name) }),
            ("except", names.entries(&rule.peer.except, &format!("{name}-except"))),
            ("interfaces", rule.interfaces.clone()),
        ];
        for (key, list) in lists.into_iter().filter(|(_, list)| !list.is_empty()) {
            fields[key] = json!(list);
        }
        if rule.action == Action::Deny {
            fields["action"] = json!(rule.action);
        }
        if priority != DEFAULT_PRIORITY {
            fields["priority"] = json!(priority);
        }
        if let Some(limit) = rule.limit {
            fields["limit"] = json!(limit);
        }
        if let Some(text) = &rule.description {
            let start = &text[..text.floor_char_boundary(KEPT_OF_A_DESCRIPTION)];
            fields["description"] = json!(printable(&start.split_whitespace().collect::<Vec<_>>().join(" ")));
        }
        fields
    }
}
