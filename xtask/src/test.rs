//! `cargo xtask test`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rolewall_lab::kubernetes::BUSYBOX;
use xshell::{Shell, cmd};

use crate::artifacts::{Artifacts, executables};
use crate::{dist, hosts, manifests, setup, vm};

/// The crates that the binary is made of.
const CRATES: [&str; 7] = [
    "rolewall",
    "rolewall-analysis",
    "rolewall-cli",
    "rolewall-control",
    "rolewall-datapath",
    "rolewall-policy",
    "rolewall-sources",
];

/// The commit of the last release.
const RELEASED: &str = "034eacf";

#[derive(clap::Args)]
pub struct Arguments {
    /// Run only these tiers
    #[arg(long = "tier", value_delimiter = ',', default_values = ["unit", "kernel", "tools", "cluster", "vm"])]
    tiers: Vec<Tier>,
    /// In the VMs, run each case on every x86-64 kernel and backend, and the whole hosts. Also build and
    /// run for arm64. On two cores, it takes some hours
    #[arg(long)]
    thorough: bool,
    /// Run only the tests whose names contain one of these
    filters: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Tier {
    Unit,
    /// The built binary on this machine's kernel
    Kernel,
    /// The commands, `cargo install`, the demo, Prometheus, the packages and the chart's files
    Tools,
    /// The chart on two real Kubernetes nodes
    Cluster,
    /// The kernel tier and more kinds of device, on Debian's kernels under QEMU, and whole hosts with systemd
    Vm,
    /// An upgrade under traffic from the last release, which is built from the git history
    Upgrade,
}

pub fn run(sh: &Shell, Arguments { tiers, thorough, filters }: &Arguments) -> Result<()> {
    if tiers == &[Tier::Unit] {
        setup::for_building(sh)?;
        return unit_tests(sh, filters);
    }
    setup::for_lab(sh, &["conntrack", "ethtool", "git", "nftables", "socat"])?;
    let path = setup::with_unpacked(
        sh,
        setup::SYSTEM_PATH,
        &["busybox-static", "ipvsadm", "isc-dhcp-client", "isc-dhcp-server", "wireguard-tools"],
    )?;
    let installed = tiers.contains(&Tier::Tools).then(|| install_from_git(sh, *thorough)).transpose()?;
    // With xtask, the packages have the features of a build already made, and so share its dependencies.
    let suites =
        executables(cmd!(sh, "cargo test --release --locked --no-run -p xtask -p rolewall-lab --test *"))?;
    let suite =
        |name: &str| suites.get(name).cloned().with_context(|| format!("cargo built no suite {name}"));
    // Every tier takes the installed binary if there is one, which spares building it twice.
    let artifacts =
        installed.as_ref().map_or_else(|| Artifacts::binary(sh), |binary| Ok(Artifacts::of(binary)))?;
    let artifacts = artifacts.with_programs(sh)?.with("PATH", &path);
    let is_thorough = *thorough || !filters.is_empty();
    // Each of the `hosts` suite's tests boots a VM, which is too slow for every run.
    let wants_hosts = tiers.contains(&Tier::Vm) && is_thorough && has_tests(sh, &[suite("hosts")?], filters)?;
    let wants_packages = tiers.contains(&Tier::Tools) || tiers.contains(&Tier::Cluster) || wants_hosts;
    let packaged = if wants_packages {
        with_packages(sh, artifacts.clone(), &path, *thorough)?
    } else {
        artifacts.clone()
    };

    // The lab mostly waits, so it takes more tests at once than there are cores.
    let threads = format!("--test-threads={}", 2 * std::thread::available_parallelism()?.get());
    let in_lab = |artifacts: &Artifacts, name, more: &[&str]| {
        Ok(artifacts.as_root(sh, &suite(name)?).arg(&threads).args(more).args(filters).run()?)
    };
    let on_kernels = || {
        let suites = [suite("devices")?, suite("kernel")?];
        if !has_tests(sh, &suites, filters)? {
            return Ok(());
        }
        let on_amd64 = vm::run(sh, &artifacts, &suites, filters, is_thorough);
        on_amd64.and(if *thorough { vm::run_on_arm64(sh, &artifacts, filters) } else { Ok(()) })
    };
    let on_hosts = || {
        // Each test has a VM, which keeps a core busy.
        let threads = format!("--test-threads={}", std::thread::available_parallelism()?);
        let artifacts = hosts::prepare(sh, packaged.clone())?;
        Ok(artifacts.as_root(sh, &suite("hosts")?).arg(threads).args(filters).run()?)
    };
    let run = |tier: &Tier| match tier {
        Tier::Unit => unit_tests(sh, filters),
        Tier::Kernel => in_lab(&artifacts, "kernel", &[]),
        Tier::Tools => {
            manifests::check(sh, artifacts.path_of("LAB_BINARY")?)?;
            in_lab(&packaged.clone().with("LAB_XTASK", std::env::current_exe()?), "tools", &[])
        }
        Tier::Cluster => in_lab(&packaged, "cluster", &["--nocapture"]),
        Tier::Vm if wants_hosts => on_kernels().and(on_hosts()),
        Tier::Vm => on_kernels(),
        Tier::Upgrade => {
            in_lab(&artifacts.clone().with("LAB_RELEASED_BINARY", build_released(sh)?), "upgrade", &[])
        }
    };
    let failed: Vec<_> = tiers.iter().filter_map(|tier| Some((tier, run(tier).err()?))).collect();
    failed.iter().for_each(|(tier, error)| eprintln!("The tier {tier:?} failed: {error:#}"));
    ensure!(failed.is_empty(), "some tests failed");
    Ok(())
}

/// Our own crates are not optimised here, as that takes far longer than it saves.
fn unit_tests(sh: &Shell, filters: &[String]) -> Result<()> {
    let unoptimised = CRATES.map(|name| format!("--config=profile.release.package.{name}.opt-level=0"));
    let with_tests =
        CRATES.into_iter().filter(|name| !["rolewall-control", "rolewall-datapath"].contains(name));
    let packages = with_tests.map(|name| format!("--package={name}"));
    let build =
        cmd!(sh, "cargo test --release --locked --no-run --lib --bins {packages...} {unoptimised...}");
    executables(build)?.values().try_for_each(|suite| Ok(sh.cmd(suite).args(filters).run()?))
}

/// Whether the filters choose any test of these suites.
fn has_tests(sh: &Shell, suites: &[PathBuf], filters: &[String]) -> Result<bool> {
    for suite in suites {
        if !cmd!(sh, "{suite} --list --format=terse {filters...}").read()?.is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Adds our image and our .deb, and all that it takes to run a cluster.
fn with_packages(sh: &Shell, artifacts: Artifacts, path: &str, for_all: bool) -> Result<Artifacts> {
    setup::packages(sh, &["iptables", "libseccomp2", "openssl", "python3-jsonschema", "skopeo", "systemd"])?;
    let path = setup::kubernetes(sh, &format!("{path}:{}", std::env::var("PATH")?))?;
    let path = setup::with_unpacked(sh, &path, &["containerd", "etcd-server", "prometheus", "runc"])?;
    let package = if for_all { dist::run_for_all } else { dist::run };
    let packages = package(sh, artifacts.path_of("LAB_BINARY")?)?;

    let (root, busybox) =
        (sh.current_dir().join("target/busybox"), sh.current_dir().join("target/busybox.tar"));
    dist::install_with_libraries(sh, &setup::find("busybox", path.as_ref())?, &root, "usr/bin/busybox")?;
    dist::image::write(sh, &root, BUSYBOX, &["/usr/bin/busybox", "sleep", "1d"], &[], &busybox)?;
    Ok(artifacts
        .with("PATH", path)
        .with("LAB_IMAGE", packages.image)
        .with("LAB_DEB", packages.deb)
        .with("LAB_BUSYBOX_IMAGE", busybox)
        .with("LAB_CNI_PLUGINS", setup::unpack(sh, "containernetworking-plugins")?.join("usr/lib/cni")))
}

fn build_released(sh: &Shell) -> Result<PathBuf> {
    let folder = sh.create_dir(format!("target/released/{RELEASED}"))?;
    let binary = folder.join("target/release/rolewall");
    if !binary.exists() {
        // Inside our own tree, cargo would add our settings to the release's.
        let source = sh.create_temp_dir()?;
        cmd!(sh, "git archive --output={folder}/source.tar {RELEASED}").run()?;
        let _inside = sh.push_dir(source.path());
        cmd!(sh, "tar --extract --file={folder}/source.tar").run()?;
        cmd!(sh, "cargo build --release --locked --package=rolewall --target-dir={folder}/target").run()?;
    }
    Ok(binary)
}

/// Installs the working tree as a user would, and deletes the repository that it came from. The plugin
/// needs a build of its own, so unless `with_plugin`, the cluster tier runs the same commands out of `rolewall`.
fn install_from_git(sh: &Shell, with_plugin: bool) -> Result<PathBuf> {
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
    let packages = CRATES.map(|name| format!("--package={name}"));
    cmd!(sh, "cargo clean --release {packages...}").run()?;
    cmd!(sh, "cargo clean --target-dir=target/programs --target=bpfel-unknown-none --profile=ebpf -p rolewall-datapath").run()?;
    let plugin = with_plugin.then_some("rolewall-cli");
    let url = format!("file://{}", repository.display());
    cmd!(sh, "cargo install --locked --git {url} --root {home} --target-dir target rolewall {plugin...}")
        .run()?;
    sh.remove_path(repository)?;
    Ok(home.join("bin/rolewall"))
}
