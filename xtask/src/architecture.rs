//! The architectures that we ship.

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Architecture {
    /// Debian's name for it, which is also Go's.
    pub name: &'static str,
    /// Rust's, GCC's and QEMU's.
    pub machine: &'static str,
}

pub const AMD64: Architecture = Architecture { name: "amd64", machine: "x86_64" };
pub const ARM64: Architecture = Architecture { name: "arm64", machine: "aarch64" };
pub const ALL: [Architecture; 2] = [AMD64, ARM64];
pub const NATIVE: Architecture = match () {
    () if cfg!(target_arch = "x86_64") => AMD64,
    () if cfg!(target_arch = "aarch64") => ARM64,
    () => Architecture { name: std::env::consts::ARCH, machine: std::env::consts::ARCH },
};

impl Architecture {
    /// It starts the names of GCC's tools, and is the name of the libraries' folder.
    pub fn triplet(self) -> String {
        format!("{}-linux-gnu", self.machine)
    }

    pub fn rust_target(self) -> String {
        format!("{}-unknown-linux-gnu", self.machine)
    }
}
