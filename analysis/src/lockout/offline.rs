//! The guard's test with no machine to look at: it assumes the usual listeners.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use jiff::Timestamp;
use rolewall_policy::api::{Lifeline, Mode};
use rolewall_policy::cluster::{CONTROL_PLANE, Identity, Node, NodeIndex};
use rolewall_policy::diagnostic::Diagnostic;
use rolewall_policy::net::{
    ALL_IPV4, ALL_IPV6, API_PORT, Direction, ETCD_CLIENT_PORT, ETCD_PEER_PORT, HTTP_PORT, HTTPS_PORT,
    KUBELET_PORT, ProtoPort, Range, SSH_PORT,
};
use rolewall_policy::plan::Plan;
use rolewall_policy::resolve::PolicySet;

use super::check::PortCheck;
use super::facts::Facts;
use super::kinds::{self, Duties};
use super::machines::{Cluster, ETCD, labelled};
use super::requirements::{self, Peers, Requirement, tcp};
use super::rules_by_role::{self, RulesByRole};
use super::violation::Violation;
use crate::synthetic_nodes::SyntheticNodes;

/// Addresses for a machine whose own are unknown. They are from the ranges for documentation.
const SOMEWHERE: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1)), IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 1))];

/// What agents are likely to refuse: for each port and direction, the first machine that loses it.
/// `api_servers` are the endpoints of the `kubernetes` Service, if they are known.
pub fn lifeline_warnings(
    policies: &PolicySet,
    nodes: Option<&[Node]>,
    api_servers: &[SocketAddr],
    now: Timestamp,
) -> Vec<Diagnostic> {
    let usual = [SSH_PORT, HTTPS_PORT, ETCD_CLIENT_PORT, ETCD_PEER_PORT, API_PORT, KUBELET_PORT];
    let ports: Vec<_> = api_servers.iter().map(SocketAddr::port).chain(usual).map(tcp).collect();
    let mut check = OfflineCheck { policies, ports, now, reported: HashSet::new(), found: Vec::new() };
    match nodes.filter(|nodes| !nodes.is_empty()) {
        Some(nodes) => check.try_nodes(nodes, api_servers),
        None => check.try_roles(),
    }
    check.found
}

/// The API server's port is the usual one, unless a control-plane node has no rule for that port, and has one
/// for HTTPS without HTTP.
fn likely_api_port(policies: &PolicySet, node: &Identity) -> u16 {
    let rules = policies.views.iter().flat_map(|view| view.rules_for(node));
    let rules: Vec<_> = rules
        .filter(|rule| rule.direction == Direction::Ingress && !rule.ports.contains(tcp(HTTP_PORT)))
        .collect();
    let has_rule = |port| rules.iter().any(|rule| rule.ports.contains(tcp(port)));
    if !has_rule(API_PORT) && has_rule(HTTPS_PORT) { HTTPS_PORT } else { API_PORT }
}

struct OfflineCheck<'a> {
    policies: &'a PolicySet,
    /// The ports that a lifeline may be on.
    ports: Vec<ProtoPort>,
    now: Timestamp,
    reported: HashSet<(Mode, Direction, u16)>,
    found: Vec<Diagnostic>,
}

impl<'a> OfflineCheck<'a> {
    /// Checks one Node of each kind.
    fn try_nodes(&mut self, nodes: &[Node], endpoints: &[SocketAddr]) {
        let first = labelled(nodes, CONTROL_PLANE).next();
        let api_port = first.map_or(API_PORT, |node| likely_api_port(self.policies, &node.into()));
        let cluster = Cluster::new(nodes, endpoints, api_port);
        let etcd_label = if labelled(nodes, ETCD).next().is_some() { ETCD } else { CONTROL_PLANE };
        let duties = |node: &Node| Duties {
            has_api: node.labels.contains_key(CONTROL_PLANE),
            has_etcd: node.labels.contains_key(etcd_label),
        };

        let mut indexes = self.indexes(nodes, &nodes.iter().map(Identity::from).collect::<Vec<_>>());
        for position in kinds::one_of_each(&mut indexes, nodes, &self.ports, duties) {
            let node = &nodes[position];
            let Duties { has_api, has_etcd } = duties(node);
            let Some(plan) = rules_by_role::plan(&mut indexes, position, &node.addresses, self.now) else {
                continue;
            };
            let own = endpoints.iter().find(|endpoint| node.addresses.contains(&endpoint.ip()));
            let api_port = has_api.then(|| own.map_or(api_port, SocketAddr::port));
            let facts = usual_facts(node, api_port, has_etcd);
            self.find_violations(
                &format!("on Node {:?}", node.name),
                &requirements::of(&facts, &cluster),
                &plan,
            );
        }
    }

    /// Checks a machine of each role. With no Nodes, nobody is known to need a port, so this finds only a
    /// port that is closed to all.
    fn try_roles(&mut self) {
        let synthetic = SyntheticNodes::new(&[self.policies]);
        let (names, machines): (Vec<_>, Vec<_>) = one_per_role(self.policies, &synthetic).into_iter().unzip();
        let mut indexes = self.indexes(&synthetic.nodes, &machines);
        let except = requirements::no_sources().without(&synthetic.addresses().map(Range::one).collect());
        for (position, (whom, identity)) in names.iter().zip(&machines).enumerate() {
            let Some(plan) = rules_by_role::plan(&mut indexes, position, &identity.addresses, self.now)
            else {
                continue;
            };
            let mut ports = vec![(Lifeline::Ssh, SSH_PORT)];
            ports.extend(identity.labels.is_some().then_some((Lifeline::Kubelet, KUBELET_PORT)));
            if identity.labels.as_ref().is_some_and(|labels| labels.contains_key(CONTROL_PLANE)) {
                ports.push((Lifeline::Api, likely_api_port(self.policies, identity)));
            }
            let local: Vec<_> = identity.addresses.iter().copied().chain(destinations(&plan)).collect();
            let requirement = |(lifeline, port)| {
                let peers = Peers::Anyone { except: except.clone() };
                Requirement { lifeline, direction: Direction::Ingress, port, local: local.clone(), peers }
            };
            self.find_violations(whom, &ports.into_iter().map(requirement).collect::<Vec<_>>(), &plan);
        }
    }

    fn indexes<'n>(&self, nodes: &'n [Node], machines: &[Identity]) -> Vec<RulesByRole<'n>>
    where
        'a: 'n,
    {
        let by_role = |view| RulesByRole::new(view, nodes, machines, &self.ports, self.now);
        self.policies.views.iter().map(by_role).collect()
    }

    fn find_violations(&mut self, whom: &str, requirements: &[Requirement<'_>], plan: &Plan) {
        for view in &self.policies.views {
            for requirement in
                requirements.iter().filter(|requirement| !view.may_cut.contains(&requirement.lifeline))
            {
                let key = (view.mode, requirement.direction, requirement.port);
                if !self.reported.contains(&key)
                    && let Some(violation) = Violation::new(
                        requirement,
                        PortCheck::new(requirement, plan).blocked_peers(view.mode),
                    )
                {
                    let outcome = violation.outcome();
                    let rule =
                        view.rules.iter().find(|r| (&r.policy, &r.name) == (&outcome.policy, &outcome.rule));
                    let place = rule.map_or(&view.place, |rule| &rule.place);
                    self.found.push(place.warning(format!("{whom}, {violation}")));
                    self.reported.insert(key);
                }
            }
        }
    }
}

fn usual_facts(node: &Node, api_port: Option<u16>, has_etcd: bool) -> Facts {
    let etcd = [ETCD_CLIENT_PORT, ETCD_PEER_PORT].into_iter().filter(|_| has_etcd);
    let ports = [SSH_PORT, KUBELET_PORT].into_iter().chain(etcd).chain(api_port);
    Facts {
        node: Some(node.clone()),
        addresses: node.addresses.clone(),
        listeners: ports.map(|port| (Ipv6Addr::UNSPECIFIED, port).into()).collect(),
        api_servers: node.addresses.iter().filter_map(|&own| Some((own, api_port?).into())).collect(),
        ..Facts::default()
    }
}

/// A made-up machine for each role. A role with no selector and no rules is left out, as it may well be
/// outside the cluster.
fn one_per_role(policies: &PolicySet, synthetic: &SyntheticNodes) -> BTreeMap<String, Identity> {
    let (mut one_per_role, mut first_cidrs) = (BTreeMap::new(), HashMap::new());
    for view in &policies.views {
        let (enforcing, node_index) =
            (view.roles_with_rules(), NodeIndex::new(&view.definitions.roles, &synthetic.nodes));
        for (index, role) in view.definitions.roles.iter().enumerate() {
            let cidrs = *first_cidrs.entry(&role.name).or_insert(&role.cidrs);
            let node = node_index.selected_by(role).minimum().map(|first| &synthetic.nodes[first]);
            if node.is_some() || enforcing.contains(&index) {
                let first_in = |family| Some(cidrs.within(family).next()?.first);
                let in_cidrs: Vec<_> = [ALL_IPV4, ALL_IPV6].into_iter().filter_map(first_in).collect();
                let identity = Identity {
                    labels: node.map(|node| node.labels.clone()),
                    addresses: if in_cidrs.is_empty() { SOMEWHERE.into() } else { in_cidrs },
                    roles: vec![role.name.clone()],
                    ..Identity::default()
                };
                one_per_role.insert(format!("on role {:?}", role.name), identity);
            }
        }
    }
    if one_per_role.is_empty() {
        let identity = Identity { addresses: SOMEWHERE.into(), ..Identity::default() };
        one_per_role.insert("on every node".into(), identity);
    }
    one_per_role
}

/// An address of each group that a rule is for. A machine whose address is unknown may have any of them.
fn destinations(plan: &Plan) -> BTreeSet<IpAddr> {
    let stages = plan.stages.iter().filter(|stage| stage.hook.direction() == Direction::Ingress);
    let groups = stages.flat_map(|stage| stage.rules.groups_of(|clause| Some(&clause.to)));
    groups.filter_map(|group| Some(group.iter().next()?.first)).collect()
}
