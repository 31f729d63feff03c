//! Compiling the merged policies for one node.

use std::fmt;
use std::net::IpAddr;

use indexmap::IndexMap;
use jiff::Timestamp;

use super::builder::StageBuilder;
use super::outcome::Outcome;
use super::stages::{Hook, Plan, RoleSummary, Stage};
use crate::api::Mode;
use crate::cluster::{Identity, Membership, Node};
use crate::diagnostic::suggestion;
use crate::limits::MAX_RULES_PER_NODE;
use crate::net::{IndexSet, RangeSet};
use crate::resolve::{PolicySet, Rule};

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

pub fn compile(
    policies: &PolicySet,
    nodes: &[Node],
    node: &Identity,
    now: Timestamp,
) -> Result<Plan, CompileError> {
    Compiler::new(policies, nodes, now).compile(node)
}

/// Compiles for many nodes, and works out membership only once.
pub struct Compiler<'a> {
    policies: &'a PolicySet,
    now: Timestamp,
    /// One membership for each view.
    pub memberships: Vec<Membership<'a>>,
}

impl<'a> Compiler<'a> {
    pub fn new(policies: &'a PolicySet, nodes: &'a [Node], now: Timestamp) -> Self {
        let memberships = policies.views.iter().map(|view| Membership::new(&view.definitions, nodes));
        Self { policies, now, memberships: memberships.collect() }
    }

    pub fn compile(&mut self, node: &Identity) -> Result<Plan, CompileError> {
        self.compile_at(node, &node.local_addresses())
    }

    /// Compiles for the roles of `node`, with `local` as the node's own addresses.
    pub fn compile_at(&mut self, node: &Identity, local: &RangeSet<IpAddr>) -> Result<Plan, CompileError> {
        self.check_roles(node)?;
        let mut roles = IndexMap::new();
        let mut builder = PlanBuilder::new(local, self.now);
        for (view, membership) in self.policies.views.iter().zip(&mut self.memberships) {
            let defined = &view.definitions.roles;
            let held = view.held_by(node);
            for ((role, &held), &members) in defined.iter().zip(&held).zip(&membership.member_counts) {
                roles.entry(&role.name).or_insert_with(|| RoleSummary {
                    name: role.name.clone(),
                    held,
                    members,
                });
            }

            let rules = view.rules.iter().filter(|rule| rule.applies_with(&held));
            builder.add_view(view.mode, rules.collect(), membership)?;
        }
        Ok(Plan { roles: roles.into_values().collect(), ..builder.finish() })
    }

    fn check_roles(&self, node: &Identity) -> Result<(), CompileError> {
        let names = || self.policies.roles().map(|role| role.name.as_str());
        match node.roles.iter().find(|name| names().all(|known| known != *name)) {
            Some(name) => {
                Err(CompileError::UndefinedRole { name: name.clone(), suggestion: suggestion(name, names()) })
            }
            None => Ok(()),
        }
    }
}

/// Builds one node's plan from the rules that the node has in each view.
pub struct PlanBuilder<'a> {
    /// The node's own addresses.
    local: &'a RangeSet<IpAddr>,
    now: Timestamp,
    outcomes: IndexSet<Outcome>,
    stages: Vec<Stage>,
    valid_until: Option<Timestamp>,
}

impl<'a> PlanBuilder<'a> {
    pub fn new(local: &'a RangeSet<IpAddr>, now: Timestamp) -> Self {
        let outcomes = IndexSet::from_iter([Outcome::uncounted()]);
        Self { local, now, outcomes, stages: Vec::new(), valid_until: None }
    }

    /// Adds a stage for each hook that `rules` need. They are in order of precedence, and may have expired.
    pub fn add_view(
        &mut self,
        mode: Mode,
        mut rules: Vec<&Rule>,
        membership: &mut Membership<'_>,
    ) -> Result<(), CompileError> {
        if rules.len() > MAX_RULES_PER_NODE {
            return Err(CompileError::TooManyRules(rules.len()));
        }
        self.outcomes.extend(rules.iter().flat_map(|rule| Outcome::all_of(rule)));
        rules.retain(|rule| !rule.has_expired(self.now));
        self.valid_until = rules.iter().filter_map(|rule| rule.expires).chain(self.valid_until).min();

        for hook in [Hook::Ingress, Hook::Sockets, Hook::Egress] {
            let rules: Vec<_> =
                rules.iter().copied().filter(|rule| rule.direction == hook.direction()).collect();
            let is_needed = match hook {
                Hook::Ingress => true,
                Hook::Sockets => rules.iter().any(|rule| rule.is_forward_only),
                Hook::Egress => !rules.is_empty(),
            };
            if is_needed {
                let is_first = self.stages.iter().all(|stage| stage.hook != hook);
                let builder = StageBuilder::new(hook, mode, membership, self.local, &mut self.outcomes);
                self.stages.push(builder.build(&rules, is_first));
            }
        }
        Ok(())
    }

    /// The plan, with its list of roles left empty.
    pub fn finish(self) -> Plan {
        let Self { outcomes, stages, valid_until, .. } = self;
        Plan { roles: Vec::new(), outcomes: outcomes.into_iter().collect(), stages, valid_until }
    }
}
