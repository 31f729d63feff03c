//! Dropping the rules that would decide nothing, so that the reader gets only those that matter.

use rolewall_policy::api::Action;
use rolewall_policy::net::{Direction, Range};

use super::draft::{Origin, Rule};
use super::peers::Group;

/// The rules of one direction. One that the source has stays even if it decides nothing, for `check` to point out.
pub fn needed(rules: &[Rule], direction: Direction) -> Vec<&Rule> {
    let mut reached = Vec::<&Rule>::new();
    for rule in rules.iter().filter(|rule| rule.direction == direction && !rule.matches_nothing()) {
        if rule.origin == Origin::Written || !reached.iter().any(|earlier| hides(earlier, rule)) {
            reached.push(rule);
        }
    }
    let default = if direction == Direction::Ingress { Action::Deny } else { Action::Allow };
    let (mut kept, mut against_default) = (Vec::new(), Vec::<&Rule>::new());
    for rule in reached.into_iter().rev() {
        if rule.action != default {
            against_default.push(rule);
        } else if rule.origin != Origin::Written && !against_default.iter().any(|later| may_meet(rule, later))
        {
            continue;
        }
        kept.push(rule);
    }
    kept.reverse();
    kept
}

/// Whether a rule plainly leaves nothing for a later one.
fn hides(earlier: &Rule, later: &Rule) -> bool {
    (earlier.ports == later.ports || earlier.ports.covers(Range::ALL))
        && (earlier.peer.is_any() || earlier.peer == later.peer)
        && (earlier.own.is_any() || earlier.own == later.own)
        && (earlier.interfaces.is_empty() || earlier.interfaces == later.interfaces)
        && (earlier.nodes.is_everything() || earlier.nodes.0.is_superset(&later.nodes.0))
}

fn may_meet(one: &Rule, other: &Rule) -> bool {
    let are_apart = |one: &Rule, other: &Rule| {
        one.own.include == [Group::Local] && matches!(other.own.include[..], [Group::Pods { .. }])
    };
    !are_apart(one, other) && !are_apart(other, one) && one.ports.overlaps(&other.ports)
}
