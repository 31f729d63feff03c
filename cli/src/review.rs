//! Printing the rows of `matrix` and `diff`.

use anyhow::Result;
use comfy_table::{ColumnConstraint, Table, Width, presets};
use rolewall_analysis::reach::{Change, Description, Only, Reach};
use rolewall_policy::diagnostic::printable;
use serde::Serialize;

use crate::output::print;

/// A longer cell of a text table wraps, or one long list would pad every row to its length.
const WIDEST_CELL: u16 = 72;

#[derive(Serialize)]
pub struct Review {
    pub rows: Vec<Reach>,
    pub note: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    Text,
    Markdown,
    Json,
}

#[derive(Debug, clap::Args)]
pub struct ReviewOutput {
    /// How to print the result
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

impl ReviewOutput {
    pub fn print(&self, review: &Review) -> Result<()> {
        let table = match self.output {
            Format::Json => return print(&serde_json::to_string_pretty(review)?),
            _ if review.rows.is_empty() => None,
            Format::Text => Some(as_text(cells(&review.rows, printable))),
            Format::Markdown => Some(as_markdown(cells(&review.rows, code_span))),
        };
        print(&table.as_deref().into_iter().chain(review.note).collect::<Vec<_>>().join("\n\n"))
    }
}

/// The header, and then the rows. `quote` makes a name safe to show.
fn cells(rows: &[Reach], quote: fn(&str) -> String) -> Vec<Vec<String>> {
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
    [header.collect()].into_iter().chain(rows.iter().map(cells)).collect()
}

fn as_text(cells: Vec<Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(cells);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2)).set_constraint(ColumnConstraint::UpperBoundary(Width::Fixed(WIDEST_CELL)));
    }
    table.trim_fmt()
}

fn as_markdown(mut cells: Vec<Vec<String>>) -> String {
    cells.insert(1, vec!["---".into(); cells[0].len()]);
    cells.iter().map(|row| format!("| {} |", row.join(" | "))).collect::<Vec<_>>().join("\n")
}

/// Makes a Markdown code span.
/// Outside one, a name could be a link or a mention, and a part of an IPv6 address an emoji.
fn code_span(text: &str) -> String {
    let backticks = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let (fence, space) = ("`".repeat(backticks + 1), if backticks > 0 { " " } else { "" });
    format!("{fence}{space}{}{space}{fence}", printable(text).replace('|', "\\|"))
}
