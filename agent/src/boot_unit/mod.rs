//! The unit that runs `restore` at boot, on a host that has no package of ours.

mod coverage;
mod host;
mod install;

pub use self::coverage::{BootCoverage, write_outcome};
pub use self::install::{install, remove};
