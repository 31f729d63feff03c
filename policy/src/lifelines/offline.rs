//! The guard's test with no machine to look at: it assumes the usual listeners.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use jiff::Timestamp;

use super::breach::Breach;
use super::machines::{API_PORT, CONTROL_PLANE, Cluster, ETCD, labelled};
use super::needs::{self, ETCD_CLIENT_PORT, ETCD_PEER_PORT, KUBELET_PORT, Need, Peers, SSH_PORT, tcp};
use super::trial::Trial;
use super::{Facts, Lifeline, kinds};
use crate::compile::Compiler;
use crate::diagnostic::Diagnostic;
use crate::document::Mode;
use crate::membership::Identity;
use crate::nodes::Node;
use crate::plan::Plan;
use crate::policy_set::PolicySet;
use crate::reach::Witnesses;
use crate::series::Direction;
use crate::service::Service;
use crate::span::Span;

const HTTP_PORT: u16 = 80;
const HTTPS_PORT: u16 = 443;
/// For a machine whose addresses are unknown. They are from the ranges for documentation.
const SOMEWHERE: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1)), IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 1))];

impl PolicySet {
    /// What agents are likely to refuse: for each port and direction, the first machine that loses it.
    /// `api_servers` are the endpoints of the `kubernetes` Service, if they are known.
    pub(crate) fn lifeline_warnings(
        &self,
        nodes: Option<&[Node]>,
        api_servers: &[SocketAddr],
        now: Timestamp,
    ) -> Vec<Diagnostic> {
        let usual = [SSH_PORT, HTTPS_PORT, ETCD_CLIENT_PORT, ETCD_PEER_PORT, API_PORT, KUBELET_PORT];
        let services: Vec<_> = api_servers.iter().map(SocketAddr::port).chain(usual).map(tcp).collect();
        let mut policies = self.clone();
        for view in &mut policies.views {
            view.rules.retain(|rule| services.iter().any(|&service| rule.services.contains(service)));
        }
        let mut rehearsal =
            Rehearsal { policies: &policies, now, reported: HashSet::new(), found: Vec::new() };
        match nodes.filter(|nodes| !nodes.is_empty()) {
            Some(nodes) => rehearsal.try_nodes(nodes, api_servers, &services),
            None => rehearsal.try_roles(self),
        }
        rehearsal.found
    }

    /// The usual one, unless a control-plane node has no rule for it, and has one for HTTPS alone.
    fn likely_api_port(&self, node: &Identity) -> u16 {
        let has_rule = |port| {
            self.views.iter().any(|view| {
                let held: Vec<_> = view.definitions.roles.iter().map(|role| role.is_held_by(node)).collect();
                let rules = view.rules.iter().filter(|rule| rule.direction == Direction::Ingress);
                rules
                    .filter(|rule| rule.applies_with(&held))
                    .any(|rule| rule.services.contains(tcp(port)) && !rule.services.contains(tcp(HTTP_PORT)))
            })
        };
        if !has_rule(API_PORT) && has_rule(HTTPS_PORT) { HTTPS_PORT } else { API_PORT }
    }
}

struct Rehearsal<'a> {
    /// With only the rules that bear on a lifeline.
    policies: &'a PolicySet,
    now: Timestamp,
    reported: HashSet<(Mode, Direction, u16)>,
    found: Vec<Diagnostic>,
}

impl Rehearsal<'_> {
    /// One Node of each kind.
    fn try_nodes(&mut self, nodes: &[Node], endpoints: &[SocketAddr], services: &[Service]) {
        let policies = self.policies;
        let first = labelled(nodes, CONTROL_PLANE).next();
        let api_port = first.map_or(API_PORT, |node| policies.likely_api_port(&node.into()));
        let cluster = Cluster::new(nodes, endpoints, api_port);
        let etcd_label = if labelled(nodes, ETCD).next().is_some() { ETCD } else { CONTROL_PLANE };
        let duties = |node: &Node| [CONTROL_PLANE, etcd_label].map(|label| node.labels.contains_key(label));

        let mut compiler = Compiler::new(policies, nodes, self.now);
        for node in kinds::one_of_each(policies, &mut compiler.memberships, nodes, services, self.now, duties)
        {
            let [has_api, has_etcd] = duties(node);
            // Past the limit of rules, it is refused in any case.
            let Ok(plan) = compiler.compile(&node.into()) else { continue };
            let own = endpoints.iter().find(|endpoint| node.addresses.contains(&endpoint.ip()));
            let api_port = has_api.then(|| own.map_or(api_port, SocketAddr::port));
            let facts = usual_facts(node, api_port, has_etcd);
            self.judge(&format!("on Node {:?}", node.name), &needs::of(&facts, &cluster), &plan);
        }
    }

    /// With no Nodes, nobody is known to need a port. It can only tell one that is closed to all.
    fn try_roles(&mut self, whole: &PolicySet) {
        let witnesses = Witnesses::new(&[whole]);
        let mut compiler = Compiler::new(self.policies, &witnesses.nodes, self.now);
        let except = needs::no_sources().without(&witnesses.addresses().map(Span::one).collect());
        for (whom, identity) in stand_ins(whole, &witnesses) {
            let Ok(plan) = compiler.compile(&identity) else { continue };
            let mut ports = vec![(Lifeline::Ssh, SSH_PORT)];
            ports.extend(identity.labels.is_some().then_some((Lifeline::Kubelet, KUBELET_PORT)));
            if identity.labels.as_ref().is_some_and(|labels| labels.contains_key(CONTROL_PLANE)) {
                ports.push((Lifeline::Api, self.policies.likely_api_port(&identity)));
            }
            let local: Vec<_> = identity.addresses.iter().copied().chain(destinations(&plan)).collect();
            let need = |(lifeline, port)| {
                let peers = Peers::Anyone { except: except.clone() };
                Need { lifeline, direction: Direction::Ingress, port, local: local.clone(), peers }
            };
            self.judge(&whom, &ports.into_iter().map(need).collect::<Vec<_>>(), &plan);
        }
    }

    fn judge(&mut self, whom: &str, needs: &[Need<'_>], plan: &Plan) {
        for view in &self.policies.views {
            for need in needs.iter().filter(|need| !view.may_cut.contains(&need.lifeline)) {
                let key = (view.mode, need.direction, need.port);
                if !self.reported.contains(&key)
                    && let Some(breach) = Breach::new(need, Trial::new(need, plan).losses(view.mode))
                {
                    let outcome = breach.outcome();
                    let rule =
                        view.rules.iter().find(|r| (&r.policy, &r.name) == (&outcome.policy, &outcome.rule));
                    let place = rule.map_or(&view.place, |rule| &rule.place);
                    self.found.push(place.warning(format!("{whom}, {breach}")));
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

/// A machine of each role. One that has no selector and no rules may well be outside the cluster.
fn stand_ins(policies: &PolicySet, witnesses: &Witnesses) -> BTreeMap<String, Identity> {
    let mut stand_ins = BTreeMap::new();
    for view in &policies.views {
        let enforcing: HashSet<_> = view.rules.iter().flat_map(|rule| rule.roles.iter().flatten()).collect();
        for (index, role) in view.definitions.roles.iter().enumerate() {
            let node = witnesses.nodes.iter().find(|node| role.selects(&node.labels));
            if node.is_some() || enforcing.contains(&index) {
                let in_cidrs = policies.sample_addresses(&role.name, &[]);
                let identity = Identity {
                    labels: node.map(|node| node.labels.clone()),
                    addresses: if in_cidrs.is_empty() { SOMEWHERE.into() } else { in_cidrs },
                    roles: vec![role.name.clone()],
                    ..Identity::default()
                };
                stand_ins.insert(format!("on role {:?}", role.name), identity);
            }
        }
    }
    if stand_ins.is_empty() {
        let identity = Identity { addresses: SOMEWHERE.into(), ..Identity::default() };
        stand_ins.insert("on every node".into(), identity);
    }
    stand_ins
}

/// An address of each group that a rule is for. A machine whose address is unknown may have any of them.
fn destinations(plan: &Plan) -> BTreeSet<IpAddr> {
    let stages = plan.stages.iter().filter(|stage| stage.door.direction() == Direction::Ingress);
    let groups = stages.flat_map(|stage| stage.rules.groups_of(|clause| Some(&clause.to)));
    groups.filter_map(|group| Some(group.iter().next()?.first)).collect()
}
