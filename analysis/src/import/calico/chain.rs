//! Laying the tiers of one link out as one list of rules.
//!
//! A list is built from its end. A Pass rule becomes a copy of all that follows its tier or its profile,
//! narrowed to what it matches.

use rolewall_policy::api::{Action, Product};
use rolewall_policy::limits::MAX_NAME_BYTES;
use rolewall_policy::net::Direction::{self, Egress, Ingress};

use super::effort::Effort;
use super::inventory::Link;
use super::policy::{Policy, Stage, Tier};
use super::rule::Step;
use super::settings::Settings;
use crate::import::draft::{Origin, Rule, check_count};
use crate::import::findings::Findings;
use crate::import::labels::Selection;
use crate::import::peers::{Group, Peers};
use crate::import::tree::{Result, Tree};

pub struct Chain<'a, 'r> {
    pub tiers: &'r [Tier<'a>],
    pub link: Link<'a>,
    /// The nodes that have an endpoint for the link.
    pub nodes: &'r Selection,
    pub direction: Direction,
    pub effort: &'r Effort,
    pub findings: &'r mut Findings,
}

/// Whose packets a list is for. What pods send has a list of its own, since no name stands for all that a host sends.
#[derive(Clone, Copy, PartialEq)]
enum Traffic {
    Host,
    FromPods,
}

impl Chain<'_, '_> {
    /// `profiles` has the rules of each profile, which come after the last tier.
    pub fn rules(&mut self, settings: &Settings, profiles: &[Vec<Step<'_>>]) -> Result<Vec<Rule>> {
        let (direction, nodes) = (self.direction, self.nodes);
        let on_link = |rule: Rule| Rule { nodes: nodes.clone(), ..rule };
        let of_felix = |rules: &[Rule]| {
            Vec::from_iter(rules.iter().filter(|rule| rule.direction == direction).cloned().map(on_link))
        };
        let forwarded = on_link(Rule::for_pods(Product::Calico, direction));
        let filters_forwarded = self.filters_forwarded();

        let mut rules = Vec::new();
        if direction == Ingress && filters_forwarded {
            rules.push(forwarded.clone());
        }
        let why = "Calico drops the rest at a host endpoint";
        let rest = Rule::unwritten(Origin::Default, "default-deny", direction, Action::Deny, why);
        rules.push(on_link(Rule { own: Peers::any(), ..rest }));
        for steps in profiles.iter().rev() {
            let mut own = Vec::new();
            self.lay_out(&mut own, steps, &self.own_end(false, Traffic::Host), &rules, false)?;
            rules.splice(..0, own);
        }
        rules = self.stage(Stage::Normal, Traffic::Host, rules)?;
        rules.splice(..0, of_felix(&settings.overlay.allows));
        if direction == Ingress && !filters_forwarded {
            rules.insert(0, forwarded.clone());
        }
        for stage in [Stage::PreDnat, Stage::Untracked] {
            rules = self.stage(stage, Traffic::Host, rules)?;
        }
        rules.splice(..0, of_felix(&settings.failsafes));
        if direction == Egress {
            rules.splice(..0, self.stage(Stage::Normal, Traffic::FromPods, vec![forwarded])?);
        }
        rules.iter_mut().for_each(|rule| rule.interfaces.extend(self.link.map(String::from)));
        Ok(rules)
    }

    /// Calico passes all forwarded traffic unless a policy is about it.
    fn filters_forwarded(&self) -> bool {
        self.tiers.iter().flat_map(|tier| &tier.policies).any(|policy| {
            policy.stage == Stage::Normal && policy.applies_on_forward && self.part_of(policy).is_some()
        })
    }

    /// The nodes that a policy selects on the link, and its rules, if it is for this link and direction.
    fn part_of<'p>(&self, policy: &'p Policy<'_>) -> Option<(&'p Selection, &'p [Step<'p>])> {
        let (_, steps) = policy.steps.iter().find(|(direction, _)| *direction == self.direction)?;
        let (_, nodes) = policy.hosts.iter().find(|(link, _)| **link == self.link)?;
        Some((nodes, steps))
    }

    /// A rule that matches all that a policy is about.
    fn own_end(&self, applies_on_forward: bool, traffic: Traffic) -> Rule {
        let all = Rule::new("", self.direction, Action::Deny);
        match traffic {
            Traffic::FromPods => Rule { own: Peers::of([Group::pods()]), ..all },
            Traffic::Host if applies_on_forward => Rule { own: Peers::any(), ..all },
            Traffic::Host => all,
        }
    }

    /// Puts the policies of one stage before `later`.
    fn stage(&mut self, stage: Stage, traffic: Traffic, mut later: Vec<Rule>) -> Result<Vec<Rule>> {
        for tier in self.tiers.iter().rev() {
            let (mut rules, mut selected) = (Vec::new(), [Vec::new(), Vec::new()]);
            for policy in tier.policies.iter().filter(|policy| policy.stage == stage) {
                let forwards = policy.applies_on_forward;
                let Some((nodes, steps)) =
                    self.part_of(policy).filter(|_| forwards || traffic == Traffic::Host)
                else {
                    continue;
                };
                selected[usize::from(forwards)].push(nodes);
                let limit = Rule { nodes: nodes.clone(), ..self.own_end(forwards, traffic) };
                self.lay_out(&mut rules, steps, &limit, &later, forwards)?;
            }
            if stage == Stage::Normal && !tier.passes {
                let (name, why) = (
                    format!("end-of-{}-tier", tier.name),
                    "Calico drops what a tier's policies leave undecided",
                );
                for forwards in [true, false] {
                    let nodes = Selection::any_of(selected[usize::from(forwards)].iter().copied());
                    let end = Rule::unwritten(Origin::Default, &name, self.direction, Action::Deny, why);
                    rules.extend((!nodes.is_empty()).then(|| Rule {
                        nodes,
                        own: self.own_end(forwards, traffic).own,
                        ..end
                    }));
                }
            }
            later.splice(..0, rules);
        }
        Ok(later)
    }

    /// Adds the steps of a policy or a profile to `rules`, for only what `limit` matches. A Pass goes on to `later`.
    fn lay_out(
        &mut self,
        rules: &mut Vec<Rule>,
        steps: &[Step<'_>],
        limit: &Rule,
        later: &[Rule],
        forwards: bool,
    ) -> Result<()> {
        for step in steps {
            for rule in self.limited(step, limit)? {
                match step.passes {
                    true => rules.extend(self.passed(step.at, &rule, later, forwards)?),
                    false => rules.push(rule),
                }
                check_count(rules.len() + later.len(), step.at)?;
            }
        }
        Ok(())
    }

    /// A step's rule, for only the nodes and the traffic of its policy.
    fn limited(&mut self, Step { at, rule, passes }: &Step<'_>, limit: &Rule) -> Result<Vec<Rule>> {
        // No rule can say "these addresses, if they are the node's own".
        let reaches_further = limit.own.include == [Group::Local]
            && !rule.own.is_any()
            && rule.own.include.iter().any(|group| group.addresses().is_some());
        if reaches_further && (*passes || rule.action == Action::Allow) && self.filters_forwarded() {
            let message = "with no applyOnForward, this rule is only about the host's own addresses, but the import \
                           also opens what the node forwards for its nets; narrow them to the nodes' addresses";
            self.findings.warn(at, message);
        }
        let mut rule = rule.clone();
        if self.direction == Egress && limit.own.is_any() {
            rule.own.include.retain(|group| !matches!(group, Group::Pods { .. }));
        }
        self.narrowed(at, &rule, limit)
    }

    /// What `later` makes of the packets that `pass` matches.
    fn passed(&mut self, at: &Tree, pass: &Rule, later: &[Rule], forwards: bool) -> Result<Vec<Rule>> {
        let mut rules = Vec::new();
        for rule in later.iter().filter(|rule| forwards || rule.own.include != [Group::pods()]) {
            let name = format!("{}-then-{}", pass.name, rule.name);
            let name = name[..name.floor_char_boundary(MAX_NAME_BYTES)].into();
            rules.extend(self.narrowed(at, &Rule { name, origin: Origin::Implied, ..rule.clone() }, pass)?);
        }
        Ok(rules)
    }

    fn narrowed(&mut self, at: &Tree, rule: &Rule, limit: &Rule) -> Result<Vec<Rule>> {
        let mut rules = Vec::new();
        for part in self.effort.narrowed(at, rule, limit)? {
            match part.own.clone().without_exceptions() {
                Some(own) => rules.push(Rule { own, ..part }),
                None => self.findings.leave_out(
                    at,
                    part.action,
                    "nets at the host's own end, for only the pods or nodes in them",
                ),
            }
        }
        Ok(rules)
    }
}
