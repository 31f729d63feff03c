//! Running suites on Debian's kernels under QEMU. All that a VM needs is in its initramfs.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::apt::{DEBIAN_11, DEBIAN_12};
use crate::architecture::{AMD64, ARM64, Architecture, NATIVE};
use crate::artifacts::Artifacts;
use crate::cross_compiler::CrossCompiler;
use crate::sysroot::{self, Sysroot};
use crate::{dist, setup};

struct Kernel {
    name: &'static str,
    release: &'static str,
    architecture: Architecture,
    package: &'static str,
}

const LINUX_5_10: Kernel =
    Kernel { name: "5.10", release: DEBIAN_11, architecture: AMD64, package: "linux-image-cloud-amd64" };
const LINUX_6_1: Kernel = Kernel { name: "6.1", release: DEBIAN_12, ..LINUX_5_10 };
const LINUX_6_12: Kernel = Kernel { name: "6.12", package: "linux-image-6.12-cloud-amd64", ..LINUX_6_1 };
const LINUX_ARM64: Kernel =
    Kernel { name: "arm64", release: DEBIAN_12, architecture: ARM64, package: "linux-image-cloud-arm64" };

/// Which cases a VM runs. `tests/vm-init` knows what each means.
#[derive(Clone, Copy)]
enum Share {
    All,
    Core,
    Few,
    Turn(u64),
}

/// What the core cases run, and the packages that those are from.
const CORE_PROGRAMS: [&str; 7] = ["busybox", "dash", "ip", "kmod", "nft", "setpriv", "tc"];
const CORE_PACKAGES: [&str; 6] = ["busybox-static", "dash", "iproute2", "kmod", "nftables", "util-linux"];
const OTHER_PROGRAMS: [&str; 9] =
    ["conntrack", "dhclient", "dhcpd", "ethtool", "ipvsadm", "nsenter", "socat", "unshare", "wg"];
const MODULE_FOLDERS: [&str; 5] = ["arch", "crypto", "drivers/net", "lib", "net"];
/// What the VM's init prints last if every suite passed.
const SUCCESS: &str = "all suites passed";
const TIME_LIMIT: &str = "120m";

/// Unless `is_thorough`, each VM runs a share of the cases.
pub fn run(
    sh: &Shell,
    artifacts: &Artifacts,
    suites: &[PathBuf],
    filters: &[String],
    is_thorough: bool,
) -> Result<()> {
    ensure!(NATIVE == AMD64, "the VMs are x86-64, so this machine must be; choose other tiers with --tier");
    setup::packages(sh, &["cpio", "kmod", "libnl-genl-3-200", "libpopt0", "qemu-system-x86"])?;
    let root = empty_folder(sh, "userland")?;
    let programs = [&CORE_PROGRAMS[..], &OTHER_PROGRAMS].concat();
    write_userland(sh, &root, &Sysroot::native(), artifacts, &programs, suites, filters)?;
    let userland = archive(sh, &root)?;

    let seed = rolewall_lab::seed();
    let shares =
        [(LINUX_6_1, Share::Turn(seed)), (LINUX_6_12, Share::Turn(seed + 1)), (LINUX_5_10, Share::Few)];
    let mut machines = Vec::new();
    for (kernel, share) in shares {
        if is_chosen(&kernel)? {
            let share = if is_thorough { Share::All } else { share };
            machines.push((kernel.name, machine(sh, &kernel, &userland, share)?));
        }
    }
    boot_all(machines)
}

/// Runs the core cases with the arm64 binary out of the image. `artifacts` are this machine's.
pub fn run_on_arm64(sh: &Shell, artifacts: &Artifacts, filters: &[String]) -> Result<()> {
    if !is_chosen(&LINUX_ARM64)? {
        return Ok(());
    }
    setup::packages(sh, &["cpio", "kmod", "qemu-system-arm", "skopeo"])?;
    let packages = dist::run_for_all(sh, artifacts.path_of("LAB_BINARY")?)?;
    let suite = CrossCompiler::install(sh, ARM64)?.suite(sh, "kernel")?;

    let root = empty_folder(sh, "userland-arm64")?;
    let image = sh.create_dir(root.join("packages/image"))?;
    unpack_image(sh, &packages.image, ARM64, &image)?;
    unpack_deb(sh, &packages.deb_for(ARM64), ARM64, &root.join("packages/deb"))?;
    sh.copy_file("examples/policy.yaml", root.join("packages/image"))?;
    sh.copy_file("examples/policy.yaml", root.join("packages/deb"))?;

    let tools = Sysroot::unpack(sh, ARM64, "tools", &CORE_PACKAGES)?;
    let path =
        std::env::join_paths(["bin", "sbin", "usr/bin", "usr/sbin"].map(|bin| tools.folder.join(bin)))?;
    let artifacts = Artifacts::of(&image.join("usr/bin/rolewall")).with("PATH", path);
    write_userland(sh, &root, &tools, &artifacts, &CORE_PROGRAMS, &[suite], filters)?;
    boot(LINUX_ARM64.name, machine(sh, &LINUX_ARM64, &archive(sh, &root)?, Share::Core)?)
}

/// `LAB_KERNEL` leaves out all others.
fn is_chosen(kernel: &Kernel) -> Result<bool> {
    let Ok(chosen) = std::env::var("LAB_KERNEL") else { return Ok(true) };
    let names = [LINUX_5_10, LINUX_6_1, LINUX_6_12, LINUX_ARM64].map(|kernel| kernel.name);
    ensure!(names.contains(&&*chosen), "LAB_KERNEL must be one of {}", names.join(", "));
    Ok(chosen == kernel.name)
}

/// The files that a container of that architecture gets.
fn unpack_image(sh: &Shell, image: &Path, architecture: Architecture, root: &Path) -> Result<()> {
    let (folder, architecture) = (sh.create_temp_dir()?, architecture.name);
    let folder = folder.path();
    cmd!(sh, "skopeo --override-arch={architecture} copy --quiet oci-archive:{image} dir:{folder}")
        .quiet()
        .run()?;
    let manifest: serde_json::Value = serde_json::from_str(&sh.read_file(folder.join("manifest.json"))?)?;
    let digest = manifest["layers"][0]["digest"].as_str().context("the image has no layer")?;
    let layer = folder.join(digest.trim_start_matches("sha256:"));
    Ok(cmd!(sh, "tar --extract --file {layer} --directory {root}").quiet().run()?)
}

/// Its files, and those of the packages that apt would install for it.
fn unpack_deb(sh: &Shell, deb: &Path, architecture: Architecture, root: &Path) -> Result<()> {
    let needs =
        setup::open_apt(sh, DEBIAN_12, architecture)?.download_with_needs(&[&deb.to_string_lossy()])?;
    for archive in needs.into_iter().chain([deb.into()]) {
        cmd!(sh, "dpkg-deb --extract {archive} {root}").quiet().run()?;
    }
    Ok(())
}

/// Puts the programs and the suites under `root`, with the libraries that they load.
fn write_userland(
    sh: &Shell,
    root: &Path,
    sysroot: &Sysroot,
    artifacts: &Artifacts,
    programs: &[&str],
    suites: &[PathBuf],
    filters: &[String],
) -> Result<()> {
    let install = |file: &Path, to: &str| sysroot.install(sh, file, root, to).map(drop);
    let mut settings = format!("filters='{}'\n", filters.join(" "));
    for (variable, value) in &artifacts.0 {
        match *variable {
            "PATH" => programs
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
    sysroot::install(sh, Path::new("tests/vm-init"), &root.join("init"))?;
    Ok(sh.write_file(root.join("lab/settings"), settings)?)
}

fn machine(sh: &Shell, kernel: &Kernel, userland: &[u8], share: Share) -> Result<Command> {
    let package = setup::unpack_from(sh, kernel.release, kernel.architecture, kernel.package)?;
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

    let (board, console): (&[&str], _) = match kernel.architecture {
        // QEMU's default processor has pointer authentication, which is slow to emulate.
        ARM64 => (&["-machine", "virt", "-cpu", "cortex-a72"], "ttyAMA0"),
        _ => (&[], "ttyS0"),
    };
    // The kernel hands init what it does not know as a variable.
    let share = match share {
        Share::All => "share=all".into(),
        Share::Core => "share=core".into(),
        Share::Few => "share=few".into(),
        Share::Turn(turn) => format!("share=turn turn={turn}"),
    };
    // At fixed addresses, QEMU need not translate a program again each time that it runs.
    let options = "quiet panic=-1 mitigations=off init_on_alloc=0 nokaslr norandmaps cryptomgr.notests";
    let options = &format!("console={console} {options} {share}");
    let machine = kernel.architecture.machine;
    let qemu = cmd!(
        sh,
        "timeout --foreground {TIME_LIMIT} qemu-system-{machine} {board...} -accel tcg -m 2G -nic none -no-reboot"
    );
    let qemu = qemu.args(["-display", "none", "-monitor", "none", "-serial", "stdio", "-append", options]);
    let image = package.join(format!("boot/vmlinuz-{release}"));
    Ok(qemu.arg("-kernel").arg(image).arg("-initrd").arg(initramfs).into())
}

/// One for each core at a time, since a test in a starved VM runs out of patience.
fn boot_all(machines: Vec<(&str, Command)>) -> Result<()> {
    let waiting = Mutex::new(machines.into_iter());
    let next = || waiting.lock().expect("nothing panics while it is held").next();
    let work = || std::iter::from_fn(next).map(|(name, qemu)| boot(name, qemu)).fold(Ok(()), Result::and);
    let cores = std::thread::available_parallelism()?.get();
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        workers
            .into_iter()
            .map(|worker| worker.join().expect("it only reads lines"))
            .fold(Ok(()), Result::and)
    })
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

pub fn archive(sh: &Shell, root: &Path) -> Result<Vec<u8>> {
    let _inside = sh.push_dir(root);
    let files = cmd!(sh, "find .").read()?;
    Ok(cmd!(sh, "cpio --create --quiet --format=newc --owner=0:0").stdin(files).output()?.stdout)
}
