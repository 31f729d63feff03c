//! Questions about policies, answered with no I/O: for the commands, the controller and the lock-out guard.
//!
//! Nothing here changes what a node enforces.

mod breadth;
pub mod explain;
pub mod exposure;
pub mod import;
pub mod lint;
pub mod lockout;
pub mod profiles;
pub mod reach;
pub mod suggest;
pub mod synthetic_nodes;
mod synthetic_pods;
pub mod traffic;
