//! `rolewall check`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use rolewall_policy::{Diagnostic, Diagnostics, Severity};
use serde::Serialize;

use super::Output;
use crate::sources::files::Files;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Policy files or folders, which are checked together
    #[arg(value_name = "FILE", required_unless_present = "policies")]
    files: Vec<PathBuf>,
    /// The same as naming a FILE
    #[arg(long = "policy", value_name = "PATH")]
    policies: Vec<PathBuf>,
    /// A list of Nodes to check as well
    #[arg(long, value_name = "FILE")]
    nodes: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(Default, Serialize)]
struct Findings {
    valid: bool,
    policies: Vec<String>,
    rules: usize,
    errors: Vec<Diagnostic>,
    warnings: Vec<Diagnostic>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let files = Files { policies: [arguments.files, arguments.policies].concat(), nodes: arguments.nodes };
    let mut findings = Findings::default();
    let of_policies = files.read_policies().map(|policies| {
        (findings.policies, findings.rules) = (policies.set.policy_names().into(), policies.set.rule_count());
        policies.warnings
    });
    for found in [of_policies, files.read_nodes().map(|nodes| nodes.warnings)] {
        let found = found.or_else(anyhow::Error::downcast::<Diagnostics>)?;
        findings.errors.extend(found.of(Severity::Error).cloned());
        findings.warnings.extend(found.of(Severity::Warning).cloned());
    }
    findings.valid = findings.errors.is_empty();
    arguments.output.print(&findings, as_text)?;
    Ok(if findings.valid { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn as_text(findings: &Findings) -> String {
    let count = |number, one, many| format!("{number} {}", if number == 1 { one } else { many });
    let summary = match findings.errors.len() {
        0 => format!(
            "ok: {}, {}",
            count(findings.policies.len(), "policy", "policies"),
            count(findings.rules, "rule", "rules")
        ),
        errors => format!("invalid: {}", count(errors, "error", "errors")),
    };
    let lines = findings.errors.iter().chain(&findings.warnings).map(Diagnostic::to_string);
    lines.chain([summary]).collect::<Vec<_>>().join("\n")
}
