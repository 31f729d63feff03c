//! Lowering the desired state into the kernel. Start at [`Enforcer::apply`].

mod counts;
mod coverage;
mod ebpf;
mod enforcer;
mod failure;
mod health;
mod meter;
mod nftables;
mod placement;
mod samples;

pub use self::counts::{loss_name, topic_name};
pub use self::enforcer::{Attempt, Enforcer};
pub use self::health::Health;
pub use self::meter::Meter;
pub use self::samples::{Sampled, Samples};
