//! Keeping glibc's allocator from holding on to what a change of policy has used and freed.

#![expect(unsafe_code, reason = "calls into the C library")]

/// A buffer below this size reuses freed memory, which is faster than mapping its own.
const MIN_MAPPED_BYTES: i32 = 2 << 20;

/// Tunes the allocator, so that what one thread frees, another can use. Call it before any thread starts.
pub fn tune() {
    let settings = [
        (libc::M_ARENA_MAX, 1),
        (libc::M_MMAP_THRESHOLD, MIN_MAPPED_BYTES),
        (libc::M_TRIM_THRESHOLD, 2 * MIN_MAPPED_BYTES),
    ];
    for (setting, value) in settings {
        // SAFETY: `mallopt` takes only numbers.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// Gives the free pages back to the kernel.
pub fn trim() {
    // SAFETY: `malloc_trim` takes only a number.
    unsafe { libc::malloc_trim(0) };
}
