//! The packet path, written once for XDP and tc. Start at [`judge::ingress`].
//!
//! It knows nothing of eBPF: the programs supply a [`frame::Frame`], [`tables::Tables`] and
//! [`flow::State`], and so can a test on the host.

#![no_std]

pub mod flow;
pub mod frame;
pub mod judge;
pub mod layout;
pub mod packet;
pub mod sample;
pub mod tables;
pub mod upkeep;
