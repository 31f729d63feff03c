//! What becomes of a pod's packet that the receiver's rules alone do not tell.

use std::net::IpAddr;

use rolewall_policy::api::{Lifeline, Mode};
use rolewall_policy::cluster::{Identity, Node, PeerGroup};
use rolewall_policy::net::{API_PORT, Direction, Hook, Key, ProtoPort, overlay_ports};
use rolewall_policy::plan::{CompileError, Compiler, Delivery, Outcome, Plan};
use rolewall_policy::resolve::Peer;

use super::packet::Packet;

pub struct PodFacts<'a> {
    pub compiler: &'a Compiler<'a>,
    /// The plan of `node`, for true senders.
    pub plan: &'a Plan,
    pub node: &'a Identity,
    pub packet: Packet,
}

impl PodFacts<'_> {
    /// Whether the packet goes from a pod to a pod and crosses no uplink bare. Pods are taken to be behind an overlay
    /// if the node admits an overlay from the sender's, and no rule opens their addresses.
    pub fn is_between_pods(&self) -> bool {
        let Packet {
            direction: Direction::Ingress,
            from: Some(from),
            to: Some(to),
            is_for_the_node: false,
            ..
        } = self.packet
        else {
            return false;
        };
        let is_gateway = self.compiler.cluster.objects.pod_at(to).is_none()
            && self.node_of(to).is_some_and(|node| starts_a_pod_cidr(node, to));
        if !self.is_pod(from) || !self.is_pod(to) || is_gateway {
            return false;
        }
        let Some(sender) = self.other_node_of(from) else { return self.node_of(from).is_some() };
        // The overlay's own packets arrive on some other link than what they carry.
        let plans: Vec<_> =
            self.plan.example_links().iter().map(|link| self.plan.on_link(link.as_deref())).collect();
        let admits = |port| {
            plans
                .iter()
                .any(|plan| sender.addresses.iter().any(|&address| self.passes(plan, address, None, port)))
        };
        !self.plan.named_destinations().contains(to) && overlay_ports().any(admits)
    }

    /// The outcome by which the node keeps a packet from leaving for another node, under that node's rules.
    pub fn stopped_for_another_node(&self) -> Result<Option<Outcome>, CompileError> {
        let Packet { direction: Direction::Egress, from, to, proto_port, .. } = self.packet else {
            return Ok(None);
        };
        let is_from_pod = from.is_some_and(|from| !self.node.addresses.contains(&from) && self.is_pod(from));
        let hook = if is_from_pod { Hook::PodToOtherNode } else { Hook::HostToOtherNode };
        let plan = self.compiler.compile(self.node)?;
        let outcomes =
            plan.evaluate_at([hook].into_iter(), [from, to], proto_port, self.packet.link.as_deref());
        Ok(outcomes.into_iter().map(|(_, outcome)| outcome).find(|outcome| outcome.reason.is_some()).cloned())
    }

    pub fn is_denied_if_masqueraded(&self) -> Result<bool, CompileError> {
        let Some(address) = self.masqueraded_source() else { return Ok(false) };
        Ok(!self.passes(&self.compiler.compile(self.node)?, address, self.packet.to, self.packet.proto_port))
    }

    pub fn reaches_the_api_if_masqueraded(&self) -> bool {
        let Packet { to, proto_port, .. } = self.packet;
        proto_port == ProtoPort::tcp(API_PORT)
            && !self.compiler.policies.may_cut(Lifeline::Api)
            && self
                .masqueraded_source()
                .is_some_and(|address| self.passes(self.plan, address, to, proto_port))
    }

    /// The address of the other Node whose pod sends the packet to this node itself.
    fn masqueraded_source(&self) -> Option<IpAddr> {
        let Packet { direction, from, to, is_for_the_node, .. } = self.packet;
        let is_for_its_address = to.is_some_and(|to| self.node.addresses.contains(&to));
        let from =
            from.filter(|_| direction == Direction::Ingress && is_for_the_node && is_for_its_address)?;
        let sender = self.other_node_of(from).filter(|_| self.is_pod(from))?;
        sender.addresses.iter().copied().find(|address| address.is_ipv4() == from.is_ipv4())
    }

    fn passes(&self, plan: &Plan, from: IpAddr, to: Option<IpAddr>, port: ProtoPort) -> bool {
        let plan = plan.on_link(self.packet.link.as_deref());
        let outcomes = plan.evaluate(Direction::Ingress, Delivery::Local, [Some(from), to], port);
        let mode = self.compiler.memberships.first().map_or(Mode::Enforce, |first| first.view.mode);
        outcomes.iter().all(|(_, outcome)| !outcome.stops(mode))
    }

    fn is_pod(&self, address: IpAddr) -> bool {
        let membership = self.compiler.memberships.first();
        membership
            .is_some_and(|membership| membership.addresses(PeerGroup::Peer(Peer::Pods)).contains(address))
    }

    fn node_of(&self, pod: IpAddr) -> Option<&Node> {
        let cluster = self.compiler.cluster;
        cluster.nodes().iter().find(|node| match cluster.objects.pod_at(pod) {
            Some(known) => known.node == node.name,
            None => node.pod_cidrs.iter().any(|cidr| cidr.contains(&pod)),
        })
    }

    fn other_node_of(&self, pod: IpAddr) -> Option<&Node> {
        self.node_of(pod).filter(|node| Some(&node.name) != self.node.name.as_ref())
    }
}

/// Whether `address` is one of the first two of a podCIDR, which CNIs give to the node's tunnel and bridge.
pub fn starts_a_pod_cidr(node: &Node, address: IpAddr) -> bool {
    node.pod_cidrs.iter().any(|cidr| [Some(cidr.network()), cidr.network().next()].contains(&Some(address)))
}
