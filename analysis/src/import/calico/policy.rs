//! Calico's GlobalNetworkPolicies, in their tiers and in the order in which they are tried.

use std::collections::BTreeMap;

use rolewall_policy::api::Action;
use rolewall_policy::net::Direction::{self, Egress, Ingress};

use super::inventory::{Link, name_for, spares_hosts};
use super::rule::{RuleReader, Step};
use super::selector::{Constants, Selector};
use crate::import::labels::Selection;
use crate::import::objects::{Object, of_kind};
use crate::import::tree::{Result, Tree};

const SPEC_FIELDS: &str = "tier order selector namespaceSelector serviceAccountSelector types ingress egress \
                           doNotTrack preDNAT applyOnForward performanceHints";
const DEFAULT_TIER_ORDER: f64 = 1_000_000.0;

/// A packet meets the stages in this order. What one allows skips the others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Untracked,
    PreDnat,
    Normal,
}

pub struct Tier<'a> {
    pub name: &'a str,
    order: f64,
    /// Whether what its policies leave undecided goes on to the next tier.
    pub passes: bool,
    pub policies: Vec<Policy<'a>>,
}

pub struct Policy<'a> {
    name: &'a str,
    pub spec: &'a Tree,
    order: f64,
    pub stage: Stage,
    pub applies_on_forward: bool,
    pub hosts: BTreeMap<Link<'a>, Selection>,
    /// A name for those hosts.
    pub role_name: String,
    /// The rules of each direction that is among the policy's types.
    pub steps: Vec<(Direction, Vec<Step<'a>>)>,
}

pub fn tiers<'a>(objects: &[&'a Object], reader: &mut RuleReader<'a, '_>) -> Result<Vec<Tier<'a>>> {
    let tier = |name, order, passes| (name, Tier { name, order, passes, policies: Vec::new() });
    let mut tiers = BTreeMap::from([tier("default", DEFAULT_TIER_ORDER, false)]);
    for Object { name, tree, .. } in of_kind(objects.iter().copied(), "Tier", reader.findings) {
        let spec = tree.get("spec").map(|spec| spec.only("order defaultAction")).transpose()?;
        let action = spec.and_then(|spec| spec.get("defaultAction"));
        let passes = action.map_or(Ok(false), |action| action.word(&[("Deny", false), ("Pass", true)]))?;
        tiers.extend([tier(name, spec.map_or(Ok(f64::INFINITY), order)?, passes)]);
    }
    for object in of_kind(objects.iter().copied(), "GlobalNetworkPolicy", reader.findings) {
        let Some(policy) = policy(object, reader)? else { continue };
        let name = policy.spec.filled("tier").map_or(Ok("default"), Tree::text)?;
        let missing =
            || policy.spec.error(format!("the order of tier {name:?} is not known; pass its Tier too"));
        tiers.get_mut(name).ok_or_else(missing)?.policies.push(policy);
    }
    let mut tiers: Vec<_> = tiers.into_values().filter(|tier| !tier.policies.is_empty()).collect();
    tiers.sort_by(|one, other| one.order.total_cmp(&other.order));
    for Tier { policies, .. } in &mut tiers {
        policies.sort_by(|one, other| one.order.total_cmp(&other.order).then(one.name.cmp(other.name)));
        for (one, other) in
            policies.iter().zip(policies.iter().skip(1)).filter(|(one, other)| one.order == other.order)
        {
            // Newer releases compare the names with a slash after each.
            let is_longer =
                other.name.strip_prefix(one.name).is_some_and(|rest| rest.starts_with(['-', '.']));
            if is_longer && (one.may_deny() || other.may_deny()) {
                let tie = format!(
                    "{:?} is put before {:?}, but releases of Calico differ on that",
                    one.name, other.name
                );
                reader.findings.warn(other.spec, format!("{tie}; give them different orders"));
            }
        }
    }
    Ok(tiers)
}

impl Policy<'_> {
    fn may_deny(&self) -> bool {
        self.steps.iter().flat_map(|(_, steps)| steps).any(|step| step.rule.action == Action::Deny)
    }
}

/// What has no order comes last.
fn order(spec: &Tree) -> Result<f64> {
    let Some(field) = spec.get("order") else { return Ok(f64::INFINITY) };
    // Adding zero makes -0 the same as 0.
    let number = field.text()?.parse().ok().filter(|order: &f64| order.is_finite()).map(|order| order + 0.0);
    number.ok_or_else(|| field.expected("a number"))
}

/// The policy, unless it selects no host.
fn policy<'a>(object: &'a Object, reader: &mut RuleReader<'a, '_>) -> Result<Option<Policy<'a>>> {
    let (name, spec) = (
        &*object.name,
        object.tree.only("apiVersion kind metadata spec status")?.need("spec")?.only(SPEC_FIELDS)?,
    );
    let of_pods = [spec.filled("namespaceSelector"), spec.filled("serviceAccountSelector")];
    // Beside one of those, Calico takes all() to be all pods.
    let constants = Constants { all: of_pods.iter().all(Option::is_none), ..Constants::USUAL };
    let selector = Selector::parse(spec.get("selector"), constants)?;
    let hosts = match spares_hosts(of_pods[0])? && spares_hosts(of_pods[1])? {
        true => reader.inventory.hosts(&selector, spec.get("selector").unwrap_or(spec))?,
        false => BTreeMap::new(),
    };
    if hosts.is_empty() {
        reader.findings.warn(&object.tree, format!("skipped {name:?}, which selects no host"));
        return Ok(None);
    }
    let is_set = |key| Ok(spec.flag(key)? == Some(true));
    let stage = match (is_set("doNotTrack")?, is_set("preDNAT")?) {
        (true, true) => {
            return Err(spec.error("Calico refuses a policy with both doNotTrack and preDNAT; remove one"));
        }
        (true, false) => Stage::Untracked,
        (false, true) => Stage::PreDnat,
        (false, false) => Stage::Normal,
    };
    let applies_on_forward = stage != Stage::Normal || is_set("applyOnForward")?;
    let mut steps = Vec::new();
    for direction in types(object, spec, stage, reader)? {
        steps.push((direction, reader.steps(name, spec, direction, applies_on_forward)?));
    }
    let role_name = name_for(&selector);
    Ok(Some(Policy { name, spec, order: order(spec)?, stage, applies_on_forward, hosts, role_name, steps }))
}

fn types(
    object: &Object,
    spec: &Tree,
    stage: Stage,
    reader: &mut RuleReader<'_, '_>,
) -> Result<Vec<Direction>> {
    let listed =
        spec.list("types")?.iter().map(|kind| kind.word(&[("Ingress", Ingress), ("Egress", Egress)]));
    let listed = listed.collect::<Result<Vec<_>>>()?;
    let has_rules = |direction: Direction| spec.filled(direction.name()).is_some();
    let applies = |direction: Direction| match direction {
        Egress if stage == Stage::PreDnat => false,
        _ if !listed.is_empty() => listed.contains(&direction),
        // Calico's API server fills the types in. What bypasses it reaches Felix with none, which there means both.
        _ if object.api_version.starts_with("crd.") => true,
        Ingress => has_rules(Ingress) || !has_rules(Egress),
        Egress => has_rules(Egress),
    };
    for direction in [Ingress, Egress] {
        let name = direction.name();
        match (spec.filled(name), applies(direction)) {
            (Some(rules), false) => {
                reader.findings.warn(rules, format!("skipped these rules, as the policy is not for {name}"))
            }
            (None, true) if listed.is_empty() && object.api_version.starts_with("crd.") => {
                reader.findings.warn(
                    spec,
                    format!("with no types, a policy of this API group closes {name} too; add them"),
                );
            }
            _ => {}
        }
    }
    Ok([Ingress, Egress].into_iter().filter(|&direction| applies(direction)).collect())
}
