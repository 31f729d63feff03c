//! The commands that need no kernel. They build without libnftnl and without the eBPF toolchain.

pub mod check;
pub mod command;
pub mod diff;
pub mod explain;
pub mod generate;
pub mod init;
pub mod matrix;
pub mod output;
pub mod review;
pub mod style;
pub mod suggest;
