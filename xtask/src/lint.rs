//! `cargo xtask lint`.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::artifacts::for_ebpf;
use crate::{imports, setup};

const SCRIPTS: [&str; 8] = [
    ".ci/run",
    "deploy/debian/postinst",
    "deploy/debian/prerm",
    "tests/host/files/usr/local/bin/lab-shell",
    "tests/host/init",
    "tests/kubernetes-node",
    "tests/vm-init",
    "vagrant/provision",
];

pub fn run(sh: &Shell) -> Result<()> {
    setup::for_building(sh)?;
    setup::packages(sh, &["git", "shellcheck"])?;
    if !setup::succeeds(cmd!(sh, "cargo clippy --version"))
        || !setup::succeeds(cmd!(sh, "cargo fmt --version"))
    {
        cmd!(sh, "rustup component add clippy rustfmt").run()?;
    }
    let strictly = ["--", "--deny=warnings"];
    cmd!(sh, "shellcheck {SCRIPTS...}").run()?;
    imports::check(sh)?;
    cmd!(sh, "cargo fmt --all --check").run()?;
    let fuzzers = sh.read_dir("fuzz/fuzz_targets")?;
    cmd!(sh, "rustfmt --edition 2024 --check {fuzzers...}").run()?;
    // The release profile shares its build scripts and macros with the tests.
    cmd!(sh, "cargo clippy --release --locked --workspace --all-targets {strictly...}").run()?;
    for_ebpf(cmd!(sh, "cargo clippy --package rolewall-programs --package rolewall-lab-programs"))
        .args(strictly)
        .run()?;
    Ok(())
}
