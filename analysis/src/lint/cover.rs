//! Whether some rules, alone or together, match all that another one does.
//!
//! The search takes one corner of what is left, finds a rule that holds it, and cuts that rule out.
//! Most searches end at the first corner, which no rule holds.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use rolewall_policy::limits::MAX_RULES_PER_NODE;
use rolewall_policy::net::{ProtoPort, Range};
use rolewall_policy::resolve::Rule;

use super::symbol::{self, PeerSets, Set, Symbol, families, set};

const PORTS: usize = 0;
const FROM: usize = 1;
const TO: usize = 2;
const ROLES: usize = 3;

/// Rules can cut each other into very many pieces, so a search gives up when it has used up its own
/// effort and what others have left. The unit is one rule or one range looked at.
const EFFORT_AT_FIRST: usize = 1 << 20;
const EFFORT_PER_RULE: usize = 2 * MAX_RULES_PER_NODE;

/// Every combination of some ports, sources, destinations and roles.
type Region = [Set; 4];

/// What a rule matches: on each side, the union of some sets.
#[derive(Clone)]
pub struct Shape<'a> {
    rule: &'a Rule,
    sides: [Vec<Set>; 4],
}

impl<'a> Shape<'a> {
    pub fn of(rule: &'a Rule, peers: &mut PeerSets<'_>) -> Self {
        let roles = match &rule.roles {
            Some(roles) => set(roles.iter().map(|&role| Range::one(Symbol::role(role)))),
            None => set([Range::ALL]),
        };
        let from = rule.from.iter().map(|&peer| peers.set(peer, false)).collect();
        let to = rule.to.iter().map(|&peer| peers.set(peer, true)).collect();
        Self { rule, sides: [vec![symbol::ports(rule.ports.iter())], from, to, vec![roles]] }
    }

    /// The address families in which the rule matches every source.
    pub fn open_families(&self) -> Vec<Range<Symbol>> {
        let is_open = |&family: &Range<Symbol>| self.sides[FROM].iter().any(|from| from.covers(family));
        families().into_iter().filter(is_open).collect()
    }

    /// A shape with the same roles and destinations, for one port and other sources.
    pub fn with(&self, proto_port: ProtoPort, from: &[Range<Symbol>]) -> Self {
        let mut shape = self.clone();
        shape.sides[PORTS] = vec![symbol::ports([Range::one(proto_port)])];
        shape.sides[FROM] = vec![set(from.iter().copied())];
        shape
    }

    fn regions(&self) -> impl Iterator<Item = Region> {
        // `any` is narrowed to the two families, because every role or name that it holds has an address too.
        let plain = |all: &Set| if all.covers(Range::ALL) { set(families()) } else { all.clone() };
        let sides = &self.sides;
        let pairs = sides[FROM].iter().flat_map(|from| sides[TO].iter().map(move |to| (from, to)));
        pairs
            .map(move |(from, to)| [sides[PORTS][0].clone(), plain(from), plain(to), sides[ROLES][0].clone()])
    }

    fn holds(&self, corner: &[Symbol; 4]) -> bool {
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
            let outside = side.iter().fold(region[index].clone(), |rest, set| rest.without(set).into());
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
                let (index, pieces) = self.cut(region, &counts)?;
                used.insert(index);
                left.extend(pieces);
            }
        }
        Some(used.into_iter().map(|index| self.shapes[index].rule).collect())
    }

    /// Finds a rule that holds the first corner of `region`, and the pieces that it leaves. A rule that
    /// leaves nothing is preferred.
    fn cut(&mut self, region: Region, counts: impl Fn(&Rule) -> bool) -> Option<(usize, Vec<Region>)> {
        let Self { shapes, everywhere, by_role, effort } = self;
        let mut spend = |cost: usize| effort.checked_sub(cost).map(|rest| *effort = rest);
        let [proto_port, from, to, role] = region.each_ref().map(|set| Some(set.iter().next()?.first));
        let corner = [proto_port?, from?, to?, role?];
        let size: usize = region.iter().map(|set| set.len()).sum();

        let mut holder = None;
        for &index in everywhere.iter().chain(by_role.get(&corner[ROLES]).into_iter().flatten()) {
            spend(1)?;
            let shape = &shapes[index];
            if shape.holds(&corner) && counts(shape.rule) {
                spend(size)?;
                if shape.covers(&region) {
                    return Some((index, Vec::new()));
                }
                holder.get_or_insert(index);
            }
        }
        let (index, shape) = (holder?, &shapes[holder?]);
        // A cut makes new sets, which costs far more than a look.
        spend(8 * shape.sides.iter().flatten().map(|set| size + set.len()).sum::<usize>())?;
        Some((index, shape.cut_from(region)))
    }
}
