//! `cargo xtask test`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::artifacts::{Artifacts, executables};
use crate::{setup, vm};

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(clap::Args)]
pub struct Arguments {
    /// Run only these tiers
    #[arg(long = "tier", value_delimiter = ',', default_values = ["unit", "kernel", "tools", "vm"])]
    tiers: Vec<Tier>,
    /// Run only the tests whose names contain one of these
    filters: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Tier {
    Unit,
    /// The built binary on this machine's kernel
    Kernel,
    /// The commands, `cargo install`, the demo and Prometheus
    Tools,
    /// The kernel tier and more kinds of device, on Debian's kernels under QEMU
    Vm,
}

pub fn run(sh: &Shell, Arguments { tiers, filters }: &Arguments) -> Result<()> {
    setup::for_lab(sh, &["conntrack", "ethtool", "git", "nftables", "socat"])?;
    let mut path = String::from(SYSTEM_PATH);
    for package in
        ["busybox-static", "ipvsadm", "isc-dhcp-client", "isc-dhcp-server", "prometheus", "wireguard-tools"]
    {
        let folder = setup::unpack(sh, package)?;
        let folders = ["bin", "sbin", "usr/bin", "usr/sbin"].map(|bin| folder.join(bin));
        folders.iter().filter(|bin| bin.exists()).for_each(|bin| path = format!("{}:{path}", bin.display()));
    }
    let installed = tiers.contains(&Tier::Tools).then(|| install_from_git(sh)).transpose()?;
    // Each choice of packages has the features of a build already made, and so shares its dependencies.
    let build = || cmd!(sh, "cargo test --release --locked --no-run");
    let mut suites = executables(build().args(["-p", "xtask", "-p", "rolewall-lab", "--test", "*"]))?;
    let mut suite = |name| suites.remove(name).with_context(|| format!("cargo built no suite {name}"));
    let (kernel, devices, tools) = (suite("kernel")?, suite("devices")?, suite("tools")?);
    let artifacts = Artifacts::binary(sh)?.with_programs(sh)?.with("PATH", &path);

    let mut failed = Vec::new();
    let mut note =
        |tier: &'static str, outcome: Result<()>| failed.extend(outcome.err().map(|error| (tier, error)));
    // The lab mostly waits, so it takes more tests at once than there are cores.
    let threads = format!("--test-threads={}", 2 * std::thread::available_parallelism()?.get());
    let in_lab =
        |artifacts: &Artifacts, suite| Ok(artifacts.as_root(sh, suite).arg(&threads).args(filters).run()?);
    if tiers.contains(&Tier::Unit) {
        let suites =
            executables(build().args(["-p", "rolewall", "-p", "rolewall-policy", "--lib", "--bins"]))?;
        note("unit", suites.values().try_for_each(|suite| Ok(sh.cmd(suite).args(filters).run()?)));
    }
    if tiers.contains(&Tier::Kernel) {
        note("kernel", in_lab(&artifacts, &kernel));
    }
    if let Some(installed) = installed {
        let artifacts =
            artifacts.clone().with("LAB_INSTALLED", installed).with("LAB_XTASK", std::env::current_exe()?);
        note("tools", in_lab(&artifacts, &tools));
    }
    if tiers.contains(&Tier::Vm) {
        note("vm", vm::run(sh, &artifacts, &[devices, kernel.clone()], filters));
    }
    failed.iter().for_each(|(tier, error)| eprintln!("the {tier} tier failed: {error:#}"));
    ensure!(failed.is_empty(), "some tests failed");
    Ok(())
}

/// Installs the working tree as a user would, and deletes the repository that it came from.
fn install_from_git(sh: &Shell) -> Result<PathBuf> {
    let home = sh.current_dir().join("target/install");
    sh.remove_path(&home)?;
    let repository = sh.create_dir(home.join("rolewall"))?;
    let git = &[format!("--git-dir={}", repository.join(".git").display()), "--work-tree=.".into()];
    cmd!(sh, "git init --quiet {repository}").quiet().run()?;
    cmd!(sh, "git {git...} add --all").quiet().run()?;
    // The same files make the same commit, of which cargo keeps one copy.
    let commit = cmd!(
        sh,
        "git {git...} -c user.name=test -c user.email=test@localhost commit --quiet --no-gpg-sign -m test"
    );
    commit.envs(["GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"].map(|date| (date, "@0 +0000"))).quiet().run()?;

    // Sharing the target folder spares building the dependencies twice. Our own crates must be.
    cmd!(sh, "cargo clean --release -p rolewall -p rolewall-datapath -p rolewall-policy").run()?;
    cmd!(sh, "cargo clean --target-dir=target/programs --target=bpfel-unknown-none --profile=ebpf -p rolewall-datapath").run()?;
    let url = format!("file://{}", repository.display());
    cmd!(sh, "cargo install --locked --git {url} --root {home} --target-dir target rolewall").run()?;
    sh.remove_path(repository)?;
    Ok(home.join("bin/rolewall"))
}
