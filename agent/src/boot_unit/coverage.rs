//! Whether the next boot will restore the policy, as the agent reports it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::install::{COPIES, CURRENT, NAME, WANTS};

/// The outcome of an installation that worked. Any other text is the reason why it did not.
const COVERED: &str = "covered";

/// Where the agent finds out whether a boot is covered.
#[derive(Clone)]
pub enum BootCoverage {
    /// The file in which the chart's init container left its outcome. The agent's own container has no
    /// access to the host's units.
    Outcome { file: PathBuf, state_dir: PathBuf },
    /// The host's folder of units.
    Units(PathBuf),
}

impl BootCoverage {
    /// Fails with the reason why a boot is not covered.
    pub fn check(&self) -> Result<()> {
        match self {
            Self::Outcome { file, state_dir } => {
                let outcome = fs::read_to_string(file)
                    .context("the init container boot-unit left no outcome; see its log")?;
                if outcome != COVERED {
                    bail!(outcome);
                }
                let has_copy = state_dir.join(COPIES).join(CURRENT).exists();
                ensure!(has_copy, "the boot unit's copy of the program has been removed; restart the pod");
            }
            Self::Units(folder) => {
                let is_masked = fs::read_link(folder.join(NAME)).is_ok_and(|to| to == Path::new("/dev/null"));
                ensure!(!is_masked, "{NAME} is masked; run `systemctl unmask {NAME}`");
                let is_enabled = folder.join(WANTS).join(NAME).exists();
                ensure!(is_enabled, "{NAME} is not enabled; run `systemctl enable {NAME}`");
            }
        }
        Ok(())
    }
}

pub fn write_outcome(file: &Path, outcome: &Result<()>) -> Result<()> {
    let text = outcome.as_ref().map_or_else(|error| format!("{error:#}"), |()| COVERED.into());
    fs::write(file, text).with_context(|| format!("cannot write {file:?}"))
}
