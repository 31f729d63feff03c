//! A Debian package with systemd units, for machines outside Kubernetes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::{DOCS, VERSION, architecture, install};

const FILES: [(&str, &str); 5] = [
    ("postinst", "DEBIAN/postinst"),
    ("prerm", "DEBIAN/prerm"),
    ("default", "etc/default/rolewall"),
    ("rolewall.service", "lib/systemd/system/rolewall.service"),
    ("rolewall-restore.service", "lib/systemd/system/rolewall-restore.service"),
];
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/rolewall"),
    ("zsh", "usr/share/zsh/vendor-completions/_rolewall"),
    ("fish", "usr/share/fish/vendor_completions.d/rolewall.fish"),
];

pub fn write(sh: &Shell, binary: &Path, notices: &str, folder: &Path) -> Result<PathBuf> {
    let root = folder.join("deb");
    install(sh, binary, &root.join("usr/bin/rolewall"))?;
    for (from, to) in FILES {
        install(sh, &Path::new("deploy/debian").join(from), &root.join(to))?;
    }
    for (shell, to) in COMPLETIONS {
        sh.write_file(root.join(to), cmd!(sh, "{binary} completions {shell}").read()? + "\n")?;
    }
    for document in
        ["docs/agent.md", "docs/metrics.md", "docs/packet-path.md", "docs/policy.md", "examples/policy.yaml"]
    {
        let name = Path::new(document).file_name().context("no name")?;
        install(sh, document.as_ref(), &root.join(DOCS).join(name))?;
    }
    sh.write_file(root.join(DOCS).join("copyright"), notices)?;
    sh.create_dir(root.join("etc/rolewall/policies"))?;

    let glibc = cmd!(sh, "getconf GNU_LIBC_VERSION").read()?.replace("glibc ", "");
    let control = [
        "Package: rolewall",
        &format!("Version: {VERSION}"),
        &format!("Architecture: {}", architecture()),
        "Maintainer: The rolewall authors",
        "Section: net",
        "Priority: optional",
        &format!("Depends: libc6 (>= {glibc}), libgcc-s1, libmnl0, libnftnl11 (>= 1.2.4)"),
        "Description: host firewall with one policy by role",
        " Enforces in XDP, tc or nftables, and exports each rule's drops to Prometheus.\n",
    ];
    sh.write_file(root.join("DEBIAN/control"), control.join("\n"))?;
    sh.write_file(root.join("DEBIAN/conffiles"), "/etc/default/rolewall\n")?;

    let deb = folder.join(format!("rolewall_{VERSION}_{}.deb", architecture()));
    cmd!(sh, "chmod -R a+rX,go-w {root}").quiet().run()?;
    cmd!(sh, "dpkg-deb --build --root-owner-group -Zgzip {root} {deb}").quiet().ignore_stdout().run()?;
    Ok(deb)
}
