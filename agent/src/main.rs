//! The `rolewall` binary.
//!
//! Updates from the sources and from the [`host`] go to [`reconcile`], which puts a plan in the kernel
//! through the [`dataplane`]. Counters and samples come back out through [`telemetry`].

mod boot_unit;
mod commands;
mod control;
mod dataplane;
mod host;
mod model;
mod reconcile;
mod store;
mod telemetry;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use rolewall_cli::output::print_error;
use rolewall_cli::{command, generate};

use crate::commands::{agent, boot, controller, monitor, restore, roll_out, status, suggest, uninstall};

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Enforce a policy on this node, and follow changes to it
    #[command(
        after_help = "Example:\n  rolewall agent --policy /etc/rolewall/policy.yaml --nodes /etc/rolewall/nodes.yaml"
    )]
    Agent(agent::Arguments),
    #[command(flatten)]
    Portable(command::Command),
    /// Show the local agent's state and counters
    #[command(after_help = "Example:\n  rolewall status --watch")]
    Status(status::Arguments),
    /// Print the policies, with rules added that admit what was audited
    #[command(after_help = "Example:\n  rolewall suggest controller-a.json worker-a.json > policy.yaml")]
    Suggest(suggest::Arguments),
    /// Show the packets that the local agent drops or audits, as it does
    #[command(after_help = "Example:\n  rolewall monitor --output json")]
    Monitor(monitor::Arguments),
    /// Enforce the last good state and exit, as at boot
    #[command(after_help = "Example:\n  rolewall restore")]
    Restore(restore::Arguments),
    /// Stop enforcing, remove every trace, and pause a running agent
    #[command(after_help = "Example:\n  rolewall uninstall")]
    Uninstall(uninstall::Arguments),
    /// Keep the status of the cluster's policies up to date
    #[command(after_help = "Example:\n  rolewall controller --log-format json")]
    Controller(controller::Arguments),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  rolewall completions bash > /etc/bash_completion.d/rolewall")]
    Completions { shell: clap_complete::Shell },
    /// Patch a DaemonSet, and wait until every node runs the result
    #[command(hide = true)]
    RollOut(roll_out::Arguments),
    /// Install or remove the systemd unit that runs a copy of this program at boot
    #[command(hide = true)]
    BootUnit(boot::Arguments),
}

fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Agent(arguments) => agent::run(arguments),
        Command::Portable(command) => command.run(),
        Command::Status(arguments) => status::run(arguments),
        Command::Suggest(arguments) => suggest::run(arguments),
        Command::Monitor(arguments) => monitor::run(arguments),
        Command::Restore(arguments) => restore::run(arguments),
        Command::Uninstall(arguments) => uninstall::run(arguments),
        Command::Controller(arguments) => controller::run(arguments),
        Command::Completions { shell } => generate::completions(shell, Arguments::command()),
        Command::RollOut(arguments) => roll_out::run(arguments),
        Command::BootUnit(arguments) => boot::run(arguments),
    };
    result.unwrap_or_else(|error| {
        print_error(&error);
        ExitCode::FAILURE
    })
}
