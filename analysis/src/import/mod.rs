//! Turning the host policies of Cilium, Calico or Talos into a policy in Audit mode.
//!
//! `objects` finds them in the files. Each product's module makes a `draft` of them, in which the first rule that
//! matches wins, and which also holds what the product does with no rule. `document` writes that as a policy.

mod calico;
mod cilium;
mod document;
mod draft;
mod findings;
mod labels;
mod names;
mod objects;
mod peers;
mod ports;
mod talos;
#[cfg(test)]
mod tests;
mod tidy;
mod tree;

use rolewall_policy::api::{Action, Product};
use rolewall_policy::diagnostic::{Diagnostic, Place, Severity, Source};
use rolewall_policy::net::Direction::{Egress, Ingress};

use self::draft::check_count;
use self::findings::Findings;
use self::objects::Object;
use self::peers::Group;
use self::tree::Result;

pub struct Import {
    /// The policy as YAML, unless there is an error among the findings.
    pub policy: Option<String>,
    /// In the order of the files.
    pub findings: Vec<Diagnostic>,
}

/// Makes one policy named `name` of all the host policies in `sources`.
pub fn import(sources: &[Source], name: &str) -> Import {
    let mut findings = Findings::default();
    let policy = convert(sources, name, &mut findings).map_err(|error| findings.0.push(error)).ok();
    let Findings(mut findings) = findings;
    Diagnostic::put_in_order(&mut findings);
    Import {
        policy: policy.filter(|_| findings.iter().all(|found| found.severity != Severity::Error)),
        findings,
    }
}

fn convert(sources: &[Source], name: &str, findings: &mut Findings) -> Result<String> {
    let mut objects = objects::read(sources, findings)?;
    objects.retain(|object| object.product != Product::Cilium || cilium::is_for_hosts(object, findings));
    let mut policies = objects.iter().filter(|object| is_policy(object));
    let Some(first) = policies.next() else {
        let kinds = "a CiliumClusterwideNetworkPolicy with a nodeSelector, a Calico GlobalNetworkPolicy or \
                     HostEndpoint, or a Talos NetworkRuleConfig or NetworkDefaultActionConfig";
        let start = Place::start_of(sources.first().map_or("", |source| &source.name));
        return Err(start.error(format!("there is no host policy to import; pass {kinds}")));
    };
    let product = first.product;
    if let Some(Object { product: other, tree, .. }) = policies.find(|object| object.product != product) {
        return Err(tree.error(format!(
            "a packet must pass both {product:?} and {other:?}, but one policy would open what either does; import \
             one of them"
        )));
    }
    let (own, others): (Vec<_>, Vec<_>) = objects.iter().partition(|object| object.product == product);
    for Object { kind, tree, .. } in others {
        findings.warn(tree, format!("skipped {kind}, which is no part of {product:?}'s policy"));
    }
    let draft = match product {
        Product::Cilium => cilium::draft(&own, &first.tree, findings),
        Product::Calico => calico::draft(&own, &first.tree, findings),
        Product::Talos => talos::draft(&own, &first.tree, findings),
    }?;
    check_count(draft.rules.len(), &first.tree)?;
    let rules = [Ingress, Egress].map(|direction| tidy::needed(&draft.rules, direction));
    if rules[1].iter().any(|rule| rule.action == Action::Deny) {
        let effect = "what a node sends to its own pods or into a tunnel passes";
        findings.warn(&first.tree, format!("rolewall filters egress only on uplinks, so {effect}"));
    }
    let mut groups = rules.iter().flatten().flat_map(|rule| rule.peer.groups().chain(rule.own.groups()));
    if draft.pods.is_none() && groups.any(|group| matches!(group, Group::Pods { .. })) {
        let fix = "if they have others, as is usual with Calico and Cilium, define the network pods";
        findings.warn(&first.tree, format!("the pods' addresses are taken to be the Nodes' podCIDRs; {fix}"));
    }
    document::write(&draft, &rules, name)
        .map_err(|why| first.tree.error(format!("the import is no valid policy: {why}")))
}

/// Whether an object filters anything by itself.
fn is_policy(Object { product, kind, .. }: &Object) -> bool {
    *product == Product::Cilium
        || ["GlobalNetworkPolicy", "HostEndpoint", "NetworkRuleConfig", "NetworkDefaultActionConfig"]
            .contains(&&**kind)
}
