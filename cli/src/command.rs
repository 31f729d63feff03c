//! The subcommands, for a binary to add to its own.

use std::process::ExitCode;

use anyhow::Result;
use rolewall_sources::kubernetes::Kubeconfig;

use crate::{
    check, diff, drops, explain, exposure, generate, import, init, matrix, monitor, preflight, rollout,
    status, suggest, trial,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a ready policy for this cluster, or for a kind of cluster
    #[command(
        after_help = "Examples:\n  rolewall init > policy.yaml\n  rolewall init kubeadm --with flannel --audit --role controller=10.20.0.0/28 --network admins=10.20.8.0/24"
    )]
    Init(init::Arguments),
    /// Print a policy in Audit mode that says what Cilium, Calico or Talos host policies say
    #[command(after_help = "Examples:\n  rolewall import host-policy.yaml > policy.yaml\n  \
        kubectl get ciliumclusterwidenetworkpolicies -o yaml | rolewall import /dev/stdin")]
    Import(import::Arguments),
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
    /// Show the state of each node, or of one node with its counters
    #[command(after_help = "Example:\n  rolewall status --node worker-a --watch")]
    Status(status::Arguments),
    /// Show the packets that are dropped or audited, as they are
    #[command(after_help = "Example:\n  rolewall monitor --port 443/tcp --output json")]
    Monitor(monitor::Arguments),
    /// Show what has been dropped of late, by node, rule, port and source
    #[command(after_help = "Example:\n  rolewall drops --since 10m")]
    Drops(drops::Arguments),
    /// Print the policies, with rules added that admit what was audited
    #[command(after_help = "Example:\n  rolewall suggest > policy.yaml")]
    Suggest(suggest::Arguments),
    /// Show what listens or is published on each node, and who can reach it
    #[command(after_help = "Example:\n  rolewall exposure --output markdown > exposure.md")]
    Exposure(exposure::Arguments),
    /// Show the live and audited traffic that policies would cut, and exit with 1 if there is any
    #[command(after_help = "Example:\n  rolewall preflight policy.yaml")]
    Preflight(preflight::Arguments),
    /// Apply policies, and keep them only if that is confirmed over a new connection
    #[command(after_help = "Example:\n  rolewall try policy.yaml --for 2m")]
    Try(trial::Arguments),
    /// Follow and steer an edit that reaches the nodes in waves
    #[command(subcommand, after_help = "Example:\n  rolewall rollout status cluster")]
    Rollout(rollout::Command),
    /// Print the CustomResourceDefinitions
    #[command(after_help = "Example:\n  rolewall crd | kubectl apply -f -")]
    Crd,
    /// Print the JSON Schema of a policy file, for editors
    #[command(after_help = "Example:\n  rolewall schema > policy.schema.json")]
    Schema,
}

impl Command {
    pub fn run(self, cluster: &Kubeconfig) -> Result<ExitCode> {
        match self {
            Self::Init(arguments) => init::run(arguments, cluster),
            Self::Import(arguments) => import::run(arguments),
            Self::Check(arguments) => check::run(arguments, cluster),
            Self::Explain(arguments) => explain::run(arguments, cluster),
            Self::Matrix(arguments) => matrix::run(arguments, cluster),
            Self::Diff(arguments) => diff::run(arguments, cluster),
            Self::Status(arguments) => status::run(arguments, cluster),
            Self::Monitor(arguments) => monitor::run(arguments, cluster),
            Self::Drops(arguments) => drops::run(arguments, cluster),
            Self::Suggest(arguments) => suggest::run(arguments, cluster),
            Self::Exposure(arguments) => exposure::run(arguments, cluster),
            Self::Preflight(arguments) => preflight::run(arguments, cluster),
            Self::Try(arguments) => trial::run(arguments, cluster),
            Self::Rollout(command) => command.run(cluster),
            Self::Crd => generate::crd(),
            Self::Schema => generate::schema(),
        }
    }
}
