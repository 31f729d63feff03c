//! Compiling policies for this machine, among the Nodes as they are now.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use rolewall_analysis::lint;
use rolewall_control::report::ErrorSource;
use rolewall_policy::cluster::{Identity, Node, Snapshot};
use rolewall_policy::limits::MAX_RULES_PER_NODE;
use rolewall_sources::policies::Policies;
use rolewall_sources::update::ObjectList;
use tracing::warn;

use super::events::Compilation;
use super::guard::Guard;
use crate::host::{IdentityOptions, Network};
use crate::model::{Choice, Compiled, Desired, Rejection, Turn};

pub struct Planner {
    pub network: Network,
    pub guard: Guard,
    options: IdentityOptions,
    cluster: Arc<Snapshot>,
    /// This machine's Node as it last was. Deleting it must not close the ports of a running etcd.
    node: Option<Node>,
    identity: Identity,
    /// The warnings that hold now. Each has been logged once.
    warnings: BTreeSet<String>,
    object_warnings: BTreeSet<String>,
}

impl Planner {
    pub fn new(options: IdentityOptions, network: Network, guard: Guard) -> Self {
        Self {
            network,
            guard,
            options,
            cluster: Arc::default(),
            node: None,
            identity: Identity::default(),
            warnings: BTreeSet::new(),
            object_warnings: BTreeSet::new(),
        }
    }

    /// Starts from a saved state's Nodes. `node` was this machine's.
    pub fn resume(&mut self, cluster: Arc<Snapshot>, node: Option<Node>) {
        self.cluster = cluster;
        self.node = node.filter(|node| self.options.may_be(node));
    }

    pub fn set_nodes(&mut self, nodes: Vec<Node>) {
        let mut cluster = Snapshot::of_nodes(nodes).with_objects(self.cluster.objects.clone());
        cluster.api_servers.clone_from(&self.cluster.api_servers);
        self.cluster = cluster.into();
    }

    /// Returns whether the change may bear on the plan of `active`.
    pub fn set_objects(
        &mut self,
        ObjectList { objects, warnings }: ObjectList,
        active: Option<&Compiled>,
    ) -> bool {
        let warnings: BTreeSet<_> = warnings.iter().map(|warning| warning.message.clone()).collect();
        warnings.difference(&self.object_warnings).for_each(|warning| warn!("{warning}"));
        self.object_warnings = warnings;
        let matters =
            active.is_some_and(|active| !active.cluster.objects.is_same_for(&objects, &active.policies.set));
        if objects != self.cluster.objects {
            Arc::make_mut(&mut self.cluster).objects = objects;
        }
        matters
    }

    /// The cluster as it is now, which may have pods that the plan in force has had no need to hear of.
    pub fn cluster(&self) -> &Arc<Snapshot> {
        &self.cluster
    }

    pub fn node_name(&self) -> String {
        self.node.as_ref().map_or_else(|| self.options.name(), |node| node.name.clone())
    }

    pub fn set_api_servers(&mut self, api_servers: Vec<SocketAddr>) {
        if api_servers != self.cluster.api_servers {
            Arc::make_mut(&mut self.cluster).api_servers = api_servers;
        }
    }

    pub fn has_nodes(&self) -> bool {
        !self.cluster.nodes().is_empty()
    }

    pub fn node(&self) -> Option<&Node> {
        self.node.as_ref()
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn warnings(&self) -> impl Iterator<Item = &String> {
        self.warnings.iter().chain(&self.object_warnings)
    }

    /// Works out again which Node and which addresses are this machine's. Returns whether that has changed.
    pub fn update_identity(&mut self) -> bool {
        let Network { links, routes, .. } = &self.network;
        self.node = self.options.node(self.cluster.nodes(), links).cloned().or(self.node.take());
        let identity = self.options.identity(self.node.as_ref(), &self.cluster, links, routes);
        std::mem::replace(&mut self.identity, identity) != self.identity
    }

    /// If the machine's new roles are refused, the policies are compiled for the roles that it has in `active`.
    pub fn compile(&mut self, policies: &Arc<Policies>, active: Option<&Compiled>) -> Compilation {
        let active = active.filter(|active| !active.policies.is_empty());
        let identity = self.identity.clone();
        match self.compile_for(&identity, policies, active) {
            Ok(compiled) => Compilation { compiled: Some(compiled), rejection: None },
            Err(rejection) => {
                let old_roles = active.map(|active| with_roles_of(&active.identity, &identity));
                let old_roles = old_roles.filter(|old_roles| *old_roles != identity);
                let compiled = old_roles.and_then(|old| self.compile_for(&old, policies, active).ok());
                Compilation { compiled, rejection: Some(rejection) }
            }
        }
    }

    fn compile_for(
        &mut self,
        identity: &Identity,
        policies: &Arc<Policies>,
        active: Option<&Compiled>,
    ) -> Result<Compiled, Rejection> {
        let same =
            active.filter(|active| Arc::ptr_eq(&active.policies, policies) && active.identity == *identity);
        let compiled = same
            .and_then(|active| active.with_pods_of(&self.cluster))
            .map_or_else(|| Compiled::new(policies, &self.cluster, identity), Ok)
            .map_err(|error| Rejection::new(ErrorSource::Policy, &error))?;
        self.guard.check(&compiled, active, self.node.as_ref(), &self.network.links)?;
        self.update_warnings(&compiled);
        Ok(compiled)
    }

    pub fn desired(&mut self, compiled: &Compiled) -> Desired {
        let desired = self.network.desired(compiled, self.node.as_ref());
        // With files and no label, whoever starts the agent has chosen the moment.
        let takes_turns = self.guard.reads_cluster || desired.labelled_backend.is_some();
        let own = self.node.as_ref().filter(|_| takes_turns);
        Desired { turn: own.map_or(Turn::AtOnce, |own| Turn::of(own, compiled.cluster.nodes())), ..desired }
    }

    fn update_warnings(&mut self, Compiled { policies, plan, .. }: &Compiled) {
        let of_members = lint::membership_warnings(&policies.set.memberships(&self.cluster), true);
        let mut warnings: BTreeSet<_> = of_members.iter().map(ToString::to_string).collect();
        if self.has_nodes() && self.node.is_none() {
            warnings.insert(
                "this machine is not among the Nodes, so no selector gives it a role; see --node-name".into(),
            );
        }
        if plan.openings_left_out > 0 {
            warnings.insert(format!(
                "some published ports stay closed, as they are past the limit of {MAX_RULES_PER_NODE} rules; narrow the \
                 rules that follow Services"
            ));
        }
        warnings.extend(self.node().and_then(|node| Choice::of_label(node).err()));
        warnings.extend(self.guard.findings.would_refuse.iter().map(|lockout| lockout.message.clone()));
        warnings.extend(self.guard.findings.warnings.iter().cloned());
        warnings.difference(&self.warnings).for_each(|warning| warn!("{warning}"));
        self.warnings = warnings;
    }
}

/// The machine as it is `now`, but with what gave it its roles in `old`.
fn with_roles_of(old: &Identity, now: &Identity) -> Identity {
    let gained = now.addresses.iter().filter(|address| !old.addresses.contains(address));
    Identity {
        shared_addresses: now.shared_addresses.iter().chain(gained).copied().collect(),
        local_routes: now.local_routes.clone(),
        ..old.clone()
    }
}
