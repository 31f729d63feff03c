//! Compares, as they are written, the rules that follow objects. One that opens nothing more today may do so tomorrow.

use std::collections::HashSet;

use jiff::Timestamp;
use rolewall_policy::api::{Action, Mode};
use rolewall_policy::cluster::Objects;
use rolewall_policy::resolve::{Rule, View};

use super::published;
use super::row::{Change, Reach};
use super::side::Side;

/// `sides` are the old side and then the new.
pub fn published_changes(sides: [&Side<'_>; 2], now: Timestamp) -> Vec<Reach> {
    // Without an Enforce policy everything passes, which the other rows show.
    let are_enforced = sides.iter().all(|side| side.policies.has(Mode::Enforce));
    let real = if are_enforced { changes_in(Mode::Enforce, sides, now) } else { Vec::new() };
    let would = changes_in(Mode::Audit, sides, now).into_iter().filter(|row| !real.contains(row));
    let would = Vec::from_iter(would.map(|row| Reach { change: row.change.map(Change::audited), ..row }));
    [real, would].concat()
}

fn changes_in(mode: Mode, sides: [&Side<'_>; 2], now: Timestamp) -> Vec<Reach> {
    let [old, new] = sides.map(|side| {
        let word = |name: &str| match sides.map(|side| side.meaning(mode, name)) {
            [Some(old), Some(new)] if old != new => format!("{name} ({})", side.tag()),
            _ => name.into(),
        };
        let view = side.view(mode);
        let rows = view.map(|view| published::rows(view, &Objects::default(), now, word));
        (view, rows.unwrap_or_default())
    });
    let mut changes = Vec::new();
    for ((view, rows), (other_view, other_rows), opening) in
        [(&new, &old, Action::Allow), (&old, &new, Action::Deny)]
    {
        for (rule, row) in rows {
            let same =
                other_rows.iter().find(|(other, its_row)| other.action == rule.action && its_row == row);
            // The rule is on this side alone, or here it wins over a rule that it loses to on the other.
            let decides_more = same.is_none_or(|(same, _)| {
                let winners = HashSet::<_>::from_iter(
                    opponents(*other_view, same, now).filter(|other| other.rank() < same.rank()).map(name),
                );
                opponents(*view, rule, now)
                    .any(|other| rule.rank() < other.rank() && winners.contains(&name(other)))
            });
            if decides_more {
                let change = if rule.action == opening { Change::Opens } else { Change::Closes };
                changes.push(Reach { change: Some(change), ..row.clone() });
            }
        }
    }
    changes
}

/// The rules in force that have the other action than `rule`, in its direction.
fn opponents<'a>(view: Option<&'a View>, rule: &'a Rule, now: Timestamp) -> impl Iterator<Item = &'a Rule> {
    view.into_iter().flat_map(|view| &view.rules).filter(move |other| {
        other.action != rule.action && other.direction == rule.direction && !other.has_expired(now)
    })
}

fn name(rule: &Rule) -> (&str, &str) {
    (&rule.policy, &rule.name)
}
