//! Printing the rows of `matrix` and `diff`.

use anyhow::Result;
use rolewall_analysis::reach::{Change, Description, Only, Reach};
use serde::Serialize;

use crate::table::{Quote, TableOutput, add_column};

#[derive(Serialize)]
pub struct Review {
    pub rows: Vec<Reach>,
    pub note: Option<&'static str>,
}

impl Review {
    pub fn print(&self, output: &TableOutput) -> Result<()> {
        output.print(self, |quote| cells(&self.rows, quote), self.note)
    }
}

/// The header, and then the rows.
fn cells(rows: &[Reach], quote: Quote) -> Vec<Vec<String>> {
    let list = |words: &[String]| words.iter().map(|word| quote(word)).collect::<Vec<_>>().join(", ");
    let describe = |Description { include, except }: &Description| match (include.len(), except.len()) {
        (0, _) => "none".into(),
        (_, 0) => list(include),
        _ => format!("{} except {}", list(include), list(except)),
    };
    let cells = |row: &Reach| {
        let change = row.change.map(|change| match change {
            Change::Opens => "opens",
            Change::Closes => "closes",
            Change::ChangesLimit => "changes limit",
            Change::WouldChangeLimit => "would change limit",
            Change::WouldOpen => "would open",
            Change::WouldClose => "would close",
        });
        let only = match row.way.only {
            None => "",
            Some(Only::Forwarded) => " (forwarded)",
            Some(Only::Local) => " (local)",
        };
        let [on, from, to, ports] = [&row.on, &row.from, &row.to, &row.ports].map(describe);
        let direction = format!("{}{only}", row.way.direction.name());
        change.map(String::from).into_iter().chain([on, direction, from, to, ports]).collect()
    };
    let change = rows.iter().any(|row| row.change.is_some()).then_some("CHANGE");
    let header = change.into_iter().chain(["ON", "DIRECTION", "FROM", "TO", "PORTS"]).map(String::from);
    let mut table: Vec<_> = [header.collect()].into_iter().chain(rows.iter().map(cells)).collect();
    add_column(
        &mut table,
        "INTERFACES",
        &quote("*"),
        rows.iter().map(|row| row.interfaces.as_ref().map(describe)),
    );
    add_column(&mut table, "LIMIT", "-", rows.iter().map(limit));
    table
}

fn limit(row: &Reach) -> Option<String> {
    let [old, new] = [&row.old_limit, &row.limit].map(|limit| limit.as_deref().unwrap_or("none"));
    match row.change {
        Some(Change::ChangesLimit | Change::WouldChangeLimit) => Some(format!("{new}, was {old}")),
        _ => row.limit.clone(),
    }
}
