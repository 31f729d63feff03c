//! The socket in the state folder, by which commands reach the agent. Only root can open it.

mod client;
mod listener;
mod protocol;
mod server;

pub use self::client::{ask, monitor, no_agent};
pub use self::listener::Server;
pub use self::protocol::{MonitorMessage, Request, remove};
pub use self::server::Handlers;
