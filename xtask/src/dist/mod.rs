//! `cargo xtask dist`: an image and a .deb, from what this machine has built.

mod deb;
pub mod image;
mod notices;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const DOCS: &str = "usr/share/doc/rolewall";

pub struct Packages {
    pub image: PathBuf,
    pub deb: PathBuf,
}

pub fn run(sh: &Shell, binary: &Path) -> Result<Packages> {
    sh.remove_path("target/dist")?;
    let folder = sh.create_dir("target/dist")?;
    let stripped = folder.join("rolewall");
    cmd!(sh, "strip -o {stripped} {binary}").quiet().run()?;
    let notices = notices::of_crates(sh)?;

    let root = folder.join("root");
    let libraries = install_with_libraries(sh, &stripped, &root, "usr/bin/rolewall")?;
    sh.write_file(
        root.join(DOCS).join("NOTICES"),
        notices.clone() + &notices::of_libraries(sh, &libraries)?,
    )?;
    let image = folder.join("rolewall-image.tar");
    image::write(
        sh,
        &root,
        &format!("localhost/rolewall:{VERSION}"),
        &["/usr/bin/rolewall"],
        &["agent"],
        &image,
    )?;

    let packages = Packages { image, deb: deb::write(sh, &stripped, &notices, &folder)? };
    eprintln!("Wrote {} and {}", packages.image.display(), packages.deb.display());
    Ok(packages)
}

/// Copies a program to `to` under `root`, and the libraries that it loads, which it returns.
pub fn install_with_libraries(sh: &Shell, program: &Path, root: &Path, to: &str) -> Result<Vec<PathBuf>> {
    let listing = cmd!(sh, "ldd {program}").ignore_status().ignore_stderr().read()?;
    let libraries: Vec<_> = listing.split_whitespace().filter(|word| word.starts_with('/')).collect();
    for library in &libraries {
        install(sh, library.as_ref(), &root.join(&library[1..]))?;
    }
    install(sh, program, &root.join(to))?;
    Ok(libraries.into_iter().map(PathBuf::from).collect())
}

fn install(sh: &Shell, from: &Path, to: &Path) -> Result<()> {
    sh.create_dir(to.parent().context("no folder")?)?;
    Ok(sh.copy_file(from, to)?)
}

/// Debian's name for it, which is also Go's.
fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}
