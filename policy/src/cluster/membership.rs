//! Which addresses each role and each other peer stands for, among the cluster's Nodes.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use ipnet::IpNet;

use super::claims::{self, Disputes};
use super::objects::{Objects, Pod};
use super::role_index::{RoleNodes, index_roles};
use super::snapshot::Snapshot;
use crate::api::Action;
use crate::net::{Range, RangeSet, private_ranges};
use crate::resolve::{Peer, PolicySet, Role, View, Workload};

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

/// A set of addresses that comes of a peer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum PeerGroup {
    Peer(Peer),
    /// A peer as a deny rule names it. A kubelet can claim any address, and must not be able to get
    /// another's address denied that way.
    Undisputed(Peer),
    /// The addresses of the Nodes that may masquerade one of a peer's pods.
    Masqueraded(Peer),
    /// The addresses that a workload's pods may have on any Node, as no node knows another's pods.
    PossibleMembers(usize),
    /// The addresses at which a role's rules apply: its `cidrs`, and all the addresses of its Nodes.
    Holders(usize),
}

impl PeerGroup {
    pub fn of(peer: Peer, action: Action) -> Self {
        match (peer, action) {
            (Peer::Role(_) | Peer::Nodes | Peer::Pods, Action::Deny) => Self::Undisputed(peer),
            _ => Self::Peer(peer),
        }
    }

    /// A peer in a rule's `except`. To be left out of an allow can get an address dropped, as a deny does.
    pub fn excepted(peer: Peer, action: Action) -> Self {
        Self::of(peer, if action == Action::Allow { Action::Deny } else { Action::Allow })
    }

    pub fn peer(self) -> Peer {
        match self {
            Self::Peer(peer) | Self::Undisputed(peer) | Self::Masqueraded(peer) => peer,
            Self::PossibleMembers(workload) => Peer::Workload(workload),
            Self::Holders(role) => Peer::Role(role),
        }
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
    pod_cidrs: OnceCell<Vec<(IpNet, usize)>>,
    owners: OnceCell<HashMap<IpAddr, &'a Pod>>,
    /// The position of each Node, by its name.
    positions: OnceCell<HashMap<&'a str, usize>>,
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
            pod_cidrs: OnceCell::new(),
            owners: OnceCell::new(),
            positions: OnceCell::new(),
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
        let known = self.known.borrow().get(&group).cloned();
        known.unwrap_or_else(|| {
            let addresses = self.work_out(group);
            self.known.borrow_mut().insert(group, addresses.clone());
            addresses
        })
    }

    /// Whether `pod` belongs to a workload.
    pub fn includes(&self, workload: usize, pod: &Pod) -> bool {
        let Workload { pods, roles, .. } = &self.view.definitions.workloads[workload];
        let position = || {
            let positions = || self.cluster.nodes().iter().map(|node| node.name.as_str()).zip(0..).collect();
            self.positions.get_or_init(positions).get(pod.node.as_str())
        };
        self.cluster.objects.passes(&pod.meta, pods)
            && (roles.is_none() || position().is_some_and(|&node| self.may_run(workload, node)))
    }

    /// Whether the Node at a position has one of the roles that a workload is limited to, if it is.
    fn may_run(&self, workload: usize, node: usize) -> bool {
        let has = |&role: &usize| self.roles[role].selected[node] || self.roles[role].covered[node];
        self.view.definitions.workloads[workload].roles.as_ref().is_none_or(|roles| roles.iter().any(has))
    }

    /// The addresses that a pod may have: those of `pods`, the private ones, and those that `objects` show.
    pub fn possible_pod_addresses(&self, objects: &Objects) -> RangeSet<IpAddr> {
        let shown = objects.pods.iter().flat_map(|pod| &pod.addresses).copied().map(Range::one);
        self.addresses(PeerGroup::Peer(Peer::Pods)).iter().chain(private_ranges()).chain(shown).collect()
    }

    /// The addresses of the Nodes that may have a pod at one of `addresses`.
    pub fn hosts_of(&self, addresses: &RangeSet<IpAddr>) -> RangeSet<IpAddr> {
        if !addresses.overlaps(&self.addresses(PeerGroup::Peer(Peer::Pods))) {
            return RangeSet::default();
        }
        if self.view.definitions.pods.is_some() {
            return self.addresses_of(0..self.cluster.nodes().len());
        }
        let holds_some = |(cidr, _): &&(IpNet, _)| addresses.within((*cidr).into()).next().is_some();
        self.addresses_of(self.pod_cidrs().iter().filter(holds_some).map(|&(_, node)| node))
    }

    /// The addresses that other nodes expect of the pods on the Node that has one of `addresses`.
    pub fn pods_of_node(&self, addresses: &[IpAddr]) -> Arc<RangeSet<IpAddr>> {
        self.pods_on(|node| self.cluster.nodes()[node].addresses.iter().any(|own| addresses.contains(own)))
    }

    fn addresses_of(&self, nodes: impl Iterator<Item = usize>) -> RangeSet<IpAddr> {
        RangeSet::of_keys(nodes.flat_map(|position| &self.cluster.nodes()[position].addresses).copied())
    }

    fn pod_cidrs(&self) -> &[(IpNet, usize)] {
        self.pod_cidrs.get_or_init(|| claims::pod_cidrs(self.cluster).collect())
    }

    fn masqueraded(&self, peer: Peer) -> RangeSet<IpAddr> {
        let nodes = 0..self.cluster.nodes().len();
        match peer {
            Peer::Any | Peer::Pods => self.addresses_of(nodes),
            Peer::Workload(workload) => self.addresses_of(nodes.filter(|&node| self.may_run(workload, node))),
            Peer::Network(network) => self.hosts_of(&self.view.definitions.networks[network].addresses),
            Peer::Nodes | Peer::Local | Peer::Role(_) => RangeSet::default(),
        }
    }

    /// The addresses that the pods on some Nodes may have. A network `pods` says nothing of where each is.
    fn pods_on(&self, is_wanted: impl Fn(usize) -> bool) -> Arc<RangeSet<IpAddr>> {
        if self.view.definitions.pods.is_some() {
            return self.addresses(PeerGroup::Peer(Peer::Pods));
        }
        let cidrs = self.pod_cidrs().iter().filter(|&&(_, node)| is_wanted(node));
        Arc::new(cidrs.map(|&(cidr, _)| cidr.into()).collect())
    }

    fn work_out(&self, group: PeerGroup) -> Arc<RangeSet<IpAddr>> {
        let (definitions, cluster) = (&self.view.definitions, self.cluster);
        let disputes = match group {
            PeerGroup::Peer(_) => &Disputes::default(),
            PeerGroup::Masqueraded(peer) => return self.masqueraded(peer).into(),
            PeerGroup::PossibleMembers(workload) => return self.pods_on(|node| self.may_run(workload, node)),
            PeerGroup::Holders(role) => {
                let members = self.addresses_of(self.roles[role].members().ones());
                return members.union(&definitions.roles[role].cidrs).into();
            }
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
                let claimed: RangeSet<_> = self.pod_cidrs().iter().map(|&(cidr, _)| cidr.into()).collect();
                Arc::new(claimed.without(&disputes.for_pods))
            }
            (Peer::Role(role), _) => self.role_addresses(role, &disputes.for_roles),
            (Peer::Network(network), _) => definitions.networks[network].addresses.clone(),
            (Peer::Workload(workload), _) => {
                let owners = self.owners.get_or_init(|| cluster.objects.owners());
                let members = owners.iter().filter(|(_, pod)| self.includes(workload, pod));
                RangeSet::of_keys(members.map(|(&address, _)| address)).into()
            }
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
