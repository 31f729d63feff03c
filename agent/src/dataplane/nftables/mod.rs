//! The nftables backend. It is the whole firewall where eBPF cannot be, and beside eBPF it guards
//! every link that eBPF does not cover.

mod expressions;
mod lifecycle;
mod ruleset;
mod transport;

pub use self::lifecycle::{CounterReader, Nftables};
pub use self::transport::Log;
