//! The subcommands, for a binary to add to its own.

use std::process::ExitCode;

use anyhow::Result;

use crate::{check, diff, explain, generate, init, matrix};

#[derive(clap::Subcommand)]
pub enum Command {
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
    /// Print the CustomResourceDefinition of RolePolicy
    #[command(after_help = "Example:\n  rolewall crd | kubectl apply -f -")]
    Crd,
    /// Print the JSON Schema of a policy file, for editors
    #[command(after_help = "Example:\n  rolewall schema > policy.schema.json")]
    Schema,
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Init(arguments) => init::run(arguments),
            Self::Check(arguments) => check::run(arguments),
            Self::Explain(arguments) => explain::run(arguments),
            Self::Matrix(arguments) => matrix::run(arguments),
            Self::Diff(arguments) => diff::run(arguments),
            Self::Crd => generate::crd(),
            Self::Schema => generate::schema(),
        }
    }
}
