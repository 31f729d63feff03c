//! The guard's test with no machine to look at: it assumes the usual listeners, and whichever links suit the policy.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use rolewall_policy::api::{Lifeline, Mode};
use rolewall_policy::cluster::{CONTROL_PLANE, Identity, Membership, Node, PeerGroup, group_by_roles};
use rolewall_policy::diagnostic::Diagnostic;
use rolewall_policy::net::{
    ALL_IPV4, ALL_IPV6, API_PORT, Direction, ETCD_CLIENT_PORT, ETCD_PEER_PORT, HTTP_PORT, HTTPS_PORT,
    IndexSet, KUBELET_PORT, Partition, ProtoPort, Range, SSH_PORT,
};
use rolewall_policy::plan::{Compiler, Plan};
use rolewall_policy::resolve::{PolicySet, Rule};

use super::check::PortCheck;
use super::facts::Facts;
use super::links::Links;
use super::machines::{ETCD, Machines, labelled};
use super::requirements::{self, RemoteEnd, Requirement};
use super::violation::Violation;
use crate::synthetic_nodes::SyntheticNodes;

/// Addresses for a machine whose own are unknown. They are from the ranges for documentation.
const SOMEWHERE: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1)), IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 1))];

/// What agents are likely to refuse: for each port and direction, the first machine that loses it.
pub fn lifeline_warnings(compiler: &Compiler<'_>) -> Vec<Diagnostic> {
    let usual = [SSH_PORT, HTTPS_PORT, ETCD_CLIENT_PORT, ETCD_PEER_PORT, API_PORT, KUBELET_PORT];
    let ports =
        compiler.cluster.api_servers.iter().map(SocketAddr::port).chain(usual).map(ProtoPort::tcp).collect();
    let mut check = OfflineCheck { compiler, ports, reported: HashSet::new(), found: Vec::new() };
    if compiler.cluster.nodes().is_empty() {
        check.try_roles()
    } else {
        check.try_nodes()
    }
    check.found
}

/// The API server's port is the usual one, unless a control-plane node has no rule for that port, and has one
/// for HTTPS without HTTP.
fn likely_api_port(policies: &PolicySet, node: &Identity) -> u16 {
    let rules = policies.views.iter().flat_map(|view| view.rules_for(node));
    let rules: Vec<_> = rules
        .filter(|rule| {
            rule.direction == Direction::Ingress && !rule.ports.contains(ProtoPort::tcp(HTTP_PORT))
        })
        .collect();
    let has_rule = |port| rules.iter().any(|rule| rule.ports.contains(ProtoPort::tcp(port)));
    if !has_rule(API_PORT) && has_rule(HTTPS_PORT) { HTTPS_PORT } else { API_PORT }
}

struct OfflineCheck<'c, 'a> {
    compiler: &'c Compiler<'a>,
    /// The ports that a lifeline may be on.
    ports: Vec<ProtoPort>,
    reported: HashSet<(Mode, Direction, u16)>,
    found: Vec<Diagnostic>,
}

impl OfflineCheck<'_, '_> {
    /// Checks one Node of each kind: with the same roles and duties, and addresses that the same rules name.
    fn try_nodes(&mut self) {
        let Compiler { policies, cluster, .. } = *self.compiler;
        let nodes = cluster.nodes();
        let first = labelled(nodes, CONTROL_PLANE).next();
        let api_port = first.map_or(API_PORT, |node| likely_api_port(policies, &node.into()));
        let machines = Machines::new(cluster, api_port);
        let etcd_label = if labelled(nodes, ETCD).next().is_some() { ETCD } else { CONTROL_PLANE };
        let named = self.named_own_addresses();
        let pods = self.compiler.memberships.first().map(requirements::example_pods).unwrap_or_default();

        let identities: Vec<_> = nodes.iter().map(Identity::from).collect();
        for group in group_by_roles(&policies.roles().collect::<Vec<_>>(), &identities).into_values() {
            let mut kinds = HashSet::new();
            for position in group {
                let node = &nodes[position];
                let [has_api, has_etcd] =
                    [CONTROL_PLANE, etcd_label].map(|label| node.labels.contains_key(label));
                let class = |&address: &IpAddr| (address.is_ipv4(), named.class_of(address));
                if kinds.insert((has_api, has_etcd, node.addresses.iter().map(class).collect::<Vec<_>>()))
                    && let Some(plan) = self.plan(self.compiler, &identities[position])
                {
                    let own =
                        cluster.api_servers.iter().find(|endpoint| node.addresses.contains(&endpoint.ip()));
                    let facts =
                        usual_facts(node, has_api.then(|| own.map_or(api_port, SocketAddr::port)), has_etcd);
                    let facts = Facts { pods: pods.clone(), ..facts };
                    let whom = format!("on Node {:?}", node.name);
                    self.find_violations(&whom, &requirements::of(&facts, &machines), &plan);
                }
            }
        }
    }

    /// Classes addresses by which of the rules for a lifeline's port name them as the node's own end.
    fn named_own_addresses(&self) -> Partition<IpAddr, FixedBitSet> {
        let mut groups = IndexSet::default();
        for membership in &self.compiler.memberships {
            let rules = membership.view.rules.iter().filter(|rule| self.has_lifeline_port(rule));
            let peers: IndexSet<_> =
                rules.flat_map(|rule| rule.direction.peer_and_own(&rule.from, &rule.to).1).collect();
            groups.extend(peers.into_iter().map(|&peer| membership.addresses(PeerGroup::Peer(peer))));
        }
        Partition::of_layers(groups.iter().map(Arc::as_ref))
    }

    /// Checks a machine of each role. With no Nodes, nobody is known to need a port, so this finds only a
    /// port that is closed to all.
    fn try_roles(&mut self) {
        let Compiler { policies, now, .. } = *self.compiler;
        let synthetic = SyntheticNodes::new(&[policies]);
        let compiler = Compiler::new(policies, &synthetic.cluster, now);
        let except = requirements::no_sources().without(&synthetic.addresses().map(Range::one).collect());
        for (whom, identity) in one_per_role(&compiler) {
            let Some(plan) = self.plan(&compiler, &identity) else { continue };
            let mut ports = vec![(Lifeline::Ssh, SSH_PORT)];
            ports.extend(identity.labels.is_some().then_some((Lifeline::Kubelet, KUBELET_PORT)));
            if identity.labels.as_ref().is_some_and(|labels| labels.contains_key(CONTROL_PLANE)) {
                ports.push((Lifeline::Api, likely_api_port(policies, &identity)));
            }
            let local: Vec<_> = identity.addresses.iter().copied().chain(destinations(&plan)).collect();
            let requirement = |(lifeline, port)| {
                let peers = RemoteEnd::Anyone { except: except.clone() };
                Requirement { lifeline, direction: Direction::Ingress, port, local: local.clone(), peers }
            };
            self.find_violations(&whom, &ports.into_iter().map(requirement).collect::<Vec<_>>(), &plan);
        }
    }

    /// The plan is `None` past the limit of rules, where the policies are refused in any case.
    fn plan(&self, compiler: &Compiler<'_>, machine: &Identity) -> Option<Plan> {
        let local = machine.addresses.iter().copied().map(Range::one).collect();
        compiler.compile_rules(machine, &local, |rule| self.has_lifeline_port(rule)).ok()
    }

    fn has_lifeline_port(&self, rule: &Rule) -> bool {
        self.ports.iter().any(|&port| rule.ports.contains(port))
    }

    fn find_violations(&mut self, whom: &str, requirements: &[Requirement<'_>], plan: &Plan) {
        for view in &self.compiler.policies.views {
            for requirement in
                requirements.iter().filter(|requirement| !view.may_cut.contains(&requirement.lifeline))
            {
                let key = (view.mode, requirement.direction, requirement.port);
                if !self.reported.contains(&key)
                    && let Some(violation) = Violation::new(
                        requirement,
                        PortCheck::new(requirement, plan, Links::UNKNOWN).blocked_peers(view.mode),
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
fn one_per_role(compiler: &Compiler<'_>) -> BTreeMap<String, Identity> {
    let (mut one_per_role, mut first_cidrs) = (BTreeMap::new(), HashMap::new());
    for Membership { view, cluster, roles, .. } in &compiler.memberships {
        let enforcing = view.roles_with_rules();
        for (index, role) in view.definitions.roles.iter().enumerate() {
            let cidrs = *first_cidrs.entry(&role.name).or_insert(&role.cidrs);
            let node = roles[index].selected.minimum().map(|first| &cluster.nodes()[first]);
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
