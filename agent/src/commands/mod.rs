//! The commands that run on a node, or in the cluster.

pub mod agent;
pub mod boot;
pub mod controller;
mod daemon;
pub mod monitor;
mod options;
pub mod restore;
pub mod roll_out;
pub mod status;
pub mod suggest;
pub mod uninstall;
