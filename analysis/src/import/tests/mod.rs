//! Each product's random test compares the compiled import with a naive reading of the same random objects.

mod calico;
mod cilium;
mod cluster;
mod messages;
mod talos;
