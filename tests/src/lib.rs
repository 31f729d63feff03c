//! A lab of hosts in network namespaces, for the tests, the demo and the benchmark.
//!
//! It panics on any failure. Nothing in it has a name on the machine or outlives the thread that made
//! it, so there is nothing to clean up however that thread ends.

mod agent;
mod cluster;
pub mod drops;
mod host;
pub mod kubernetes;
mod metrics;
pub mod neighbour;
pub mod objects;
pub mod oracle;
pub mod packets;
pub mod prober;
pub mod profiles;
pub mod scale;
pub mod traffic;
pub mod vm;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use agent::{
    Agent, Backend, Launch, allowing_lockout, egress_policy, in_audit_mode, named_policy, policy,
    with_workloads,
};
pub use cluster::*;
pub use host::{Host, Lab, Process};
pub use metrics::{Count, Counts, Metrics};

const AGENT_PORT: u16 = 9790;
pub const EXAMPLE_POLICY: &str = include_str!("../../examples/policy.yaml");
pub const EXAMPLE_NODES: &str = include_str!("../../examples/nodes.yaml");

/// Long enough for anything that should happen, even on an emulated processor.
pub const PATIENCE: Duration = Duration::from_secs(150);

/// A file that `cargo xtask` has built or fetched, by the variable that it names it in.
pub fn artifact(variable: &str) -> PathBuf {
    std::env::var_os(variable)
        .unwrap_or_else(|| panic!("{variable} is not set; run `cargo xtask test`"))
        .into()
}

pub fn binary() -> PathBuf {
    artifact("LAB_BINARY")
}

/// Set `LAB_SEED` to try other random cases.
pub fn seed() -> u64 {
    std::env::var("LAB_SEED").map_or(1, |seed| seed.parse().expect("LAB_SEED is a number"))
}

/// How many rounds a random test makes. `LAB_EFFORT` is a percentage of the usual.
pub fn rounds(usual: usize) -> usize {
    let effort =
        std::env::var("LAB_EFFORT").map_or(100, |effort| effort.parse().expect("LAB_EFFORT is a number"));
    (usual * effort).div_ceil(100)
}

pub fn kernel_is_before(version: [u32; 2]) -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    release.split(['.', '-']).take(2).map(|number| number.trim().parse::<u32>().unwrap()).lt(version)
}

pub fn write(path: &Path, text: impl AsRef<[u8]>) {
    std::fs::write(path, text).unwrap_or_else(|error| panic!("cannot write {path:?}: {error}"));
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10) + started.elapsed() / 20);
    }
}

/// Makes a test of each function for each backend.
#[macro_export]
macro_rules! on_each_backend {
    ($($case:ident),+ $(,)?) => {$(
        $crate::on_backends!($case: xdp = Xdp, tc = Tc, nftables = Nftables);
    )+};
}

#[macro_export]
macro_rules! on_backends {
    ($case:ident: $($name:ident = $backend:ident),+) => {
        mod $case {$(
            #[test]
            fn $name() {
                super::$case($crate::Backend::$backend);
            }
        )+}
    };
}
