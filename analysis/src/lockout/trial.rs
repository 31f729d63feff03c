//! Whom a plan keeps from one need.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rolewall_policy::api::Mode;
use rolewall_policy::net::{ALL_IPV4, ALL_IPV6, Direction, Part, Sighting, Spans};
use rolewall_policy::plan::{Clause, Door, Plan, Series};

use super::machines::Machine;
use super::needs::{Need, Peers};

/// From the ranges for documentation.
const STRANGERS: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1))];

/// A peer that has no way through, with one of its packets and what stops that.
pub struct Loss<'a> {
    /// `None` is anyone.
    pub machine: Option<&'a Machine<'a>>,
    pub packet: Sighting,
    pub outcome: Series,
}

pub struct Trial<'a> {
    need: &'a Need<'a>,
    /// With only the clauses for the need's port.
    plan: Plan,
}

impl<'a> Trial<'a> {
    pub fn new(need: &'a Need<'a>, plan: &Plan) -> Self {
        Self { need, plan: plan.narrowed(need.direction, need.service()) }
    }

    /// In Audit mode, only those that are not lost already.
    pub fn losses(&self, mode: Mode) -> Vec<Loss<'a>> {
        let is_new =
            |loss: &Loss<'a>| mode == Mode::Enforce || self.loss(loss.machine, Mode::Enforce).is_none();
        let anyone = matches!(self.need.peers, Peers::Anyone { .. }).then_some(None);
        let peers = self.need.machines().iter().map(Some).chain(anyone);
        peers.filter_map(|machine| self.loss(machine, mode)).filter(is_new).collect()
    }

    pub fn loss(&self, machine: Option<&'a Machine<'a>>, mode: Mode) -> Option<Loss<'a>> {
        let mut first = None;
        let examples = if machine.is_none() { self.example_sources() } else { Vec::new() };
        for &peer in machine.map_or(&examples[..], |machine| &machine.addresses) {
            for &local in self.need.local.iter().filter(|local| local.is_ipv4() == peer.is_ipv4()) {
                let packet = self.packet(local, peer);
                first.get_or_insert((packet, self.stop(&packet, mode)?));
            }
        }
        // Last, because it looks at every address, and an example nearly always gets through.
        if machine.is_none() && self.need.local.iter().any(|&local| self.admits_anyone(local, mode)) {
            return None;
        }
        first.map(|(packet, outcome)| Loss { machine, packet, outcome: outcome.clone() })
    }

    pub fn packet(&self, local: IpAddr, peer: IpAddr) -> Sighting {
        let direction = self.need.direction;
        let (source, destination) =
            if direction == Direction::Ingress { (peer, local) } else { (local, peer) };
        let service = self.need.service();
        Sighting { direction, source, destination, source_port: 0, service, part: Part::Request }
    }

    /// The outcome that keeps `packet` from getting through, if the policies up to `mode` are enforced.
    pub fn stop(&self, packet: &Sighting, mode: Mode) -> Option<&Series> {
        self.plan.outcomes_of(packet).into_iter().find(|outcome| stops(outcome, mode))
    }

    /// First one that a rule means to let in, as what stops that one is the likeliest fault.
    fn example_sources(&self) -> Vec<IpAddr> {
        let Peers::Anyone { except } = &self.need.peers else { return Vec::new() };
        let allows = |clause: &Clause| self.plan.series[clause.series].allows();
        let stages = self.plan.stages.iter().rev().filter(|stage| stage.door == Door::Ingress);
        let meant = stages
            .flat_map(|stage| stage.rules.groups_of(move |clause| allows(clause).then_some(&clause.from)));
        let first = meant
            .flat_map(Spans::iter)
            .find_map(|span| Some(Spans::from_iter([span]).without(except).iter().next()?.first));
        first.into_iter().chain(STRANGERS).collect()
    }

    fn admits_anyone(&self, local: IpAddr, mode: Mode) -> bool {
        let Peers::Anyone { except } = &self.need.peers else { return false };
        let family = if local.is_ipv4() { ALL_IPV4 } else { ALL_IPV6 };
        let mut stopped: Vec<_> = except.iter().collect();
        for rules in self.plan.stages.iter().map(|stage| &stage.rules) {
            let clauses =
                (0..rules.clauses.len()).filter(|&at| rules.holds(&rules.clauses[at].to, Some(local)));
            let sources = rules.classify_addresses(clauses, |clause| &clause.from).map(|clauses| {
                let outcome = clauses.minimum().map_or(rules.otherwise, |first| rules.clauses[first].series);
                stops(&self.plan.series[outcome], mode)
            });
            stopped.extend(
                sources.within(family).filter(|&(_, class)| sources.classes()[class]).map(|run| run.0),
            );
        }
        !Spans::from_iter(stopped).covers(family)
    }
}

fn stops(outcome: &Series, mode: Mode) -> bool {
    if mode == Mode::Enforce { outcome.drops() } else { !outcome.allows() }
}
