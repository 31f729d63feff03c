//! `rolewall status`: shows the local agent's state and counters.

mod counters;
mod summary;
mod watch;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use rolewall_cli::output::Output;

use self::counters::Counters;
use self::summary::as_text;
use super::options::StateDir;
use crate::control::{self, Request};
use crate::model::Report;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    state: StateDir,
    /// Show it again every second, with rates; as JSON, one object a line
    #[arg(long, short)]
    watch: bool,
    #[command(flatten)]
    output: Output,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let state_dir = &arguments.state.state_dir;
    let report = ask(state_dir)?;
    if arguments.watch {
        watch::run(report, || ask(state_dir), arguments.output.output)?;
    } else {
        arguments.output.print(&report, |report| as_text(report, &Counters::of(report).table()))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn ask(state_dir: &Path) -> Result<Report> {
    control::ask(state_dir, &Request::Status)?.with_context(|| control::no_agent(state_dir))
}
