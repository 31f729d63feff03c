//! Rows for the rules that follow objects, where the ports that those publish are not known.

use jiff::Timestamp;
use rolewall_policy::cluster::{Objects, Snapshot};
use rolewall_policy::resolve::{Peer, PolicySet, Published, Rule, View};

use super::addresses::cidrs;
use super::row::{EVERY_NODE, Reach, Way};
use super::vocabulary::Description;
use crate::synthetic_pods::synthetic_pods;

pub const PORTS: &str = "those published";

/// A row for each such rule of `view`, as it is written. hostPorts always get one, as they differ from node to node.
/// `word` says how to show a name.
pub fn rows<'a>(
    view: &'a View,
    objects: &Objects,
    now: Timestamp,
    word: impl Fn(&str) -> String,
) -> Vec<(&'a Rule, Reach)> {
    let definitions = &view.definitions;
    let listing = |include| Description { include, except: Vec::new() };
    let words = |&peer: &Peer| match (definitions.name_of(peer), peer) {
        (None, Peer::Network(network)) => {
            definitions.networks[network].addresses.iter().flat_map(cidrs).collect()
        }
        (name, _) => vec![word(name.unwrap_or_default())],
    };
    let row = |rule: &'a Rule| {
        let to = match rule.published.as_ref()? {
            Published::Services { .. } if !objects.services.is_empty() => return None,
            Published::Services { filter, types: None } => vec![format!("Services{filter}")],
            Published::Services { filter, types: Some(types) } => {
                types.iter().map(|kind| format!("{kind:?} Services{filter}")).collect()
            }
            Published::HostPorts(workloads) => workloads
                .iter()
                .map(|&workload| format!("hostPorts of pods{}", definitions.workloads[workload].pods))
                .collect(),
        };
        let roles = rule
            .roles
            .as_ref()
            .map(|roles| roles.iter().flat_map(|&role| words(&Peer::Role(role))).collect());
        let row = Reach {
            change: None,
            on: listing(roles.unwrap_or(vec![EVERY_NODE.into()])),
            way: Way::INGRESS,
            from: Description {
                include: rule.from.iter().flat_map(words).collect(),
                except: rule.except.iter().flat_map(words).collect(),
            },
            to: listing(to),
            ports: listing(vec![PORTS.into()]),
            interfaces: rule.interfaces.as_ref().map(|links| listing(links.globs.clone())),
            limit: rule.limit.map(|rate| rate.to_string()),
            old_limit: None,
        };
        Some((rule, row))
    };
    view.rules.iter().filter(|rule| !rule.has_expired(now)).filter_map(row).collect()
}

/// The snapshot with these Services. Its pods are made up, so that each workload has members whatever runs today.
pub fn with_objects(cluster: &Snapshot, objects: &Objects, sides: &[&PolicySet]) -> Snapshot {
    let (pods, namespaces) = synthetic_pods(cluster, sides);
    let namespaces =
        objects.namespaces.iter().map(|(name, labels)| (name.clone(), labels.clone())).chain(namespaces);
    let namespaces = std::sync::Arc::new(namespaces.collect());
    cluster.clone().with_objects(Objects {
        pods: pods.into(),
        services: objects.services.clone(),
        namespaces,
    })
}
