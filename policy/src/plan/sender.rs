//! Applying the other nodes' ingress rules to what a node's pods and processes send to them.
//!
//! Only the sender knows who is behind its address. But it cannot be sure that an address in a role's `cidrs` is a
//! node's, nor that a packet to a high port is no reply. There it drops only what the receiver would let in, and
//! only of its pods' packets. Nor does it know which link a packet will arrive on. Where it cannot leave a rule's
//! `interfaces` to the receiver, it goes by the name of the link that the packet leaves by.

use std::sync::Arc;

use indexmap::IndexMap;

use super::builder::{Context, StageBuilder};
use super::openings::Opening;
use super::outcome::{Outcome, Reason};
use super::rules::{Addresses, Clause};
use super::stages::Stage;
use crate::api::{Action, Lifeline};
use crate::cluster::{CONTROL_PLANE, PeerGroup};
use crate::limits::MAX_CLAUSES;
use crate::net::{
    API_PORT, ETCD_CLIENT_PORT, ETCD_PEER_PORT, FIRST_EPHEMERAL_PORT, Hook, IndexSet, KUBELET_PORT,
    LinkGlobs, ProtoPort, Range, RangeSet, WITH_PORTS, WITH_TYPES, covers_all_tcp_or_udp, pings,
    protected_ports, width,
};
use crate::resolve::{Peer, Rule};

/// Each clause that charges a drop to a rule is repeated for each kind of node. Past this many in all, the
/// remaining drops count as `no-rule`.
const MAX_REPEATED_CLAUSES: usize = 100_000;

/// Builds the stage for `hook`, if the node needs one. `rules` are the ingress rules of all roles, and
/// `openings` are theirs.
pub fn stage<'a>(
    hook: Hook,
    context: &'a Context<'a, '_>,
    (rules, openings): (&[&Rule], &[Opening<'_>]),
    outcomes: &'a mut IndexSet<Outcome>,
) -> Option<Stage> {
    let mut builder = StageBuilder::new(hook, context, outcomes);
    let pods = context.membership.addresses(PeerGroup::Peer(Peer::Pods));
    let own = context.local.without(&pods).union(&context.known_addresses());
    let (own, claimed) = (builder.groups.of(own), builder.groups.of(context.claimed_addresses()));
    let pods = builder.groups.of(context.membership.pods_of_node(&context.node.addresses));
    let mut sender =
        Sender { builder, own, pods, claimed, passes: IndexMap::new(), has_passed_lifelines: false };
    match hook {
        Hook::PodToOtherNode => sender.for_pods(rules, openings),
        _ => sender.for_the_host(openings)?,
    }
    Some(sender.builder.finish(Outcome::UNCOUNTED, None))
}

/// A rule's `interfaces`. `None` is every link.
type Links = Option<Arc<LinkGlobs>>;

struct Sender<'a, 'n> {
    builder: StageBuilder<'a, 'n>,
    /// The addresses under which the node's own processes send.
    own: Addresses,
    /// The addresses that other nodes expect of the node's pods.
    pods: Addresses,
    /// The addresses that are surely Nodes'.
    claimed: Addresses,
    /// The ports that pass for each source, destination and choice of links. They are joined until the next drop is
    /// decided.
    passes: IndexMap<(Addresses, Addresses, Links), RangeSet<ProtoPort>>,
    has_passed_lifelines: bool,
}

impl Sender<'_, '_> {
    fn for_pods(&mut self, rules: &[&Rule], openings: &[Opening<'_>]) {
        let (mut chargeable, mut uncertain, mut on_other_links) = (Vec::new(), Vec::new(), Vec::new());
        let mut at_stake = AtStake::default();
        for opening in openings {
            let (rule, from, to) =
                (opening.rule, self.builder.pod_sources(opening, true), self.receivers(opening));
            if to == Addresses::NONE {
                continue;
            }
            if rule.action == Action::Deny {
                self.deny_pods(opening, [from, to], &at_stake);
                continue;
            }
            let certain = self.certain_receivers(opening, &to);
            if from != Addresses::Any {
                let is_admitted = self.admits_our_pods(opening);
                if is_admitted && certain != Addresses::NONE {
                    at_stake.add(opening);
                }
                chargeable.push((opening, to.clone(), is_admitted));
            }
            if certain != to {
                uncertain.push((from.clone(), to, opening.ports.clone()));
            } else if rule.interfaces.is_some() {
                on_other_links.push((opening, from.clone(), to));
            }
            self.pass_on(rule.interfaces.clone(), from, certain, &opening.ports);
        }
        self.pass_lifelines();
        uncertain.extend(rules.iter().filter_map(|rule| self.unknown_host_ports(rule)));
        // The receiver decides those, but for the ports at stake.
        let all_at_stake = at_stake.ports(|_| true);
        for (from, to, ports) in uncertain {
            self.pass(from, to, &ports.without(&all_at_stake));
        }
        for (opening, from, to) in on_other_links {
            self.pass(from, to, &at_stake.spared(opening));
        }

        let sure_ports = sure_ports();
        chargeable.sort_by_cached_key(|(opening, ..)| width(&opening.ports));
        let kinds = 1 + self.builder.context.membership.view.roles_with_rules().len();
        let room = MAX_CLAUSES.saturating_sub(self.builder.clause_count() + self.passes.len() + 1);
        for (opening, to, is_admitted) in chargeable.into_iter().take(room.min(MAX_REPEATED_CLAUSES / kinds))
        {
            if is_admitted {
                self.charge(Addresses::Any, to, &opening.ports, opening);
            } else if !covers_all_tcp_or_udp(&opening.ports) {
                let to = self.builder.groups.intersection(&to, &self.claimed);
                self.charge(Addresses::Any, to, &opening.ports.intersection(&sure_ports), opening);
            }
        }
        self.decide_passes();
        let no_rule = self.builder.default_outcome(Reason::NoRule);
        self.builder.decide(Addresses::Any, self.claimed.clone(), &sure_ports, no_rule);
    }

    fn deny_pods(&mut self, opening: &Opening<'_>, [from, mut to]: [Addresses; 2], at_stake: &AtStake) {
        let (rule, mut ports) = (opening.rule, opening.ports.clone());
        if from.parts().0.is_none() {
            self.pass_lifelines();
        }
        // The receiver itself drops what is denied to everyone.
        if rule.from.contains(&Peer::Any) && rule.except.is_empty() {
            to = self.builder.groups.intersection(&to, &self.claimed);
            ports = ports.intersection(&sure_ports());
            if rule.interfaces.is_some() {
                ports = ports.intersection(&at_stake.ports(|_| true));
            }
        }
        // The receiver never knows a workload's pods, so a link with another name must not let them by.
        let links = rule.interfaces.clone().filter(|_| !rule.from.iter().any(|peer| peer.is_workload()));
        self.deny(Clause { links, ..Clause::new(from, to, ports, Outcome::UNCOUNTED) }, rule);
    }

    /// The receiver judges the host's packets itself, but for the ports that it has opened for masqueraded pods.
    fn for_the_host(&mut self, openings: &[Opening<'_>]) -> Option<()> {
        let mut for_pods = Vec::new();
        for opening in openings.iter().filter(|opening| opening.rule.action == Action::Allow) {
            let is_for_all = opening.rule.from.contains(&Peer::Any) && opening.source_ranges.is_none();
            let masqueraded = self.builder.groups.masqueraded(opening);
            if !is_for_all && self.holds_us(&masqueraded) {
                let to = self.claimed_receivers(opening);
                for_pods.extend((to != Addresses::NONE).then_some((opening, to)));
            }
        }
        let (mut at_stake, mut on_other_links) = (AtStake::default(), Vec::new());
        for_pods.iter().for_each(|(opening, _)| at_stake.add(opening));
        let ports = at_stake.ports(|_| true);
        if ports.is_empty() {
            return None;
        }
        // A hostPort of this node must not open a port that another rule opens to pods on every node.
        let certain = for_pods.iter().filter(|(opening, _)| !opening.rule.follows_host_ports());
        let certain_ports: RangeSet<_> = certain.flat_map(|(opening, _)| opening.ports.iter()).collect();
        self.pass_lifelines();
        for opening in
            openings.iter().filter(|opening| opening.ports.overlaps(&ports) && !opening.rule.is_forward_only)
        {
            let of_hosts = |peers: &[Peer]| {
                Vec::from_iter(
                    peers.iter().copied().filter(|&peer| peer != Peer::Pods && !peer.is_workload()),
                )
            };
            let from = self.builder.groups.sources_among(
                opening,
                &of_hosts(&opening.rule.from),
                &of_hosts(&opening.rule.except),
            );
            let (from, to) =
                (self.builder.groups.intersection(&from, &self.own), self.claimed_receivers(opening));
            let (links, ports) = (opening.rule.interfaces.clone(), opening.ports.intersection(&ports));
            if opening.rule.action == Action::Deny {
                self.deny(Clause { links, ..Clause::new(from, to, ports, Outcome::UNCOUNTED) }, opening.rule);
            } else if opening.rule.follows_host_ports() {
                self.pass(from, to, &ports.without(&certain_ports));
            } else {
                on_other_links.extend(links.is_some().then(|| (opening, from.clone(), to.clone())));
                self.pass_on(links, from, to, &ports);
            }
        }
        for (opening, from, to) in on_other_links {
            self.pass(from, to, &at_stake.spared(opening).intersection(&ports));
        }
        for_pods.sort_by_cached_key(|(opening, _)| width(&opening.ports));
        for (opening, to) in for_pods {
            self.charge(self.own.clone(), to, &opening.ports, opening);
        }
        Some(())
    }

    /// The addresses of the nodes that may have an opening.
    fn receivers(&mut self, opening: &Opening<'_>) -> Addresses {
        let roles = opening.rule.roles.as_ref().filter(|_| !self.is_for_a_role_by_flag(opening.rule));
        let StageBuilder { context, ref mut groups, .. } = self.builder;
        let holders = match roles {
            Some(roles) => groups.of_peers(roles.iter().copied().map(PeerGroup::Holders)),
            None => groups.nodes(),
        };
        let to = groups.destinations(opening);
        if groups.hold_the_node(&to) {
            return groups.intersection(&holders, &Addresses::Any);
        }
        let [transit, named] = groups.split_transit(to).map(|to| groups.intersection(&holders, &to));
        match transit == Addresses::NONE {
            true => named,
            false => {
                named.union(&groups.within(&transit, RangeSet::all().without(&context.claimed_addresses())))
            }
        }
    }

    /// Those of an opening's `receivers` that surely let in what it admits.
    fn certain_receivers(&mut self, opening: &Opening<'_>, receivers: &Addresses) -> Addresses {
        // The opening has this node's hostPorts, which another node may not have.
        if opening.rule.follows_host_ports() {
            return Addresses::NONE;
        }
        let is_by_flag = self.is_for_a_role_by_flag(opening.rule);
        let StageBuilder { context, ref mut groups, .. } = self.builder;
        let mut certain = receivers.clone();
        if is_by_flag {
            let holders =
                groups.of_peers(opening.rule.roles.iter().flatten().copied().map(PeerGroup::Holders));
            certain = groups.intersection(&certain, &holders);
        }
        if opening.rule.is_forward_only {
            certain = groups.within(&certain, RangeSet::all().without(&context.claimed_addresses()));
        }
        certain
    }

    fn claimed_receivers(&mut self, opening: &Opening<'_>) -> Addresses {
        let receivers = self.receivers(opening);
        self.builder.groups.intersection(&receivers, &self.claimed)
    }

    /// Whether the rule allows on a role that only `--role` gives. Only the machine itself knows that it has that.
    fn is_for_a_role_by_flag(&self, rule: &Rule) -> bool {
        let roles = &self.builder.context.membership.view.definitions.roles;
        let is_by_flag = |&role: &usize| roles[role].selector.is_none() && roles[role].cidrs.is_empty();
        rule.action == Action::Allow && rule.roles.iter().flatten().any(is_by_flag)
    }

    /// Whether, for an opening, the receiver lets in an address that any pod of this node may send under.
    fn admits_our_pods(&mut self, opening: &Opening<'_>) -> bool {
        let others = Vec::from_iter(opening.rule.from.iter().copied().filter(|peer| !peer.is_workload()));
        let named = self.builder.groups.sources_among(opening, &others, opening.rule.excepted_sources());
        let trusted = self.builder.groups.left_to_senders(opening);
        self.holds_us(&named)
            || self.holds_us(&trusted)
            || self.builder.groups.intersection(&trusted, &self.pods) != Addresses::NONE
    }

    fn holds_us(&mut self, addresses: &Addresses) -> bool {
        self.builder.groups.intersection(addresses, &self.own) != Addresses::NONE
    }

    /// A receiver refuses a policy that cuts one of its lifelines, so the sender must not cut it either.
    fn pass_lifelines(&mut self) {
        if std::mem::replace(&mut self.has_passed_lifelines, true) {
            return;
        }
        let Context { membership, node, .. } = *self.builder.context;
        let servers = &membership.cluster.api_servers;
        let is_control_plane = node.labels.as_ref().is_some_and(|labels| labels.contains_key(CONTROL_PLANE))
            || servers.iter().any(|server| node.addresses.contains(&server.ip()));
        let mut lifelines = vec![(Lifeline::Api, API_PORT)];
        if is_control_plane && self.builder.hook == Hook::HostToOtherNode {
            let etcd = [ETCD_CLIENT_PORT, ETCD_PEER_PORT].map(|port| (Lifeline::Etcd, port));
            lifelines.extend(etcd.into_iter().chain([(Lifeline::Kubelet, KUBELET_PORT)]));
        }
        let is_kept = |lifeline| !membership.view.may_cut.contains(&lifeline);
        let ports = lifelines
            .into_iter()
            .filter(|&(lifeline, _)| is_kept(lifeline))
            .map(|(_, port)| ProtoPort::tcp(port));
        let nodes = self.builder.groups.nodes();
        self.pass(Addresses::Any, nodes.clone(), &RangeSet::of_keys(ports));
        for server in servers.iter().filter(|_| is_kept(Lifeline::Api)) {
            let to = self.builder.groups.within(&nodes, RangeSet::of_keys([server.ip()]));
            self.pass(Addresses::Any, to, &RangeSet::of_keys([ProtoPort::tcp(server.port())]));
        }
    }

    /// The sources, destinations and ports that a rule for hostPorts may open. No node knows another's hostPorts.
    fn unknown_host_ports(&mut self, rule: &Rule) -> Option<(Addresses, Addresses, RangeSet<ProtoPort>)> {
        if rule.action != Action::Allow || !rule.follows_host_ports() {
            return None;
        }
        let with_ports: RangeSet<_> = WITH_PORTS.into_iter().map(ProtoPort::all_of).collect();
        let opening = Opening::of(rule, with_ports.without(&protected_ports()));
        Some((self.builder.pod_sources(&opening, true), self.receivers(&opening), opening.ports))
    }

    fn pass(&mut self, from: Addresses, to: Addresses, ports: &RangeSet<ProtoPort>) {
        self.pass_on(None, from, to, ports);
    }

    fn pass_on(&mut self, links: Links, from: Addresses, to: Addresses, ports: &RangeSet<ProtoPort>) {
        if from != Addresses::NONE && to != Addresses::NONE {
            let passing = self.passes.entry((from, to, links)).or_default();
            *passing = passing.union(ports);
        }
    }

    fn decide_passes(&mut self) {
        for ((from, to, links), ports) in std::mem::take(&mut self.passes) {
            self.builder.add(Clause { links, ..Clause::new(from, to, ports, Outcome::UNCOUNTED) });
        }
    }

    /// Drops what `clause` matches, and counts it under `rule`.
    fn deny(&mut self, clause: Clause, rule: &Rule) {
        if clause.from != Addresses::NONE && clause.to != Addresses::NONE && !clause.ports.is_empty() {
            self.decide_passes();
            let outcome = self.builder.dropped(Outcome::of(rule), Reason::Denied);
            self.builder.add(Clause { outcome, ..clause });
        }
    }

    /// Drops what misses an opening by its source, with the outcome that the receiver would give it.
    fn charge(&mut self, from: Addresses, to: Addresses, ports: &RangeSet<ProtoPort>, opening: &Opening<'_>) {
        if to == Addresses::NONE || ports.is_empty() {
            return;
        }
        self.decide_passes();
        let outcome = match covers_all_tcp_or_udp(&opening.ports) {
            true => self.builder.default_outcome(Reason::NoRule),
            false => self.builder.dropped(Outcome::of(opening.rule), Reason::SourceNotAllowed),
        };
        self.builder.decide(from, to, ports, outcome);
    }
}

/// The ports that the receiver opens to this node or its pods, and so counts on the sender to guard, by the links on
/// which it opens them.
#[derive(Default)]
struct AtStake(IndexMap<Links, Vec<Range<ProtoPort>>>);

impl AtStake {
    fn add(&mut self, opening: &Opening<'_>) {
        self.0.entry(opening.rule.interfaces.clone()).or_default().extend(opening.ports.iter());
    }

    fn ports(&self, is_wanted: impl Fn(&Links) -> bool) -> RangeSet<ProtoPort> {
        self.0.iter().filter(|(links, _)| is_wanted(links)).flat_map(|(_, ports)| ports).copied().collect()
    }

    /// The ports of an opening with `interfaces` that may leave by any link, as the receiver opens them on no others.
    fn spared(&self, opening: &Opening<'_>) -> RangeSet<ProtoPort> {
        opening.ports.without(&self.ports(|links| *links != opening.rule.interfaces))
    }
}

/// The ports at which a packet is surely a request. A CNI may deliver a request past conntrack, and the reply to an
/// ephemeral port then looks like a new flow.
fn sure_ports() -> RangeSet<ProtoPort> {
    let ephemeral = |protocol| Range {
        first: ProtoPort { protocol, port: FIRST_EPHEMERAL_PORT },
        ..ProtoPort::all_of(protocol)
    };
    let unsure = WITH_PORTS.map(ephemeral).into_iter().chain(WITH_TYPES.map(ProtoPort::all_of)).collect();
    RangeSet::all().without(&unsure).union(&pings().into_iter().collect())
}
