//! What one node's plan drops and limits, port by port and link by link.

use rolewall_policy::api::Mode;
use rolewall_policy::net::{Direction, IndexSet, Rate};
use rolewall_policy::plan::{AddressGroup, Addresses, Clause, Delivery, Hook, Plan, Stage};

use super::atoms::{Set, both, without};
use super::pairs::{Block, Pairs};
use super::row::Way;
use super::space::Space;

/// A plan's stages of one mode, in terms of atoms. A hook with no stage drops nothing.
pub struct Stages {
    ingress: Steps,
    sockets: Steps,
    egress: Steps,
}

impl Stages {
    pub fn new(plan: &Plan, mode: Mode, space: &Space) -> Self {
        let [ingress, sockets, egress] = Hook::USUAL.map(|hook| {
            let stage = plan.stages_at(hook).find(|stage| stage.mode == mode);
            stage.map(|stage| Steps::new(plan, stage, space)).unwrap_or_default()
        });
        Self { ingress, sockets, egress }
    }

    pub fn filters_egress(&self) -> bool {
        !self.egress.steps.is_empty()
    }

    /// Whether both have the same steps for `port`. This quick test spares most of the work on a small
    /// change, but may miss that different steps agree.
    pub fn agrees_with(&self, other: &Self, port: usize) -> bool {
        [(&self.ingress, &other.ingress), (&self.sockets, &other.sockets), (&self.egress, &other.egress)]
            .iter()
            .all(|(one, other)| one.about(port).eq(other.about(port)))
    }

    /// Splits `groups` of links, until these stages treat the links of each alike on `port`.
    pub fn split_links(&self, mut groups: Vec<Set>, port: usize) -> Vec<Set> {
        let stages = [&self.ingress, &self.sockets, &self.egress].into_iter().filter(|stage| stage.has_links);
        for links in stages.flat_map(|stage| stage.about(port)).filter_map(|step| step.links.as_ref()) {
            let parts = groups.iter().flat_map(|group| [both(group, links), without(group, links)]);
            groups = parts.filter(|part| !part.is_clear()).collect();
        }
        groups
    }

    pub fn drops(&self, port: usize, link: usize) -> Drops {
        let dropped = |steps: &Steps| steps.pairs(port, link, |step| step.drops);
        let forwarded = dropped(&self.ingress);
        let local = dropped(&self.sockets).with(&forwarded);
        let mut limits = Vec::new();
        for (direction, steps) in [(Direction::Ingress, &self.ingress), (Direction::Egress, &self.egress)] {
            let rates: IndexSet<_> = steps.about(port).filter_map(|step| step.limit).collect();
            let limited = |rate| (direction, rate, steps.pairs(port, link, |step| step.limit == Some(rate)));
            limits.extend(rates.into_iter().map(limited));
        }
        Drops { forwarded, local, egress: dropped(&self.egress), limits }
    }
}

/// The pairs that are dropped on one atom of ports, and one of links.
pub struct Drops {
    forwarded: Pairs,
    /// The pairs that are kept from the node's own sockets. They include all of `forwarded`.
    local: Pairs,
    egress: Pairs,
    /// The pairs that are dropped only past a rate.
    limits: Vec<(Direction, Rate, Pairs)>,
}

impl Drops {
    pub fn everything(space: &Space) -> Self {
        let (mut all, any) = (Pairs::default(), space.addresses.any());
        all.add(&Block { to: space.addresses.destinations(&any, None), from: any });
        Self { forwarded: all.clone(), local: all.clone(), egress: all, limits: Vec::new() }
    }

    pub fn has_limits(&self) -> bool {
        !self.limits.is_empty()
    }

    /// What either drops at any rate.
    pub fn with(&self, other: &Self) -> Self {
        Self {
            forwarded: self.forwarded.clone().with(&other.forwarded),
            local: self.local.clone().with(&other.local),
            egress: self.egress.clone().with(&other.egress),
            limits: Vec::new(),
        }
    }

    /// Splits `pairs` that pass by the limit that they pass under.
    pub fn by_limit(&self, way: Way, mut pairs: Pairs) -> Vec<(Option<Rate>, Pairs)> {
        let mut parts = Vec::new();
        for (_, rate, limited) in self.limits.iter().filter(|(direction, ..)| *direction == way.direction) {
            parts.push((Some(*rate), pairs.clone().within(limited)));
            pairs = pairs.without(limited);
        }
        parts.insert(0, (None, pairs));
        parts
    }

    /// The pairs that `self` drops and `other` passes. No pair is in two of the ways of ingress.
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
    /// `None` is every link.
    links: Option<Set>,
    drops: bool,
    limit: Option<Rate>,
}

/// One stage's clauses, and then its fallbacks.
#[derive(Default)]
struct Steps {
    steps: Vec<Step>,
    /// For each atom of the ports, the steps that hold it.
    by_port: Vec<Set>,
    has_links: bool,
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
        let for_all = |(ports, outcome)| Clause::new(Addresses::Any, Addresses::Any, ports, outcome);
        let fallbacks: Vec<_> = rules.fallbacks.iter().cloned().map(for_all).collect();

        let count = rules.clauses.len() + rules.fallbacks.len();
        let (mut steps, mut by_port) = (Vec::new(), vec![Set::with_capacity(count); space.ports.count()]);
        for Clause { from, to, ports, links, outcome, limit } in rules.clauses.iter().chain(&fallbacks) {
            space.ports.set(ports.iter()).ones().for_each(|port| by_port[port].insert(steps.len()));
            let block = Block {
                from: atoms_of(from, &sources, &any_source),
                to: atoms_of(to, &destinations, &any_destination),
            };
            steps.push(Step {
                block,
                links: links.as_deref().map(|globs| space.links.set(Some(globs))),
                drops: !plan.outcomes[*outcome].allows(),
                limit: limit.map(|limit| limit.rate),
            });
        }
        Self { steps, by_port, has_links: rules.depend_on_links() }
    }

    fn about(&self, port: usize) -> impl DoubleEndedIterator<Item = &Step> {
        self.by_port.get(port).into_iter().flat_map(Set::ones).map(|step| &self.steps[step])
    }

    /// The pairs that a step decides which `is_wanted`. The first step that matches decides, so each is laid over
    /// those that come after it.
    fn pairs(&self, port: usize, link: usize, is_wanted: impl Fn(&Step) -> bool) -> Pairs {
        let mut pairs = Pairs::default();
        for step in self.about(port).rev().filter(|step| step.links.as_ref().is_none_or(|links| links[link]))
        {
            if is_wanted(step) { pairs.add(&step.block) } else { pairs.remove(&step.block) }
        }
        pairs
    }
}

/// `groups` has the atoms of each of a stage's groups.
fn atoms_of(addresses: &Addresses, groups: &[Set], any: &Set) -> Set {
    let (included, excepted) = addresses.parts();
    let mut atoms = if included.is_some() { Set::with_capacity(any.len()) } else { any.clone() };
    addresses.ids().iter().for_each(|&group| atoms.union_with(&groups[group]));
    excepted.iter().for_each(|&group| atoms.difference_with(&groups[group]));
    atoms
}
