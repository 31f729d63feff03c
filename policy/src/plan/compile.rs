//! Compiling the merged policies for one node.

use std::fmt;
use std::net::IpAddr;

use indexmap::IndexMap;
use jiff::Timestamp;

use super::builder::Context;
use super::openings::Publisher;
use super::outcome::Outcome;
use super::stages::{Plan, RoleSummary, Stage};
use super::{receiver, sender};
use crate::cluster::{Identity, Membership, Snapshot};
use crate::diagnostic::suggestion;
use crate::limits::{MAX_CLAUSES, MAX_RULES_PER_NODE};
use crate::net::{Direction, Hook, IndexSet, RangeSet, for_the_whole_link};
use crate::resolve::{PolicySet, Rule};

#[derive(Debug, PartialEq, Eq)]
pub enum CompileError {
    UndefinedRole { name: String, suggestion: Option<String> },
    TooManyRules(usize),
    TooManyRulesForPods,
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
            Self::TooManyRulesForPods => {
                write!(
                    f,
                    "all roles together are past the limit of {MAX_CLAUSES} rules that concern pods; join some"
                )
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

    /// Compiles the plan that `node` enforces.
    pub fn compile(&self, node: &Identity) -> Result<Plan, CompileError> {
        self.compile_without_members(node).map(|plan| self.add_members(plan))
    }

    /// Compiles the same plan, but leaves the workloads' groups for [`Self::add_members`] to fill.
    pub fn compile_without_members(&self, node: &Identity) -> Result<Plan, CompileError> {
        let roles = self.roles_of(node)?;
        Ok(Plan { roles, ..self.compile_stages(node, &node.local_addresses(), |_| true, true)? })
    }

    pub fn roles_of(&self, node: &Identity) -> Result<Vec<RoleSummary>, CompileError> {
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
        Ok(roles.into_values().collect())
    }

    /// Compiles what the rules of `node` mean for a packet that has its true source: the [`Hook::USUAL`] stages, with
    /// no allowance for masquerade. It takes the rules that `is_wanted` accepts, with `local` as the node's own
    /// addresses. The plan's list of roles is left empty.
    pub fn compile_rules(
        &self,
        node: &Identity,
        local: &RangeSet<IpAddr>,
        is_wanted: impl Fn(&Rule) -> bool,
    ) -> Result<Plan, CompileError> {
        self.compile_stages(node, local, is_wanted, false).map(|plan| self.add_members(plan))
    }

    fn compile_stages(
        &self,
        node: &Identity,
        local: &RangeSet<IpAddr>,
        is_wanted: impl Fn(&Rule) -> bool,
        allows_for_masquerade: bool,
    ) -> Result<Plan, CompileError> {
        let mut outcomes = IndexSet::from_iter([Outcome::uncounted()]);
        let mut plan =
            Plan { own_addresses: local.without(&for_the_whole_link().collect()), ..Plan::default() };
        let contexts: Vec<_> = self
            .memberships
            .iter()
            .map(|membership| Context { membership, node, local, allows_for_masquerade })
            .collect();
        for context in &contexts {
            let mut rules: Vec<_> =
                context.membership.view.rules_for(node).filter(|rule| is_wanted(rule)).collect();
            let size = rules.iter().map(|rule| rule.size()).sum();
            if size > MAX_RULES_PER_NODE {
                return Err(CompileError::TooManyRules(size));
            }
            outcomes.extend(rules.iter().flat_map(|rule| Outcome::all_of(rule)));
            rules.retain(|rule| !rule.has_expired(self.now));
            self.add_own_stages(&mut plan, context, &rules, &mut outcomes);
        }
        // These come last, so that other nodes' rules only get the counters that this node's leave.
        for context in contexts.iter().filter(|_| allows_for_masquerade) {
            self.add_stages_for_other_nodes(&mut plan, context, &mut outcomes)?;
        }
        // What is spoofed does not depend on the rules, so one stage is enough.
        let first = contexts.first().filter(|_| allows_for_masquerade);
        plan.stages.extend(first.map(|context| receiver::spoofed_stage(context, &mut outcomes)));
        Ok(Plan { outcomes: outcomes.into_iter().collect(), ..plan })
    }

    fn add_own_stages(
        &self,
        plan: &mut Plan,
        context: &Context<'_, '_>,
        rules: &[&Rule],
        outcomes: &mut IndexSet<Outcome>,
    ) {
        plan.valid_until = rules.iter().filter_map(|rule| rule.expires).chain(plan.valid_until).min();
        let publisher = Publisher::new(context.membership, context.node);
        let (openings, left_out) = publisher.openings_with_room(rules);
        plan.openings_left_out = plan.openings_left_out.max(left_out);
        let others = [Hook::Translated, Hook::PodToOwnNode, Hook::PodToService];
        for hook in
            Hook::USUAL.into_iter().chain(others.into_iter().filter(|_| context.allows_for_masquerade))
        {
            let openings: Vec<_> =
                openings.iter().filter(|opening| opening.rule.direction == hook.direction()).collect();
            let is_first = plan.stages_at(hook).next().is_none();
            plan.stages.extend(receiver::stage(
                hook,
                context,
                (&openings, &publisher.protected),
                outcomes,
                is_first,
            ));
        }
    }

    fn add_stages_for_other_nodes(
        &self,
        plan: &mut Plan,
        context: &Context<'_, '_>,
        outcomes: &mut IndexSet<Outcome>,
    ) -> Result<(), CompileError> {
        let is_in_force = |rule: &&Rule| rule.direction == Direction::Ingress && !rule.has_expired(self.now);
        let rules: Vec<_> = context.membership.view.rules.iter().filter(is_in_force).collect();
        plan.valid_until = rules.iter().filter_map(|rule| rule.expires).chain(plan.valid_until).min();
        let (openings, _) = Publisher::new(context.membership, context.node).openings_with_room(&rules);
        for hook in [Hook::PodToOtherNode, Hook::HostToOtherNode] {
            let stage = sender::stage(hook, context, (&rules, &openings), outcomes);
            if stage.as_ref().is_some_and(|stage: &Stage| stage.rules.clauses.len() > MAX_CLAUSES) {
                return Err(CompileError::TooManyRulesForPods);
            }
            plan.stages.extend(stage);
        }
        Ok(())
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
