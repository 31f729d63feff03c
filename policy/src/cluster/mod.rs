//! The Nodes, and which of them have which role.

pub mod claims;
mod identity;
mod matcher;
mod membership;
mod node;
mod node_list;
mod node_object;
mod role_index;
mod snapshot;
mod whois;

pub use self::identity::Identity;
pub use self::matcher::{Endpoint, Matcher};
pub use self::membership::{Membership, PeerGroup};
pub use self::node::{CONTROL_PLANE, Node, NodeFields};
pub use self::node_list::parse_nodes;
pub use self::node_object::NodeObject;
pub use self::role_index::group_by_roles;
pub use self::snapshot::Snapshot;
pub use self::whois::Whois;
