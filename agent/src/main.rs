//! Data flows one way: [`sources`], [`reconcile`], [`backend`]. Counters flow back out by [`serve`].

mod backend;
mod boot_unit;
mod commands;
mod heap;
mod identity;
mod kubernetes;
mod netlink;
mod observe;
mod reconcile;
mod report;
mod serve;
mod sources;
mod state;
mod uplinks;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::{
    agent, check, controller, diff, explain, generate, init, matrix, monitor, restore, roll_out, status,
    suggest, uninstall,
};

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
    /// Print a ready policy for a kind of cluster
    #[command(
        after_help = "Example:\n  rolewall init kubeadm --with flannel --audit --role controller=10.20.0.0/28 --network admins=10.20.8.0/24"
    )]
    Init(init::Arguments),
    /// Find errors in policies
    #[command(after_help = "Example:\n  rolewall check policy.yaml --nodes nodes.yaml --strict")]
    Check(check::Arguments),
    /// Say what becomes of one packet, and why
    #[command(
        after_help = "Examples:\n  rolewall explain --node controller-a --from worker-a --port 2379/tcp\n  \
        rolewall explain --policy policy.yaml --role worker --egress --to 192.0.2.1 --port 53/udp"
    )]
    Explain(explain::Arguments),
    /// Show who may reach which ports on each role
    #[command(after_help = "Example:\n  rolewall matrix --policy policy.yaml --output markdown")]
    Matrix(matrix::Arguments),
    /// Show what a change of policy opens and closes
    #[command(after_help = "Example:\n  rolewall diff old.yaml new.yaml --nodes nodes.yaml --exit-code")]
    Diff(diff::Arguments),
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
    /// Print the CustomResourceDefinition of RolePolicy
    #[command(after_help = "Example:\n  rolewall crd | kubectl apply -f -")]
    Crd,
    /// Print the JSON Schema of a policy file, for editors
    #[command(after_help = "Example:\n  rolewall schema > policy.schema.json")]
    Schema,
    /// Patch a DaemonSet, and wait until every node runs the result
    #[command(hide = true)]
    RollOut(roll_out::Arguments),
    /// Install or remove the systemd unit that runs a copy of this program at boot
    #[command(hide = true)]
    BootUnit(commands::boot_unit::Arguments),
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Agent(arguments) => agent::run(arguments),
        Command::Init(arguments) => init::run(arguments),
        Command::Check(arguments) => check::run(arguments),
        Command::Explain(arguments) => explain::run(arguments),
        Command::Matrix(arguments) => matrix::run(arguments),
        Command::Diff(arguments) => diff::run(arguments),
        Command::Status(arguments) => status::run(arguments),
        Command::Suggest(arguments) => suggest::run(arguments),
        Command::Monitor(arguments) => monitor::run(arguments),
        Command::Restore(arguments) => restore::run(arguments),
        Command::Uninstall(arguments) => uninstall::run(arguments),
        Command::Controller(arguments) => controller::run(arguments),
        Command::Completions { shell } => generate::completions(shell, Arguments::command()),
        Command::Crd => generate::crd(),
        Command::Schema => generate::schema(),
        Command::RollOut(arguments) => roll_out::run(arguments),
        Command::BootUnit(arguments) => commands::boot_unit::run(arguments),
    };
    outcome.unwrap_or_else(|error| {
        commands::print_error(&error);
        ExitCode::FAILURE
    })
}
