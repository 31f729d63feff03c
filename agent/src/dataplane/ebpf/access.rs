//! Checks that this process may use eBPF, and explains the kernel's refusals.

use std::path::Path;

use anyhow::{Result, anyhow, bail};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

use super::{kernel, sys};
use crate::dataplane::failure::error_number;

const CAP_BPF: u32 = 39;
const SECCOMP_MODE_FILTER: &str = "2";

/// Checks that `bpf(2)` is allowed, by asking for a pin that cannot exist. That fails in another way if the
/// call itself is refused.
pub fn check() -> Result<()> {
    let Err(error) = sys::open_pin(Path::new("/proc/self/no-pin")) else { return Ok(()) };
    if !matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOSYS)) {
        return Ok(());
    }
    if has_cap_bpf() && own_status("Seccomp:").as_deref() == Some(SECCOMP_MODE_FILTER) {
        bail!(
            "a seccomp profile refuses the bpf system call, as CRI-O's does before 1.31; allow the call, or \
             run the agent's container Unconfined"
        );
    }
    bail!("the kernel refuses the bpf system call ({error}); eBPF needs CAP_BPF, and CONFIG_BPF_SYSCALL")
}

/// Raises RLIMIT_MEMLOCK to the hard limit, which only CAP_SYS_RESOURCE could raise. This must come before
/// aya's first use, since aya finds out once what the kernel can do, by making maps and programs.
pub fn raise_memlock() {
    let limits = getrlimit(Resource::RLIMIT_MEMLOCK);
    if let Err(error) = limits.and_then(|(_, hard)| setrlimit(Resource::RLIMIT_MEMLOCK, hard, hard)) {
        tracing::warn!("cannot raise RLIMIT_MEMLOCK: {error}");
    }
}

/// The kernel gives the same error for too little locked memory as for a missing capability.
pub fn explain_refusal(error: anyhow::Error) -> anyhow::Error {
    let code = error_number(&error);
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).unwrap_or((RLIM_INFINITY, RLIM_INFINITY));
    let is_limited = limit != RLIM_INFINITY && kernel::counts_maps_as_locked_memory();
    if code == Some(libc::EPERM) && is_limited && has_cap_bpf() {
        return anyhow!(
            "before Linux 5.11, eBPF maps count as locked memory, and the limit of {} KiB (RLIMIT_MEMLOCK) is \
             too low; set LimitMEMLOCK=infinity in the agent's systemd unit, or for a pod in the container \
             runtime's",
            limit >> 10
        );
    }
    error
}

fn has_cap_bpf() -> bool {
    let capabilities = own_status("CapEff:").and_then(|bits| u64::from_str_radix(&bits, 16).ok());
    capabilities.is_some_and(|capabilities| capabilities & 1 << CAP_BPF != 0)
}

fn own_status(field: &str) -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.trim().into()))
}
