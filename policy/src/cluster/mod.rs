//! The Nodes, and which of them have which role.

pub mod claims;
mod identity;
mod matcher;
mod membership;
mod node;
mod node_index;
mod node_list;
mod skim;
mod whois;

pub use self::identity::Identity;
pub use self::matcher::{Endpoint, Matcher};
pub use self::membership::{Membership, PeerGroup, RoleCount};
pub use self::node::{CONTROL_PLANE, Node, NodeFields};
pub use self::node_index::{NodeIndex, roles_held};
pub use self::node_list::parse_nodes;
pub use self::whois::Whois;
