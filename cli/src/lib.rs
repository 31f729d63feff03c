//! The commands that need no kernel, for `rolewall` and `kubectl-rolewall`. They build without libnftnl and without
//! the eBPF toolchain.

pub mod agents;
mod check;
pub mod command;
mod diff;
mod drops;
mod duration;
mod explain;
mod exposure;
pub mod generate;
mod import;
mod init;
mod matrix;
mod monitor;
pub mod output;
mod preflight;
mod review;
mod rollout;
mod status;
pub mod style;
mod suggest;
mod table;
mod trial;
