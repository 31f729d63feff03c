//! Kinds of device and protocol that not every build machine's kernel has.

mod bonds;
mod ipvs;
mod tunnels;
mod vlans;
mod vrfs;
