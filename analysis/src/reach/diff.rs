//! What a change of policies opens and closes.

use indexmap::IndexMap;
use jiff::Timestamp;
use rolewall_policy::api::{Action, Mode};
use rolewall_policy::cluster::{Objects, Snapshot};
use rolewall_policy::plan::{CompileError, Plan};
use rolewall_policy::resolve::PolicySet;

use super::atoms::Set;
use super::drops::{Drops, Stages};
use super::pairs::{Block, Pairs};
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

/// Compares, as they are written, the rules that follow objects. One that opens nothing more today may do so tomorrow.
fn published_changes(sides: [&Side<'_>; 2], now: Timestamp) -> Vec<Reach> {
    let (mut seen, mut changes) = (Vec::new(), Vec::new());
    // Without an Enforce policy everything passes, which the other rows show.
    let are_enforced = sides.iter().all(|side| side.policies.has(Mode::Enforce));
    for mode in [Mode::Enforce, Mode::Audit].into_iter().filter(|&mode| are_enforced || mode == Mode::Audit) {
        let rows_of = |side: &Side<'_>| {
            let word = |name: &str| match sides.map(|side| side.meaning(mode, name)) {
                [Some(old), Some(new)] if old != new => format!("{name} ({})", side.tag()),
                _ => name.into(),
            };
            side.view(mode)
                .map(|view| published::rows(view, &Objects::default(), now, word))
                .unwrap_or_default()
        };
        let [old, new] = sides.map(rows_of);
        for (ones, others, opening) in [(&new, &old, Action::Allow), (&old, &new, Action::Deny)] {
            let moved = Vec::from_iter(
                ones.iter().filter(|one| !others.contains(one) && !seen.contains(*one)).cloned(),
            );
            changes.extend(moved.iter().map(|(action, row)| {
                let change = if *action == opening { Change::Opens } else { Change::Closes };
                Reach {
                    change: Some(if mode == Mode::Audit { change.audited() } else { change }),
                    ..row.clone()
                }
            }));
            seen.extend(moved);
        }
    }
    changes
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
