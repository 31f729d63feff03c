//! The addresses of the workloads' pods. They change far more often than anything else, so no other part of a plan
//! depends on them, and they can be replaced with no compile.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::compile::Compiler;
use super::rules::{AddressGroup, Rules};
use super::stages::Plan;
use crate::cluster::{Membership, Objects, PeerGroup, Snapshot};
use crate::net::{Partition, ProtoPort, Range, RangeSet};
use crate::resolve::Peer;

/// What a plan asks of a member's address: each group of sources that holds it, as the position of a stage and the
/// group's index in that stage.
pub type MemberClass = BTreeSet<(usize, usize)>;

impl Compiler<'_> {
    pub fn add_members(&self, mut plan: Plan) -> Plan {
        for membership in &self.memberships {
            let stages = plan.stages.iter_mut().filter(|stage| stage.mode == membership.view.mode);
            for AddressGroup { addresses, members, .. } in stages.flat_map(|stage| &mut stage.rules.groups) {
                let Some(members) = members else { continue };
                let all = membership.addresses(PeerGroup::Peer(Peer::Workload(members.workload)));
                *addresses = all.intersection(&members.within).into();
            }
        }
        plan
    }

    /// Whether a plan that was compiled for `before` needs no more than its members replaced.
    pub fn differs_only_in_members(&self, before: &Snapshot) -> bool {
        let (old, new) = (&before.objects, &self.cluster.objects);
        let has_same_scope = |membership: &Membership<'_>| {
            membership.possible_pod_addresses(old) == membership.possible_pod_addresses(new)
        };
        let with_host_ports = |objects: &Objects| {
            Vec::from_iter(objects.pods.iter().filter(|pod| !pod.host_ports.is_empty()).cloned())
        };
        Arc::ptr_eq(before.nodes(), self.cluster.nodes())
            && before.api_servers == self.cluster.api_servers
            && (&old.services, &old.namespaces) == (&new.services, &new.namespaces)
            && with_host_ports(old) == with_host_ports(new)
            && self.memberships.iter().all(has_same_scope)
    }
}

impl Plan {
    /// The addresses in each of the workloads' groups.
    pub fn members(&self) -> impl Iterator<Item = &RangeSet<IpAddr>> {
        let groups = self.stages.iter().flat_map(|stage| &stage.rules.groups);
        groups.filter(|group| group.members.is_some()).map(|group| &*group.addresses)
    }

    /// The class of each member's address. The plan treats all the addresses of a class alike.
    pub fn member_classes(&self) -> BTreeMap<MemberClass, Vec<IpAddr>> {
        let members: RangeSet<_> = self.members().flat_map(RangeSet::iter).collect();
        let (mut places, mut layers) = (Vec::new(), Vec::new());
        for (position, stage) in
            self.stages.iter().enumerate().filter(|(_, stage)| stage.rules.has_workloads())
        {
            for group in stage.rules.source_groups() {
                places.push((position, group));
                layers.push(stage.rules.groups[group].addresses.intersection(&members));
            }
        }
        let partition = Partition::of_layers(layers.iter())
            .map(|layers| layers.ones().map(|layer| places[layer]).collect::<MemberClass>());
        let mut by_class = BTreeMap::<_, Vec<_>>::new();
        for address in members.iter().flat_map(Range::keys) {
            by_class.entry(partition.class_of(address)).or_default().push(address);
        }
        by_class
            .into_iter()
            .map(|(class, addresses)| (partition.classes()[class].clone(), addresses))
            .collect()
    }
}

impl Rules {
    pub fn has_workloads(&self) -> bool {
        self.groups.iter().any(|group| group.members.is_some())
    }

    /// The ports of the clauses that name a workload which `holds` accepts. On all other ports, its pods are treated
    /// like any other source.
    pub fn ports_for_members(&self, holds: impl Fn(usize) -> bool) -> RangeSet<ProtoPort> {
        let is_held = |group: usize| self.groups[group].members.is_some() && holds(group);
        let clauses = self.clauses.iter().filter(|clause| clause.from.all_ids().any(is_held));
        clauses.flat_map(|clause| clause.ports.iter()).collect()
    }

    /// The groups that the clauses include in their sources, or leave out of them.
    fn source_groups(&self) -> BTreeSet<usize> {
        self.clauses.iter().flat_map(|clause| clause.from.all_ids()).collect()
    }
}
