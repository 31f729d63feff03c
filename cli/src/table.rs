//! Laying tables out, as text or as Markdown.

use anyhow::Result;
use comfy_table::{CellAlignment, ColumnConstraint, Table, Width, presets};
use rolewall_policy::diagnostic::printable;
use serde::Serialize;

use crate::output::print;

/// A longer cell of a text table wraps, or one long list would pad every row to its length.
const WIDEST_CELL: u16 = 72;

/// Makes a name safe to show.
pub type Quote = fn(&str) -> String;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Markdown,
    Json,
}

#[derive(Debug, clap::Args)]
pub struct TableOutput {
    /// How to print the result
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    pub output: Format,
}

impl TableOutput {
    /// `cells` gives the header and then the rows. With no rows, only the note is printed.
    pub fn print(
        &self,
        json: &impl Serialize,
        cells: impl Fn(Quote) -> Vec<Vec<String>>,
        note: Option<&str>,
    ) -> Result<()> {
        let table = match self.output {
            Format::Json => return print(&serde_json::to_string_pretty(json)?),
            Format::Text => Some(cells(printable)).filter(|cells| cells.len() > 1).map(as_text),
            Format::Markdown => Some(cells(code_span)).filter(|cells| cells.len() > 1).map(as_markdown),
        };
        print(&table.as_deref().into_iter().chain(note).collect::<Vec<_>>().join("\n\n"))
    }
}

/// Adds a column to a header and its rows, unless it would have nothing but the `usual` cell.
pub fn add_column(
    table: &mut [Vec<String>],
    header: &str,
    usual: &str,
    cells: impl Iterator<Item = Option<String>>,
) {
    let cells: Vec<_> = cells.collect();
    if cells.iter().any(Option::is_some) {
        let column =
            [header.into()].into_iter().chain(cells.into_iter().map(|cell| cell.unwrap_or(usual.into())));
        table.iter_mut().zip(column).for_each(|(row, cell)| row.push(cell));
    }
}

/// Lays out a table whose cells do not wrap. The columns from `first_number` on are aligned to the right.
pub fn plain(header: &[&str], first_number: usize, rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    let rows = rows.map(|row| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>());
    table.load_style(presets::NOTHING).add_row(header.to_vec()).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        let alignment = if index < first_number { CellAlignment::Left } else { CellAlignment::Right };
        column.set_padding((0, 2)).set_cell_alignment(alignment);
    }
    table.trim_fmt()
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
