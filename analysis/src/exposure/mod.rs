//! What a node offers to the network, and whom the rules let reach each thing.

mod access;
mod offer;

pub use self::access::{Access, Exposure};
pub use self::offer::Offer;
