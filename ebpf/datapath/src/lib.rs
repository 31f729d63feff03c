//! The packet path, written once for XDP and tc. Start at [`ingress::filter`].
//!
//! This crate knows nothing of eBPF: the programs supply a [`frame::Frame`], [`tables::Tables`] and
//! [`flow::State`], and so can a test on the host.

#![no_std]

pub mod egress;
pub mod flow;
pub mod flow_filter;
pub mod frame;
pub mod ingress;
pub mod layout;
pub mod limiter;
pub mod link_control;
pub mod packet;
pub mod recorder;
mod replies;
pub mod sample;
pub mod tables;
