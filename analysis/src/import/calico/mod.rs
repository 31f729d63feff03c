//! Calico's policies for host endpoints.

mod chain;
mod effort;
mod inventory;
mod overlay;
mod policy;
mod ports;
mod profiles;
mod rule;
mod selector;
mod settings;

use rolewall_policy::api::{Action, Product};
use rolewall_policy::net::Direction::{Egress, Ingress};

use self::chain::Chain;
use self::inventory::{Inventory, by_link};
use self::policy::{Policy, Stage};
use self::rule::RuleReader;
use super::draft::{Draft, Origin, Rule, check_count, warn_of_forwarding};
use super::findings::Findings;
use super::labels::Selection;
use super::objects::Object;
use super::tree::{Result, Tree};

pub fn draft<'a>(objects: &[&'a Object], first: &'a Tree, findings: &mut Findings) -> Result<Draft> {
    let inventory = Inventory::new(objects, findings)?;
    let settings = settings::read(objects, first, findings)?;
    let mut tiers = policy::tiers(objects, &mut RuleReader { inventory: &inventory, findings })?;
    let has_endpoints = !inventory.endpoints.is_empty();
    if tiers.is_empty() && !has_endpoints {
        return Err(first.error("there is no host policy to import; pass those that select your nodes"));
    }
    let mut draft =
        Draft { rules: settings.overlay.denies.clone(), pods: settings.pods.clone(), ..Draft::default() };
    let mut links = by_link(inventory.endpoints.iter());
    for policy in tiers.iter_mut().flat_map(|tier| &mut tier.policies) {
        adapt_to_stage(policy, has_endpoints, findings);
        for term in policy.hosts.values().filter(|_| has_endpoints).flat_map(|nodes| nodes.0.iter()) {
            draft.role_names.entry(term.clone()).or_insert_with(|| policy.role_name.clone());
        }
    }
    for endpoint in &inventory.endpoints {
        let known = draft.machines.entry(endpoint.node.into()).or_default();
        *known = known.union(&endpoint.addresses);
    }
    if has_endpoints {
        let fix = "leave them out to select by the Nodes' labels";
        findings.warn(
            first,
            format!("the roles list the HostEndpoints' nodes, so any other node stays open; {fix}"),
        );
    } else {
        links.insert(None, Selection::everything());
        findings.warn(
            first,
            "with no HostEndpoints, selectors are taken to be about the Nodes' labels, and a node stays open in each \
             direction in which no policy selects it",
        );
    }
    // The endpoint for all links yields to a named one, so it comes last.
    for (&link, nodes) in links.iter().rev() {
        for direction in [Ingress, Egress] {
            let reader = &mut RuleReader { inventory: &inventory, findings };
            let profiles = profiles::steps(reader, &settings, link, direction, first)?;
            let mut chain =
                Chain { tiers: &tiers, link, nodes, direction, effort: &inventory.effort, findings };
            draft.rules.extend(chain.rules(&settings, &profiles)?);
            check_count(draft.rules.len(), first)?;
        }
    }
    let why = "Calico does not filter a link that has no host endpoint";
    draft.rules.push(Rule { origin: Origin::Default, ..Rule::for_pods(Product::Calico, Ingress) });
    draft.rules.push(Rule::unwritten(Origin::Default, "no-endpoint", Ingress, Action::Allow, why));
    warn_of_forwarding(
        findings,
        first,
        Product::Calico,
        "NodePorts and traffic to pods, unless a policy is for that",
    );
    if links.contains_key(&None) {
        let fix = "add a rule from pods if they need more";
        findings.warn(first, format!("Calico's normal policies spare what a pod sends to its own node, but the import does not; {fix}"));
    }
    Ok(draft)
}

/// Reports where rolewall cannot judge a packet at the point at which Calico does.
fn adapt_to_stage(policy: &mut Policy<'_>, has_endpoints: bool, findings: &mut Findings) {
    match policy.stage {
        Stage::Untracked => {
            findings.warn(policy.spec, "rolewall has no doNotTrack: replies pass with no rule, and even against a deny");
            if has_endpoints && policy.hosts.contains_key(&None) {
                findings.warn(policy.spec, "Calico does not support doNotTrack on an endpoint for all links; only the denies are kept");
                let steps = policy.steps.iter_mut().map(|(_, steps)| steps);
                steps.for_each(|steps| steps.retain(|step| step.rule.action == Action::Deny && !step.passes));
            }
        }
        Stage::Normal if policy.applies_on_forward => findings.warn(
            policy.spec,
            "with applyOnForward, Calico judges a packet after NAT, but rolewall before, so a rule that opens a port \
             or names a destination also opens a NodePort or a Service there; check those rules",
        ),
        Stage::Normal | Stage::PreDnat => {}
    }
}
