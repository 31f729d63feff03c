//! What the `hosts` suite boots: a disk with Debian 12 and systemd, a kernel with its initramfs, and QEMU.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::artifacts::Artifacts;
use crate::{dist, setup, vm};

const PACKAGES: &str = "dbus,ethtool,firewalld,ifupdown,iproute2,keepalived,kmod,nftables,\
                        openvswitch-switch,socat,systemd-sysv,udev";
/// A test starts those that it needs.
const DISABLED: &str = "firewalld keepalived openvswitch-switch";
/// The generic one. The cloud kernel has neither igb nor 9p.
const KERNEL: &str = "linux-image-amd64";
/// What it takes to mount the disk and the shared folders.
const BOOT_MODULES: [&str; 6] = ["virtio_pci", "virtio_blk", "crc32c_generic", "ext4", "9pnet_virtio", "9p"];

const KEYRING: &str = "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]";
const NO_VARIABLES: &[(&str, &str)] = &[];

/// Makes what is not there yet, and tells the lab where it all is.
pub fn prepare(sh: &Shell, artifacts: Artifacts) -> Result<Artifacts> {
    setup::packages(sh, &["cpio", "debian-archive-keyring", "e2fsprogs", "kmod", "mmdebstrap"])?;
    let home = sh.create_dir("target/hosts")?;
    let kernel = home.join("linux");
    prepare_kernel(sh, &setup::unpack(sh, KERNEL)?, &kernel)?;
    Ok(artifacts
        .with("LAB_UNPACKED", unpacked(sh, &home)?)
        .with("LAB_DISK", disk(sh, &home)?)
        .with("LAB_LINUX", kernel))
}

/// The programs that run outside the VM, with their libraries. Debian 12's own QEMU cannot emulate igb.
fn unpacked(sh: &Shell, home: &Path) -> Result<PathBuf> {
    let folder = home.join("unpacked");
    if !folder.exists() {
        eprintln!("Unpacking keepalived, and QEMU from backports");
        let options = [
            "--variant=extract",
            "--include=keepalived,qemu-system-x86",
            "--aptopt=APT::Default-Release \"bookworm-backports\"",
        ];
        std::fs::rename(bootstrap(sh, home, &options, &["bookworm", "bookworm-backports"])?, &folder)?;
    }
    Ok(folder)
}

fn disk(sh: &Shell, home: &Path) -> Result<PathBuf> {
    let (disk, recipe_file) = (home.join("disk.img"), home.join("disk.recipe"));
    let options = [
        "--variant=apt",
        "--dpkgopt=force-unsafe-io",
        &format!("--include={PACKAGES}"),
        &format!("--customize-hook=chroot \"$1\" systemctl --quiet disable {DISABLED}"),
        // They are copies of this machine's.
        "--customize-hook=rm \"$1/etc/hostname\" \"$1/etc/resolv.conf\"",
    ];
    let recipe = options.join("\n");
    if disk.exists() && sh.read_file(&recipe_file).is_ok_and(|built| built == recipe) {
        return Ok(disk);
    }
    eprintln!("Installing Debian 12 in {}", disk.display());
    sh.remove_path(&recipe_file)?;
    sh.remove_path(&disk)?;
    let root = bootstrap(sh, home, &options, &["bookworm"])?;
    as_root(sh, "/sbin/mkfs.ext4")
        .args(["-q", "-d"])
        .arg(&root)
        .arg(&disk)
        .arg("2G")
        .ignore_stdout()
        .run()?;
    remove_as_root(sh, &root)?;
    sh.write_file(recipe_file, recipe)?;
    Ok(disk)
}

/// Returns a folder of Debian's packages. mmdebstrap starts none of their services.
fn bootstrap(sh: &Shell, home: &Path, options: &[&str], suites: &[&str]) -> Result<PathBuf> {
    let root = home.join("root");
    remove_as_root(sh, &root)?;
    let sources =
        suites.iter().map(|suite| format!("deb {KEYRING} http://deb.debian.org/debian {suite} main"));
    as_root(sh, "mmdebstrap").arg("--quiet").args(options).arg("bookworm").arg(&root).args(sources).run()?;
    Ok(root)
}

/// Fills `folder` with `vmlinuz`, `initramfs` and `modules`.
fn prepare_kernel(sh: &Shell, package: &Path, folder: &Path) -> Result<()> {
    let modules = sh.read_dir(package.join("lib/modules"))?.pop().context("the kernel has no modules")?;
    let release = modules.file_name().context("no release")?;
    if !modules.join("modules.dep.bin").exists() {
        cmd!(sh, "/sbin/depmod --basedir {package} {release}").quiet().run()?;
    }
    sh.remove_path(folder)?;
    sh.create_dir(folder)?;
    sh.copy_file(package.join(format!("boot/vmlinuz-{}", release.display())), folder.join("vmlinuz"))?;
    std::os::unix::fs::symlink(package.join("lib/modules"), folder.join("modules"))?;

    let root = folder.join("root");
    cmd!(sh, "cp --recursive tests/host {root}").quiet().run()?;
    let busybox = setup::unpack(sh, "busybox-static")?.join("bin/busybox");
    dist::install_with_libraries(sh, &busybox, &root, "bin/busybox")?;
    let to_load = sh.create_dir(root.join("modules"))?;
    let listing = cmd!(
        sh,
        "/sbin/modprobe --config /dev/null --dirname {package} --set-version {release} --show-depends --all {BOOT_MODULES...}"
    );
    let listing = listing.read()?;
    let files = listing.lines().filter_map(|line| line.strip_prefix("insmod ")).map(str::trim);
    let mut copied = std::collections::HashSet::new();
    // The names keep the order in which they must be loaded.
    for (number, file) in files.filter(|file| copied.insert(*file)).enumerate() {
        sh.copy_file(file, to_load.join(format!("{number:02}.ko")))?;
    }

    Ok(sh.write_file(folder.join("initramfs"), vm::archive(sh, &root)?)?)
}

fn remove_as_root(sh: &Shell, folder: &Path) -> Result<()> {
    Ok(as_root(sh, "rm").args(["--recursive", "--force", "--one-file-system"]).arg(folder).run()?)
}

fn as_root<'a>(sh: &'a Shell, program: &str) -> Cmd<'a> {
    setup::as_root(sh, NO_VARIABLES, program.as_ref())
}
