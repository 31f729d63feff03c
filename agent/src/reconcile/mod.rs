//! The one loop that changes the kernel.
//!
//! [`machine`] decides what to do next, and does no I/O. [`driver`] feeds it events and runs its actions.

mod backoff;
mod driver;
mod events;
mod guard;
mod kernel;
mod machine;
mod planner;
mod probe;
mod revisions;
mod schedule;
mod sinks;
#[cfg(test)]
mod tests;

pub use self::driver::{Driver, Message};
pub use self::guard::Guard;
pub use self::planner::Planner;
pub use self::sinks::Sinks;
