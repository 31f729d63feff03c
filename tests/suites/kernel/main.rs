//! The built binary on a real kernel, over real sockets.

mod audit;
mod cases;
mod clients;
mod devices;
mod egress;
mod encodings;
mod files;
mod flows;
mod icmp;
mod lifecycle;
mod lifelines;
mod mix;
mod mutations;
mod nat;
mod neighbours;
mod oracle;
mod profiles;
mod samples;
mod upkeep;
