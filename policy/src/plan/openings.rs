//! What each rule is about: its own `to` and `ports`, or what the objects that it follows publish.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use super::rules::{AddressGroup, Delivery};
use crate::api::Action;
use crate::cluster::{Identity, Membership, PeerGroup, Service};
use crate::limits::MAX_RULES_PER_NODE;
use crate::net::{ProtoPort, Range, RangeSet, protected_ports};
use crate::resolve::{Peer, Published, Rule};

const SOURCE_RANGES_PER_RULE: usize = 16;
/// A deny rule is never cut short. Past this many sets of addresses, it denies each of its ports at all of them.
const MAX_OPENINGS_OF_A_DENY: usize = 32;
/// Denies take their room first, and a team's must leave some for the other teams' Services.
const MAX_OPENINGS_OF_A_CONFINED_DENY: usize = 2;

/// Some of the destinations and ports that a rule is about.
pub struct Opening<'r> {
    pub rule: &'r Rule,
    /// The destinations, in place of the rule's `to`.
    pub to: Option<AddressGroup>,
    pub ports: RangeSet<ProtoPort>,
    /// The only sources that a Service takes.
    pub source_ranges: Option<Arc<RangeSet<IpAddr>>>,
    /// How many Services the smallest of the namespaces has that the opening is for.
    pub namespace_size: usize,
}

impl<'r> Opening<'r> {
    pub fn of(rule: &'r Rule, ports: RangeSet<ProtoPort>) -> Self {
        Self { rule, to: None, ports, source_ranges: None, namespace_size: 0 }
    }

    /// How many rules' room the opening takes.
    fn size(&self) -> usize {
        1 + self.source_ranges.as_ref().map_or(0, |ranges| ranges.len() / SOURCE_RANGES_PER_RULE)
    }
}

pub struct Publisher<'a, 'n> {
    membership: &'a Membership<'n>,
    node: &'a Identity,
    /// The node's ports that no object opens.
    pub protected: RangeSet<ProtoPort>,
}

impl<'a, 'n> Publisher<'a, 'n> {
    pub fn new(membership: &'a Membership<'n>, node: &'a Identity) -> Self {
        let own =
            membership.cluster.api_servers.iter().filter(|server| node.addresses.contains(&server.ip()));
        let protected =
            protected_ports().union(&RangeSet::of_keys(own.map(|server| ProtoPort::tcp(server.port()))));
        Self { membership, node, protected }
    }

    /// The openings of `rules` in their order, and how many are left out for lack of room. No tenant's objects may take
    /// the room of the policy's own rules or of a deny, and the namespaces that have the most Services lose theirs first.
    pub fn openings_with_room<'r>(&self, rules: &[&'r Rule]) -> (Vec<Opening<'r>>, usize) {
        let mut all: Vec<_> = rules.iter().flat_map(|rule| self.openings(rule)).enumerate().collect();
        let is_optional =
            |opening: &Opening<'_>| opening.rule.published.is_some() && opening.rule.action == Action::Allow;
        all.sort_by_key(|(_, opening)| (is_optional(opening), opening.namespace_size, opening.size()));
        let (count, mut used) = (all.len(), 0);
        all.retain(|(_, opening)| {
            let has_room = !is_optional(opening) || used + opening.size() <= MAX_RULES_PER_NODE;
            used += if has_room { opening.size() } else { 0 };
            has_room
        });
        all.sort_by_key(|&(position, _)| position);
        let left_out = count - all.len();
        (all.into_iter().map(|(_, opening)| opening).collect(), left_out)
    }

    pub fn openings<'r>(&self, rule: &'r Rule) -> Vec<Opening<'r>> {
        match &rule.published {
            None => vec![Opening::of(rule, rule.ports.clone())],
            Some(Published::HostPorts(workloads)) => self.host_ports(rule, workloads),
            Some(Published::Services { filter, types }) => {
                let objects = &self.membership.cluster.objects;
                let (mut by_ranges, mut sizes) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
                for service in objects.services.iter().filter(|service| {
                    types.as_ref().is_none_or(|types| types.contains(&service.r#type))
                        && objects.passes(&service.meta, filter)
                }) {
                    let ranges = if rule.action == Action::Allow { &service.source_ranges[..] } else { &[] };
                    by_ranges.entry(ranges).or_default().push(&**service);
                    *sizes.entry(&*service.meta.namespace).or_default() += 1;
                }
                let health_checks =
                    by_ranges.values().flatten().filter_map(|service| service.health_check_port);
                let mut openings = Vec::from_iter(self.on_the_node(rule, health_checks.map(ProtoPort::tcp)));
                openings.extend(
                    by_ranges
                        .iter()
                        .flat_map(|(ranges, services)| self.services(rule, ranges, services, &sizes)),
                );
                openings
            }
        }
    }

    fn host_ports<'r>(&self, rule: &'r Rule, workloads: &[usize]) -> Vec<Opening<'r>> {
        let pods = self.membership.cluster.objects.pods.iter().filter(|pod| {
            Some(&pod.node) == self.node.name.as_ref()
                && workloads.iter().any(|&workload| self.membership.includes(workload, pod))
        });
        let mut by_address = BTreeMap::<_, Vec<_>>::new();
        pods.flat_map(|pod| &pod.host_ports)
            .for_each(|&(port, bound)| by_address.entry(bound).or_default().push(port));
        // A pod's author chooses `hostIP`, and must not open an address that only passes through.
        let local = self.node.local_addresses();
        by_address.retain(|bound, _| bound.is_none_or(|address| local.contains(address)));
        let opening = |(bound, ports): (Option<IpAddr>, Vec<_>)| {
            let to = bound.map(|address| AddressGroup::of(RangeSet::of_keys([address])));
            Some(Opening { to, ..self.on_the_node(rule, ports)? })
        };
        by_address.into_iter().filter_map(opening).collect()
    }

    fn on_the_node<'r>(
        &self,
        rule: &'r Rule,
        ports: impl IntoIterator<Item = ProtoPort>,
    ) -> Option<Opening<'r>> {
        let ports = RangeSet::of_keys(ports).without(&self.protected);
        (!ports.is_empty()).then(|| Opening::of(rule, ports))
    }

    /// Ports that are served at the same addresses share an opening, so thousands of Services need only a few.
    fn services<'r>(
        &self,
        rule: &'r Rule,
        ranges: &[IpNet],
        services: &[&Service],
        namespace_sizes: &BTreeMap<&str, usize>,
    ) -> Vec<Opening<'r>> {
        let (mut by_port, mut smallest) = (BTreeMap::<_, (Vec<IpAddr>, usize)>::new(), usize::MAX);
        for service in services {
            let size = namespace_sizes[&*service.meta.namespace];
            smallest = smallest.min(size);
            for &port in service.ports.iter().filter(|_| !service.addresses.is_empty()) {
                let (addresses, smallest) = by_port.entry(port).or_insert((Vec::new(), size));
                addresses.extend(&service.addresses);
                *smallest = size.min(*smallest);
            }
        }
        let mut by_addresses = BTreeMap::<_, (Vec<_>, usize)>::new();
        for (port, (addresses, size)) in by_port {
            let (ports, smallest) =
                by_addresses.entry((self.protected.contains(port), addresses)).or_insert((Vec::new(), size));
            ports.push(port);
            *smallest = size.min(*smallest);
        }
        let most = if rule.is_confined { MAX_OPENINGS_OF_A_CONFINED_DENY } else { MAX_OPENINGS_OF_A_DENY };
        if rule.action == Action::Deny && by_addresses.len() > most {
            let addresses: Vec<_> = services.iter().flat_map(|service| &service.addresses).copied().collect();
            let ports = by_addresses.into_values().flat_map(|(ports, _)| ports);
            let (protected, others) = ports.partition(|&port| self.protected.contains(port));
            by_addresses =
                [((true, addresses.clone()), (protected, 0)), ((false, addresses), (others, 0))].into();
        }

        let source_ranges =
            (!ranges.is_empty()).then(|| Arc::new(ranges.iter().copied().map(Range::from).collect()));
        let at_addresses = |((is_protected, addresses), (ports, namespace_size))| Opening {
            to: Some(self.balancers(RangeSet::of_keys(addresses), is_protected)),
            namespace_size,
            ..Opening::of(rule, RangeSet::of_keys(ports))
        };
        let node_ports =
            self.on_the_node(rule, services.iter().flat_map(|service| &service.node_ports).copied());
        let node_ports = node_ports.map(|opening| Opening { namespace_size: smallest, ..opening });
        let openings = node_ports.into_iter().chain(by_addresses.into_iter().map(at_addresses));
        openings.map(|opening| Opening { source_ranges: source_ranges.clone(), ..opening }).collect()
    }

    /// A load balancer's address may be a node's own, where it must not open a protected port.
    fn balancers(&self, addresses: RangeSet<IpAddr>, is_for_protected_ports: bool) -> AddressGroup {
        if !is_for_protected_ports {
            return AddressGroup::of(addresses);
        }
        let nodes = self.membership.addresses(PeerGroup::Masqueraded(Peer::Any));
        let beyond = addresses.without(&nodes).without(&self.node.local_addresses());
        AddressGroup { only: Some(Delivery::Transit), ..AddressGroup::of(beyond) }
    }
}
