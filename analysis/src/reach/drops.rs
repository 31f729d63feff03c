//! What one node's plan drops, service by service.

use rolewall_policy::api::Mode;
use rolewall_policy::plan::{AddressGroup, Addresses, Delivery, Door, Plan, Stage};

use super::atoms::Set;
use super::pairs::{Block, Pairs};
use super::row::Way;
use super::space::Space;

/// A plan's stages of one mode, in terms of atoms. A door with no stage drops nothing.
pub struct Doors {
    ingress: Steps,
    sockets: Steps,
    egress: Steps,
}

impl Doors {
    pub fn new(plan: &Plan, mode: Mode, space: &Space) -> Self {
        let [ingress, sockets, egress] = [Door::Ingress, Door::Sockets, Door::Egress].map(|door| {
            let stage = plan.stages_at(door).find(|stage| stage.mode == mode);
            stage.map(|stage| Steps::new(plan, stage, space)).unwrap_or_default()
        });
        Self { ingress, sockets, egress }
    }

    pub fn judges_egress(&self) -> bool {
        !self.egress.steps.is_empty()
    }

    /// A quick test, which spares most of the work on a small change. It may miss that they agree.
    pub fn agrees_with(&self, other: &Self, service: usize) -> bool {
        [(&self.ingress, &other.ingress), (&self.sockets, &other.sockets), (&self.egress, &other.egress)]
            .iter()
            .all(|(one, other)| one.about(service).eq(other.about(service)))
    }

    pub fn drops(&self, service: usize) -> Drops {
        let forwarded = self.ingress.drops(service);
        let local = self.sockets.drops(service).with(&forwarded);
        Drops { forwarded, local, egress: self.egress.drops(service) }
    }
}

/// The pairs that are dropped on one service.
pub struct Drops {
    forwarded: Pairs,
    /// It holds all of `forwarded`.
    local: Pairs,
    egress: Pairs,
}

impl Drops {
    pub fn everything(space: &Space) -> Self {
        let (mut all, any) = (Pairs::default(), space.addresses.any());
        all.add(&Block { to: space.addresses.destinations(&any, None), from: any });
        Self { forwarded: all.clone(), local: all.clone(), egress: all }
    }

    /// What this drops and `other` passes. No pair is in two of the ways of ingress.
    pub fn passed_by(&self, other: &Self) -> [(Way, Pairs); 4] {
        let ingress = self.forwarded.clone().without(&other.local);
        let forwarded = self.forwarded.clone().without(&other.forwarded).without(&ingress);
        let local = self.local.clone().without(&other.local).without(&ingress);
        let egress = self.egress.clone().without(&other.egress);
        [(Way::INGRESS, ingress), (Way::FORWARDED, forwarded), (Way::LOCAL, local), (Way::EGRESS, egress)]
    }
}

#[derive(PartialEq, Eq)]
struct Step {
    block: Block,
    drops: bool,
}

/// One stage's clauses, and then its fallbacks.
#[derive(Default)]
struct Steps {
    steps: Vec<Step>,
    /// For each atom of the services, the steps that hold it.
    by_service: Vec<Set>,
}

impl Steps {
    fn new(plan: &Plan, stage: &Stage, space: &Space) -> Self {
        let rules = &stage.rules;
        let atoms = &space.addresses;
        let of_group = |group: &AddressGroup| match group.only {
            Some(Delivery::Local) => atoms.any(),
            _ => atoms.set(&group.addresses),
        };
        let sources: Vec<_> = rules.groups.iter().map(of_group).collect();
        let as_destinations = |(set, group): (&Set, &AddressGroup)| atoms.destinations(set, group.only);
        let destinations: Vec<_> = sources.iter().zip(&rules.groups).map(as_destinations).collect();
        let (any_source, any_destination) = (atoms.any(), atoms.destinations(&atoms.any(), None));
        let clauses = rules.clauses.iter().map(|c| (&c.from, &c.to, &c.services, c.series));
        let any = &Addresses::Any;
        let fallbacks = rules.fallbacks.iter().map(|(services, series)| (any, any, services, *series));

        let count = rules.clauses.len() + rules.fallbacks.len();
        let (mut steps, mut by_service) = (Vec::new(), vec![Set::with_capacity(count); space.ports.count()]);
        for (from, to, services, series) in clauses.chain(fallbacks) {
            space
                .ports
                .set(services.iter())
                .ones()
                .for_each(|service| by_service[service].insert(steps.len()));
            let block = Block {
                from: union(from, &sources, &any_source),
                to: union(to, &destinations, &any_destination),
            };
            steps.push(Step { block, drops: !plan.series[series].allows() });
        }
        Self { steps, by_service }
    }

    fn about(&self, service: usize) -> impl DoubleEndedIterator<Item = &Step> {
        self.by_service.get(service).into_iter().flat_map(Set::ones).map(|step| &self.steps[step])
    }

    /// The first step that matches decides, so each is laid over those that come after it.
    fn drops(&self, service: usize) -> Pairs {
        let mut dropped = Pairs::default();
        for Step { block, drops } in self.about(service).rev() {
            if *drops { dropped.add(block) } else { dropped.remove(block) }
        }
        dropped
    }
}

/// `groups` has the atoms of each of a stage's groups.
fn union(addresses: &Addresses, groups: &[Set], any: &Set) -> Set {
    let Addresses::In(some) = addresses else { return any.clone() };
    let mut union = Set::with_capacity(any.len());
    some.iter().for_each(|&group| union.union_with(&groups[group]));
    union
}
