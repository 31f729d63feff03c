//! The profiles of host endpoints, which decide what no tier does.

use std::collections::BTreeMap;

use rolewall_policy::api::Action;
use rolewall_policy::net::Direction;

use super::inventory::{Link, by_link};
use super::rule::{RuleReader, Step};
use super::settings::Settings;
use crate::import::draft::{Origin, Rule, check_count};
use crate::import::tree::{Result, Tree};

const DEFAULT_ALLOW: &str = "projectcalico-default-allow";

/// The rules of each profile on one link. With no endpoints, each Node has the one that Calico would make for it.
pub fn steps<'a>(
    reader: &mut RuleReader<'a, '_>,
    settings: &Settings,
    link: Link<'a>,
    direction: Direction,
    first: &'a Tree,
) -> Result<Vec<Vec<Step<'a>>>> {
    let inventory = reader.inventory;
    let why = "Calico's default profile allows what no policy decides";
    let rule = Rule::unwritten(Origin::Default, "default-allow", direction, Action::Allow, why);
    let allow_all = Step { at: first, rule, passes: false };
    if inventory.endpoints.is_empty() {
        return Ok(vec![vec![allow_all]]);
    }
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for endpoint in inventory.endpoints.iter().filter(|endpoint| endpoint.link == link) {
        alike
            .entry(endpoint.profiles.iter().map(Tree::text).collect::<Result<Vec<_>>>()?)
            .or_default()
            .push(endpoint);
    }
    let (mut profiles, mut count) = (Vec::new(), 0);
    for (names, endpoints) in alike {
        let nodes = by_link(endpoints.iter().copied()).remove(&link).unwrap_or_default();
        for (name, at) in names.into_iter().zip(endpoints[0].profiles) {
            let own = match inventory.profiles.get(name) {
                _ if name == DEFAULT_ALLOW => vec![allow_all.clone()],
                Some(profile) => match profile.tree.get("spec") {
                    Some(spec) => {
                        reader.steps(name, spec.only("ingress egress labelsToApply")?, direction, false)?
                    }
                    None => Vec::new(),
                },
                None => {
                    reader
                        .findings
                        .warn(at, format!("the Profile {name:?} is taken to drop everything; pass it too"));
                    break;
                }
            };
            for Step { at, .. } in own.iter().filter(|step| step.passes && settings.uses_ebpf.is_none()) {
                let guess = "this Pass is taken to go on to the next profile, but Calico's eBPF mode drops the packet";
                reader
                    .findings
                    .warn(at, format!("{guess}; set bpfEnabled in the FelixConfiguration that you pass"));
            }
            count += own.len();
            check_count(count, at)?;
            let for_nodes = |step: Step<'a>| Step {
                rule: Rule { nodes: nodes.clone(), ..step.rule },
                passes: step.passes && settings.uses_ebpf != Some(true),
                ..step
            };
            profiles.extend((!own.is_empty()).then(|| own.into_iter().map(for_nodes).collect()));
        }
    }
    Ok(profiles)
}
