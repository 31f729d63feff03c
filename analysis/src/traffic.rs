//! What a node is carrying, and which of that a plan would cut.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use rolewall_policy::api::Mode;
use rolewall_policy::cluster::{Identity, Snapshot, Whois};
use rolewall_policy::net::{Direction, Hook, LinkName, Part, ProtoPort, SampledPacket};
use rolewall_policy::plan::{Outcome, Plan, Stage};
use rolewall_policy::resolve::PolicySet;
use serde::{Deserialize, Serialize, Serializer};

use crate::lockout::{OwnLink, Routes, on_all};
use crate::suggest::is_stray;

/// What an agent tells of its node for `preflight`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Traffic {
    pub machine: Machine,
    /// Each kind of flow that the policy in force passes, and how many of it are open or have just closed.
    pub flows: Vec<(Flow, u64)>,
    /// Each kind of packet that has been audited, and how many of it were sampled.
    pub audited: Vec<(SampledPacket, u64)>,
    /// How many flows and audited packets found no room in these lists.
    pub left_out: u64,
    pub links: Vec<OwnLink>,
    /// The routes to the Nodes and the API servers.
    pub routes: Routes,
}

/// A node's addresses and sockets.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Machine {
    /// The revision of the policies in force, if any are.
    pub revision: Option<String>,
    pub identity: Identity,
    /// All the machine's own routable addresses.
    pub addresses: Vec<IpAddr>,
    pub tcp_listeners: Vec<SocketAddr>,
    /// The UDP sockets that are not connected.
    pub udp_listeners: Vec<SocketAddr>,
    /// The UDP ports of the VXLAN and Geneve links that are up.
    pub tunnel_ports: BTreeSet<u16>,
}

/// The flows between two addresses that began with a packet to one port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Flow {
    pub path: Path,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub port: ProtoPort,
    /// The link that the route to the peer leaves by, if that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub link: Option<LinkName>,
}

/// How a flow crosses its node, which decides the rules that it meets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Path {
    /// It arrives by an uplink, and ends at one of the node's sockets.
    ToSocket,
    /// It comes from a pod, and ends at one of the node's sockets.
    PodToSocket,
    /// It arrives by an uplink, and is routed or translated onward.
    Through,
    /// One of the node's processes sends it by an uplink.
    FromNode,
    /// One of the node's pods sends it by an uplink.
    FromPod,
}

impl Flow {
    pub fn stopped_by<'a>(&self, judge: &Judge<'a>) -> Option<&'a Outcome> {
        let plan = judge.plan;
        let mut own_pods = plan.stages_at(Hook::PodToOwnNode).filter_map(|stage| stage.scope.as_ref());
        let is_from_own_pod =
            own_pods.any(|scope| scope.addresses.contains(self.source) && scope.ports.contains(self.port));
        let hooks: &[Hook] = match self.path {
            Path::PodToSocket if is_from_own_pod => &[Hook::PodToOwnNode],
            Path::ToSocket | Path::PodToSocket => &[Hook::Ingress, Hook::Sockets],
            Path::Through => &[Hook::Ingress],
            Path::FromNode => &[Hook::Egress, Hook::HostToOtherNode],
            Path::FromPod => &[Hook::Egress, Hook::PodToOtherNode],
        };
        let ends = [Some(self.source), Some(self.destination)];
        judge
            .stop(self.link, |link| plan.evaluate_at(hooks.iter().copied(), ends, self.port, link.as_deref()))
    }
}

/// A plan, and up to which mode its policies count as enforced.
pub struct Judge<'a> {
    plan: &'a Plan,
    mode: Mode,
    example_links: Vec<Option<LinkName>>,
}

impl<'a> Judge<'a> {
    pub fn new(plan: &'a Plan, mode: Mode) -> Self {
        Self { plan, mode, example_links: plan.example_links() }
    }

    /// The outcome that stops some traffic. If its `link` is unknown, it must be stopped on all.
    fn stop(
        &self,
        link: Option<LinkName>,
        evaluate: impl Fn(Option<LinkName>) -> Vec<(&'a Stage, &'a Outcome)>,
    ) -> Option<&'a Outcome> {
        let on = |link| evaluate(link).into_iter().map(|(_, outcome)| outcome).find(|it| it.stops(self.mode));
        if link.is_some() { on(link) } else { on_all(&self.example_links, on) }
    }
}

/// The traffic from one address to one port that a plan drops.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Cut {
    pub source: IpAddr,
    pub destination: IpAddr,
    #[serde(serialize_with = "as_in_a_rule")]
    pub port: ProtoPort,
    /// The source of ingress, or the destination of egress.
    pub peer: Whois,
    /// The rule that the drop is charged to, as `POLICY/RULE`, or `default`.
    pub rule: String,
    pub live_flows: u64,
    pub audited_packets: u64,
}

fn as_in_a_rule<S: Serializer>(port: &ProtoPort, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(port)
}

impl fmt::Display for Cut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} from {} to {}", self.port, self.source, self.destination)
    }
}

/// A node's plan, what it was made of, and up to which mode its policies count as enforced.
pub struct Proposed<'a> {
    pub plan: &'a Plan,
    pub policies: &'a PolicySet,
    pub cluster: &'a Snapshot,
    pub mode: Mode,
}

impl Proposed<'_> {
    /// What the plan cuts of `flows` and of the `audited` packets, with the most flows first.
    pub fn cuts(&self, flows: &[(Flow, u64)], audited: &[(SampledPacket, u64)]) -> Vec<Cut> {
        let (judge, mut cuts) = (Judge::new(self.plan, self.mode), BTreeMap::new());
        for (flow, count) in flows {
            if let Some(outcome) = flow.stopped_by(&judge) {
                self.entry(&mut cuts, (flow.port, flow.source, flow.destination), outcome).live_flows +=
                    count;
            }
        }
        // No rule could admit these, and nothing that works is made of them.
        for (packet, count) in
            audited.iter().filter(|(packet, _)| packet.part != Part::Malformed && !is_stray(packet))
        {
            let evaluate = |link| self.plan.first_outcomes_of(&SampledPacket { link, ..*packet });
            if let Some(outcome) = judge.stop(packet.link, evaluate) {
                let key = (packet.proto_port, packet.source, packet.destination);
                self.entry(&mut cuts, key, outcome).audited_packets += count;
            }
        }
        let mut cuts: Vec<_> = cuts.into_values().collect();
        cuts.sort_by_key(|cut| Reverse((cut.live_flows, cut.audited_packets)));
        cuts
    }

    fn entry<'c>(
        &self,
        cuts: &'c mut BTreeMap<(ProtoPort, IpAddr, IpAddr), Cut>,
        key @ (port, source, destination): (ProtoPort, IpAddr, IpAddr),
        outcome: &Outcome,
    ) -> &'c mut Cut {
        let peer = if outcome.direction == Direction::Ingress { source } else { destination };
        cuts.entry(key).or_insert_with(|| Cut {
            source,
            destination,
            port,
            peer: self.policies.whois(peer, self.cluster),
            rule: outcome.full_name(),
            live_flows: 0,
            audited_packets: 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use rolewall_policy::diagnostic::Source;
    use rolewall_policy::plan::compile;

    use super::*;

    #[test]
    fn a_flow_is_cut_on_its_own_link_or_else_on_all() {
        let text = "{apiVersion: rolewall.dev/v1alpha1, kind: RolePolicy, metadata: {name: p}, spec: {
            ingress: [{name: a, from: [any], except: [10.0.0.9], interfaces: [wg0], ports: [80/tcp]}]}}";
        let (policies, _) = PolicySet::parse(&[Source { name: "p".into(), text: text.into() }]).unwrap();
        let node = Identity { addresses: vec![[10, 0, 0, 1].into()], ..Identity::default() };
        let plan = compile(&policies, &Snapshot::default(), &node, jiff::Timestamp::UNIX_EPOCH).unwrap();
        for (host, link, is_cut) in
            [(2, Some("wg0"), false), (2, Some("eth0"), true), (2, None, false), (9, None, true)]
        {
            let flow = Flow {
                path: Path::ToSocket,
                source: [10, 0, 0, host].into(),
                destination: node.addresses[0],
                port: ProtoPort::tcp(80),
                link: link.map(|name| LinkName::from(name).unwrap()),
            };
            assert_eq!(flow.stopped_by(&Judge::new(&plan, Mode::Enforce)).is_some(), is_cut, "{flow:?}");
        }
    }
}
