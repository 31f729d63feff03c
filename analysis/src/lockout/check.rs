//! Finding the peers that a plan blocks on the port of one requirement.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rolewall_policy::api::Mode;
use rolewall_policy::net::{ALL_IPV4, ALL_IPV6, Direction, LinkName, Part, RangeSet, SampledPacket};
use rolewall_policy::plan::{Clause, Hook, Outcome, Plan};

use super::links::{Links, on_all};
use super::machines::Machine;
use super::requirements::{RemoteEnd, Requirement};

/// Sources that stand for anyone. They are from the ranges for documentation.
const STRANGERS: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1))];

/// A peer that has no way through, with one of its packets and what stops that.
pub struct BlockedPeer<'a> {
    /// The peer's machine. `None` is anyone.
    pub machine: Option<&'a Machine<'a>>,
    pub packet: SampledPacket,
    pub outcome: Outcome,
}

pub struct PortCheck<'a> {
    requirement: &'a Requirement<'a>,
    /// The plan, with only the clauses for the requirement's port.
    plan: Plan,
    links: Links<'a>,
    /// The links that a peer may use if nothing more is known: one of each kind that the plan tells apart, or for pods,
    /// those of pods.
    example_links: Vec<Option<LinkName>>,
}

impl<'a> PortCheck<'a> {
    pub fn new(requirement: &'a Requirement<'a>, plan: &Plan, links: Links<'a>) -> Self {
        let plan = plan.narrowed(requirement.direction, requirement.proto_port());
        let (links, example_links) = match (plan.depends_on_links(), requirement.is_for_pods()) {
            (false, _) => (Links::UNKNOWN, vec![None]),
            (true, false) => (links, plan.example_links()),
            // A pod has no route before it starts. Other nodes' pods can come as their nodes, but this node's cannot.
            (true, true) => (Links::UNKNOWN, links.of_pods()),
        };
        Self { requirement, plan, links, example_links }
    }

    /// The peers that `mode` blocks. Audit mode leaves out those that Enforce mode blocks already.
    pub fn blocked_peers(&self, mode: Mode) -> Vec<BlockedPeer<'a>> {
        let is_new = |blocked_peer: &BlockedPeer<'a>| {
            mode == Mode::Enforce || self.blocked_peer(blocked_peer.machine, Mode::Enforce).is_none()
        };
        let anyone = matches!(self.requirement.peers, RemoteEnd::Anyone { .. }).then_some(None);
        let peers = self.requirement.machines().iter().map(Some).chain(anyone);
        peers.filter_map(|machine| self.blocked_peer(machine, mode)).filter(is_new).collect()
    }

    pub fn blocked_peer(&self, machine: Option<&'a Machine<'a>>, mode: Mode) -> Option<BlockedPeer<'a>> {
        let mut first = None;
        let examples = if machine.is_none() { self.example_sources() } else { Vec::new() };
        for &peer in machine.map_or(&examples[..], |machine| &machine.addresses) {
            for &local in self.requirement.local.iter().filter(|local| local.is_ipv4() == peer.is_ipv4()) {
                let packet = self.packet(local, peer);
                first.get_or_insert((packet, self.blocking_outcome(&packet, mode)?));
            }
        }
        // This test comes last, because it looks at every address, and an example nearly always gets through.
        if machine.is_none() && self.requirement.local.iter().any(|&local| self.admits_anyone(local, mode)) {
            return None;
        }
        let (mut packet, outcome) = first?;
        if self.requirement.is_for_pods() {
            packet.link = self.example_links[0];
        }
        Some(BlockedPeer { machine, packet, outcome: outcome.clone() })
    }

    pub fn packet(&self, local: IpAddr, peer: IpAddr) -> SampledPacket {
        let direction = self.requirement.direction;
        let (source, destination) =
            if direction == Direction::Ingress { (peer, local) } else { (local, peer) };
        let proto_port = self.requirement.proto_port();
        SampledPacket {
            link: (self.links.route)(peer),
            direction,
            source,
            destination,
            source_port: 0,
            proto_port,
            part: Part::Request,
            hook: None,
        }
    }

    /// The outcome that keeps `packet` from getting through, if the policies up to `mode` are enforced. Unless its link
    /// is known, it must be stopped on each one that it may use.
    pub fn blocking_outcome(&self, packet: &SampledPacket, mode: Mode) -> Option<&Outcome> {
        let on = |link| {
            let outcomes = self.plan.outcomes_of(&SampledPacket { link, ..*packet });
            outcomes.into_iter().map(|(_, outcome)| outcome).find(|outcome| outcome.stops(mode))
        };
        if packet.link.is_some() {
            return on(packet.link);
        }
        let own = self.links.own.iter().filter(|link| link.has_family_of(packet.peer()));
        let own: Vec<_> = own.map(|link| Some(link.name)).collect();
        on_all(if own.is_empty() { &self.example_links } else { &own }, on)
    }

    /// Sources to try. The first is one that a rule means to let in, as what stops it is the likeliest fault.
    fn example_sources(&self) -> Vec<IpAddr> {
        let RemoteEnd::Anyone { except } = &self.requirement.peers else { return Vec::new() };
        let allows = |clause: &Clause| self.plan.outcomes[clause.outcome].allows();
        let stages = self.plan.stages.iter().rev().filter(|stage| stage.hook == Hook::Ingress);
        let meant = stages
            .flat_map(|stage| stage.rules.groups_of(move |clause| allows(clause).then_some(&clause.from)));
        let first = meant
            .flat_map(RangeSet::iter)
            .find_map(|range| Some(RangeSet::from_iter([range]).without(except).iter().next()?.first));
        first.into_iter().chain(STRANGERS).collect()
    }

    fn admits_anyone(&self, local: IpAddr, mode: Mode) -> bool {
        let RemoteEnd::Anyone { except } = &self.requirement.peers else { return false };
        if self.links.own.is_empty() {
            let mut links = self.example_links.iter();
            return links.any(|link| !self.admitted(local, link.as_deref(), mode).without(except).is_empty());
        }
        self.links.own.iter().filter(|link| !link.may_lead_to_pods).any(|link| {
            let admitted = self.admitted(local, Some(&link.name), mode);
            let sources = admitted.without(except);
            !sources.is_empty() && self.links.may_bring(link, &sources, &admitted)
        })
    }

    /// The sources that get through to `local` on one link.
    fn admitted(&self, local: IpAddr, link: Option<&str>, mode: Mode) -> RangeSet<IpAddr> {
        let (family, mut stopped) = (if local.is_ipv4() { ALL_IPV4 } else { ALL_IPV6 }, Vec::new());
        for rules in self.plan.stages.iter().map(|stage| &stage.rules) {
            let applies = |clause: &Clause| clause.applies_on(link) && rules.holds(&clause.to, Some(local));
            let clauses = (0..rules.clauses.len()).filter(|&at| applies(&rules.clauses[at]));
            let sources = rules.classify_addresses(clauses, |clause| &clause.from).map(|clauses| {
                let outcome = clauses.minimum().map_or(rules.otherwise, |first| rules.clauses[first].outcome);
                self.plan.outcomes[outcome].stops(mode)
            });
            stopped.extend(
                sources.within(family).filter(|&(_, class)| sources.classes()[class]).map(|run| run.0),
            );
        }
        RangeSet::from_iter([family]).without(&stopped.into_iter().collect())
    }
}
