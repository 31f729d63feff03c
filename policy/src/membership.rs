//! Which roles a node has, and which addresses each peer stands for.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use serde::{Deserialize, Serialize};

use crate::address::{ALL_IPV4, ALL_IPV6};
use crate::document::Action;
use crate::names::{Definitions, Peer, Role};
use crate::node_labels::NodeLabels;
use crate::nodes::Node;
use crate::policy_set::PolicySet;
use crate::roster::Roster;
use crate::span::{Span, Spans};

/// The node that a plan is compiled for. The agent's saved state holds it as it is serialised.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    /// The labels of its Node, if it has one.
    pub labels: Option<NodeLabels>,
    pub addresses: Vec<IpAddr>,
    /// Others at which its sockets can be reached: its links' broadcast and anycast addresses. They give no role.
    #[serde(rename = "sharedAddresses")]
    pub shared_addresses: Vec<IpAddr>,
    /// Roles that it is told it has, on top of those it qualifies for.
    pub roles: Vec<String>,
}

impl From<&Node> for Identity {
    fn from(node: &Node) -> Self {
        Self { labels: Some(node.labels.clone()), addresses: node.addresses.clone(), ..Self::default() }
    }
}

impl Role {
    pub(crate) fn selects(&self, labels: &NodeLabels) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(labels))
    }

    pub(crate) fn covers(&self, addresses: &[IpAddr]) -> bool {
        addresses.iter().any(|&address| self.cidrs.contains(address))
    }

    pub(crate) fn is_held_by(&self, node: &Identity) -> bool {
        node.roles.contains(&self.name)
            || node.labels.as_ref().is_some_and(|labels| self.selects(labels))
            || self.covers(&node.addresses)
    }

    /// Its `cidrs`, and the addresses of those `nodes` that are `selected`.
    fn addresses(&self, nodes: &[Node], selected: &FixedBitSet, skipping: &HashSet<IpAddr>) -> Spans<IpAddr> {
        let lent = selected.ones().flat_map(|position| &nodes[position].addresses);
        let lent = lent.filter(|address| !skipping.contains(address)).copied().map(Span::one);
        self.cidrs.iter().chain(lent).collect()
    }
}

/// How a role stands among the Nodes.
pub struct Census<'a> {
    pub policy: &'a str,
    pub role: &'a str,
    pub members: usize,
}

impl PolicySet {
    /// Each role as its policy defines it.
    pub(crate) fn roles(&self) -> impl Iterator<Item = &Role> {
        self.views.iter().flat_map(|view| view.definitions.roles.iter().filter(|role| role.mode == view.mode))
    }

    pub fn census<'a>(&'a self, nodes: &'a [Node]) -> impl Iterator<Item = Census<'a>> {
        let roster = Roster::new(self.roles(), nodes);
        self.roles().map(move |role| Census {
            policy: &role.policy,
            role: &role.name,
            members: roster.members(role).count_ones(..),
        })
    }

    /// An address of each family that a node of `role` might have.
    pub fn sample_addresses(&self, role: &str, nodes: &[Node]) -> Vec<IpAddr> {
        let role = self.roles().find(|known| known.name == role);
        let addresses = role.map(|role| {
            role.addresses(nodes, &Roster::new([role], nodes).selected_by(role), &HashSet::new())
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

/// A peer, with what else changes its addresses.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Group {
    Peer(Peer),
    /// A role as a deny rule names it. A kubelet can claim any address, and must not be able to
    /// get another Node's address denied that way.
    RoleWithoutContested(usize),
}

impl Group {
    pub fn of(peer: Peer, action: Action) -> Self {
        match (peer, action) {
            (Peer::Role(role), Action::Deny) => Self::RoleWithoutContested(role),
            _ => Self::Peer(peer),
        }
    }
}

/// A role's selected Nodes, its `cidrs`, and whether it leaves out contested addresses.
type Makeup<'a> = (FixedBitSet, &'a Spans<IpAddr>, bool);

/// What one view's names come to among some Nodes. It works each answer out once.
pub(crate) struct Membership<'a> {
    definitions: &'a Definitions,
    nodes: &'a [Node],
    contested: HashSet<IpAddr>,
    /// By role.
    pub member_counts: Vec<usize>,
    roster: Roster<'a>,
    known: HashMap<Group, Arc<Spans<IpAddr>>>,
    /// Roles that come to the same share their addresses.
    alike: HashMap<Makeup<'a>, Arc<Spans<IpAddr>>>,
}

impl<'a> Membership<'a> {
    pub fn new(definitions: &'a Definitions, nodes: &'a [Node]) -> Self {
        let roster = Roster::new(&definitions.roles, nodes);
        let claims = roster.addresses();
        let contested = claims.clone().zip(claims.skip(1)).filter(|(a, b)| a == b).map(|(a, _)| a).collect();
        let member_counts =
            definitions.roles.iter().map(|role| roster.members(role).count_ones(..)).collect();
        Self {
            definitions,
            nodes,
            contested,
            member_counts,
            roster,
            known: HashMap::new(),
            alike: HashMap::new(),
        }
    }

    pub fn addresses(&mut self, group: Group) -> Arc<Spans<IpAddr>> {
        let Self {
            definitions: Definitions { roles, networks, pods }, nodes, contested, roster, alike, ..
        } = self;
        let mut of_role = |role: &'a Role, skipping: &HashSet<_>| {
            let makeup = (roster.selected_by(role), &role.cidrs, !skipping.is_empty());
            alike
                .entry(makeup)
                .or_insert_with_key(|(selected, ..)| role.addresses(nodes, selected, skipping).into())
                .clone()
        };
        let work_out = || match (group, pods) {
            (Group::Peer(Peer::Any), _) => Arc::new([Span::ALL].into_iter().collect()),
            (Group::Peer(Peer::Nodes), _) => {
                let addresses = roster.addresses().map(Span::one);
                Arc::new(roles.iter().flat_map(|role| role.cidrs.iter()).chain(addresses).collect())
            }
            (Group::Peer(Peer::Pods), Some(defined)) => defined.addresses.clone(),
            (Group::Peer(Peer::Pods), None) => {
                Arc::new(nodes.iter().flat_map(|node| &node.pod_cidrs).map(|&cidr| cidr.into()).collect())
            }
            (Group::Peer(Peer::Role(role)), _) => of_role(&roles[role], &HashSet::new()),
            (Group::Peer(Peer::Network(network)), _) => networks[network].addresses.clone(),
            (Group::RoleWithoutContested(role), _) => of_role(&roles[role], contested),
        };
        self.known.entry(group).or_insert_with(work_out).clone()
    }
}
