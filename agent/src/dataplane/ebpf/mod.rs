//! The XDP and tc backends. They share everything but the ingress hook.

mod access;
mod attachments;
mod backend;
mod block;
mod clsact;
mod counters;
mod flows;
mod hook;
mod kept;
mod kernel;
mod lease;
mod link_table;
mod pins;
mod programs;
mod samples;
mod sys;
#[cfg(test)]
mod tests;
mod trie;

pub use self::access::explain_refusal;
pub use self::backend::Ebpf;
pub use self::counters::Counters;
pub use self::flows::Flows;
pub use self::hook::{BpfHook, Side};
pub use self::pins::Pins;
pub use self::samples::Ring;
