//! Building for an architecture that is not this machine's.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::architecture::Architecture;
use crate::artifacts::executables;
use crate::setup;
use crate::sysroot::Sysroot;

/// Builds for another architecture, against Debian 12's libraries.
pub struct CrossCompiler {
    pub sysroot: Sysroot,
}

impl CrossCompiler {
    pub fn install(sh: &Shell, architecture: Architecture) -> Result<Self> {
        setup::packages(sh, &[&format!("gcc-{}", architecture.triplet().replace('_', "-"))])?;
        let target = architecture.rust_target();
        if !PathBuf::from(cmd!(sh, "rustc --print target-libdir --target {target}").read()?).exists() {
            cmd!(sh, "rustup target add {target}").run()?;
        }
        let libraries = ["libc6-dev", "libmnl-dev", "libnftnl-dev"];
        Ok(Self { sysroot: Sysroot::unpack(sh, architecture, "libraries", &libraries)? })
    }

    pub fn binary(&self, sh: &Shell) -> Result<PathBuf> {
        self.build(cmd!(sh, "cargo build --release --locked"), "rolewall")
    }

    pub fn suite(&self, sh: &Shell, name: &str) -> Result<PathBuf> {
        self.build(cmd!(sh, "cargo test --release --locked --no-run -p rolewall-lab --test {name}"), name)
    }

    fn build(&self, cargo: Cmd<'_>, name: &str) -> Result<PathBuf> {
        let Sysroot { architecture, folder } = &self.sysroot;
        let (target, triplet) = (architecture.rust_target(), architecture.triplet());
        let for_cc = target.replace('-', "_");
        let for_cargo = for_cc.to_uppercase();
        let sysroot = format!("--sysroot={}", folder.display());
        let cargo = cargo
            .args(["--target", &target])
            .env(format!("CARGO_TARGET_{for_cargo}_LINKER"), format!("{triplet}-gcc"))
            .env(format!("CARGO_TARGET_{for_cargo}_RUSTFLAGS"), format!("-Clink-arg={sysroot}"))
            .env(format!("CFLAGS_{for_cc}"), sysroot)
            .env("PKG_CONFIG_SYSROOT_DIR", folder)
            .env("PKG_CONFIG_LIBDIR", folder.join(format!("usr/lib/{triplet}/pkgconfig")))
            // They would take the place of the flags above, and the first is for this machine's libraries.
            .env_remove("PKG_CONFIG_PATH")
            .env_remove("RUSTFLAGS");
        executables(cargo)?.remove(name).with_context(|| format!("cargo built no {name}"))
    }
}
