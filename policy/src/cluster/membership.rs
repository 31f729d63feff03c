//! Which addresses each role and each other peer stands for, among the cluster's Nodes.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use fixedbitset::FixedBitSet;

use super::claims::{self, Disputes};
use super::role_index::{RoleNodes, index_roles};
use super::snapshot::Snapshot;
use crate::api::Action;
use crate::net::{Range, RangeSet};
use crate::resolve::{Peer, PolicySet, Role, View};

impl PolicySet {
    /// One membership for each view.
    pub fn memberships<'a>(&'a self, cluster: &'a Snapshot) -> Vec<Membership<'a>> {
        self.views.iter().map(|view| Membership::new(view, cluster)).collect()
    }

    /// Each role as its policy defines it.
    pub fn roles(&self) -> impl Iterator<Item = &Role> {
        self.views.iter().flat_map(View::own_roles)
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

/// What one view's names stand for in one snapshot. Each answer is worked out once.
pub struct Membership<'a> {
    pub view: &'a View,
    pub cluster: &'a Snapshot,
    /// The Nodes of each of the view's roles.
    pub roles: Vec<RoleNodes>,
    disputes: OnceCell<Disputes>,
    known: RefCell<HashMap<PeerGroup, Arc<RangeSet<IpAddr>>>>,
    /// Roles of the same makeup share one set of addresses.
    alike: RefCell<HashMap<Makeup<'a>, Arc<RangeSet<IpAddr>>>>,
}

impl<'a> Membership<'a> {
    pub fn new(view: &'a View, cluster: &'a Snapshot) -> Self {
        Self {
            view,
            cluster,
            roles: index_roles(&Vec::from_iter(&view.definitions.roles), cluster),
            disputes: OnceCell::new(),
            known: RefCell::default(),
            alike: RefCell::default(),
        }
    }

    /// The roles that the policies in the view's mode define, each with its index and its Nodes.
    pub fn own_roles(&self) -> impl Iterator<Item = (usize, &'a Role, &RoleNodes)> {
        let roles = self.view.definitions.roles.iter().enumerate();
        let own = roles.filter(|(_, role)| role.mode == self.view.mode);
        own.map(|(index, role)| (index, role, &self.roles[index]))
    }

    pub fn addresses(&self, group: PeerGroup) -> Arc<RangeSet<IpAddr>> {
        self.known.borrow_mut().entry(group).or_insert_with(|| self.work_out(group)).clone()
    }

    fn work_out(&self, group: PeerGroup) -> Arc<RangeSet<IpAddr>> {
        let (definitions, cluster) = (&self.view.definitions, self.cluster);
        let disputes = match group {
            PeerGroup::Peer(_) => &Disputes::default(),
            PeerGroup::Undisputed(_) => {
                self.disputes.get_or_init(|| Disputes::new(definitions, cluster, &self.roles))
            }
        };
        match (group.peer(), &definitions.pods) {
            // Any address may turn out to be the node's own. Only its plan knows which are.
            (Peer::Any | Peer::Local, _) => Arc::new([Range::ALL].into_iter().collect()),
            (Peer::Nodes, _) => {
                let claimed = cluster.claims().iter().map(|&(address, _)| address);
                let lent = claimed.filter(|&address| !disputes.for_nodes.contains(address)).map(Range::one);
                Arc::new(definitions.roles.iter().flat_map(|role| role.cidrs.iter()).chain(lent).collect())
            }
            (Peer::Pods, Some(defined)) => defined.addresses.clone(),
            (Peer::Pods, None) => {
                let claimed: RangeSet<_> = claims::pod_cidrs(cluster).map(|(cidr, _)| cidr.into()).collect();
                Arc::new(claimed.without(&disputes.for_pods))
            }
            (Peer::Role(role), _) => self.role_addresses(role, &disputes.for_roles),
            (Peer::Network(network), _) => definitions.networks[network].addresses.clone(),
        }
    }

    /// A role's `cidrs`, and the addresses of its selected Nodes that are not `withheld`.
    fn role_addresses(&self, role: usize, withheld: &RangeSet<IpAddr>) -> Arc<RangeSet<IpAddr>> {
        let (cidrs, selected) = (&self.view.definitions.roles[role].cidrs, &self.roles[role].selected);
        let work_out = || {
            let claimed = selected.ones().flat_map(|position| &self.cluster.nodes()[position].addresses);
            let lent = claimed.copied().filter(|&address| !withheld.contains(address)).map(Range::one);
            Arc::new(cidrs.iter().chain(lent).collect())
        };
        let makeup = (selected.clone(), cidrs, !withheld.is_empty());
        self.alike.borrow_mut().entry(makeup).or_insert_with(work_out).clone()
    }
}
