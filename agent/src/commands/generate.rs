//! `rolewall completions`, `rolewall crd` and `rolewall schema`.

use std::process::ExitCode;

use anyhow::Result;
use clap_complete::Shell;

use super::print;
use crate::kubernetes::crd;

pub fn completions(shell: Shell, mut command: clap::Command) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "rolewall", &mut script);
    print(String::from_utf8(script)?.trim_end())?;
    Ok(ExitCode::SUCCESS)
}

pub fn schema() -> Result<ExitCode> {
    print(&serde_json::to_string_pretty(&rolewall_policy::editor_schema())?)?;
    Ok(ExitCode::SUCCESS)
}

pub fn crd() -> Result<ExitCode> {
    print(serde_saphyr::to_string(&crd::definition())?.trim_end())?;
    Ok(ExitCode::SUCCESS)
}
