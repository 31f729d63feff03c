//! `rolewall status`.

use std::process::ExitCode;

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, Table, presets};

use super::{Output, StateDir};
use crate::report::Report;
use crate::serve::control::{self, Request};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    output: Output,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let state_dir = &arguments.state.state_dir;
    let report: Report = control::ask(state_dir, &Request::Status)?.with_context(|| {
        format!("no agent is running in {state_dir:?}, though its policy may be in force; start it, or set --state-dir")
    })?;
    arguments.output.print(&report, as_text)?;
    Ok(ExitCode::SUCCESS)
}

fn as_text(report: &Report) -> String {
    let state = match (report.paused, report.enforcing) {
        (true, _) => "paused by `rolewall uninstall`; restart the agent to enforce again",
        (_, true) => "enforcing",
        _ if report.idle => "idle: the cluster has no policy",
        (_, false) => "not enforcing",
    };
    let held: Vec<_> = report.roles.iter().filter(|role| role.held).map(|role| role.name.as_str()).collect();
    let mut summary = vec![
        ["state:".into(), state.into()],
        ["node:".into(), report.node.clone().unwrap_or("(not among the Nodes)".into())],
        ["roles:".into(), if held.is_empty() { "(none)".into() } else { held.join(", ") }],
        ["policies:".into(), format!("{} (revision {})", report.policies.join(", "), report.revision)],
    ];
    for (resource, _) in report.watches.iter().filter(|(_, watch)| !watch.up) {
        summary.push(["out of date:".into(), format!("cannot watch the cluster's {resource}; see the log")]);
    }
    for (culprit, message) in &report.rejected {
        summary.extend(message.lines().map(|line| [format!("rejected {}:", culprit.name()), line.into()]));
    }
    let interfaces =
        report.interfaces.iter().map(|i| [i.name.clone(), i.backend.name().into(), i.reason.clone()]);
    let counters = report.counters.iter().map(|counter| {
        let verdict = counter.reason.as_ref().map_or("allow".into(), |reason| format!("drop ({reason})"));
        [
            counter.policy.clone(),
            counter.rule.clone(),
            verdict,
            counter.packets.to_string(),
            counter.bytes.to_string(),
        ]
    });
    let tables = [
        table(None, summary),
        table(Some(["INTERFACE", "BACKEND", "WHY"]), interfaces),
        table(Some(["POLICY", "RULE", "VERDICT", "PACKETS", "BYTES"]), counters),
    ];
    tables.join("\n\n")
}

/// Columns after the third hold numbers.
fn table<const N: usize>(header: Option<[&str; N]>, rows: impl IntoIterator<Item = [String; N]>) -> String {
    let printable = |cell: String| cell.replace(char::is_control, "\u{fffd}");
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .add_rows(header)
        .add_rows(rows.into_iter().map(|row| row.map(printable)));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2)).set_cell_alignment(if index < 3 {
            CellAlignment::Left
        } else {
            CellAlignment::Right
        });
    }
    table.trim_fmt()
}
