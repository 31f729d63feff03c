//! Cilium's host policies: the clusterwide ones that have a `nodeSelector`.
//!
//! A deny beats every allow. A node drops the rest in each direction in which a policy that selects it has a rule.

mod peers;
mod ports;
mod selector;

use rolewall_policy::api::{Action, Product};
use rolewall_policy::net::Direction;

use self::peers::PeerReader;
use super::draft::{Draft, Origin, Rule, warn_of_forwarding, warn_of_masquerading};
use super::findings::Findings;
use super::labels::Selection;
use super::objects::{Object, of_kind};
use super::peers::Group;
use super::ports::Ports;
use super::tree::{Result, Tree};

const SPEC_FIELDS: &str =
    "nodeSelector ingress ingressDeny egress egressDeny enableDefaultDeny description labels log";

fn specs(policy: &Object) -> Result<impl Iterator<Item = &Tree>> {
    Ok(policy.tree.get("spec").into_iter().chain(policy.tree.list("specs")?))
}

fn is_for_pods(spec: &Tree) -> bool {
    spec.get("endpointSelector").is_some() && spec.get("nodeSelector").is_none()
}

/// Whether any part of a policy may be about hosts. The other parts are reported as skipped.
pub fn is_for_hosts(policy: &Object, findings: &mut Findings) -> bool {
    let Ok(specs) = specs(policy) else { return true };
    let (for_pods, others): (Vec<_>, Vec<_>) = specs.partition(|spec| is_for_pods(spec));
    for spec in &for_pods {
        findings.warn(
            spec,
            format!("skipped {:?}, whose endpointSelector makes it a policy for pods", policy.name),
        );
    }
    for_pods.is_empty() || !others.is_empty()
}

pub fn draft(objects: &[&Object], first: &Tree, findings: &mut Findings) -> Result<Draft> {
    let (mut rules, mut closed) = (Vec::new(), Vec::new());
    for policy in of_kind(objects.iter().copied(), "CiliumClusterwideNetworkPolicy", findings) {
        if specs(policy)?.next().is_none() {
            policy.tree.need("spec")?;
        }
        policy.tree.only("apiVersion kind metadata spec specs status description")?;
        check_status(policy)?;
        for spec in specs(policy)?.filter(|spec| !is_for_pods(spec)) {
            let nodes = selector::own_nodes(spec.only(SPEC_FIELDS)?.need("nodeSelector")?, findings)?;
            for direction in [Direction::Ingress, Direction::Egress] {
                rules.extend(written(&policy.name, spec, &nodes, direction, findings)?);
                if denies_by_default(spec, direction)? {
                    closed.push((direction, nodes.clone()));
                }
            }
        }
    }
    if rules.iter().any(admits_nodes_without_pods) {
        let when = "where it masquerades between nodes, as iptables does beside a tunnel";
        warn_of_masquerading(findings, first, Product::Cilium, when);
    }
    rules.sort_by_key(|rule| rule.action);
    rules.insert(0, Rule::for_pods(Product::Cilium, Direction::Egress));
    rules.push(Rule::for_pods(Product::Cilium, Direction::Ingress));
    for direction in [Direction::Ingress, Direction::Egress] {
        let nodes =
            Selection::any_of(closed.iter().filter(|(of, _)| *of == direction).map(|(_, nodes)| nodes));
        let why = "Cilium drops the rest on a node that a policy selects";
        rules.push(Rule {
            nodes,
            ..Rule::unwritten(Origin::Default, "default-deny", direction, Action::Deny, why)
        });
    }
    let why = "Cilium lets everything in on a node that no policy closes";
    rules.push(Rule::unwritten(Origin::Default, "unselected-nodes", Direction::Ingress, Action::Allow, why));
    warn_of_forwarding(
        findings,
        first,
        Product::Cilium,
        "traffic to pods, and the Services that it translates",
    );
    Ok(Draft { rules, ..Draft::default() })
}

/// An invalid policy cannot be skipped, because Cilium may still enforce the last version that was valid.
fn check_status(policy: &Object) -> Result<()> {
    for condition in policy.tree.at(&["status", "conditions"]).map_or(Ok(&[][..]), Tree::items)? {
        let text = |key| condition.get(key).and_then(|field| field.text().ok()).unwrap_or_default();
        if text("type") == "Valid" && text("status").eq_ignore_ascii_case("false") {
            return Err(condition.error(format!(
                "Cilium does not enforce {:?} as it is written, since its condition Valid is False: {:?}; correct the \
                 policy and remove its status, or leave it out",
                policy.name,
                text("message"),
            )));
        }
    }
    Ok(())
}

fn admits_nodes_without_pods(Rule { direction, action, peer, .. }: &Rule) -> bool {
    (*direction, *action) == (Direction::Ingress, Action::Allow)
        && peer.include.iter().any(|group| matches!(group, Group::Nodes(_)))
        && !peer.include.contains(&Group::pods())
}

/// `enableDefaultDeny` belongs to each rule, so it closes no direction that has none.
fn denies_by_default(spec: &Tree, direction: Direction) -> Result<bool> {
    let key = direction.name();
    let chosen =
        spec.get("enableDefaultDeny").map_or(Ok(None), |choice| choice.only("ingress egress")?.flag(key))?;
    Ok(chosen != Some(false) && spec.filled(key).or(spec.filled(&format!("{key}Deny"))).is_some())
}

/// The rules that one spec has for one direction.
fn written(
    policy: &str,
    spec: &Tree,
    nodes: &Selection,
    direction: Direction,
    findings: &mut Findings,
) -> Result<Vec<Rule>> {
    let description = spec.filled("description").map(Tree::text).transpose()?.map(Into::into);
    let mut rules = Vec::new();
    for (action, key_end, name_end) in [(Action::Deny, "Deny", "-deny"), (Action::Allow, "", "")] {
        let list = spec.list(&format!("{}{key_end}", direction.name()))?;
        let name = format!("{policy}{name_end}");
        for (entry, number) in list.iter().zip(1..) {
            let peers = PeerReader { direction, action, findings }.read(entry)?;
            let ports = ports::read(entry, action, findings)?;
            // A rule with neither is not a wildcard. It only turns the default deny on.
            if peers.is_none() && ports.is_none() {
                if action == Action::Deny {
                    findings
                        .warn(entry, "this rule names no peer and no port, so Cilium denies nothing by it");
                }
                continue;
            }
            let rule = Rule {
                description: description.clone(),
                nodes: nodes.clone(),
                ports: ports.unwrap_or_else(Ports::all),
                ..Rule::numbered(&name, direction, action, (list.len() > 1).then_some(number))
            };
            match peers {
                Some(peers) => rules.extend(peers.into_iter().map(|peer| Rule { peer, ..rule.clone() })),
                None => rules.push(rule),
            }
        }
    }
    Ok(rules)
}
