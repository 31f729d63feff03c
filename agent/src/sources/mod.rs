//! Where the desired state comes from.

pub mod files;
pub mod follow;
pub mod links;
