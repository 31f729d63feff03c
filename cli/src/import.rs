//! `rolewall import`, which turns another firewall's host policies into a policy in Audit mode.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use rolewall_analysis::import::{Import, import};
use rolewall_sources::files::Files;

use crate::output::{print, print_aside};
use crate::style;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Files or folders of Cilium, Calico or Talos objects, which are imported together
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The name of the policy
    #[arg(long, default_value = "imported")]
    name: String,
}

pub fn run(Arguments { files, name }: Arguments) -> Result<ExitCode> {
    let sources = Files { policies: files, ..Files::default() }.read_policy_sources()?;
    let Import { policy, findings } = import(&sources, &name);
    findings.iter().for_each(|found| print_aside(&style::diagnostic(found)));
    let Some(policy) = policy else { return Ok(ExitCode::FAILURE) };
    print(policy.trim_end())?;
    Ok(ExitCode::SUCCESS)
}
