//! The built binary on a real kernel, over real sockets.

mod cases;
mod devices;
mod encodings;
mod files;
mod flows;
mod icmp;
mod lifecycle;
mod mix;
mod mutations;
mod nat;
mod neighbours;
mod oracle;
mod upkeep;
