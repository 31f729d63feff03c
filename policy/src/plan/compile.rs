//! Compiling the merged policies for one node.

use std::fmt;
use std::net::IpAddr;

use indexmap::IndexMap;
use jiff::Timestamp;

use super::builder::StageBuilder;
use super::hook::{Effect, Hook};
use super::outcome::Outcome;
use super::stages::{Plan, RoleSummary, Stage};
use crate::cluster::{Identity, Membership, Snapshot};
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
    cluster: &Snapshot,
    node: &Identity,
    now: Timestamp,
) -> Result<Plan, CompileError> {
    Compiler::new(policies, cluster, now).compile(node)
}

/// Compiles for many nodes, and works out membership only once.
pub struct Compiler<'a> {
    pub policies: &'a PolicySet,
    pub cluster: &'a Snapshot,
    pub now: Timestamp,
    /// One membership for each view.
    pub memberships: Vec<Membership<'a>>,
}

impl<'a> Compiler<'a> {
    pub fn new(policies: &'a PolicySet, cluster: &'a Snapshot, now: Timestamp) -> Self {
        Self { policies, cluster, now, memberships: policies.memberships(cluster) }
    }

    pub fn compile(&self, node: &Identity) -> Result<Plan, CompileError> {
        self.check_roles(node)?;
        let mut roles = IndexMap::new();
        for membership in &self.memberships {
            for (role, nodes) in membership.view.definitions.roles.iter().zip(&membership.roles) {
                roles.entry(&role.name).or_insert_with(|| RoleSummary {
                    name: role.name.clone(),
                    held: role.is_held_by(node),
                    members: nodes.members().count_ones(..),
                });
            }
        }
        let plan = self.compile_rules(node, &node.local_addresses(), |_| true)?;
        Ok(Plan { roles: roles.into_values().collect(), ..plan })
    }

    /// Compiles those of the rules of `node` that `is_wanted` accepts, with `local` as the node's own addresses.
    /// The plan's list of roles is left empty.
    pub fn compile_rules(
        &self,
        node: &Identity,
        local: &RangeSet<IpAddr>,
        is_wanted: impl Fn(&Rule) -> bool,
    ) -> Result<Plan, CompileError> {
        let mut outcomes = IndexSet::from_iter([Outcome::uncounted()]);
        let (mut stages, mut valid_until) = (Vec::<Stage>::new(), None);
        for membership in &self.memberships {
            let mut rules: Vec<_> = membership.view.rules_for(node).filter(|rule| is_wanted(rule)).collect();
            if rules.len() > MAX_RULES_PER_NODE {
                return Err(CompileError::TooManyRules(rules.len()));
            }
            outcomes.extend(rules.iter().flat_map(|rule| Outcome::all_of(rule)));
            rules.retain(|rule| !rule.has_expired(self.now));
            valid_until = rules.iter().filter_map(|rule| rule.expires).chain(valid_until).min();

            for hook in Hook::ALL {
                let rules: Vec<_> =
                    rules.iter().copied().filter(|rule| rule.direction == hook.direction()).collect();
                let mut effects =
                    rules.iter().map(|rule| hook.effect_of(rule)).chain([hook.default_effect()]);
                if effects.any(|effect| effect != Effect::Pass) {
                    let is_first = stages.iter().all(|stage| stage.hook != hook);
                    stages.push(
                        StageBuilder::new(hook, membership, local, &mut outcomes).build(&rules, is_first),
                    );
                }
            }
        }
        Ok(Plan { roles: Vec::new(), outcomes: outcomes.into_iter().collect(), stages, valid_until })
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
