//! Whether some rules, alone or together, match all that another one does.
//!
//! The search takes one corner of what is left, finds a rule that holds it, and cuts that rule out.
//! Most searches end at the first corner, which no rule holds.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use rolewall_policy::limits::MAX_RULES_PER_NODE;
use rolewall_policy::net::{Direction, ProtoPort, Range, RangeSet};
use rolewall_policy::resolve::Rule;

use super::symbol::{self, PeerSets, Set, Symbol, families, is_fixed, set};

const PORTS: usize = 0;
const FROM: usize = 1;
const TO: usize = 2;
const ROLES: usize = 3;
const LINKS: usize = 4;

/// Rules can cut each other into very many pieces, so a search gives up when it has used up its own
/// effort and what others have left. The unit is one rule or one range looked at.
const EFFORT_AT_FIRST: usize = 1 << 20;
const EFFORT_PER_RULE: usize = 2 * MAX_RULES_PER_NODE;

/// Every combination of some ports, sources, destinations, roles and links.
type Region = [Set; 5];

/// What a rule matches: on each side, the union of some sets, less what it leaves out of its peer.
#[derive(Clone)]
pub struct Shape<'a> {
    rule: &'a Rule,
    sides: [Vec<Set>; 5],
    excepted: Vec<Set>,
}

impl<'a> Shape<'a> {
    pub fn of(rule: &'a Rule, peers: &mut PeerSets<'_>) -> Self {
        let roles = match &rule.roles {
            Some(roles) => set(roles.iter().map(|&role| Range::one(Symbol::role(role)))),
            None => set([Range::ALL]),
        };
        let from = rule.from.iter().map(|&peer| peers.set(peer, false)).collect();
        let to = rule.to.iter().map(|&peer| peers.set(peer, true)).collect();
        let sides = [vec![symbol::ports(rule.ports.iter())], from, to, vec![roles], vec![peers.links(rule)]];
        let excepted = rule.except.iter().map(|&peer| peers.set(peer, rule.direction == Direction::Egress));
        Self { rule, sides, excepted: excepted.collect() }
    }

    pub fn without_except(self) -> Self {
        Self { excepted: Vec::new(), ..self }
    }

    pub fn on_every_link(mut self) -> Self {
        self.sides[LINKS] = vec![set([Range::ALL])];
        self
    }

    pub fn is_empty(&self) -> bool {
        self.regions().next().is_none()
    }

    fn peer_side(&self) -> usize {
        self.rule.direction.peer_and_own(FROM, TO).0
    }

    /// The part of the shape that is for one port, and for peers among `peers`.
    pub fn part(&self, proto_port: ProtoPort, peers: &Set) -> Self {
        let mut shape = self.clone();
        shape.sides[PORTS] = vec![symbol::ports([Range::one(proto_port)])];
        shape.sides[self.peer_side()].iter_mut().for_each(|set| *set = set.intersection(peers).into());
        shape
    }

    /// What the shape surely matches of `other`, with nothing left to leave out. A Node or a pod may come to be at any
    /// address, so one that is left out may be anywhere, and no other is sure to escape what is left out.
    fn sure_part(&self, other: &Shape<'_>) -> Option<Cow<'_, Self>> {
        let holes = self.excepted.iter().map(|hole| without(hole, &other.excepted));
        let holes: Vec<_> = holes.filter(|hole| !hole.is_empty()).collect();
        let mut shape = Cow::Borrowed(self);
        if !holes.is_empty() {
            holes.iter().all(|hole| is_fixed(hole)).then_some(())?;
            let fixed = RangeSet::from_iter(families());
            let peers = shape.to_mut().sides[self.peer_side()].iter_mut();
            peers.for_each(|set| *set = without(&set.intersection(&fixed).into(), &holes));
        }
        Some(shape)
    }

    /// The address families in which the rule matches every source.
    pub fn open_families(&self) -> Vec<Range<Symbol>> {
        let is_open = |&family: &Range<Symbol>| self.sides[FROM].iter().any(|from| from.covers(family));
        families().into_iter().filter(is_open).collect()
    }

    /// A shape with the same roles, destinations and links, for one port and other sources.
    pub fn with(&self, proto_port: ProtoPort, from: &[Range<Symbol>]) -> Self {
        let mut shape = self.clone().without_except();
        shape.sides[PORTS] = vec![symbol::ports([Range::one(proto_port)])];
        shape.sides[FROM] = vec![set(from.iter().copied())];
        shape
    }

    fn regions(&self) -> impl Iterator<Item = Region> {
        // `any` is narrowed to the two families, because every role or name that it holds has an address too.
        let plain = |all: &Set| if all.covers(Range::ALL) { set(families()) } else { all.clone() };
        let sides = &self.sides;
        let pairs = sides[FROM].iter().flat_map(|from| sides[TO].iter().map(move |to| (from, to)));
        let region = move |(from, to)| {
            let [ports, roles, links] = [PORTS, ROLES, LINKS].map(|side| sides[side][0].clone());
            let mut region = [ports, plain(from), plain(to), roles, links];
            region[self.peer_side()] = without(&region[self.peer_side()], &self.excepted);
            region
        };
        pairs.map(region).filter(|region| !region[self.peer_side()].is_empty())
    }

    fn holds(&self, corner: &[Symbol; 5]) -> bool {
        self.sides.iter().zip(corner).all(|(side, &symbol)| side.iter().any(|set| set.contains(symbol)))
    }

    fn covers(&self, region: &Region) -> bool {
        let covers =
            |set: &Set, part: &Set| Rc::ptr_eq(set, part) || part.iter().all(|range| set.covers(range));
        self.sides.iter().zip(region).all(|(side, part)| side.iter().any(|set| covers(set, part)))
    }

    /// The pieces of `region` that are left once this shape is cut out.
    fn cut_from(&self, mut region: Region) -> Vec<Region> {
        let mut pieces = Vec::new();
        for (index, side) in self.sides.iter().enumerate() {
            let outside = without(&region[index], side);
            if !outside.is_empty() {
                let mut piece = region.clone();
                region[index] = region[index].without(&outside).into();
                piece[index] = outside;
                pieces.push(piece);
            }
        }
        pieces
    }
}

fn without(set: &Set, holes: &[Set]) -> Set {
    holes.iter().fold(set.clone(), |rest, hole| rest.without(hole).into())
}

/// The rules that may do the covering.
pub struct CoverSearch<'a> {
    shapes: Vec<Shape<'a>>,
    /// This and `by_role` hold indices into `shapes`, so that a search meets only the rules of one node.
    everywhere: Vec<usize>,
    by_role: HashMap<Symbol, Vec<usize>>,
    effort: usize,
}

impl<'a> CoverSearch<'a> {
    pub fn new() -> Self {
        Self { shapes: Vec::new(), everywhere: Vec::new(), by_role: HashMap::new(), effort: EFFORT_AT_FIRST }
    }

    pub fn add(&mut self, shape: Shape<'a>) {
        let index = self.shapes.len();
        self.everywhere.extend(shape.rule.roles.is_none().then_some(index));
        for &role in shape.rule.roles.iter().flatten() {
            self.by_role.entry(Symbol::role(role)).or_default().push(index);
        }
        self.shapes.push(shape);
    }

    /// Finds rules that `counts` accepts, and that between them match all of `shape`.
    pub fn find(&mut self, shape: &Shape<'_>, counts: impl Fn(&Rule) -> bool) -> Option<Vec<&'a Rule>> {
        self.effort += EFFORT_PER_RULE;
        let mut used = BTreeSet::new();
        for region in shape.regions() {
            let mut left = vec![region];
            while let Some(region) = left.pop() {
                let (index, pieces) = self.cut(shape, region, &counts)?;
                used.insert(index);
                left.extend(pieces);
            }
        }
        Some(used.into_iter().map(|index| self.shapes[index].rule).collect())
    }

    /// Finds a rule that holds the first corner of a `region` of `whole`, and the pieces that it leaves. A rule
    /// that leaves nothing is preferred.
    fn cut(
        &mut self,
        whole: &Shape<'_>,
        region: Region,
        counts: impl Fn(&Rule) -> bool,
    ) -> Option<(usize, Vec<Region>)> {
        let Self { shapes, everywhere, by_role, effort } = self;
        let mut spend = |cost: usize| effort.checked_sub(cost).map(|rest| *effort = rest);
        let [proto_port, from, to, role, link] = region.each_ref().map(|set| Some(set.iter().next()?.first));
        let corner = [proto_port?, from?, to?, role?, link?];
        let size: usize = region.iter().map(|set| set.len()).sum();

        let mut holder = None;
        for &index in everywhere.iter().chain(by_role.get(&corner[ROLES]).into_iter().flatten()) {
            spend(1)?;
            let shape = &shapes[index];
            if shape.holds(&corner) && counts(shape.rule) {
                let lists = shape.excepted.iter().chain(&shape.sides[shape.peer_side()]);
                spend(size + if shape.excepted.is_empty() { 0 } else { lists.map(|set| set.len()).sum() })?;
                let Some(shape) = shape.sure_part(whole).filter(|shape| shape.holds(&corner)) else {
                    continue;
                };
                if shape.covers(&region) {
                    return Some((index, Vec::new()));
                }
                holder.get_or_insert((index, shape));
            }
        }
        let (index, shape) = holder?;
        // A cut makes new sets, which costs far more than a look.
        spend(8 * shape.sides.iter().flatten().map(|set| size + set.len()).sum::<usize>())?;
        Some((index, shape.cut_from(region)))
    }
}
