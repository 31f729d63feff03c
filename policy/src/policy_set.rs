//! All policies, validated and merged.

use std::collections::HashMap;

use crate::diagnostic::{Diagnostics, Place, Source};
use crate::document::{self, Action, Mode, Policy};
use crate::limits::{MAX_POLICY_BYTES, MAX_RULES_PER_NODE};
use crate::names::{Definitions, Peer, Resolver};
use crate::service::{Service, parse_ports};
use crate::span::Spans;

const DEFAULT_PRIORITY: u16 = 1000;

#[derive(Clone, Debug)]
pub struct PolicySet {
    pub(crate) names: Vec<String>,
    pub(crate) definitions: Definitions,
    /// In order of precedence: by priority, deny before allow, by policy name, as written.
    pub(crate) ingress: Vec<Rule>,
}

#[derive(Clone, Debug)]
pub(crate) struct Rule {
    pub policy: String,
    pub name: String,
    /// `None` is every node.
    pub roles: Option<Vec<usize>>,
    pub from: Vec<Peer>,
    pub to: Vec<Peer>,
    pub services: Spans<Service>,
    pub action: Action,
    pub priority: u16,
}

impl PolicySet {
    /// Reads and merges the policies in `sources`. Also returns warnings.
    pub fn parse(sources: &[Source]) -> Result<(Self, Diagnostics), Diagnostics> {
        let policies = parse_documents(sources)?;
        let mut resolver = Resolver::new(Diagnostics::default());
        check_unique(&mut resolver, "policy", policies.iter().map(|policy| (policy, &policy.name)));
        // An Audit policy may redefine names, which would bury the one error that matters.
        policies.iter().for_each(|policy| refuse_unsupported(&mut resolver, policy));
        if resolver.diagnostics.has_errors() {
            return Err(resolver.diagnostics);
        }

        policies.iter().for_each(|policy| resolver.define(policy));
        let mut ingress = Vec::new();
        let mut load = RuleLoad::default();
        for policy in &policies {
            check_unique(&mut resolver, "rule", policy.spec.ingress.iter().map(|rule| (policy, &rule.name)));
            for written in &policy.spec.ingress {
                let rule = resolve_rule(&mut resolver, policy, written);
                if load.passes_limit_with(&rule) {
                    let message =
                        format!("this rule is past the limit of {MAX_RULES_PER_NODE} rules on one node");
                    resolver.error(policy.place(&written.name), message);
                }
                ingress.push(rule);
            }
        }
        ingress.sort_by_key(|rule| (rule.priority, rule.action));

        let Resolver { definitions, diagnostics, .. } = resolver;
        if diagnostics.has_errors() {
            return Err(diagnostics);
        }
        let names = policies.iter().map(|policy| policy.name.value.clone()).collect();
        Ok((Self { names, definitions, ingress }, diagnostics))
    }

    pub fn policy_names(&self) -> &[String] {
        &self.names
    }

    pub fn rule_count(&self) -> usize {
        self.ingress.len()
    }
}

/// Sorted by name, so that the order of files never decides anything.
fn parse_documents(sources: &[Source]) -> Result<Vec<Policy<'_>>, Diagnostics> {
    let mut diagnostics = Diagnostics::default();
    let mut policies = Vec::new();
    let mut bytes = 0;
    for source in sources {
        bytes += source.text.len();
        if bytes > MAX_POLICY_BYTES {
            let message = format!("the policies are past the limit of {} MiB", MAX_POLICY_BYTES >> 20);
            return Err(Place::start_of(&source.name).error(message).into());
        }
        match document::parse(source) {
            Ok(parsed) => policies.extend(parsed),
            Err(error) => diagnostics.push(error),
        }
    }
    policies.sort_by(|a, b| a.name.value.cmp(&b.name.value));
    if diagnostics.has_errors() { Err(diagnostics) } else { Ok(policies) }
}

fn check_unique<'a>(
    resolver: &mut Resolver<'_>,
    kind: &str,
    names: impl Iterator<Item = (&'a Policy<'a>, &'a document::Text)>,
) {
    let mut seen = HashMap::new();
    for (policy, name) in names {
        resolver.check_name(policy, name);
        if let Some(first) = seen.insert(&name.value, policy.place(name)) {
            let message = format!("{kind} {:?} is already defined at {first}; rename one", name.value);
            resolver.error(policy.place(name), message);
        }
    }
}

/// A policy is enforced whole or not at all.
fn refuse_unsupported(resolver: &mut Resolver<'_>, policy: &Policy<'_>) {
    let spec = &policy.spec;
    if let Some(mode) = spec.mode.as_ref().filter(|mode| mode.value == Mode::Audit) {
        resolver.error(policy.place(mode), "mode Audit is not supported by this version; remove the policy");
    }
    if let Some(rule) = spec.egress.first() {
        resolver
            .error(policy.place(&rule.name), "egress rules are not supported by this version; remove them");
    }
    for expires in spec.ingress.iter().filter_map(|rule| rule.expires.as_ref()) {
        resolver.error(policy.place(expires), "expires is not supported by this version; remove it");
    }
}

fn resolve_rule(resolver: &mut Resolver<'_>, policy: &Policy<'_>, rule: &document::Rule) -> Rule {
    let name = &rule.name.value;
    for (key, field, example) in [("from", &rule.from, "[any]"), ("ports", &rule.ports, "[22/tcp]")] {
        if field.is_none() {
            let message = format!("rule {name:?} has no {key:?}; add one, such as `{key}: {example}`");
            resolver.error(policy.place(&rule.name), message);
        }
    }
    let mut peers = |key, field| match resolver.optional(policy, key, field) {
        Some(entries) => resolver.peers(policy, Vec::as_slice(entries)),
        None => vec![Peer::Any],
    };
    let (from, to) = (peers("from", &rule.from), peers("to", &rule.to));
    let roles =
        resolver.optional(policy, "roles", &rule.roles).and_then(|names| resolver.roles(policy, names));

    let mut services = Vec::new();
    for entry in resolver.optional(policy, "ports", &rule.ports).into_iter().flatten() {
        match parse_ports(&entry.value) {
            Ok(spans) => services.extend(spans),
            Err(message) => resolver.error(policy.place(entry), message),
        }
    }
    let priority = rule.priority.as_ref().map_or(DEFAULT_PRIORITY, |priority| {
        u16::try_from(priority.value).unwrap_or_else(|_| {
            resolver.error(policy.place(priority), "priority must be from 0 to 65535");
            DEFAULT_PRIORITY
        })
    });
    Rule {
        policy: policy.name.value.clone(),
        name: name.clone(),
        roles,
        from,
        to,
        services: services.into_iter().collect(),
        action: resolver.optional(policy, "action", &rule.action).copied().unwrap_or(Action::Allow),
        priority,
    }
}

/// How many rules a node with a single role would get. Several roles are checked when compiling.
#[derive(Default)]
struct RuleLoad {
    everywhere: usize,
    by_role: HashMap<usize, usize>,
    busiest_role: usize,
}

impl RuleLoad {
    /// True for the one rule that takes the count past the limit.
    fn passes_limit_with(&mut self, rule: &Rule) -> bool {
        let before = self.everywhere + self.busiest_role;
        self.everywhere += usize::from(rule.roles.is_none());
        for &role in rule.roles.iter().flatten() {
            let count = self.by_role.entry(role).or_default();
            *count += 1;
            self.busiest_role = self.busiest_role.max(*count);
        }
        before <= MAX_RULES_PER_NODE && self.everywhere + self.busiest_role > MAX_RULES_PER_NODE
    }
}
