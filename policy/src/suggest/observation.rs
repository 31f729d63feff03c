//! A node's samples, in the terms of its policies. Only the node has all that it takes to name them.

use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::address::{ALL_IPV4, ALL_IPV6};
use crate::diagnostic::Source;
use crate::document::Action;
use crate::membership::{Group, Identity, Membership};
use crate::names::Peer;
use crate::nodes::Node;
use crate::plan::Plan;
use crate::policy_set::{PolicySet, View};
use crate::rule::DEFAULT_PRIORITY;
use crate::series::{Direction, Reason, Series};
use crate::sighting::Sighting;
use crate::span::{Span, Spans};

/// The part of a family's addresses from which a name means "anyone". IPv6's whole internet is 2000::/3.
const THE_INTERNET: f64 = 1.0 / 8.0;

/// What one agent has to say.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evidence {
    pub node: Option<String>,
    pub policies: Vec<Source>,
    pub observations: Vec<Observation>,
    /// Packets of a new kind that a rate limit or a full table kept out.
    pub missed: u64,
}

impl Evidence {
    pub fn new(
        node: Option<String>,
        policies: Vec<Source>,
        observations: Vec<Observation>,
        missed: u64,
    ) -> Self {
        Self { node, policies, observations, missed }
    }
}

/// One kind of packet that would be dropped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Observation {
    pub sample: Sighting,
    pub packets: u64,
    /// The node's narrowest.
    pub role: Option<String>,
    pub peer: Option<Name>,
    /// The destination of ingress that is not for the node itself.
    pub to: Option<Name>,
    /// A deny rule that a new rule would not outrank.
    pub denied_by: Option<String>,
}

/// What a rule would call an address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Name {
    Role(String),
    Nodes,
    Pods,
    Network(String),
}

impl Name {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Role(name) | Self::Network(name) => name,
            Self::Nodes => "nodes",
            Self::Pods => "pods",
        }
    }
}

/// Leaves out the samples that `plan` no longer audits.
pub fn observe(
    samples: impl IntoIterator<Item = (Sighting, u64)>,
    policies: &PolicySet,
    nodes: &[Node],
    identity: &Identity,
    plan: &Plan,
) -> Vec<Observation> {
    let Some(view) = policies.views.last() else { return Vec::new() };
    let directory = Directory::new(view, nodes, identity);
    let observation = |(sample, packets): (Sighting, u64)| {
        let series = plan.outcomes_of(&sample).into_iter().find(|series| series.is_audited)?;
        let is_passing_through =
            sample.direction == Direction::Ingress && !identity.addresses.contains(&sample.destination);
        Some(Observation {
            sample,
            packets,
            role: directory.own_role.clone(),
            peer: directory.name_of(sample.peer()),
            to: directory.name_of(sample.destination).filter(|_| is_passing_through),
            denied_by: outranks_new_rules(view, series).then(|| format!("{}/{}", series.policy, series.rule)),
        })
    };
    let mut observations: Vec<_> = samples.into_iter().filter_map(observation).collect();
    observations.sort_by_key(|Observation { sample, .. }| {
        (sample.direction, sample.service, sample.source, sample.destination)
    });
    observations
}

fn outranks_new_rules(view: &View, series: &Series) -> bool {
    series.reason == Some(Reason::Denied)
        && view.rules.iter().take_while(|rule| rule.priority <= DEFAULT_PRIORITY).any(|rule| {
            rule.action == Action::Deny && rule.policy == series.policy && rule.name == series.rule
        })
}

struct Directory {
    /// The best first: roles, then `nodes`, then networks, each from the narrowest.
    names: Vec<(Name, Arc<Spans<IpAddr>>)>,
    own_role: Option<String>,
}

impl Directory {
    fn new(view: &View, nodes: &[Node], identity: &Identity) -> Self {
        let (roles, networks) = (&view.definitions.roles, &view.definitions.networks);
        let mut membership = Membership::new(&view.definitions, nodes);
        let members = membership.member_counts.clone();
        let of_roles = roles.iter().enumerate();
        let of_roles =
            of_roles.map(|(i, role)| ((0, members[i]), Name::Role(role.name.clone()), Peer::Role(i)));
        let of_networks = networks.iter().enumerate();
        let of_networks = of_networks.filter_map(|(i, network)| {
            Some(((2, 0), Name::Network(network.name.clone()?), Peer::Network(i)))
        });
        let built_in = [((1, 0), Name::Nodes, Peer::Nodes), ((2, 0), Name::Pods, Peer::Pods)];

        let mut ranked = Vec::new();
        for (rank, name, peer) in of_roles.chain(built_in).chain(of_networks) {
            let addresses = membership.addresses(Group::Peer(peer));
            ranked.push((rank, breadth(&addresses), name, peer, addresses));
        }
        ranked.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        let own_role = ranked.iter().find_map(|&(.., peer, _)| match peer {
            Peer::Role(role) if roles[role].is_held_by(identity) => Some(roles[role].name.clone()),
            _ => None,
        });
        ranked.retain(|&(_, breadth, ..)| breadth < THE_INTERNET);
        Self {
            names: ranked.into_iter().map(|(_, _, name, _, addresses)| (name, addresses)).collect(),
            own_role,
        }
    }

    fn name_of(&self, address: IpAddr) -> Option<Name> {
        self.names.iter().find(|(_, addresses)| addresses.contains(address)).map(|(name, _)| name.clone())
    }
}

/// The part of IPv4 that `addresses` hold, plus the part of IPv6.
fn breadth(addresses: &Spans<IpAddr>) -> f64 {
    let bits = |address| match address {
        IpAddr::V4(address) => u128::from(address.to_bits()),
        IpAddr::V6(address) => address.to_bits(),
    };
    let size = |span: Span<IpAddr>| (bits(span.last) - bits(span.first)) as f64 + 1.0;
    [ALL_IPV4, ALL_IPV6].map(|all| addresses.within(all).map(size).sum::<f64>() / size(all)).iter().sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::service::Service;
    use crate::{compile, parse_nodes};

    const POLICY: &str = "
apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata: {name: trial}
spec:
  mode: Audit
  roles:
    all: {nodeSelector: {matchExpressions: [{key: retired, operator: DoesNotExist}]}}
    controller: {cidrs: [10.20.0.0/28]}
  networks: {internet: [0.0.0.0/1, 128.0.0.0/1, '2000::/3'], lan: [10.0.0.0/8], office: [10.20.8.0/24]}
  ingress:
    - {name: ssh, from: [office], ports: [22/tcp]}
    - {name: telnet, action: deny, from: [any], ports: [23/tcp]}
    - {name: rest, action: deny, priority: 65535, from: [any], ports: [any]}
";

    #[test]
    fn samples_get_their_narrowest_names() {
        let source = |text: &str| Source { name: "test".into(), text: text.into() };
        let policies = PolicySet::parse(&[source(POLICY)]).unwrap().0;
        let nodes = parse_nodes(&source(include_str!("../../../examples/nodes.yaml"))).unwrap().0;
        let identity = Identity::from(&nodes[0]);
        let plan = compile(&policies, &nodes, &identity, jiff::Timestamp::UNIX_EPOCH).unwrap();
        let own = "10.20.0.1";
        for (from, to, port, expected) in [
            ("10.20.8.1", own, "22/tcp", None),
            ("10.20.8.1", own, "23/tcp", Some("office - trial/telnet")),
            ("10.20.0.2", own, "80/tcp", Some("controller - -")),
            ("10.20.1.1", "10.244.0.7", "80/tcp", Some("all pods -")),
            ("10.244.1.7", "224.0.0.18", "vrrp", Some("pods - -")),
            ("10.99.0.1", own, "80/tcp", Some("lan - -")),
            ("192.0.2.1", own, "80/tcp", Some("- - -")),
            ("2001:db8::1", "fd20::1", "80/tcp", Some("- - -")),
        ] {
            let sample = Sighting {
                direction: Direction::Ingress,
                source: from.parse().unwrap(),
                destination: to.parse().unwrap(),
                source_port: 40000,
                service: Service::parse_one(port, false).unwrap(),
                part: Part::Request,
            };
            let names = observe([(sample, 1)], &policies, &nodes, &identity, &plan).first().map(|seen| {
                assert_eq!(seen.role.as_deref(), Some("controller"));
                let [peer, to] = [&seen.peer, &seen.to].map(|name| name.as_ref().map_or("-", Name::as_str));
                format!("{peer} {to} {}", seen.denied_by.as_deref().unwrap_or("-"))
            });
            assert_eq!(names.as_deref(), expected, "{from} to {to} {port}");
        }
    }
}
