//! `rolewall matrix`, which shows who may reach which ports on each role.

use std::process::ExitCode;

use anyhow::Result;
use rolewall_analysis::reach::matrix;
use rolewall_policy::api::Mode;
use rolewall_sources::files::Files;
use rolewall_sources::once::read_some_policies;

use crate::review::{Review, ReviewOutput};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    output: ReviewOutput,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let (policies, cluster) = read_some_policies(&arguments.files)?;
    let note = match (policies.has(Mode::Enforce), policies.has(Mode::Audit)) {
        (false, _) => Some("Every policy is in Audit mode and drops nothing. They are shown as if enforced."),
        (true, true) => Some("The Audit policies are left out, since they open and close nothing."),
        (true, false) => None,
    };
    let rows = matrix(&policies, cluster.as_ref(), jiff::Timestamp::now())?;
    arguments.output.print(&Review { rows, note })?;
    Ok(ExitCode::SUCCESS)
}
