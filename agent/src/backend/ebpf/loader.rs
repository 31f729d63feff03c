//! An aya loader that has not read the kernel's BTF. The programs need none of it, and it takes more
//! memory than the rest of the agent. aya reads it unasked, and goes on without it if it cannot.

#![expect(unsafe_code, reason = "a system call that takes a pointer")]

use std::thread;

use aya::EbpfLoader;
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

pub fn without_kernel_btf() -> EbpfLoader<'static> {
    let make = || {
        stop_opening_files();
        EbpfLoader::new()
    };
    let made = thread::Builder::new().spawn(make).ok().and_then(|thread| thread.join().ok());
    let mut loader = made.unwrap_or_default();
    loader.btf(None);
    loader
}

/// For the calling thread alone. If the kernel has no seccomp, nothing changes.
fn stop_opening_files() {
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        // The number of the system call.
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_openat as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOENT as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: it takes only numbers.
    unsafe { libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_usize, 0_usize, 0_usize, 0_usize) };
    // SAFETY: the filter is as long as we say, and the kernel copies it.
    unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &raw const program) };
}
