//! `rolewall check`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use rolewall_policy::{Diagnostic, Diagnostics, Severity};
use serde::Serialize;

use super::Output;
use crate::sources::{self, files::Files};

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// Policy files or folders, which are checked together [default: the cluster's policies]
    #[arg(value_name = "FILE")]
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
    let (policies, nodes) = sources::read_once(&files)?;
    if let Ok(policies) = &policies {
        (findings.policies, findings.rules) = (policies.set.policy_names().into(), policies.set.rule_count());
        if let Some(Ok(nodes)) = &nodes {
            findings.warnings.extend(policies.set.census(&nodes.list).filter_map(|role| role.warning));
        }
    }
    let of_nodes = nodes.map(|nodes| nodes.map(|nodes| nodes.warnings));
    for found in [policies.map(|policies| policies.warnings)].into_iter().chain(of_nodes) {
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
