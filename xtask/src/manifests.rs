//! `cargo xtask manifests`: the files in deploy/ that are made from other files.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::setup;

const HEADER: &str = "# Made by `cargo xtask manifests`. Do not edit.\n";

pub fn write(sh: &Shell, binary: &Path) -> Result<()> {
    each_file(sh, binary, |file, text| Ok(sh.write_file(file, text)?))
}

pub fn check(sh: &Shell, binary: &Path) -> Result<()> {
    each_file(sh, binary, |file, text| {
        let is_current = sh.read_file(file).is_ok_and(|present| present == text);
        ensure!(is_current, "{file} is out of date; run `cargo xtask manifests`");
        Ok(())
    })
}

/// Visits each with the text that it should have. The CRD comes first, since the manifest includes its file.
fn each_file(sh: &Shell, binary: &Path, visit: impl Fn(&str, String) -> Result<()>) -> Result<()> {
    visit("deploy/chart/files/crd.yaml", format!("{HEADER}{}\n", cmd!(sh, "{binary} crd").read()?))?;
    visit("deploy/policy.schema.json", cmd!(sh, "{binary} schema").read()? + "\n")?;

    let _path = sh.push_env("PATH", setup::kubernetes(sh, &std::env::var("PATH")?)?);
    let options =
        ["--no-hooks", "--namespace=rolewall", "--set=namespace.create=true", "--kube-version=1.34.0"];
    let rendered = cmd!(sh, "helm template rolewall deploy/chart {options...}").read()?;
    // Versions of Helm differ in their blank lines.
    let lines: Vec<_> =
        rendered.lines().filter(|line| !line.trim().is_empty() && !line.starts_with("# Source:")).collect();
    visit("deploy/rolewall.yaml", format!("{HEADER}{}\n", lines.join("\n")))
}
