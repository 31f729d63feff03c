//! The types that the rest of the agent shares. They do no I/O, and import no other folder.

mod backend;
mod compiled;
mod desired;
#[cfg(test)]
pub mod example;
mod link;
mod rejection;
mod turn;
mod uplinks;

pub use self::backend::{Choice, LABEL};
pub use self::compiled::Compiled;
pub use self::desired::{Desired, Fingerprint, has_topic, topics};
pub use self::link::{Address, Framing, LOOPBACK_INDEX, Link, Links, Routes};
pub use self::rejection::Rejection;
pub use self::turn::Turn;
pub use self::uplinks::{AttachPoint, UPLINK_KINDS, Uplinks};
