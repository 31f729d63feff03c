//! What a new rule on one node would call an address.

use std::collections::HashSet;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use rolewall_policy::api::Action;
use rolewall_policy::cluster::{CONTROL_PLANE, Identity, Membership, Node, NodeIndex, PeerGroup};
use rolewall_policy::net::RangeSet;
use rolewall_policy::resolve::{Peer, Role, View};
use serde::{Deserialize, Serialize};

use crate::exposure::{anyone_in, breadth};

pub(super) struct Entry {
    pub name: PeerName,
    pub peer: Peer,
    /// Whether the entry is a network that rules only ever deny.
    pub is_blocklist: bool,
    pub may_use_etcd: bool,
    addresses: Arc<RangeSet<IpAddr>>,
}

/// Which of two names for an address is the better, before their breadth decides.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Role { members: usize },
    Nodes,
    Network,
}

pub(super) struct Directory {
    /// The entries are sorted with the best name first.
    entries: Vec<Entry>,
    own: Vec<IpAddr>,
    /// The narrowest of the node's own roles.
    pub own_role: Option<String>,
}

impl Directory {
    pub fn new(view: &View, membership: &mut Membership<'_>, nodes: &[Node], identity: &Identity) -> Self {
        let (roles, networks) = (&view.definitions.roles, &view.definitions.networks);
        let mut names = Vec::new();
        for (index, (role, &members)) in roles.iter().zip(&membership.member_counts).enumerate() {
            names.push((Rank::Role { members }, PeerName::Role(role.name.clone()), Peer::Role(index)));
        }
        names.extend([
            (Rank::Nodes, PeerName::Nodes, Peer::Nodes),
            (Rank::Network, PeerName::Pods, Peer::Pods),
        ]);
        for (index, network) in networks.iter().enumerate() {
            names.extend(
                network
                    .name
                    .clone()
                    .map(|name| (Rank::Network, PeerName::Network(name), Peer::Network(index))),
            );
        }

        let (blocklists, is_control_plane) = (blocklists(view), control_plane_test(roles, nodes));
        let mut ranked = Vec::new();
        for (rank, name, peer) in names {
            let addresses = membership.addresses(PeerGroup::Peer(peer));
            let may_use_etcd = matches!(peer, Peer::Role(role)
                if roles[role].is_held_by(identity) || is_control_plane(&roles[role]));
            let entry =
                Entry { name, peer, is_blocklist: blocklists.contains(&peer), may_use_etcd, addresses };
            ranked.push((rank, breadth(&entry.addresses), entry));
        }
        ranked.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        let mut entries: Vec<_> = ranked.into_iter().map(|(.., entry)| entry).collect();
        let own_role = entries.iter().find_map(|entry| match entry.peer {
            Peer::Role(role) if roles[role].is_held_by(identity) => Some(roles[role].name.clone()),
            _ => None,
        });
        entries.retain(|entry| anyone_in(&entry.addresses).is_empty());
        Self { entries, own: [&identity.addresses[..], &identity.shared_addresses].concat(), own_role }
    }

    pub fn peer(&self, address: IpAddr) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.addresses.contains(address))
    }

    /// The name for `address` as a destination. A name that also holds the node is not used, as it would open
    /// the node's own port. In `to`, `pods` never holds the node.
    pub fn destination(&self, address: IpAddr) -> Option<&Entry> {
        let holds_the_node = |entry: &Entry| self.own.iter().any(|&own| entry.addresses.contains(own));
        self.peer(address)
            .filter(|entry| !entry.is_blocklist && (entry.peer == Peer::Pods || !holds_the_node(entry)))
    }
}

fn blocklists(view: &View) -> HashSet<Peer> {
    let networks_in = |action| {
        let rules = view.rules.iter().filter(|rule| rule.action == action);
        let peers = rules.flat_map(|rule| rule.from.iter().chain(&rule.to)).copied();
        peers.filter(|peer| matches!(peer, Peer::Network(_))).collect::<HashSet<_>>()
    };
    &networks_in(Action::Deny) - &networks_in(Action::Allow)
}

/// Returns a test of whether a role has Nodes, and only those of the control plane.
fn control_plane_test<'a>(roles: &'a [Role], nodes: &'a [Node]) -> impl Fn(&Role) -> bool {
    let node_index = NodeIndex::new(roles, nodes);
    let control_plane: FixedBitSet =
        (0..nodes.len()).filter(|&position| nodes[position].labels.contains_key(CONTROL_PLANE)).collect();
    move |role| {
        let members = node_index.members(role);
        !members.is_clear() && members.is_subset(&control_plane)
    }
}

/// What a rule would call an address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PeerName {
    Role(String),
    Nodes,
    Pods,
    Network(String),
    /// A literal address, which is used only for a destination.
    Address(IpAddr),
}

impl fmt::Display for PeerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Role(name) | Self::Network(name) => f.write_str(name),
            Self::Nodes => f.write_str("nodes"),
            Self::Pods => f.write_str("pods"),
            Self::Address(address) => address.fmt(f),
        }
    }
}
