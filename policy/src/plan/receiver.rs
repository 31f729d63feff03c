//! Turning a node's own rules into the stage for one hook, and choosing the outcome that counts each drop.

use super::builder::{Context, StageBuilder};
use super::hook::Effect;
use super::openings::Opening;
use super::outcome::{Outcome, OutcomeId, Reason};
use super::rules::{Addresses, Clause, Limit};
use super::stages::{Scope, Stage};
use crate::api::Action;
use crate::limits::MAX_CLAUSES;
use crate::net::{
    API_PORT, Direction, Hook, IndexSet, ProtoPort, Range, RangeSet, cluster_ports, covers_all_tcp_or_udp,
    parse_prefix, width,
};
use crate::resolve::{Peer, Rule};

/// Builds the stage for `hook`, if the node needs one. `openings` are those of its rules in the hook's direction, and
/// `protected` the ports that no object opens. Unless the stage `is_first` at its hook, an earlier one has counted
/// what passes.
pub fn stage<'a>(
    hook: Hook,
    context: &'a Context<'a, '_>,
    (openings, protected): (&[&Opening<'_>], &RangeSet<ProtoPort>),
    outcomes: &'a mut IndexSet<Outcome>,
    is_first: bool,
) -> Option<Stage> {
    let mut effects =
        openings.iter().map(|opening| hook.effect_of(opening.rule)).chain([hook.default_effect()]);
    if effects.all(|effect| effect == Effect::Pass) {
        return None;
    }
    let builder = StageBuilder::new(hook, context, outcomes);
    let mut receiver = Receiver { builder, is_first, settled_locally: RangeSet::default() };
    let scope = match hook {
        Hook::Translated if openings.iter().all(|opening| opening.rule.published.is_none()) => return None,
        Hook::Translated => Some(receiver.scope_of_nat(openings, protected.clone())),
        Hook::PodToService => Some(receiver.scope_of_nat(openings, RangeSet::all().without(protected))),
        Hook::PodToOwnNode => Some(receiver.scope_of_pods(openings)?),
        _ => None,
    };
    // The scope of `PodToService` is about the port after NAT, and its rules are about the port before.
    let ports = scope
        .as_ref()
        .filter(|_| hook != Hook::PodToService)
        .map_or_else(RangeSet::all, |scope| scope.ports.clone());
    let otherwise = receiver.decide_all(openings, &ports);
    Some(receiver.builder.finish(otherwise, scope))
}

struct Receiver<'a, 'n> {
    builder: StageBuilder<'a, 'n>,
    is_first: bool,
    /// The cluster's own ports that are already decided, from every source, for packets to the node itself.
    settled_locally: RangeSet<ProtoPort>,
}

impl Receiver<'_, '_> {
    /// Packets that NAT has led to `ports` from one of the node's addresses, or from one that a rule names.
    fn scope_of_nat(&mut self, openings: &[&Opening<'_>], ports: RangeSet<ProtoPort>) -> Scope {
        let mut named = Addresses::NONE;
        for opening in openings.iter().filter(|opening| opening.rule.may_open_a_socket()) {
            let to = self.builder.groups.destinations(opening);
            named = if to == Addresses::Any { named } else { named.union(&to) };
        }
        let addresses =
            self.builder.groups.named_in(&named).chain(self.builder.context.local.iter()).collect();
        Scope { addresses, ports }
    }

    /// The ports on which the node's own pods differ from what ingress makes of their addresses.
    fn scope_of_pods(&self, openings: &[&Opening<'_>]) -> Option<Scope> {
        let mut ports = Vec::new();
        for opening in openings {
            if opening.rule.from.iter().chain(&opening.rule.except).any(|peer| peer.is_workload()) {
                ports.extend(opening.ports.iter());
            }
            ports.extend(self.api_ports_for_any_pod(opening).iter());
        }
        let addresses = || RangeSet::clone(&self.builder.context.pod_addresses());
        (!ports.is_empty()).then(|| Scope { addresses: addresses(), ports: ports.into_iter().collect() })
    }

    /// Calico and Cilium ignore the Nodes' podCIDRs. Their pods must reach the API even if `pods` is not defined.
    fn api_ports_for_any_pod(&self, opening: &Opening<'_>) -> RangeSet<ProtoPort> {
        let (membership, rule) = (self.builder.context.membership, opening.rule);
        if membership.view.definitions.pods.is_some()
            || !rule.may_open_a_socket()
            || !rule.from.contains(&Peer::Pods)
        {
            return RangeSet::default();
        }
        let servers = membership
            .cluster
            .api_servers
            .iter()
            .filter(|server| self.builder.context.local.contains(server.ip()));
        let ports = servers.map(|server| server.port()).chain([API_PORT]).map(ProtoPort::tcp);
        RangeSet::of_keys(ports).intersection(&opening.ports)
    }

    /// Adds the clauses for `ports`, and returns the outcome of what they leave.
    fn decide_all(&mut self, openings: &[&Opening<'_>], ports: &RangeSet<ProtoPort>) -> OutcomeId {
        let hook = self.builder.hook;
        let no_rule = match hook.direction() {
            Direction::Ingress => self.builder.default_outcome(Reason::NoRule),
            Direction::Egress => Outcome::UNCOUNTED,
        };
        let drops_by_default = hook.default_effect() == Effect::NoRule;
        let (mut chargeable, mut for_other_nodes_pods) = (Vec::new(), Vec::<(&Rule, Clause)>::new());
        for &opening in openings {
            let (rule, ports) = (opening.rule, opening.ports.intersection(ports));
            if ports.is_empty() || hook == Hook::PodToService && rule.is_forward_only {
                continue;
            }
            // Those clauses come as late as they can, so that a node's own packet counts for a rule that names it.
            if rule.action == Action::Deny || rule.is_forward_only {
                for_other_nodes_pods.drain(..).for_each(|(_, clause)| self.decide(clause));
            }
            // A limit must not catch the pods that an earlier rule admits freely.
            if rule.limit.is_some() {
                let free = for_other_nodes_pods.extract_if(.., |(earlier, _)| earlier.limit.is_none());
                free.for_each(|(_, clause)| self.decide(clause));
            }
            let outcome = match hook.effect_of(rule) {
                Effect::NoRule => no_rule,
                Effect::Deny => self.builder.dropped(Outcome::of(rule), Reason::Denied),
                Effect::Allow if self.is_first || rule.logs && rule.mode == self.builder.mode => {
                    self.builder.id(Outcome::of(rule))
                }
                Effect::Allow | Effect::Pass => Outcome::UNCOUNTED,
            };
            let from = match hook {
                Hook::PodToOwnNode => self.builder.pod_sources(opening, false),
                Hook::PodToService => self.builder.pod_sources(opening, true),
                _ => self.builder.groups.sources(opening),
            };
            let (to, links, limit) =
                (self.builder.groups.destinations(opening), rule.interfaces.clone(), self.limit(rule));
            let mut clause = Clause { from, to, ports, links, outcome, limit };
            if hook == Hook::PodToOwnNode {
                let (from, ports) =
                    (self.builder.pod_sources(opening, true), self.api_ports_for_any_pod(opening));
                self.decide(Clause { from, ports, ..clause.clone() });
            }
            self.spare_other_nodes_pods(rule, &mut clause);
            for_other_nodes_pods
                .extend(self.for_other_nodes_pods(opening, &clause).map(|clause| (rule, clause)));
            let is_charged = drops_by_default && hook != Hook::PodToService && rule.action == Action::Allow;
            if is_charged && !covers_all_tcp_or_udp(&opening.ports) {
                chargeable.push((opening, clause.clone()));
            }
            self.decide(clause);
        }
        for_other_nodes_pods.into_iter().for_each(|(_, clause)| self.decide(clause));

        // A packet that no rule matches is charged to the narrowest allow rule that it misses
        // only by its source.
        chargeable.sort_by_cached_key(|(opening, _)| width(&opening.ports));
        chargeable.truncate(MAX_CLAUSES.saturating_sub(self.builder.clause_count()));
        for (position, (opening, clause)) in chargeable.iter().enumerate() {
            let outcome = self.builder.dropped(Outcome::of(opening.rule), Reason::SourceNotAllowed);
            let clause = Clause { from: Addresses::Any, outcome, limit: None, ..clause.clone() };
            if self.builder.clause_count() + chargeable.len() - position < MAX_CLAUSES {
                self.single_out_members(&clause);
            }
            self.decide(clause);
        }
        let outcome = if drops_by_default { no_rule } else { Outcome::UNCOUNTED };
        if self.builder.clause_count() < MAX_CLAUSES {
            self.single_out_members(&Clause::new(Addresses::Any, Addresses::Any, RangeSet::all(), outcome));
        }
        outcome
    }

    /// A rule's limit is applied where its packets are counted, and only in the stage of its own mode. A plan that is
    /// not to be enforced has it in both, as each of its stages says all that the policies up to that mode mean.
    fn limit(&mut self, rule: &Rule) -> Option<Limit> {
        let is_here = self.builder.hook.effect_of(rule) == Effect::Allow
            && (rule.mode == self.builder.mode || !self.builder.context.allows_for_masquerade);
        let rate = rule.limit.filter(|_| is_here)?;
        Some(Limit { rate, excess: self.builder.dropped(Outcome::of(rule), Reason::RateLimited) })
    }

    /// Whether the stage meets other nodes' pods, whose workloads only their own nodes know.
    fn meets_other_nodes_pods(&self) -> bool {
        self.builder.context.allows_for_masquerade
            && matches!(self.builder.hook, Hook::Ingress | Hook::Sockets | Hook::Translated)
    }

    /// Keeps a deny's `clause` from the pods that may be of a workload in its `except`. Their own nodes apply the rule,
    /// but only on the way to an address that they know.
    fn spare_other_nodes_pods(&mut self, rule: &Rule, clause: &mut Clause) {
        if rule.action != Action::Deny || !self.meets_other_nodes_pods() {
            return;
        }
        let StageBuilder { context, ref mut groups, .. } = self.builder;
        let members = groups.possible_members(&rule.except);
        if members != Addresses::NONE {
            let known = groups.of(context.known_addresses());
            let elsewhere = Clause { to: groups.without(&clause.to, &known), ..clause.clone() };
            clause.from = groups.without(&clause.from, &members);
            self.decide(elsewhere);
        }
    }

    /// The clause that lets in the other nodes' pods that an opening admits, and that `clause` does not know by
    /// their addresses. Their own nodes keep everyone else out, but only on the way to an address that they know.
    fn for_other_nodes_pods(&mut self, opening: &Opening<'_>, clause: &Clause) -> Option<Clause> {
        let rule = opening.rule;
        if rule.action != Action::Allow || !self.meets_other_nodes_pods() || clause.from.parts().0.is_none() {
            return None;
        }
        let StageBuilder { context, ref mut groups, .. } = self.builder;
        let from = groups.left_to_senders(opening);
        let to = (from != Addresses::NONE).then(|| groups.within(&clause.to, context.known_addresses()))?;
        Some(Clause { from, to, ..clause.clone() })
    }

    /// Counts drops from nodes on the cluster's own ports apart.
    /// They are worth an alert, and a stranger's are not.
    fn single_out_members(&mut self, clause: &Clause) {
        let outcome = &self.builder.outcomes[clause.outcome];
        if self.builder.hook != Hook::Ingress
            || !self.builder.groups.hold_the_node(&clause.to)
            || !outcome.drops()
        {
            return;
        }
        let ports = clause.ports.intersection(&cluster_ports()).without(&self.settled_locally);
        if !ports.is_empty() {
            let outcome = self.builder.id(Outcome { is_from_member: true, ..outcome.clone() });
            let from = self.builder.groups.nodes();
            self.decide(Clause { from, ports, outcome, ..clause.clone() });
        }
    }

    fn decide(&mut self, clause: Clause) {
        if clause.from == Addresses::Any
            && clause.links.is_none()
            && self.builder.groups.hold_the_node(&clause.to)
        {
            self.settled_locally = self.settled_locally.union(&clause.ports.intersection(&cluster_ports()));
        }
        self.builder.add(clause);
    }
}

/// Builds the stage for what a pod sends under a source that is not routed to it. A pod that routes for others
/// does that too, so it is only dropped if one of its ends is a node.
pub fn spoofed_stage<'a>(context: &'a Context<'a, '_>, outcomes: &'a mut IndexSet<Outcome>) -> Stage {
    let mut builder = StageBuilder::new(Hook::Spoofed, context, outcomes);
    let spoofed = builder.default_outcome(Reason::Spoofed);
    let nodes = builder.groups.nodes().union(&builder.groups.of(context.local.clone()));
    // A guest asks for an address, or tests one, before it has any. And a link-local source is right on every link,
    // even on a new one that has no route for it yet.
    let unspecified = [[0_u8; 4].into(), [0_u8; 16].into()].map(Range::one);
    let without_address = builder.groups.of(unspecified
        .into_iter()
        .chain(parse_prefix("fe80::/10").map(Range::from))
        .collect::<RangeSet<_>>());
    builder.decide(without_address, Addresses::Any, &RangeSet::all(), Outcome::UNCOUNTED);
    builder.decide(Addresses::Any, nodes.clone(), &RangeSet::all(), spoofed);
    builder.decide(nodes, Addresses::Any, &RangeSet::all(), spoofed);
    builder.finish(Outcome::UNCOUNTED, None)
}
