//! A plan, and its stages. Each stage is one hook's rules in one mode.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::net::IpAddr;

use jiff::Timestamp;

use super::link_classes::LinkClasses;
use super::outcome::{Outcome, OutcomeId};
use super::rules::{Clause, Delivery, Rules};
use crate::api::Mode;
use crate::net::{Direction, Hook, LinkName, Part, ProtoPort, RangeSet, SampledPacket};

pub const LOOPBACK: &str = "lo";

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Plan {
    pub roles: Vec<RoleSummary>,
    /// The addresses that the node holds.
    pub own_addresses: RangeSet<IpAddr>,
    /// Every outcome that a packet can have, whether or not a clause leads to it.
    pub outcomes: Vec<Outcome>,
    /// At each hook, the enforced stage comes before the audited one.
    pub stages: Vec<Stage>,
    /// When the next of the plan's rules expires.
    pub valid_until: Option<Timestamp>,
    /// How many groups of published ports found no room, and so are closed.
    pub openings_left_out: usize,
}

impl Plan {
    /// A hook has at most two stages. A packet that one passes goes on to the next, and with none it passes.
    pub fn stages_at(&self, hook: Hook) -> impl Iterator<Item = &Stage> {
        self.stages.iter().filter(move |stage| stage.hook == hook)
    }

    /// The outcome at each stage that a packet reaches, up to the one that drops it, if it is no reply. An
    /// unknown address is the node's own, and matches only clauses that take any, or the node itself. The link is
    /// one that no rule names; see [`Self::on_link`].
    pub fn evaluate(
        &self,
        direction: Direction,
        delivery: Delivery,
        [from, to]: [Option<IpAddr>; 2],
        proto_port: ProtoPort,
    ) -> Vec<(&Stage, &Outcome)> {
        let hooks = Hook::USUAL.into_iter().filter(|hook| hook.is_crossed_by(direction, delivery));
        self.evaluate_at(hooks, [from, to], proto_port, None)
    }

    pub fn evaluate_at(
        &self,
        hooks: impl Iterator<Item = Hook>,
        [from, to]: [Option<IpAddr>; 2],
        proto_port: ProtoPort,
        link: Option<&str>,
    ) -> Vec<(&Stage, &Outcome)> {
        let mut outcomes = Vec::new();
        for stage in hooks.flat_map(|hook| self.stages_at(hook)) {
            let clause = stage.rules.first_match([from, to], proto_port, link);
            let outcome = &self.outcomes
                [clause.map_or_else(|| stage.rules.fallback(proto_port), |clause| clause.outcome)];
            outcomes.push((stage, outcome));
            if outcome.drops() {
                break;
            }
        }
        outcomes
    }

    /// Evaluates `packet` at each hook that it could reach.
    pub fn outcomes_of(&self, packet: &SampledPacket) -> Vec<(&Stage, &Outcome)> {
        let SampledPacket { direction, source, destination, proto_port, part, hook, .. } = *packet;
        if part == Part::Malformed {
            let first = self.stages.iter().find(|stage| stage.hook.direction() == direction);
            return Vec::from_iter(first.map(|stage| (stage, &self.outcomes[stage.malformed])));
        }
        let ends = [Some(source), Some(destination)];
        let usual = Hook::USUAL.into_iter().filter(|usual| hook.is_none() && usual.direction() == direction);
        self.evaluate_at(usual.chain(hook), ends, proto_port, packet.link.as_deref())
    }

    /// Evaluates `packet` only where it enters or leaves the node, or at the hook that sampled it.
    pub fn first_outcomes_of(&self, packet: &SampledPacket) -> Vec<(&Stage, &Outcome)> {
        let usual = if packet.direction == Direction::Ingress { Hook::Ingress } else { Hook::Egress };
        self.outcomes_of(&SampledPacket { hook: packet.hook.or(Some(usual)), ..*packet })
    }

    /// A name for each kind of link that the plan tells apart, with `None` first. Loopback is never filtered, so it is
    /// not among them.
    pub fn example_links(&self) -> Vec<Option<LinkName>> {
        let clauses = self.stages.iter().flat_map(|stage| &stage.rules.clauses);
        let mut examples = LinkClasses::new(clauses.filter_map(|clause| clause.links.as_deref())).examples;
        examples.retain(|name| name.as_deref() != Some(LOOPBACK));
        examples
    }

    pub fn depends_on_links(&self) -> bool {
        self.stages.iter().any(|stage| stage.rules.depend_on_links())
    }

    /// The plan for the packets of one link. `None` is a link that no rule names.
    pub fn on_link(&self, link: Option<&str>) -> Cow<'_, Self> {
        let mut plan = Cow::Borrowed(self);
        if self.depends_on_links() {
            plan.to_mut().stages.iter_mut().for_each(|stage| stage.rules = stage.rules.on_link(link));
        }
        plan
    }

    /// The destinations that enforced ingress rules open by name in `to`, apart from the node itself.
    pub fn named_destinations(&self) -> RangeSet<IpAddr> {
        let mut named = Vec::new();
        for Stage { rules, .. } in self.stages_at(Hook::Ingress).filter(|stage| stage.mode == Mode::Enforce) {
            let mut groups = BTreeSet::<usize>::new();
            for clause in rules.clauses.iter().filter(|clause| self.outcomes[clause.outcome].allows()) {
                groups.extend(clause.to.ids());
            }
            let groups = groups.into_iter().map(|group| &rules.groups[group]);
            let beyond = groups.filter(|group| group.only != Some(Delivery::Local));
            named.extend(beyond.flat_map(|group| group.addresses.iter()));
        }
        named.into_iter().collect()
    }

    /// A smaller plan that gives the same outcomes for this one port. It takes every packet that arrives to
    /// be for the node itself, since a listener may be bound to a floating address that is elsewhere for now.
    pub fn narrowed(&self, direction: Direction, proto_port: ProtoPort) -> Self {
        let narrow = |stage: &Stage| {
            let Rules { clauses, groups, .. } = &stage.rules;
            let clauses = clauses.iter().filter(|clause| clause.ports.contains(proto_port));
            let delivery = if direction == Direction::Ingress { Delivery::Local } else { Delivery::Transit };
            let for_delivery =
                |clause: &Clause| Clause { to: stage.rules.destinations(clause, delivery), ..clause.clone() };
            let rules = Rules {
                clauses: clauses.map(for_delivery).collect(),
                fallbacks: Vec::new(),
                otherwise: stage.rules.fallback(proto_port),
                groups: groups.clone(),
            };
            Stage { rules, scope: None, ..*stage }
        };
        let is_crossed =
            |stage: &&Stage| Hook::USUAL.contains(&stage.hook) && stage.hook.direction() == direction;
        let stages = self.stages.iter().filter(is_crossed).map(narrow);
        Self { outcomes: self.outcomes.clone(), stages: stages.collect(), ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stage {
    pub hook: Hook,
    pub mode: Mode,
    pub rules: Rules,
    pub malformed: OutcomeId,
    /// The packets that the stage is for, if it is not for all that cross its hook.
    pub scope: Option<Scope>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scope {
    /// At [`Hook::PodToOwnNode`] these are sources. Elsewhere they are destinations before NAT.
    pub addresses: RangeSet<IpAddr>,
    /// The ports after NAT.
    pub ports: RangeSet<ProtoPort>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RoleSummary {
    pub name: String,
    /// Whether this node has the role.
    pub held: bool,
    /// How many Nodes have the role.
    pub members: usize,
}
