//! `rolewall suggest`, with the local agent as one more source of evidence.

use std::process::ExitCode;

use anyhow::{Context, Result};
use rolewall_cli::suggest;

use super::options::StateDir;
use crate::control::{self, Request};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    suggest: suggest::Arguments,
    #[command(flatten)]
    state: StateDir,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let state_dir = &arguments.state.state_dir;
    suggest::run(arguments.suggest, || {
        control::ask(state_dir, &Request::Suggest)?.with_context(|| {
            format!("no agent is running in {state_dir:?}; set --state-dir, or name the files of other nodes")
        })
    })
}
