//! A module for each command, and the options that several share.

pub mod agent;
pub mod boot_unit;
pub mod check;
pub mod controller;
mod daemon;
pub mod diff;
pub mod explain;
pub mod generate;
pub mod init;
pub mod matrix;
pub mod monitor;
pub mod restore;
mod review;
pub mod roll_out;
pub mod status;
mod style;
pub mod suggest;
pub mod uninstall;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rolewall_policy::{Diagnostics, Node, PolicySet};
use serde::Serialize;

use self::style::{BAD, CAUTION, paint};
use crate::serve::http::Endpoint;
use crate::sources::{self, files::Files};

#[derive(Clone, Debug, clap::Args)]
struct StateDir {
    /// Where the agent keeps its saved state and its control socket
    #[arg(long, value_name = "DIR", env = "ROLEWALL_STATE_DIR", default_value = "/var/lib/rolewall")]
    state_dir: PathBuf,
}

#[derive(Clone, Debug, clap::Args)]
struct PinDir {
    /// The folder in bpffs that keeps eBPF programs and maps alive
    #[arg(long, value_name = "DIR", env = "ROLEWALL_PIN_DIR", default_value = "/sys/fs/bpf/rolewall")]
    pin_dir: PathBuf,
}

#[derive(Clone, Debug, clap::Args)]
struct UnitDir {
    /// Where the systemd unit that restores the policy at boot is enabled
    #[arg(long, value_name = "DIR", env = "ROLEWALL_UNIT_DIR", default_value = "/etc/systemd/system")]
    unit_dir: PathBuf,
}

#[derive(Clone, Debug, clap::Args)]
struct BootOutcome {
    /// The file in which the chart's init container tells the agent whether a boot is covered
    #[arg(long, value_name = "FILE", env = "ROLEWALL_BOOT_OUTCOME", hide = true)]
    boot_outcome: Option<PathBuf>,
}

#[derive(Clone, Debug, clap::Args)]
struct Listen {
    /// Where to serve /metrics, /healthz and /readyz; with no ADDR, on every address
    #[arg(long, value_name = "ADDR:PORT", env = "ROLEWALL_LISTEN", default_value = ":9790")]
    listen: Endpoint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Clone, Debug, clap::Args)]
struct Output {
    /// How to print the result
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

impl Output {
    fn print<T: Serialize>(&self, value: &T, as_text: impl FnOnce(&T) -> String) -> Result<()> {
        let text = match self.output {
            Format::Text => as_text(value),
            Format::Json => serde_json::to_string_pretty(value)?,
        };
        print(&text)
    }
}

/// For a command that has nothing to say without a policy. The Nodes are `None` if only policy files are named.
fn read_some_policies(files: &Files) -> Result<(PolicySet, Option<Vec<Node>>)> {
    let (policies, nodes) = sources::read_once(files)?;
    let (policies, nodes) = (policies?, nodes.transpose()?);
    ensure!(
        !policies.is_empty(),
        "the cluster has no policy, so nothing is dropped; apply one, or use --policy"
    );
    Ok((policies.set, nodes.map(|nodes| nodes.list)))
}

/// A reader that has seen enough, such as `head`, is no error.
fn print(text: &str) -> Result<()> {
    print_more(text).map(drop)
}

/// Whether anyone still reads, so that a stream can end quietly. Colour reaches only a terminal.
fn print_more(text: &str) -> Result<bool> {
    match writeln!(anstream::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true).context("cannot write to standard output"),
    }
}

pub fn print_error(error: &anyhow::Error) {
    match error.downcast_ref::<Diagnostics>() {
        Some(all) => all.iter().for_each(|found| print_aside(&style::diagnostic(found))),
        None => print_aside(&format!("{}: {error:#}", paint(BAD, "error"))),
    }
}

fn print_warning(text: &str) {
    print_aside(&format!("{}: {text}", paint(CAUTION, "warning")));
}

/// With standard error closed, the exit status is all that we can give.
fn print_aside(text: &str) {
    let _ = writeln!(anstream::stderr(), "{text}");
}
