//! Compiling the merged policies for one node.

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;

use indexmap::IndexSet;

use crate::diagnostic::suggestion;
use crate::document::Action;
use crate::limits::{MAX_CLAUSES, MAX_RULES_PER_NODE};
use crate::membership::{Group, Identity, Membership};
use crate::names::Peer;
use crate::nodes::Node;
use crate::plan::{Addresses, Clause, Direction, Plan, Reason, Role, Rules, Series, SeriesId};
use crate::policy_set::{PolicySet, Rule};
use crate::service::{Service, cluster_services, covers_all_tcp_or_udp, width};
use crate::span::{Span, Spans};

#[derive(Debug, PartialEq, Eq)]
pub enum CompileError {
    UndefinedRole { name: String, suggestion: Option<String> },
    TooManyRules(usize),
}

impl fmt::Display for CompileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UndefinedRole { name, suggestion } => {
                let fix = suggestion.as_deref().unwrap_or("define it under spec.roles");
                write!(f, "no role is named {name:?}; {fix}")
            }
            Self::TooManyRules(count) => {
                write!(f, "this node's roles give it {count} rules, past the limit of {MAX_RULES_PER_NODE}")
            }
        }
    }
}

impl std::error::Error for CompileError {}

pub fn compile(policies: &PolicySet, nodes: &[Node], node: &Identity) -> Result<Plan, CompileError> {
    let roles = roles(policies, nodes, node)?;
    let applies = |rule: &&Rule| rule.roles.as_ref().is_none_or(|only| only.iter().any(|&r| roles[r].held));
    let rules: Vec<_> = policies.ingress.iter().filter(applies).collect();
    if rules.len() > MAX_RULES_PER_NODE {
        return Err(CompileError::TooManyRules(rules.len()));
    }

    let mut builder = Builder::new(Membership::new(&policies.definitions, nodes, &node.addresses));
    let mut chargeable = Vec::new();
    for rule in rules {
        let reason = (rule.action == Action::Deny).then_some(Reason::Denied);
        let series = builder.series(&rule.policy, &rule.name, reason);
        let from = builder.addresses(rule.from.iter().map(|&peer| group(peer, rule.action)));
        let to = builder.addresses(rule.to.iter().map(|&peer| match peer {
            Peer::Pods => Group::PodsWithoutOwn,
            peer => group(peer, rule.action),
        }));
        builder.decide(from, to.clone(), &rule.services, series);
        if rule.action == Action::Allow {
            let series = builder.series(&rule.policy, &rule.name, Some(Reason::SourceNotAllowed));
            if !covers_all_tcp_or_udp(&rule.services) {
                chargeable.push((to, &rule.services, series));
            }
        }
    }
    // What no rule took is charged to the narrowest allow rule that only its source kept it from.
    chargeable.sort_by_cached_key(|(_, services, _)| width(services));
    for (to, services, series) in chargeable {
        if to == Addresses::Any {
            builder.single_out_members(services, series);
        }
        builder.decide(Addresses::Any, to, services, series);
    }
    let everything = [Span::ALL].into_iter().collect();
    builder.single_out_members(&everything, Series::NO_RULE);
    builder.decide(Addresses::Any, Addresses::Any, &everything, Series::NO_RULE);

    let Builder { series, clauses, fallbacks, groups, .. } = builder;
    Ok(Plan { roles, series, ingress: Rules { clauses, fallbacks, groups: groups.into_iter().collect() } })
}

fn roles(policies: &PolicySet, nodes: &[Node], node: &Identity) -> Result<Vec<Role>, CompileError> {
    let defined = &policies.definitions.roles;
    let names = || defined.iter().map(|role| role.name.as_str());
    if let Some(name) = node.roles.iter().find(|name| names().all(|known| known != *name)) {
        return Err(CompileError::UndefinedRole {
            name: name.clone(),
            suggestion: suggestion(name, names()),
        });
    }
    let roles = defined.iter().map(|role| Role {
        name: role.name.clone(),
        held: role.is_held_by(node),
        members: role.member_count(nodes),
    });
    Ok(roles.collect())
}

fn group(peer: Peer, action: Action) -> Group {
    match (peer, action) {
        (Peer::Role(role), Action::Deny) => Group::RoleWithoutContested(role),
        _ => Group::Peer(peer),
    }
}

/// Takes decisions in order of precedence, and keeps only the parts that can still match.
struct Builder<'a> {
    membership: Membership<'a>,
    series: Vec<Series>,
    clauses: Vec<Clause>,
    fallbacks: Vec<(Spans<Service>, SeriesId)>,
    /// The services that have a fallback: no later decision can reach them.
    settled: Spans<Service>,
    groups: IndexSet<Spans<IpAddr>>,
    group_ids: HashMap<Group, usize>,
}

impl<'a> Builder<'a> {
    fn new(membership: Membership<'a>) -> Self {
        let mut builder = Self {
            membership,
            series: Vec::new(),
            clauses: Vec::new(),
            fallbacks: Vec::new(),
            settled: Spans::default(),
            groups: IndexSet::new(),
            group_ids: HashMap::new(),
        };
        // In the order of `Series::NO_RULE` and `Series::MALFORMED`.
        builder.series("", "default", Some(Reason::NoRule));
        builder.series("", "default", Some(Reason::Malformed));
        builder
    }

    fn series(&mut self, policy: &str, rule: &str, reason: Option<Reason>) -> SeriesId {
        self.series.push(Series {
            policy: policy.into(),
            rule: rule.into(),
            direction: Direction::Ingress,
            reason,
            is_from_member: false,
        });
        self.series.len() - 1
    }

    /// A node that is dropped on one of the cluster's own ports is worth an alert, and a stranger is not.
    fn single_out_members(&mut self, services: &Spans<Service>, series: SeriesId) {
        let cluster = cluster_services();
        let services = cluster.without(&cluster.without(services)).without(&self.settled);
        if !services.is_empty() && self.clauses.len() < MAX_CLAUSES {
            let nodes = self.addresses([Group::Peer(Peer::Nodes)].into_iter());
            self.series.push(Series { is_from_member: true, ..self.series[series].clone() });
            self.decide(nodes, Addresses::Any, &services, self.series.len() - 1);
        }
    }

    fn addresses(&mut self, groups: impl Iterator<Item = Group>) -> Addresses {
        let mut ids = Vec::new();
        for group in groups {
            let intern = || self.groups.insert_full(self.membership.addresses(group)).0;
            let id = *self.group_ids.entry(group).or_insert_with(intern);
            if self.groups[id].covers(Span::ALL) {
                return Addresses::Any;
            }
            ids.push(id);
        }
        ids.sort_unstable();
        ids.dedup();
        Addresses::In(ids)
    }

    fn decide(&mut self, from: Addresses, to: Addresses, services: &Spans<Service>, series: SeriesId) {
        let services = services.without(&self.settled);
        if services.is_empty() {
            return;
        }
        if from == Addresses::Any && to == Addresses::Any {
            self.settled = self.settled.union(&services);
            self.fallbacks.push((services, series));
        } else {
            self.clauses.push(Clause { from, to, services, series });
        }
    }
}
