//! `cargo xtask manifests`: the files in deploy/ that are made from other files.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::setup;

const HEADER: &str = "# Made by `cargo xtask manifests`. Do not edit.\n";

/// With `only_checks`, a file that is out of date is an error.
pub fn run(sh: &Shell, binary: &Path, only_checks: bool) -> Result<()> {
    let update = |file: &str, text: String| {
        let text = format!("{}{text}\n", if file.ends_with(".json") { "" } else { HEADER });
        let is_current = sh.read_file(file).is_ok_and(|present| present == text);
        ensure!(is_current || !only_checks, "{file} is out of date; run `cargo xtask manifests`");
        Ok(sh.write_file(file, text)?)
    };
    update("deploy/chart/files/crd.yaml", cmd!(sh, "{binary} crd").read()?)?;
    update("deploy/policy.schema.json", cmd!(sh, "{binary} schema").read()?)?;

    let _path = sh.push_env("PATH", setup::kubernetes(sh, &std::env::var("PATH")?)?);
    let options =
        ["--no-hooks", "--namespace=rolewall", "--set=namespace.create=true", "--kube-version=1.34.0"];
    let rendered = cmd!(sh, "helm template rolewall deploy/chart {options...}").read()?;
    // Versions of Helm differ in their blank lines.
    let lines: Vec<_> =
        rendered.lines().filter(|line| !line.trim().is_empty() && !line.starts_with("# Source:")).collect();
    update("deploy/rolewall.yaml", lines.join("\n"))
}
