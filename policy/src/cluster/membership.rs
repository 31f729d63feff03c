//! Which addresses each role and each other peer stands for, among the cluster's Nodes.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use fixedbitset::FixedBitSet;

use super::claims::{self, Disputes};
use super::node::Node;
use super::node_index::NodeIndex;
use crate::api::Action;
use crate::net::{ALL_IPV4, ALL_IPV6, Range, RangeSet};
use crate::resolve::{Definitions, Peer, PolicySet, Role};

impl Role {
    /// The role's `cidrs`, plus the addresses of the `selected` Nodes that are not `withheld`.
    fn addresses(
        &self,
        nodes: &[Node],
        selected: &FixedBitSet,
        withheld: &RangeSet<IpAddr>,
    ) -> RangeSet<IpAddr> {
        let lent = selected.ones().flat_map(|position| &nodes[position].addresses);
        let lent = lent.copied().filter(|&address| !withheld.contains(address)).map(Range::one);
        self.cidrs.iter().chain(lent).collect()
    }
}

/// How many Nodes have a role.
pub struct RoleCount<'a> {
    pub policy: &'a str,
    pub role: &'a str,
    pub members: usize,
}

impl PolicySet {
    /// Each role as its policy defines it.
    pub fn roles(&self) -> impl Iterator<Item = &Role> {
        self.views.iter().flat_map(|view| view.definitions.roles.iter().filter(|role| role.mode == view.mode))
    }

    pub fn role_counts<'a>(&'a self, nodes: &'a [Node]) -> impl Iterator<Item = RoleCount<'a>> {
        let node_index = NodeIndex::new(self.roles(), nodes);
        self.roles().map(move |role| RoleCount {
            policy: &role.policy,
            role: &role.name,
            members: node_index.members(role).count_ones(..),
        })
    }

    /// An address of each family that a node of `role` might have.
    pub fn sample_addresses(&self, role: &str, nodes: &[Node]) -> Vec<IpAddr> {
        let role = self.roles().find(|known| known.name == role);
        let addresses = role.map(|role| {
            role.addresses(nodes, &NodeIndex::new([role], nodes).selected_by(role), &RangeSet::default())
        });
        let addresses = addresses.unwrap_or_default();
        [ALL_IPV4, ALL_IPV6]
            .iter()
            .filter_map(|&family| Some(addresses.within(family).next()?.first))
            .collect()
    }

    /// Whether `address` lies in the `cidrs` of any role. Beside Enforce policies, Audit ones do not count.
    pub fn is_in_a_role(&self, address: IpAddr) -> bool {
        self.views.iter().take(1).flat_map(|view| &view.definitions.roles).any(|role| role.covers(&[address]))
    }
}

/// A peer, and whether its disputed addresses are left out.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum PeerGroup {
    Peer(Peer),
    /// A peer as a deny rule names it. A kubelet can claim any address, and must not be able to get
    /// another's address denied that way.
    Undisputed(Peer),
}

impl PeerGroup {
    pub fn of(peer: Peer, action: Action) -> Self {
        match (peer, action) {
            (Peer::Role(_) | Peer::Nodes | Peer::Pods, Action::Deny) => Self::Undisputed(peer),
            _ => Self::Peer(peer),
        }
    }

    pub fn peer(self) -> Peer {
        let (Self::Peer(peer) | Self::Undisputed(peer)) = self;
        peer
    }
}

/// A role's selected Nodes, its `cidrs`, and whether it leaves out disputed addresses.
type Makeup<'a> = (FixedBitSet, &'a RangeSet<IpAddr>, bool);

/// The addresses that one view's names stand for among some Nodes. Each answer is worked out once.
pub struct Membership<'a> {
    definitions: &'a Definitions,
    nodes: &'a [Node],
    disputes: OnceCell<Disputes>,
    /// How many Nodes have each role, by the role's index.
    pub member_counts: Vec<usize>,
    node_index: NodeIndex<'a>,
    known: HashMap<PeerGroup, Arc<RangeSet<IpAddr>>>,
    /// Roles of the same makeup share one set of addresses.
    alike: HashMap<Makeup<'a>, Arc<RangeSet<IpAddr>>>,
}

impl<'a> Membership<'a> {
    pub fn new(definitions: &'a Definitions, nodes: &'a [Node]) -> Self {
        let node_index = NodeIndex::new(&definitions.roles, nodes);
        let member_counts =
            definitions.roles.iter().map(|role| node_index.members(role).count_ones(..)).collect();
        Self {
            definitions,
            nodes,
            disputes: OnceCell::new(),
            member_counts,
            node_index,
            known: HashMap::new(),
            alike: HashMap::new(),
        }
    }

    pub fn addresses(&mut self, group: PeerGroup) -> Arc<RangeSet<IpAddr>> {
        if let Some(known) = self.known.get(&group) {
            return known.clone();
        }
        let addresses = self.work_out(group);
        self.known.insert(group, addresses.clone());
        addresses
    }

    fn work_out(&mut self, group: PeerGroup) -> Arc<RangeSet<IpAddr>> {
        let Self { definitions, nodes, node_index, alike, .. } = self;
        let no_disputes = Disputes::default();
        let disputes = match group {
            PeerGroup::Peer(_) => &no_disputes,
            PeerGroup::Undisputed(_) => self.disputes.get_or_init(|| Disputes::new(definitions, node_index)),
        };
        match (group.peer(), &definitions.pods) {
            // Any address may turn out to be the node's own. Only its plan knows which are.
            (Peer::Any | Peer::Local, _) => Arc::new([Range::ALL].into_iter().collect()),
            (Peer::Nodes, _) => {
                let claimed = node_index.claims().iter().map(|&(address, _)| address);
                let lent = claimed.filter(|&address| !disputes.for_nodes.contains(address)).map(Range::one);
                Arc::new(definitions.roles.iter().flat_map(|role| role.cidrs.iter()).chain(lent).collect())
            }
            (Peer::Pods, Some(defined)) => defined.addresses.clone(),
            (Peer::Pods, None) => {
                let claimed: RangeSet<_> =
                    claims::pod_cidrs(node_index).map(|(cidr, _)| cidr.into()).collect();
                Arc::new(claimed.without(&disputes.for_pods))
            }
            (Peer::Role(role), _) => {
                let (role, withheld) = (&definitions.roles[role], &disputes.for_roles);
                let makeup = (node_index.selected_by(role), &role.cidrs, !withheld.is_empty());
                let entry = alike.entry(makeup);
                entry
                    .or_insert_with_key(|(selected, ..)| role.addresses(nodes, selected, withheld).into())
                    .clone()
            }
            (Peer::Network(network), _) => definitions.networks[network].addresses.clone(),
        }
    }
}
