//! `rolewall uninstall`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

use super::{PinDir, StateDir, print};
use crate::backend::{Choice, Enforcer};
use crate::serve::control::{self, Request};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    state: StateDir,
    #[command(flatten)]
    pins: PinDir,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let state_dir = &arguments.state.state_dir;
    // First, or it would repair what we remove. One that hangs finds the request when it wakes.
    let paused = control::ask::<()>(state_dir, &Request::Pause);
    Enforcer::open(&arguments.pins.pin_dir, Choice::Auto)?.remove()?;
    let mut outcome = "Nothing is enforced now.".to_owned();
    match paused {
        Ok(Some(())) => outcome += " The agent is paused until it is restarted.",
        Ok(None) => control::remove(state_dir),
        Err(error) => writeln!(io::stderr(), "warning: the agent may not be paused, so stop it: {error:#}")?,
    }
    print(&outcome)?;
    Ok(ExitCode::SUCCESS)
}
