//! Defining the roles, networks and workloads that the rules need, each once and under a name of its own.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::rc::Rc;

use indexmap::IndexSet;
use rolewall_policy::diagnostic::printable;
use rolewall_policy::net::{ALL_IPV4, ALL_IPV6, Range, RangeSet, looks_like_address};
use serde_json::{Map, Value, json};

use super::draft::{Draft, HOSTNAME};
use super::labels::Term;
use super::peers::{Group, NAMESPACE_NAME};
use crate::reach;

/// A longer list of addresses becomes a network, so that its rule stays short.
const MAX_INLINE_RANGES: usize = 4;
/// This leaves a name room for a number at its end.
const MAX_STEM_BYTES: usize = 240;

/// The names that are taken, each with the last number that was put after it.
#[derive(Default)]
pub struct Taken(HashMap<String, usize>);

impl Taken {
    /// `wanted`, with a number after it if it is taken.
    pub fn claim(&mut self, wanted: &str) -> String {
        let mut stem = printable(if wanted.is_empty() { "unnamed" } else { wanted });
        stem.truncate(stem.floor_char_boundary(MAX_STEM_BYTES));
        let mut name = stem.clone();
        while self.0.contains_key(&name) {
            let number = self.0.entry(stem.clone()).or_default();
            *number += 1;
            name = format!("{stem}-{number}");
        }
        self.0.insert(name.clone(), 1);
        name
    }
}

pub struct Names<'a> {
    draft: &'a Draft,
    taken: Taken,
    of_roles: BTreeMap<&'a Term, String>,
    of_workloads: BTreeMap<(&'a Term, &'a Term), String>,
    /// A list can be long and in many rules, so it is found by its length and its start.
    of_networks: HashMap<(usize, Option<Range<IpAddr>>), Vec<Network<'a>>>,
    pub roles: Map<String, Value>,
    pub networks: Map<String, Value>,
    pub workloads: Map<String, Value>,
}

type Network<'a> = (&'a Rc<RangeSet<IpAddr>>, String);

impl<'a> Names<'a> {
    pub fn new(draft: &'a Draft) -> Self {
        Self {
            draft,
            taken: Taken(["any", "nodes", "pods", "self"].map(|name| (name.into(), 1)).into()),
            of_roles: BTreeMap::new(),
            of_workloads: BTreeMap::new(),
            of_networks: HashMap::new(),
            roles: Map::new(),
            networks: draft.pods.iter().map(|pods| ("pods".into(), json!(cidrs(pods)))).collect(),
            workloads: Map::new(),
        }
    }

    /// The entries of `from`, `to` or `except` in the rule named `rule`.
    pub fn entries(&mut self, groups: &'a [Group], rule: &str) -> Vec<String> {
        if groups.iter().any(Group::is_any) {
            return vec!["any".into()];
        }
        let entries = |group: &'a Group| match group {
            Group::Local => vec!["self".into()],
            Group::Nodes(term) if term.is_everything() => vec!["nodes".into()],
            Group::Nodes(term) => vec![self.role(term)],
            Group::Pods { .. } if *group == Group::pods() => vec!["pods".into()],
            Group::Pods { namespace, pod } => vec![self.workload(namespace, pod)],
            Group::Addresses(list, None) if list.len() <= MAX_INLINE_RANGES => cidrs(list),
            Group::Addresses(list, name) => vec![self.network(list, name.as_deref().unwrap_or(rule))],
        };
        Vec::from_iter(groups.iter().flat_map(entries).collect::<IndexSet<_>>())
    }

    pub fn role(&mut self, term: &'a Term) -> String {
        let define = || {
            let wanted = self.draft.role_names.get(term).cloned().unwrap_or_else(|| term.words().join("-"));
            let (name, mut role) =
                (claim(&mut self.taken, &wanted), json!({"nodeSelector": term.to_selector()}));
            // A Node's hostname label may differ from its name, and a node that missed its role would be open.
            let machines =
                term.as_list().filter(|(key, _)| *key == HOSTNAME).into_iter().flat_map(|(_, names)| names);
            let addresses: RangeSet<_> =
                machines.filter_map(|name| self.draft.machines.get(name)).flat_map(RangeSet::iter).collect();
            if !addresses.is_empty() {
                role["cidrs"] = json!(cidrs(&addresses));
            }
            self.roles.insert(name.clone(), role);
            name
        };
        self.of_roles.entry(term).or_insert_with(define).clone()
    }

    fn workload(&mut self, namespace: &'a Term, pod: &'a Term) -> String {
        let define = || {
            let listed = namespace.as_list().filter(|(key, _)| *key == NAMESPACE_NAME);
            let (mut words, mut workload) = match listed {
                Some((_, names)) => (names.clone(), json!({"namespaces": names})),
                None => (namespace.words(), json!({"namespaceSelector": namespace.to_selector()})),
            };
            if !pod.is_everything() {
                workload["podSelector"] = pod.to_selector();
            }
            words.extend(pod.words().into_iter().chain(["pods"]));
            let name = claim(&mut self.taken, &words.join("-"));
            self.workloads.insert(name.clone(), workload);
            name
        };
        self.of_workloads.entry((namespace, pod)).or_insert_with(define).clone()
    }

    fn network(&mut self, list: &'a Rc<RangeSet<IpAddr>>, wanted: &str) -> String {
        let alike = self.of_networks.entry((list.len(), list.iter().next())).or_default();
        if let Some((_, name)) = alike.iter().find(|(known, _)| *known == list) {
            return name.clone();
        }
        let name = claim(&mut self.taken, wanted);
        self.networks.insert(name.clone(), json!(cidrs(list)));
        alike.push((list, name.clone()));
        name
    }
}

/// Claims a name that no rule can take for an address.
fn claim(taken: &mut Taken, wanted: &str) -> String {
    let plain = wanted.replace([':', '/'], "-");
    taken.claim(&if looks_like_address(&plain) { format!("net-{plain}") } else { plain })
}

/// CIDRs, or a range where that would take many.
fn cidrs(addresses: &RangeSet<IpAddr>) -> Vec<String> {
    const MAX_CIDRS_OF_A_RANGE: usize = 3;
    let spell =
        |range: Range<IpAddr>| match Vec::from_iter(reach::cidrs(range).take(MAX_CIDRS_OF_A_RANGE + 1)) {
            cidrs if cidrs.len() > MAX_CIDRS_OF_A_RANGE => vec![format!("{}-{}", range.first, range.last)],
            cidrs => cidrs,
        };
    [ALL_IPV4, ALL_IPV6].into_iter().flat_map(|family| addresses.within(family)).flat_map(spell).collect()
}
