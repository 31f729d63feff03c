//! Saying why a process may not use eBPF at all.

use std::path::Path;

use anyhow::{Result, bail};

use super::sys;

const CAP_BPF: u32 = 39;
const SECCOMP_MODE_FILTER: &str = "2";

/// Asks for a pin that cannot exist, which fails in another way if the call itself is refused.
pub fn check() -> Result<()> {
    let Err(error) = sys::open_pin(Path::new("/proc/self/no-pin")) else { return Ok(()) };
    if !matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOSYS)) {
        return Ok(());
    }
    let status = std::fs::read_to_string("/proc/self/status")?;
    let field = |name: &str| status.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
    let capabilities = field("CapEff:").and_then(|bits| u64::from_str_radix(bits, 16).ok()).unwrap_or(0);
    if capabilities & 1 << CAP_BPF != 0 && field("Seccomp:") == Some(SECCOMP_MODE_FILTER) {
        bail!(
            "a seccomp profile refuses the bpf system call, as CRI-O's does before 1.31; allow the call, or \
             run the agent's container Unconfined"
        );
    }
    bail!("the kernel refuses the bpf system call ({error}); eBPF needs CAP_BPF, and CONFIG_BPF_SYSCALL")
}
