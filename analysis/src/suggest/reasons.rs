//! Why each rule is proposed: how many packets asked for it, and which add-ons open its ports.

use std::collections::BTreeMap;

use rolewall_policy::net::{Direction, ProtoPort, usual_listener};
use serde::Serialize;

use super::grouping::Grant;
use crate::profiles::ports_of_addons;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RuleReason {
    rule: String,
    packets: u64,
    /// What usually listens on the rule's first port.
    #[serde(skip_serializing_if = "Option::is_none")]
    usual_listener: Option<&'static str>,
    addons: Vec<&'static str>,
}

/// `needs` holds the packets of each need, which is one peer on one port.
pub(super) fn list<'a>(
    rules: impl Iterator<Item = (String, &'a Grant<'a>)>,
    needs: &BTreeMap<Grant<'_>, u64>,
) -> Vec<RuleReason> {
    let mut by_port = BTreeMap::<ProtoPort, Vec<_>>::new();
    for (need, &packets) in needs {
        need.ports.iter().for_each(|&port| by_port.entry(port).or_default().push((need, packets)));
    }
    let addons = ports_of_addons();
    let reason = |(rule, grant): (String, &Grant<'_>)| {
        let is_met = |need: &Grant<'_>| {
            (need.direction, &need.to) == (grant.direction, &grant.to)
                && need.peers.is_subset(&grant.peers)
                && (grant.roles.contains(&None) || need.roles.is_subset(&grant.roles))
        };
        let met = grant.ports.iter().flat_map(|port| &by_port[port]).filter(|(need, _)| is_met(need));
        let opening = addons.iter().filter(|(_, ports)| {
            grant.direction == Direction::Ingress && grant.ports.iter().all(|&port| ports.contains(port))
        });
        RuleReason {
            rule,
            packets: met.fold(0, |sum: u64, (_, packets)| sum.saturating_add(*packets)),
            usual_listener: grant.ports.first().copied().and_then(usual_listener),
            addons: opening.map(|&(name, _)| name).collect(),
        }
    };
    rules.map(reason).collect()
}

/// Writes `list` as YAML comments. A proposed rule's name has only letters, digits and dashes.
pub(super) fn comments(list: &[RuleReason]) -> String {
    let line = |RuleReason { rule, packets, usual_listener, addons }: &RuleReason| {
        let noun = if *packets == 1 { "packet" } else { "packets" };
        let listener = usual_listener.map(|name| format!(", for {name}")).unwrap_or_default();
        let addons = if addons.is_empty() {
            String::new()
        } else {
            format!("; see the add-on {}", addons.join(" or "))
        };
        format!("#   {rule}: {packets} {noun}{listener}{addons}\n")
    };
    let heading = if list.is_empty() { "" } else { "# Added, each for this many sampled packets:\n" };
    list.iter().map(line).fold(heading.into(), |text: String, line| text + &line)
}
