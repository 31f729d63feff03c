//! Running suites on Debian's kernels under QEMU. All that a VM needs is in its initramfs.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::artifacts::Artifacts;
use crate::{dist, setup};

const KERNELS: [(&str, &str); 2] =
    [("6.1", "linux-image-cloud-amd64"), ("6.12", "linux-image-6.12-cloud-amd64")];
const PROGRAMS: [&str; 14] = [
    "busybox",
    "conntrack",
    "dash",
    "dhclient",
    "dhcpd",
    "ethtool",
    "ip",
    "ipvsadm",
    "kmod",
    "nft",
    "setpriv",
    "socat",
    "tc",
    "wg",
];
const MODULE_FOLDERS: [&str; 5] = ["arch", "crypto", "drivers/net", "lib", "net"];
/// What the VM's init prints last if every suite passed.
const SUCCESS: &str = "all suites passed";
const TIME_LIMIT: &str = "30m";

/// Unless `is_thorough`, each VM runs a share of the cases.
pub fn run(
    sh: &Shell,
    artifacts: &Artifacts,
    suites: &[PathBuf],
    filters: &[String],
    is_thorough: bool,
) -> Result<()> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "the VMs are x86-64, so this machine must be; choose other tiers with --tier"
    );
    setup::packages(sh, &["cpio", "kmod", "libnl-genl-3-200", "libpopt0", "qemu-system-x86"])?;
    let userland = userland(sh, artifacts, suites, filters)?;
    let mut machines = Vec::new();
    for (turn, (version, package)) in KERNELS.into_iter().enumerate() {
        let turn = (!is_thorough).then_some(turn as u64 + rolewall_lab::seed());
        machines.push((version, machine(sh, &setup::unpack(sh, package)?, &userland, turn)?));
    }
    std::thread::scope(|scope| {
        let running: Vec<_> =
            machines.into_iter().map(|(version, qemu)| scope.spawn(move || boot(version, qemu))).collect();
        running
            .into_iter()
            .map(|machine| machine.join().expect("it only reads lines"))
            .fold(Ok(()), Result::and)
    })
}

/// An archive of the programs, with the libraries that they load.
fn userland(sh: &Shell, artifacts: &Artifacts, suites: &[PathBuf], filters: &[String]) -> Result<Vec<u8>> {
    let root = empty_folder(sh, "userland")?;
    let install = |file: &Path, to: &str| dist::install_with_libraries(sh, file, &root, to).map(drop);
    let mut settings = format!("filters='{}'\n", filters.join(" "));
    for (variable, value) in &artifacts.0 {
        match *variable {
            "PATH" => PROGRAMS
                .iter()
                .try_for_each(|name| install(&setup::find(name, value)?, &format!("bin/{name}")))?,
            "LAB_BINARY" | "LAB_PROGRAMS" => {
                install(value.as_ref(), &format!("lab/{variable}"))?;
                settings += &format!("export {variable}=/lab/{variable}\n");
            }
            _ => settings += &format!("export {variable}={}\n", value.display()),
        }
    }
    for (number, suite) in suites.iter().enumerate() {
        install(suite, &format!("suites/{number}"))?;
    }
    install(Path::new("tests/vm-init"), "init")?;
    sh.write_file(root.join("lab/settings"), settings)?;
    archive(sh, &root)
}

fn machine(sh: &Shell, package: &Path, userland: &[u8], turn: Option<u64>) -> Result<Command> {
    let modules = ["lib/modules", "usr/lib/modules"]
        .iter()
        .find_map(|folder| sh.read_dir(package.join(folder)).ok()?.pop());
    let modules = modules.context("the kernel's package has no modules")?;
    let release = modules.file_name().and_then(OsStr::to_str).context("no release")?;

    let root = empty_folder(sh, release)?;
    let destination = sh.create_dir(root.join("lib/modules").join(release))?;
    let folders = MODULE_FOLDERS.map(|folder| format!("kernel/{folder}"));
    let inside = sh.push_dir(&modules);
    cmd!(sh, "cp --recursive --parents {folders...} modules.order modules.builtin modules.builtin.modinfo {destination}").quiet().run()?;
    drop(inside);
    cmd!(sh, "/sbin/depmod --basedir {root} {release}").quiet().run()?;
    // The kernel unpacks one archive after another.
    let initramfs = root.with_file_name(format!("{release}.cpio"));
    sh.write_file(&initramfs, [userland, &archive(sh, &root)?].concat())?;

    let kernel = package.join(format!("boot/vmlinuz-{release}"));
    // At fixed addresses, QEMU need not translate a program again each time that it runs.
    let options =
        "console=ttyS0 quiet panic=-1 mitigations=off init_on_alloc=0 nokaslr norandmaps cryptomgr.notests";
    // The kernel hands init what it does not know as a variable.
    let options = &format!("{options} turn={}", turn.map(|turn| turn.to_string()).unwrap_or_default());
    let qemu = cmd!(
        sh,
        "timeout --foreground {TIME_LIMIT} qemu-system-x86_64 -accel tcg -m 2G -nic none -no-reboot"
    );
    let qemu = qemu.args(["-display", "none", "-monitor", "none", "-serial", "stdio", "-append", options]);
    Ok(qemu.arg("-kernel").arg(kernel).arg("-initrd").arg(initramfs).into())
}

fn boot(version: &str, mut qemu: Command) -> Result<()> {
    let mut qemu = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut passed = false;
    for line in BufReader::new(qemu.stdout.take().context("no console")?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(line.trim_ascii_end());
        println!("[{version}] {line}");
        passed |= line == SUCCESS;
    }
    ensure!(qemu.wait()?.success() && passed, "tests failed on Linux {version}");
    Ok(())
}

fn empty_folder(sh: &Shell, name: &str) -> Result<PathBuf> {
    let folder = Path::new("target/vm").join(name);
    sh.remove_path(&folder)?;
    Ok(sh.create_dir(folder)?)
}

fn archive(sh: &Shell, root: &Path) -> Result<Vec<u8>> {
    let _inside = sh.push_dir(root);
    let files = cmd!(sh, "find .").read()?;
    Ok(cmd!(sh, "cpio --create --quiet --format=newc --owner=0:0").stdin(files).output()?.stdout)
}
