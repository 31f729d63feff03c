//! Installing tools. Servers and kernels are only unpacked under `target`, so that none is started.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::apt::{Apt, DEBIAN_12};
use crate::architecture::{Architecture, NATIVE};

pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Later versions need a system LLVM; this one uses rustc's.
const BPF_LINKER: &str = "0.10.3";

pub fn for_building(sh: &Shell) -> Result<()> {
    packages(sh, &["pkg-config", "libnftnl-dev", "libmnl-dev"])?;
    let sysroot = PathBuf::from(cmd!(sh, "rustc --print sysroot").read()?);
    if !sysroot.join("lib/rustlib/src/rust/library").exists() {
        cmd!(sh, "rustup component add rust-src").run()?;
    }
    if !succeeds(cmd!(sh, "bpf-linker --version")) {
        // LLVM does its work, so optimising it would only make this step longer.
        cmd!(sh, "cargo install bpf-linker --version {BPF_LINKER} --locked --debug").run()?;
    }
    Ok(())
}

pub fn for_lab(sh: &Shell, more: &[&str]) -> Result<()> {
    packages(sh, &[&["iproute2", "util-linux"], more].concat())?;
    for_building(sh)
}

pub fn packages(sh: &Shell, names: &[&str]) -> Result<()> {
    if !succeeds(cmd!(sh, "apt-get --version")) {
        eprintln!("This is not Debian or Ubuntu. Make sure that you have the likes of: {}", names.join(" "));
        return Ok(());
    }
    let is_installed = |name: &&str| {
        let status = sh.cmd("dpkg-query").args(["--show", "--showformat=${db:Status-Status}", name]);
        status.ignore_stderr().read().is_ok_and(|status| status.starts_with("installed"))
    };
    let missing: Vec<_> = names.iter().copied().filter(|name| !is_installed(name)).collect();
    if !missing.is_empty() {
        let apt = || as_root(sh, &[("DEBIAN_FRONTEND", "noninteractive")], Path::new("apt-get"));
        // One broken source of the machine's need not stop us. If ours is the one, the next step says so.
        apt().args(["update", "-qq"]).ignore_status().run()?;
        apt().args(["install", "-qq", "--no-install-recommends"]).args(missing).ignore_stdout().run()?;
    }
    Ok(())
}

pub fn as_root<'a>(sh: &'a Shell, variables: &[(&str, impl AsRef<OsStr>)], program: &Path) -> Cmd<'a> {
    let command = if nix::unistd::geteuid().is_root() { sh.cmd("env") } else { sh.cmd("sudo").arg("env") };
    let assignments = variables.iter().map(|(name, value)| format!("{name}={}", value.as_ref().display()));
    command.args(assignments).arg(program).quiet()
}

/// Unpacks a package of Debian 12, whatever this machine runs, and returns its folder. For a
/// kernel's metapackage, it is the kernel.
pub fn unpack(sh: &Shell, package: &str) -> Result<PathBuf> {
    unpack_from(sh, DEBIAN_12, NATIVE, package)
}

pub fn unpack_from(sh: &Shell, release: &str, architecture: Architecture, package: &str) -> Result<PathBuf> {
    let name = if release == DEBIAN_12 { package.into() } else { format!("{release}-{package}") };
    unpacked(sh, &name, |files| {
        let apt = open_apt(sh, release, architecture)?;
        let archives = apt.download(&apt.kernel_behind(package)?.unwrap_or_else(|| package.into()))?;
        Ok(cmd!(sh, "dpkg-deb --extract {archives...} {files}").quiet().run()?)
    })
}

pub fn open_apt<'a>(sh: &'a Shell, release: &str, architecture: Architecture) -> Result<Apt<'a>> {
    packages(sh, &["debian-archive-keyring"])?;
    Apt::open(sh, release, architecture)
}

/// The folder `name` under `target/debian`. If it is not there, `fill` makes it, and it appears whole.
pub fn unpacked(sh: &Shell, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let home = sh.current_dir().join("target/debian");
    let (folder, unfinished) = (home.join(name), home.join("unfinished"));
    if !folder.exists() {
        eprintln!("Unpacking {name}");
        sh.remove_path(&unfinished)?;
        let filled = fill(&sh.create_dir(&unfinished)?);
        filled.with_context(|| format!("cannot fetch {name} from Debian; put its files in {folder:?}"))?;
        std::fs::rename(unfinished, &folder)?;
    }
    Ok(folder)
}

/// Returns `path`, with the packages' programs first.
pub fn with_unpacked(sh: &Shell, path: &str, packages: &[&str]) -> Result<String> {
    let mut path = path.to_owned();
    for package in packages {
        let folder = unpack(sh, package)?;
        for bin in ["bin", "sbin", "usr/bin", "usr/sbin"].map(|bin| folder.join(bin)) {
            if bin.exists() {
                path = format!("{}:{path}", bin.display());
            }
        }
    }
    Ok(path)
}

/// Returns `path`, with a folder from conda-forge added if it lacks Kubernetes or Helm.
pub fn kubernetes(sh: &Shell, path: &str) -> Result<String> {
    let programs = [
        "helm",
        "kube-apiserver",
        "kube-controller-manager",
        "kube-proxy",
        "kube-scheduler",
        "kubectl",
        "kubelet",
    ];
    let has_all = |path: &str| programs.iter().all(|program| find(program, path.as_ref()).is_ok());
    let folder = sh.current_dir().join("target/kubernetes");
    let extended = format!("{}:{path}", folder.join("bin").display());
    if has_all(path) {
        return Ok(path.into());
    }
    if !has_all(&extended) {
        let packages =
            ["kubernetes-client=1.34", "kubernetes-node=1.34", "kubernetes-server=1.34", "kubernetes-helm"];
        let created =
            cmd!(sh, "micromamba create --quiet --yes --prefix {folder} --channel conda-forge {packages...}")
                .run();
        created
            .with_context(|| format!("install micromamba, or put these on PATH: {}", programs.join(" ")))?;
    }
    Ok(extended)
}

pub fn find(program: &str, path: &OsStr) -> Result<PathBuf> {
    let found = std::env::split_paths(path).map(|folder| folder.join(program)).find(|file| file.exists());
    found.with_context(|| format!("{program} is missing; install it"))
}

pub fn succeeds(command: Cmd<'_>) -> bool {
    command.quiet().ignore_stdout().ignore_stderr().run().is_ok()
}
