//! The licences of all that we ship.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::architecture::Architecture;
use crate::sysroot::{Package, Sysroot};

/// Ours, and those of the crates in the binary. A text that several share stands once.
pub fn of_crates(sh: &Shell, architecture: Architecture) -> Result<String> {
    let mut notices = String::from(
        "rolewall is under the MIT or the Apache 2.0 licence, as you choose. The binary links libnftnl, which is\n\
         under the GNU GPL, version 2 or later, so the terms of the GPL, version 3, apply to passing it on.\n",
    );
    for licence in ["LICENSE-MIT", "LICENSE-APACHE"] {
        notices += &section("rolewall", &sh.read_file(licence)?);
    }

    let shipped =
        "--package=rolewall --package=rolewall-programs --features=rolewall-programs/kernel".split(' ');
    let target = architecture.rust_target();
    let tree = cmd!(
        sh,
        "cargo tree --locked {shipped...} --target={target} --edges=normal,no-proc-macro --prefix=none"
    )
    .read()?;
    let shipped: BTreeSet<_> = tree.lines().map(|line| line.trim_end_matches(" (*)")).collect();
    let metadata: serde_json::Value =
        serde_json::from_str(&cmd!(sh, "cargo metadata --locked --all-features --format-version=1").read()?)?;
    let mut users = BTreeMap::<_, Vec<_>>::new();
    for package in metadata["packages"].as_array().context("no packages")? {
        let field = |name| package[name].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        if !shipped.contains(&*name) {
            continue;
        }
        let files = sh.read_dir(Path::new(field("manifest_path")).with_file_name(""))?;
        let texts: String =
            files.iter().filter(|file| is_notice(file)).filter_map(|file| sh.read_file(file).ok()).collect();
        users.entry(texts).or_default().push(format!("{name} ({})", field("license")));
    }
    Ok(users.iter().fold(notices, |notices, (text, users)| notices + &section(&users.join("\n"), text)))
}

/// Those of the Debian packages that the libraries come from.
pub fn of_libraries(sh: &Shell, sysroot: &Sysroot, packages: &BTreeSet<Package>) -> Result<String> {
    let mut notices = String::new();
    for Package { name, source, version } in packages {
        notices += &section(
            &format!("{name}:{}, from the source package {source} {version}", sysroot.architecture.name),
            &sh.read_file(sysroot.folder.join(format!("usr/share/doc/{name}/copyright")))?,
        );
    }
    for licence in ["GPL-2", "GPL-3", "LGPL-2.1"] {
        notices += &section(licence, &sh.read_file(format!("/usr/share/common-licenses/{licence}"))?);
    }
    Ok(notices)
}

fn is_notice(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
    ["LICENSE", "LICENCE", "COPYING", "NOTICE"].iter().any(|start| name.starts_with(start))
}

fn section(title: &str, text: &str) -> String {
    format!("\n{}\n{title}\n\n{text}", "=".repeat(80))
}
