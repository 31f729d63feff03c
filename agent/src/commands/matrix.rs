//! `rolewall matrix`.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use rolewall_policy::{Mode, matrix};

use super::review::{Output, Review};
use crate::sources::{self, files::Files};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    output: Output,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let (policies, nodes) = sources::read_once(&arguments.files)?;
    let (policies, nodes) = (policies?, nodes.transpose()?.map(|nodes| nodes.list));
    ensure!(
        !policies.is_empty(),
        "the cluster has no policy, so nothing is dropped; apply one, or use --policy"
    );
    let note = match (policies.set.has(Mode::Enforce), policies.set.has(Mode::Audit)) {
        (false, _) => Some("Every policy is in Audit mode and drops nothing. They are shown as if enforced."),
        (true, true) => Some("The Audit policies are left out, since they open and close nothing."),
        (true, false) => None,
    };
    let rows = matrix(&policies.set, nodes.as_deref(), jiff::Timestamp::now())?;
    arguments.output.print(&Review { rows, note })?;
    Ok(ExitCode::SUCCESS)
}
