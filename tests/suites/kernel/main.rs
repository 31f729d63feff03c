//! The built binary on a real kernel, over real sockets.

mod audit;
mod cases;
mod chaos;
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
mod overload;
mod profiles;
mod repair;
mod samples;
mod state;
mod upgrades;
mod upkeep;
