//! All policies, validated and merged.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::confinement::Confinements;
use super::names::{Definitions, Network, Resolver, Role};
use super::objects::{Kinds, Published};
use super::rule::Rule;
use crate::api::{Lifeline, Mode, Policy, Text, parse_documents};
use crate::diagnostic::{Diagnostics, Place, Source};
use crate::limits::{MAX_NAME_BYTES, MAX_RULES_PER_NODE};

#[derive(Clone, Debug)]
pub struct PolicySet {
    pub names: Vec<String>,
    /// The names of the policies in Enforce mode.
    pub enforcing: Vec<String>,
    /// One view for each mode that a policy has, Enforce first.
    pub views: Vec<View>,
}

/// The Enforce view holds the Enforce policies. The Audit view holds all policies as if they were
/// enforced, with the Audit policies' definitions in place of others of the same name.
#[derive(Clone, Debug)]
pub struct View {
    pub mode: Mode,
    /// The place of the first policy in the view's mode.
    pub place: Place,
    pub definitions: Definitions,
    /// The rules are in order of precedence: by rank, then by policy name, then as written.
    pub rules: Vec<Rule>,
    /// The lifelines that the view's policies list in `allowLockout`.
    pub may_cut: BTreeSet<Lifeline>,
}

impl PolicySet {
    /// Reads and merges the policies in `sources`. Also returns warnings.
    pub fn parse(sources: &[Source]) -> Result<(Self, Diagnostics), Diagnostics> {
        let (mut policies, mut diagnostics) = (parse_documents(sources)?, Diagnostics::default());
        let confinements = Confinements::apply(&mut policies, &mut diagnostics);
        let in_mode = |mode| policies.iter().filter(move |policy| policy.mode() == mode);
        let audited: HashSet<_> = in_mode(Mode::Audit).flat_map(Policy::definitions).collect();

        let mut views = Vec::new();
        let mut lists = foldhash::HashSet::default();
        for mode in [Mode::Enforce, Mode::Audit] {
            let Some(place) = in_mode(mode).next().map(|first| first.place(&first.name)) else { continue };
            let seen: Vec<_> = policies.iter().filter(|p| mode == Mode::Audit || p.mode() == mode).collect();
            let mut resolver = Resolver::new(mode, &audited, diagnostics);
            let rules = resolve(&mut resolver, &seen, &confinements);
            // The Audit view repeats the Enforce view's networks.
            // They can be large, so equal lists are shared.
            for Network { addresses, .. } in &mut resolver.definitions.networks {
                *addresses = lists.get(addresses).unwrap_or(addresses).clone();
                lists.insert(addresses.clone());
            }
            let may_cut =
                seen.iter().flat_map(|policy| policy.spec.allow_lockout.iter().flatten()).copied().collect();
            views.push(View { mode, place, definitions: resolver.definitions, rules, may_cut });
            diagnostics = resolver.diagnostics;
        }
        if diagnostics.has_errors() {
            return Err(diagnostics);
        }
        let names = policies.iter().map(|policy| policy.name.value.clone()).collect();
        let enforcing = in_mode(Mode::Enforce).map(|policy| policy.name.value.clone()).collect();
        Ok((Self { names, enforcing, views }, diagnostics))
    }

    pub fn policy_names(&self) -> &[String] {
        &self.names
    }

    pub fn enforcing_names(&self) -> &[String] {
        &self.enforcing
    }

    pub fn rule_count(&self) -> usize {
        self.views.last().map_or(0, |view| view.rules.len())
    }

    /// Whether an Enforce policy lists `lifeline` in `allowLockout`.
    pub fn may_cut(&self, lifeline: Lifeline) -> bool {
        self.views.iter().any(|view| view.mode == Mode::Enforce && view.may_cut.contains(&lifeline))
    }

    /// The kinds of object that the rules depend on.
    pub fn kinds(&self) -> Kinds {
        let mut kinds = Kinds::default();
        for View { definitions, rules, .. } in &self.views {
            for workload in rules.iter().flat_map(Rule::workloads) {
                kinds.pods = true;
                kinds.namespaces |= definitions.workloads[workload].pods.namespace_selector.is_some();
            }
            for rule in rules {
                if let Some(Published::Services { filter, .. }) = &rule.published {
                    kinds.services = true;
                    kinds.namespaces |= filter.namespace_selector.is_some();
                }
            }
        }
        kinds
    }

    /// Whether any policy is in `mode`.
    pub fn has(&self, mode: Mode) -> bool {
        self.views.iter().any(|view| view.mode == mode)
    }
}

fn resolve<'a>(
    resolver: &mut Resolver<'a>,
    policies: &[&'a Policy],
    confinements: &Confinements,
) -> Vec<Rule> {
    check_unique(resolver, "policy", policies.iter().map(|&policy| (policy, &policy.name)));
    // An overlong name stops the work here, because each rule and role gets a copy of its policy's name.
    if policies.iter().any(|policy| policy.name.value.len() > MAX_NAME_BYTES) {
        return Vec::new();
    }
    policies.iter().for_each(|policy| resolver.define(policy, confinements.confines(policy)));
    policies.iter().for_each(|policy| resolver.define_workloads(policy));
    let (mut rules, mut load) = (Vec::new(), RuleLoad::default());
    for &policy in policies {
        check_unique(resolver, "rule", policy.rules().map(|(_, rule)| (policy, &rule.name)));
        check_rollout(resolver, policy);
        for (direction, written) in policy.rules() {
            let mut rule = Rule::resolve(resolver, policy, direction, written);
            confinements.narrow(&mut rule, resolver);
            let was_within_limit = load.most() <= MAX_RULES_PER_NODE;
            load.add(&rule);
            if was_within_limit && load.most() > MAX_RULES_PER_NODE {
                let message =
                    format!("this rule is past the limit of {MAX_RULES_PER_NODE} rules on one node");
                resolver.error(rule.place.clone(), message);
            }
            rules.push(rule);
        }
    }
    rules.sort_by_key(Rule::rank);
    rules
}

fn check_rollout(resolver: &mut Resolver<'_>, policy: &Policy) {
    let Some(rollout) = &policy.spec.rollout else { return };
    for message in rollout.value.sizes(0).err().into_iter().chain(rollout.value.pause().err()) {
        resolver.error(policy.place(rollout), message);
    }
}

fn check_unique<'a>(
    resolver: &mut Resolver<'_>,
    kind: &str,
    names: impl Iterator<Item = (&'a Policy, &'a Text)>,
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

/// How many rules a node with a single role would get. Several roles are checked when compiling.
#[derive(Default)]
struct RuleLoad {
    everywhere: usize,
    by_role: HashMap<usize, usize>,
    busiest_role: usize,
}

impl RuleLoad {
    fn most(&self) -> usize {
        self.everywhere + self.busiest_role
    }

    fn add(&mut self, rule: &Rule) {
        self.everywhere += if rule.roles.is_none() { rule.size() } else { 0 };
        for &role in rule.roles.iter().flatten() {
            let count = self.by_role.entry(role).or_default();
            *count += rule.size();
            self.busiest_role = self.busiest_role.max(*count);
        }
    }
}

/// The Audit view also holds the Enforce policies' rules and roles, which are checked in their own view.
impl View {
    pub fn own_rules(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter().filter(|rule| rule.mode == self.mode)
    }

    pub fn own_roles(&self) -> impl Iterator<Item = &Role> {
        self.definitions.roles.iter().filter(|role| role.mode == self.mode)
    }
}
