//! The nftables backend. It is the whole firewall where eBPF cannot run, and beside eBPF it filters every
//! link and packet that eBPF does not cover.

mod expressions;
mod lifecycle;
mod ruleset;
mod transport;

pub use self::lifecycle::{CounterReader, Nftables, Prepared, open_flows, set_usage, untracked_flows};
pub use self::transport::Log;
