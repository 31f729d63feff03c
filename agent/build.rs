//! Builds the eBPF programs, which the binary embeds.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

/// Each build of the programs, and the variable that tells the compiler where it is.
const OBJECTS: [(&str, &str); 2] =
    [("rolewall-programs", "ROLEWALL_PROGRAMS"), ("rolewall-programs-compat", "ROLEWALL_PROGRAMS_COMPAT")];

fn main() -> ExitCode {
    if let Err(message) = check_prerequisites().and_then(|()| build_programs()) {
        message.lines().for_each(|line| println!("cargo::error={line}"));
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn variable(name: &str) -> Result<String, String> {
    env::var(name).map_err(|error| format!("{name}: {error}"))
}

fn output(program: &str, arguments: &[&str]) -> Option<String> {
    let output =
        Command::new(program).args(arguments).output().ok().filter(|output| output.status.success())?;
    String::from_utf8(output.stdout).ok()
}

fn sysroot() -> Result<PathBuf, String> {
    Ok(output(&variable("RUSTC")?, &["--print", "sysroot"]).ok_or("rustc does not run")?.trim().into())
}

fn check_prerequisites() -> Result<(), String> {
    let libraries = output("pkg-config", &["--libs-only-L", "libnftnl >= 1.2.4", "libmnl"]);
    for folder in libraries.iter().flat_map(|flags| flags.split_whitespace()) {
        println!("cargo::rustc-link-search=native={}", folder.trim_start_matches("-L"));
    }
    let prerequisites = [
        (
            sysroot()?.join("lib/rustlib/src/rust/library").exists(),
            "Rust's library source is missing. Run: rustup component add rust-src",
        ),
        (
            output("bpf-linker", &["--version"]).is_some(),
            "bpf-linker is missing. Run: cargo install bpf-linker --version 0.10.3 --locked",
        ),
        (
            libraries.is_some(),
            "libnftnl 1.2.4 or later is missing. Run: sudo apt-get install pkg-config libnftnl-dev libmnl-dev",
        ),
    ];
    let missing: Vec<_> = prerequisites.iter().filter(|(found, _)| !found).map(|&(_, fix)| fix).collect();
    if missing.is_empty() { Ok(()) } else { Err(missing.join("\n")) }
}

fn build_programs() -> Result<(), String> {
    for input in ["../.cargo", "../ebpf", "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let target = if variable("CARGO_CFG_TARGET_ENDIAN")? == "big" { "bpfeb" } else { "bpfel" };
    let target = format!("{target}-unknown-none");
    // Its own target folder, because the outer cargo holds the lock on the usual one. All profiles
    // share it, so that `core` is built once.
    let out_dir = PathBuf::from(variable("OUT_DIR")?);
    let folder = out_dir.ancestors().nth(4).unwrap_or(&out_dir).join("programs");

    let status = Command::new(variable("CARGO")?)
        .args(["build", "--package=rolewall-programs", "--features=kernel", "--profile=ebpf"])
        .args(["-Zbuild-std=core", "--target", &target, "--target-dir"])
        .arg(&folder)
        // The target has no prebuilt `core`, and building one is not stable yet.
        .env("RUSTC_BOOTSTRAP", "1")
        // These are for the host. The programs' flags are in .cargo/config.toml.
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .env_remove("RUSTFLAGS")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .map_err(|error| format!("cannot run cargo: {error}"))?;
    if !status.success() {
        return Err("the eBPF programs did not build; the compiler's messages follow".into());
    }
    for (name, variable) in OBJECTS {
        let object = out_dir.join(name);
        strip(&folder.join(&target).join("ebpf").join(name), &object)?;
        println!("cargo::rustc-env={variable}={}", object.display());
    }
    Ok(())
}

/// The kernel needs the BTF. The DWARF that it was made from is most of the file, and the loader would
/// read it into the agent's memory.
fn strip(built: &Path, stripped: &Path) -> Result<(), String> {
    let libraries = sysroot()?.join("lib");
    let objcopy = libraries.join("rustlib").join(variable("HOST")?).join("bin/rust-objcopy");
    let mut command = Command::new(&objcopy);
    command.env("LD_LIBRARY_PATH", libraries).arg("--strip-debug").args([built, stripped]);
    match command.status() {
        Ok(status) if status.success() => Ok(()),
        _ => Err(format!("{} did not run; install Rust with rustup", objcopy.display())),
    }
}
