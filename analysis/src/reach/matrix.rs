//! Who may reach which ports on each role.

use indexmap::IndexMap;
use jiff::Timestamp;
use rolewall_policy::api::Action;
use rolewall_policy::cluster::{Identity, Objects, Snapshot};
use rolewall_policy::net::Direction;
use rolewall_policy::plan::CompileError;
use rolewall_policy::resolve::PolicySet;

use super::atoms::Set;
use super::drops::{Drops, Stages};
use super::pairs::Block;
use super::row::{EVERY_NODE, Kind, Reach, Way};
use super::side::Side;
use super::space::Space;
use super::vocabulary::Description;
use super::{links, published};
use crate::synthetic_nodes::SyntheticNodes;

/// What passes at a node that has just one role, for each role. It follows the Enforce policies, or
/// the Audit policies if there are no others. Egress has rows only where it has rules.
pub fn matrix(
    policies: &PolicySet,
    cluster: Option<&Snapshot>,
    objects: &Objects,
    now: Timestamp,
) -> Result<Vec<Reach>, CompileError> {
    let policies = &PolicySet { views: policies.views.iter().take(1).cloned().collect(), ..policies.clone() };
    let Some(view) = policies.views.first() else { return Ok(Vec::new()) };
    let synthetic =
        if cluster.is_none() { SyntheticNodes::new(&[policies]) } else { SyntheticNodes::default() };
    let cluster = published::with_objects(cluster.unwrap_or(&synthetic.cluster), objects, &[policies]);
    let sides = [Side::new("", policies, &cluster, now)];
    let space = Space::new(&sides, synthetic.addresses());
    let mut writer = space.writer(&sides, &synthetic);

    let roles = view.definitions.roles.iter().map(|role| Some(role.name.clone()));
    let mut rows = Vec::new();
    for role in roles.chain(view.definitions.roles.is_empty().then_some(None)) {
        let on = Description { include: vec![role.clone().unwrap_or(EVERY_NODE.into())], except: Vec::new() };
        let identity = Identity { roles: role.into_iter().collect(), ..Identity::default() };
        let stages = Stages::new(&sides[0].plan(&identity)?, view.mode, &space);
        let passing = passing(&stages, &space);
        rows.extend(
            passing
                .iter()
                .map(|((kind, block, links), ports)| writer.row(*kind, on.clone(), block, ports, links)),
        );
    }
    rows.extend(published::rows(view, objects, now, str::to_owned).into_iter().map(|(rule, mut row)| {
        if rule.action == Action::Deny {
            row.ports.include = vec![format!("not {}", published::PORTS)];
        }
        row
    }));
    Ok(rows)
}

/// The ports that pass, by their way and limit, their pairs and their links.
fn passing(stages: &Stages, space: &Space) -> IndexMap<(Kind, Block, Set), Set> {
    let is_filtered = |way: &Way| way.direction == Direction::Ingress || stages.filters_egress();
    let kind = |way, limit| Kind { change: None, way, limit, old_limit: None };
    let (everything, mut passing) = (Drops::everything(space), IndexMap::new());
    for port in 0..space.ports.count() {
        let on_link = |link| {
            let (drops, mut found) = (stages.drops(port, link), Vec::new());
            for (way, pairs) in everything.passed_by(&drops).into_iter().filter(|(way, _)| is_filtered(way)) {
                found.extend(
                    drops.by_limit(way, pairs).into_iter().map(|(limit, pairs)| (kind(way, limit), pairs)),
                );
            }
            found
        };
        let groups = stages.split_links(vec![space.links.set(None)], port);
        for (kind, block, links) in links::blocks(groups, on_link, &space.addresses) {
            passing.entry((kind, block, links)).or_insert_with(|| space.ports.none()).insert(port);
        }
    }
    // With no row, a direction that passes nothing would look like one that is not filtered.
    for way in [Way::INGRESS, Way::EGRESS].into_iter().filter(is_filtered) {
        if passing.keys().all(|(known, ..)| known.way.direction != way.direction) {
            let none = space.addresses.none();
            let nothing = Block { to: space.addresses.destinations(&none, None), from: none };
            passing.insert((kind(way, None), nothing, space.links.set(None)), space.ports.none());
        }
    }
    passing.sort_by_key(|(kind, ..), _| kind.way);
    passing
}
