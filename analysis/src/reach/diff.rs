//! What a change of policies opens and closes.

use indexmap::IndexMap;
use jiff::Timestamp;
use rolewall_policy::api::Mode;
use rolewall_policy::cluster::{Objects, Snapshot};
use rolewall_policy::plan::{CompileError, Plan};
use rolewall_policy::resolve::PolicySet;

use super::atoms::Set;
use super::drops::{Drops, Stages};
use super::pairs::{Block, Pairs};
use super::published_diff::published_changes;
use super::receivers::Receivers;
use super::row::{Change, Kind, Reach};
use super::side::Side;
use super::space::Space;
use super::{links, published};
use crate::synthetic_nodes::SyntheticNodes;

/// The rows of what opens and closes. There are none when every receiver passes the same packets under the same
/// limits, both as enforced and as audited, and the rules that follow objects are written alike.
pub fn diff(
    old: &PolicySet,
    new: &PolicySet,
    cluster: Option<&Snapshot>,
    objects: &Objects,
    now: Timestamp,
) -> Result<Vec<Reach>, CompileError> {
    let are_made_up = cluster.is_none();
    let synthetic = if are_made_up { SyntheticNodes::new(&[old, new]) } else { SyntheticNodes::default() };
    let cluster = &published::with_objects(cluster.unwrap_or(&synthetic.cluster), objects, &[old, new]);
    // Where the sides have different names for one thing, the first is used.
    let sides = [Side::new("new", new, cluster, now), Side::new("old", old, cluster, now)];
    let receivers = Receivers::new(&sides, cluster.nodes(), are_made_up);
    let space = Space::new(&sides, synthetic.addresses());

    let mut by_port = IndexMap::<_, Set>::new();
    for (receiver, identity) in receivers.identities().enumerate() {
        let plans = [sides[1].plan(identity)?, sides[0].plan(identity)?];
        for cell in changes(&plans, [old, new].map(|side| side.has(Mode::Audit)), &space) {
            by_port.entry(cell).or_insert_with(|| receivers.none()).insert(receiver);
        }
    }
    let mut rows = IndexMap::<_, Set>::new();
    for (Cell { kind, block, links, port }, on) in by_port {
        rows.entry((kind, block, links, on)).or_insert_with(|| space.ports.none()).insert(port);
    }
    rows.sort_by_key(|(kind, ..), _| (kind.change, kind.way));

    let (mut writer, mut names) = (space.writer(&sides, &synthetic), receivers.vocabulary(&sides));
    let rows = rows
        .iter()
        .map(|((kind, block, links, on), ports)| writer.row(*kind, names.describe(on), block, ports, links));
    let mut rows: Vec<_> = rows.chain(published_changes([&sides[1], &sides[0]], now)).collect();
    rows.sort_by_key(|row| row.change);
    Ok(rows)
}

#[derive(PartialEq, Eq, Hash)]
struct Cell {
    kind: Kind,
    block: Block,
    links: Set,
    port: usize,
}

/// What changes at one receiver, from its old plan to its new one.
fn changes(plans: &[Plan; 2], audits: [bool; 2], space: &Space) -> Vec<Cell> {
    let enforced = plans.each_ref().map(|plan| Stages::new(plan, Mode::Enforce, space));
    let audited = [0, 1].map(|side| audits[side].then(|| Stages::new(&plans[side], Mode::Audit, space)));
    let as_if = [0, 1].map(|side| audited[side].as_ref().unwrap_or(&enforced[side]));

    let (everything, mut cells) = (Drops::everything(space), Vec::new());
    for port in 0..space.ports.count() {
        let differ = |[old, new]: &[&Stages; 2]| !old.agrees_with(new, port);
        let real = Some(enforced.each_ref()).filter(differ);
        let would = Some(as_if).filter(|stages| audits.contains(&true) && differ(stages));
        if real.or(would).is_none() {
            continue;
        }
        let on_link = |link| {
            let moved = |stages: [&Stages; 2]| moved(stages.map(|side| side.drops(port, link)), &everything);
            let [real, mut would] = [real, would].map(|stages| stages.map(moved).unwrap_or_default());
            for (kind, pairs) in &mut would {
                if let Some((_, real)) = real.iter().find(|(other, _)| other == kind) {
                    *pairs = std::mem::take(pairs).without(real);
                }
                kind.change = kind.change.map(Change::audited);
            }
            real.into_iter().chain(would).collect()
        };
        let stages = real.into_iter().chain(would).flatten();
        let groups = stages.fold(vec![space.links.set(None)], |groups, side| side.split_links(groups, port));
        let blocks = links::blocks(groups, on_link, &space.addresses);
        cells.extend(blocks.into_iter().map(|(kind, block, links)| Cell { kind, block, links, port }));
    }
    cells
}

/// The pairs that open, that close, and that pass under another limit.
fn moved([old, new]: [Drops; 2], everything: &Drops) -> Vec<(Kind, Pairs)> {
    let mut moved = Vec::new();
    let mut add = |change, way, [old_limit, limit]: [_; 2], pairs| {
        moved.push((Kind { change: Some(change), way, limit, old_limit }, pairs));
    };
    for (way, pairs) in old.passed_by(&new) {
        for (limit, pairs) in new.by_limit(way, pairs) {
            add(Change::Opens, way, [None, limit], pairs);
        }
    }
    for (way, pairs) in new.passed_by(&old) {
        add(Change::Closes, way, [None, None], pairs);
    }
    let kept = (old.has_limits() || new.has_limits()).then(|| everything.passed_by(&old.with(&new)));
    for (way, pairs) in kept.into_iter().flatten() {
        for (old_limit, pairs) in old.by_limit(way, pairs) {
            for (limit, pairs) in
                new.by_limit(way, pairs).into_iter().filter(|(limit, _)| *limit != old_limit)
            {
                add(Change::ChangesLimit, way, [old_limit, limit], pairs);
            }
        }
    }
    moved
}
