//! Reading this machine's links, routes, sockets and settings.

mod clock;
mod conntrack;
mod flows;
pub mod heap;
mod identity;
pub mod links;
mod live_flows;
mod missing;
mod netlink;
mod network;
mod peer_links;
mod sockets;
mod timeouts;
mod uplinks;

pub use self::clock::kernel_time;
pub use self::flows::{ExistingFlow, Origin, existing_flows, udp_server_ports};
pub use self::identity::{IdentityOptions, machine_addresses};
pub use self::links::{Change, wait_for_carrier};
pub use self::live_flows::live_flows;
pub use self::missing::unless_missing;
pub use self::netlink::Netlink;
pub use self::network::{Network, tunnel_ports};
pub use self::peer_links::PeerLinks;
pub use self::sockets::{tcp_sockets, udp_sockets};
pub use self::timeouts::{conntrack_setting, timeouts};
pub use self::uplinks::UplinkSelector;
