//! `rolewall boot-unit`: what the chart's init container does.

use std::process::ExitCode;

use anyhow::Result;

use super::{StateDir, UnitDir};
use crate::boot_unit;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    action: Action,
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    units: UnitDir,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Action {
    Install,
    Remove,
}

pub fn run(Arguments { action, state, units }: Arguments) -> Result<ExitCode> {
    match action {
        Action::Install => boot_unit::install(&state.state_dir, &units.unit_dir)?,
        Action::Remove => boot_unit::remove(&state.state_dir, &units.unit_dir)?,
    }
    Ok(ExitCode::SUCCESS)
}
