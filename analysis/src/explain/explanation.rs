//! Evaluating one packet at one node, and gathering the reasons for its verdict.

use std::net::IpAddr;

use jiff::Timestamp;
use rolewall_policy::api::Action;
use rolewall_policy::cluster::{Identity, Node, Snapshot};
use rolewall_policy::net::{Direction, Rate};
use rolewall_policy::plan::{CompileError, Compiler, Delivery, Outcome};
use rolewall_policy::resolve::{Peer, PolicySet, Rule};
use serde::Serialize;

use super::near_miss::{NearMiss, RuleMatches};
use super::packet::Packet;
use super::pods::{PodFacts, starts_a_pod_cidr};

#[derive(Debug)]
pub struct Explanation {
    /// The roles that the node has.
    pub roles: Vec<String>,
    /// The outcome that drops the packet, or else the first stage's outcome.
    pub outcome: Outcome,
    /// The description of the outcome's rule.
    pub description: Option<String>,
    /// The limit of the rule that allows the packet.
    pub limit: Option<Rate>,
    /// The outcome that would drop the packet if the Audit policies were enforced.
    pub audit: Option<Outcome>,
    /// The forwardOnly rule that lets the packet in.
    pub forward_only: Option<Outcome>,
    pub near_miss: Option<NearMiss>,
    pub note: Option<Note>,
}

/// A fact about the packet that the rules alone do not tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Note {
    /// The packet goes over loopback, which is never filtered.
    OwnTraffic,
    /// The packet is allowed as one for a pod, but is stopped if its destination is the node's
    /// own address on the pod network.
    MayBeOwnAddress,
    /// The packet goes from a pod to a pod within one node, or inside an overlay, where it is not filtered.
    BetweenPods,
    /// The packet comes from a pod, and if that is masqueraded, a rule that denies its node drops it.
    DeniedIfMasqueraded,
    /// No rule admits the pod to the API, but it gets in as its node if it is masqueraded.
    ApiIfMasqueraded,
    /// The packet leaves for another node, and the outcome is by that node's ingress rules.
    ByTheReceiversRules,
}

pub fn explain(
    policies: &PolicySet,
    cluster: &Snapshot,
    node: &Identity,
    packet: Packet,
    now: Timestamp,
) -> Result<Explanation, CompileError> {
    let mut node = node.clone();
    if packet.direction == Direction::Ingress && packet.is_for_the_node {
        node.shared_addresses.extend(packet.to);
    }
    let node = &node;
    let compiler = Compiler::new(policies, cluster, now);
    let roles = compiler.roles_of(node)?;
    let plan = compiler.compile_rules(node, &node.local_addresses(), |_| true)?;
    let (peer, _) = packet.direction.peer_and_own(packet.from, packet.to);
    let is_own_traffic = peer.is_some_and(|peer| peer.is_loopback() || node.addresses.contains(&peer));
    let delivery = if packet.is_for_the_node { Delivery::Local } else { Delivery::Transit };
    let on_link = plan.on_link(packet.link.as_deref());
    let mut outcomes =
        on_link.evaluate(packet.direction, delivery, [packet.from, packet.to], packet.proto_port);
    let pods = PodFacts { compiler: &compiler, plan: &plan, node, packet };
    let is_between_pods = pods.is_between_pods();
    let is_unfiltered = is_own_traffic || is_between_pods;
    if is_unfiltered {
        outcomes.clear();
    }
    let dropped = outcomes.iter().find(|(_, outcome)| outcome.drops());
    let roles = roles.iter().filter(|role| role.held).map(|role| role.name.clone()).collect();
    if let Some(outcome) = pods.stopped_for_another_node()?.filter(|_| !is_unfiltered)
        && (outcome.drops() || dropped.is_none())
    {
        let (audit, note) = (outcome.is_audited.then(|| outcome.clone()), Some(Note::ByTheReceiversRules));
        let description = rule_of(&outcome, policies).and_then(|rule| rule.description.clone());
        return Ok(Explanation {
            roles,
            outcome,
            description,
            limit: None,
            audit,
            forward_only: None,
            near_miss: None,
            note,
        });
    }
    let audited = outcomes.iter().find(|(_, outcome)| outcome.is_audited && dropped.is_none());
    let outcome =
        dropped.or(outcomes.first()).map_or(&plan.outcomes[Outcome::UNCOUNTED], |&(_, outcome)| outcome);

    // The details come from the view that stops the packet, or would, or else from the first view to see it.
    let stop = dropped.or(audited);
    let mode = stop.or(outcomes.first()).map(|(stage, _)| stage.mode);
    let mut memberships = compiler.memberships.iter();
    let matches = memberships
        .find(|membership| !is_unfiltered && mode.is_none_or(|mode| mode == membership.view.mode))
        .map(|membership| RuleMatches::new(membership, node, packet, now));
    let winner = matches.as_ref().and_then(RuleMatches::winner);
    let opposite = if stop.is_some() { Action::Allow } else { Action::Deny };
    let mut note = match (is_own_traffic, is_between_pods, stop.is_some()) {
        (true, ..) => Some(Note::OwnTraffic),
        (_, true, _) => Some(Note::BetweenPods),
        (.., true) => pods.reaches_the_api_if_masqueraded().then_some(Note::ApiIfMasqueraded),
        (.., false) => pods.is_denied_if_masqueraded()?.then_some(Note::DeniedIfMasqueraded),
    };
    if stop.is_none()
        && packet.direction == Direction::Ingress
        && winner.is_some_and(|rule| rule.to.contains(&Peer::Pods))
        && !packet.is_for_the_node
        && packet.to.is_some_and(|to| may_be_gateway(policies, to, node, cluster.nodes()))
    {
        let if_own = explain(policies, cluster, node, Packet { is_for_the_node: true, ..packet }, now)?;
        note = (if_own.outcome.drops() || if_own.audit.is_some()).then_some(Note::MayBeOwnAddress);
    }
    let rule = rule_of(outcome, policies);
    Ok(Explanation {
        roles,
        outcome: outcome.clone(),
        description: rule.and_then(|rule| rule.description.clone()),
        limit: rule.filter(|_| outcome.allows()).and_then(|rule| rule.limit),
        audit: audited.map(|&(_, outcome)| outcome.clone()),
        forward_only: winner.filter(|rule| rule.is_forward_only).map(Outcome::of),
        near_miss: matches.and_then(|matches| matches.nearest(opposite)),
        note,
    })
}

fn rule_of<'a>(outcome: &Outcome, policies: &'a PolicySet) -> Option<&'a Rule> {
    let mut rules = policies.views.iter().flat_map(|view| &view.rules);
    rules.find(|rule| {
        (&rule.policy, &rule.name, rule.direction) == (&outcome.policy, &outcome.rule, outcome.direction)
    })
}

/// Whether `address` starts a podCIDR of `node`, which is not known to have it. A node that is known
/// only by its roles stands for each Node that has one of them.
fn may_be_gateway(policies: &PolicySet, address: IpAddr, node: &Identity, nodes: &[Node]) -> bool {
    let starts_there = |known: &&Node| starts_a_pod_cidr(known, address);
    let is_it = |known: Identity| {
        known == *node
            || policies.roles().any(|role| node.roles.contains(&role.name) && role.is_held_by(&known))
    };
    !node.addresses.contains(&address) && nodes.iter().filter(starts_there).map(Identity::from).any(is_it)
}
