//! What a new rule on one node would call an address.

use std::collections::HashSet;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use rolewall_policy::api::Action;
use rolewall_policy::cluster::{CONTROL_PLANE, Identity, Membership, PeerGroup};
use rolewall_policy::net::RangeSet;
use rolewall_policy::resolve::{Peer, View};
use serde::{Deserialize, Serialize};

use crate::breadth::{anyone_in, breadth};

pub(super) struct Entry {
    pub name: PeerName,
    pub peer: Peer,
    /// Whether the entry is a network that rules only ever deny or leave out.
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
    pub fn new(membership: &Membership<'_>, identity: &Identity) -> Self {
        let Membership { view, cluster, .. } = *membership;
        let (roles, nodes, blocklists) = (&view.definitions.roles, cluster.nodes(), blocklists(view));
        let control_plane: FixedBitSet =
            (0..nodes.len()).filter(|&position| nodes[position].labels.contains_key(CONTROL_PLANE)).collect();
        let is_control_plane = |role: usize| {
            let members = membership.roles[role].members();
            !members.is_clear() && members.is_subset(&control_plane)
        };
        let mut ranked = Vec::new();
        for (peer, name) in view.definitions.peers() {
            let Some(name) = name else { continue };
            let (rank, name) = match peer {
                Peer::Role(role) => {
                    let members = membership.roles[role].members().count_ones(..);
                    (Rank::Role { members }, PeerName::Role(name.into()))
                }
                Peer::Nodes => (Rank::Nodes, PeerName::Nodes),
                Peer::Pods => (Rank::Network, PeerName::Pods),
                _ => (Rank::Network, PeerName::Network(name.into())),
            };
            let addresses = membership.addresses(PeerGroup::Peer(peer));
            let may_use_etcd = matches!(peer, Peer::Role(role)
                if roles[role].is_held_by(identity) || is_control_plane(role));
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

    /// The name for the address of one of the node's own pods, which never passes as a node or a network.
    pub fn pod(&self, address: IpAddr) -> Option<&Entry> {
        let in_workload =
            |entry: &&Entry| matches!(entry.peer, Peer::Workload(_)) && entry.addresses.contains(address);
        self.entries
            .iter()
            .find(in_workload)
            .or_else(|| self.entries.iter().find(|entry| entry.peer == Peer::Pods))
    }

    /// The narrowest role of the node at `address`.
    pub fn role_at(&self, address: IpAddr) -> Option<String> {
        self.peer(address)
            .filter(|entry| matches!(entry.peer, Peer::Role(_)))
            .map(|entry| entry.name.to_string())
    }

    /// The name for `address` as a destination. A name that also holds the node is not used, as it would open
    /// the node's own port. In `to`, `pods` never holds the node.
    pub fn destination(&self, address: IpAddr) -> Option<&Entry> {
        let holds_the_node = |entry: &Entry| self.own.iter().any(|&own| entry.addresses.contains(own));
        let mut entries = self.entries.iter().filter(|entry| !matches!(entry.peer, Peer::Workload(_)));
        entries
            .find(|entry| entry.addresses.contains(address))
            .filter(|entry| !entry.is_blocklist && (entry.peer == Peer::Pods || !holds_the_node(entry)))
    }
}

fn blocklists(view: &View) -> HashSet<Peer> {
    let networks_in = |action| {
        // To be left out of an allow is as to be denied, and the reverse.
        let (same, opposite): (Vec<_>, Vec<_>) = view.rules.iter().partition(|rule| rule.action == action);
        let named = same.into_iter().flat_map(|rule| rule.from.iter().chain(&rule.to));
        let peers = named.chain(opposite.into_iter().flat_map(|rule| &rule.except)).copied();
        peers.filter(|peer| matches!(peer, Peer::Network(_))).collect::<HashSet<_>>()
    };
    &networks_in(Action::Deny) - &networks_in(Action::Allow)
}

/// What a rule would call an address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PeerName {
    Role(String),
    Nodes,
    Pods,
    /// A network or a workload.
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
