//! Made-up pods, so that each workload has members, and two workloads that differ have different ones.

use std::collections::BTreeMap;
use std::iter;
use std::sync::Arc;

use rolewall_policy::api::{NodeLabels, Selector};
use rolewall_policy::cluster::{Membership, ObjectMeta, Objects, PeerGroup, Pod, Snapshot};
use rolewall_policy::net::{ALL_IPV4, ALL_IPV6, IndexSet, Key, RangeSet};
use rolewall_policy::resolve::{ObjectFilter, Peer, PolicySet, View};

use crate::synthetic_nodes::NODES_LIKE;

/// Returns one pod for each set of workloads that a pod can be in, and the Namespaces that they need.
pub fn synthetic_pods(
    cluster: &Snapshot,
    sides: &[&PolicySet],
) -> (Vec<Arc<Pod>>, BTreeMap<String, NodeLabels>) {
    let views = || sides.iter().flat_map(|side| &side.views);
    let (mut candidates, mut namespaces) = (Vec::new(), BTreeMap::new());
    for view in views().filter(|view| !view.definitions.workloads.is_empty()) {
        let membership = Membership::new(view, cluster);
        for workload in &view.definitions.workloads {
            let on_role = |&role: &usize| membership.roles[role].members().minimum();
            let nodes: Vec<_> = workload.roles.iter().flatten().filter_map(on_role).collect();
            let names = nodes.iter().map(|&node| cluster.nodes()[node].name.clone()).chain([String::new()]);
            let metas = examples(&workload.pods, &mut namespaces);
            candidates
                .extend(names.flat_map(|node| metas.iter().map(move |meta| pod(meta.clone(), node.clone()))));
        }
    }
    if candidates.is_empty() {
        return Default::default();
    }
    let cluster =
        cluster.clone().with_objects(Objects { namespaces: namespaces.clone().into(), ..Objects::default() });
    let memberships: Vec<_> = views().map(|view| Membership::new(view, &cluster)).collect();
    let mut kinds = IndexSet::<Vec<_>>::default();
    candidates.retain(|pod| {
        let in_view = |membership: &Membership<'_>| {
            Vec::from_iter(
                (0..membership.view.definitions.workloads.len())
                    .map(|workload| membership.includes(workload, pod)),
            )
        };
        let kind: Vec<_> = memberships.iter().flat_map(in_view).collect();
        kind.contains(&true) && kinds.insert(kind)
    });
    let free = free_addresses(&memberships, views());
    for family in [ALL_IPV4, ALL_IPV6] {
        let addresses = free.within(family).flat_map(|range| {
            iter::successors(range.first.next(), |address| address.next())
                .take_while(move |&address| address <= range.last)
        });
        candidates.iter_mut().zip(addresses).for_each(|(pod, address)| pod.addresses.push(address));
    }
    (candidates.into_iter().map(Arc::new).collect(), namespaces)
}

/// Pods at the edge of `filter`. Adds the Namespaces that they are in.
fn examples(filter: &ObjectFilter, namespaces: &mut BTreeMap<String, NodeLabels>) -> Vec<ObjectMeta> {
    let edges = |selector: &Option<Selector>| {
        selector
            .iter()
            .flat_map(Selector::borderline_labels)
            .chain([NodeLabels::default()])
            .collect::<Vec<_>>()
    };
    let mut names = Vec::new();
    for labels in edges(&filter.namespace_selector) {
        // No real Namespace has a name with a space.
        let made_up = [format!("namespace {}", namespaces.len())].into();
        for name in filter.namespaces.as_ref().unwrap_or(&made_up) {
            let has = namespaces.entry(name.clone()).or_default();
            if filter.namespace_selector.as_ref().is_some_and(|selector| !selector.matches(has)) {
                has.clone_from(&labels);
            }
            names.push(name.clone());
        }
    }
    let in_each = |labels: NodeLabels| {
        names.iter().map(move |name| ObjectMeta {
            namespace: name.as_str().into(),
            name: "".into(),
            labels: labels.clone(),
        })
    };
    edges(&filter.selector).into_iter().flat_map(in_each).collect()
}

/// The pod's name is what a row calls it.
fn pod(mut meta: ObjectMeta, node: String) -> Pod {
    let labels: Vec<_> = meta.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let on_node = match node.as_str() {
        "" => String::new(),
        _ if node.starts_with(NODES_LIKE) => format!(" on {node}"),
        _ => format!(" on nodes like {node}"),
    };
    meta.name = format!("pods like {{{}}} in {}{on_node}", labels.join(" "), meta.namespace).into();
    Pod { meta, node, addresses: Vec::new(), is_terminating: false, host_ports: Vec::new() }
}

/// The addresses of `pods`, or if it has none, some that are set aside for documentation.
fn free_addresses<'v>(
    memberships: &[Membership<'_>],
    views: impl Iterator<Item = &'v View>,
) -> RangeSet<std::net::IpAddr> {
    let pods = memberships[0].addresses(PeerGroup::Peer(Peer::Pods));
    let others =
        views.flat_map(|view| &view.definitions.networks).flat_map(|network| network.addresses.iter());
    let quiet = pods.without(&others.collect());
    let documentation =
        ["192.0.2.0/24", "2001:db8::/112"].into_iter().filter_map(rolewall_policy::net::parse_prefix);
    [quiet, RangeSet::clone(&pods)]
        .into_iter()
        .find(|set| !set.is_empty())
        .unwrap_or_else(|| documentation.map(Into::into).collect())
}
