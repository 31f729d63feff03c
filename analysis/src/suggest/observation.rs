//! A node's samples, in the terms of its policies. Only the node has all that it takes to name them.

use rolewall_policy::cluster::{Endpoint, Identity, Membership, Snapshot};
use rolewall_policy::diagnostic::Source;
use rolewall_policy::net::{Direction, SampledPacket};
use rolewall_policy::plan::{Hook, Plan};
use rolewall_policy::resolve::{Peer, PolicySet, Rule};
use serde::{Deserialize, Serialize};

use super::directory::{Directory, PeerName};
use super::existing_rules::ExistingRules;

/// What one agent has audited, with the policies that it has.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evidence {
    pub node: Option<String>,
    pub policies: Vec<Source>,
    pub observations: Vec<Observation>,
    /// How many packets of a new kind a rate limit kept out in the last 10 to 20 minutes, or a
    /// full store ever did.
    pub missed: u64,
}

/// One kind of packet that would be dropped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Observation {
    pub sample: SampledPacket,
    pub packets: u64,
    /// The narrowest role of the node whose rules are at issue.
    pub role: Option<String>,
    pub peer: Option<PeerName>,
    /// The destination of ingress that is not for the node itself.
    pub to: Option<PeerName>,
    /// The Service that the packet is for, as `NAMESPACE/NAME`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    /// A deny rule that a new rule would lose to, or must not outrank.
    pub denied_by: Option<String>,
    /// An allow rule that admitted the packet until the rule expired.
    pub once_allowed_by: Option<String>,
    /// An allow rule whose `except` or `interfaces` a new rule would undo.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub left_out_by: Option<String>,
    /// Whether a forwardOnly rule lets the packet in, and only keeps it from the node's sockets.
    #[serde(default)]
    pub is_forward_only: bool,
    /// Whether the peer is a network that rules only ever deny.
    #[serde(default)]
    pub is_blocklisted: bool,
    /// Whether the peer is a role that the node has too, or one of the control plane.
    #[serde(default)]
    pub may_use_etcd: bool,
}

/// Puts `samples` in the policies' terms, and leaves out those that `plan` no longer audits.
pub fn observe(
    samples: impl IntoIterator<Item = (SampledPacket, u64)>,
    policies: &PolicySet,
    cluster: &Snapshot,
    identity: &Identity,
    plan: &Plan,
) -> Vec<Observation> {
    let Some(view) = policies.views.last() else { return Vec::new() };
    let membership = Membership::new(view, cluster);
    let local = identity.local_addresses();
    let directory = Directory::new(&membership, identity);
    let existing_rules = ExistingRules::new(&membership, identity, plan);
    let observation = |(sample, packets): (SampledPacket, u64)| {
        let (stage, _) = plan.outcomes_of(&sample).into_iter().find(|(_, outcome)| outcome.is_audited)?;
        let (is_ingress, destination) = (sample.direction == Direction::Ingress, sample.destination);
        let peer = match stage.hook {
            Hook::PodToOwnNode | Hook::PodToOtherNode => directory.pod(sample.source),
            _ => directory.peer(sample.peer()),
        };
        let is_for_another_node = stage.hook.is_for_other_nodes();
        let is_passing_through = is_ingress && !is_for_another_node && !local.contains(destination);
        let to = is_passing_through.then(|| match directory.destination(destination) {
            Some(entry) => (entry.name.clone(), Endpoint::OneOf(entry.peer)),
            None => (PeerName::Address(destination), Endpoint::Address(destination)),
        });
        let far = peer.map_or(Endpoint::Address(sample.peer()), |entry| Endpoint::OneOf(entry.peer));
        let near = to.as_ref().map_or(Endpoint::OneOf(Peer::Any), |&(_, end)| end);
        let ends = if is_ingress { [far, near] } else { [near, far] };
        let called = |rule: &Rule| format!("{}/{}", rule.policy, rule.name);
        Some(Observation {
            sample,
            packets,
            role: if is_for_another_node {
                directory.role_at(destination)
            } else {
                directory.own_role.clone()
            },
            peer: peer.map(|entry| entry.name.clone()),
            to: to.map(|(name, _)| name),
            service: cluster
                .objects
                .service_at(destination, sample.proto_port, !is_passing_through)
                .map(|service| service.meta.to_string()),
            denied_by: existing_rules.denying(&sample, ends).map(called),
            once_allowed_by: existing_rules.once_admitting(&sample).map(called),
            left_out_by: existing_rules.leaving_out(&sample, ends).map(called),
            is_forward_only: stage.hook == Hook::Sockets,
            is_blocklisted: peer.is_some_and(|entry| entry.is_blocklist),
            may_use_etcd: peer.is_some_and(|entry| entry.may_use_etcd),
        })
    };
    let mut observations: Vec<_> = samples.into_iter().filter_map(observation).collect();
    observations.sort_by_key(|Observation { sample, .. }| {
        (sample.direction, sample.proto_port, sample.source, sample.destination)
    });
    observations
}

#[cfg(test)]
mod tests {
    use rolewall_policy::cluster::parse_nodes;
    use rolewall_policy::net::{Part, ProtoPort};
    use rolewall_policy::plan::compile;

    use super::*;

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
    - {name: admin, from: [lan], except: [10.99.0.0/16], ports: [81/tcp]}
    - {name: vpn, from: [office], interfaces: [wg0], ports: [82/tcp]}
    - {name: guests, action: deny, from: [lan], interfaces: [wlan0], ports: [83/tcp]}
    - {name: telnet, action: deny, from: [any], ports: [23/tcp]}
    - {name: rest, action: deny, priority: 65535, from: [any], ports: [any]}
";

    #[test]
    fn samples_get_their_narrowest_names() {
        let source = |text: &str| Source { name: "test".into(), text: text.into() };
        let policies = PolicySet::parse(&[source(POLICY)]).unwrap().0;
        let nodes = parse_nodes(&source(include_str!("../../../examples/nodes.yaml"))).unwrap().0;
        let (identity, cluster) = (Identity::from(&nodes[0]), Snapshot::of_nodes(nodes));
        let plan = compile(&policies, &cluster, &identity, jiff::Timestamp::UNIX_EPOCH).unwrap();
        let own = "10.20.0.1";
        for (from, to, port, expected) in [
            ("10.20.8.1", own, "22/tcp", None),
            ("10.20.8.1", own, "23/tcp", Some("office - trial/telnet")),
            ("10.20.0.2", own, "80/tcp", Some("controller - -")),
            ("10.20.1.1", "10.244.0.7", "80/tcp", Some("all pods -")),
            ("10.244.1.7", "224.0.0.18", "vrrp", Some("pods - -")),
            ("10.99.0.1", own, "80/tcp", Some("lan - -")),
            ("10.99.0.1", own, "81/tcp", Some("lan - trial/admin")),
            ("10.20.8.1", own, "82/tcp", Some("office - trial/vpn")),
            ("10.20.8.1", own, "83/tcp", Some("office - -")),
            ("192.0.2.1", own, "80/tcp", Some("- - -")),
            ("2001:db8::1", "fd20::1", "80/tcp", Some("- - -")),
        ] {
            let sample = SampledPacket {
                link: None,
                direction: Direction::Ingress,
                source: from.parse().unwrap(),
                destination: to.parse().unwrap(),
                source_port: 40000,
                proto_port: ProtoPort::parse_one(port, false).unwrap(),
                part: Part::Request,
                hook: None,
            };
            let names = observe([(sample, 1)], &policies, &cluster, &identity, &plan).first().map(|seen| {
                assert_eq!(seen.role.as_deref(), Some("controller"));
                assert_eq!(seen.may_use_etcd, matches!(seen.peer, Some(PeerName::Role(_))));
                let [peer, to] =
                    [&seen.peer, &seen.to].map(|name| name.as_ref().map_or("-".into(), PeerName::to_string));
                format!(
                    "{peer} {to} {}",
                    seen.denied_by.as_deref().or(seen.left_out_by.as_deref()).unwrap_or("-")
                )
            });
            assert_eq!(names.as_deref(), expected, "{from} to {to} {port}");
        }
    }
}
