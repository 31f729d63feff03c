//! The last good policies and Nodes, and what they come to on this machine.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use rolewall_analysis::lint;
use rolewall_policy::cluster::{Identity, Node};
use rolewall_sources::policies::Policies;
use tracing::warn;

use super::guard::Guard;
use crate::host::{IdentityOptions, Network, machine_addresses};
use crate::model::{Choice, Compiled, Desired, Turn};

pub struct Inputs {
    pub network: Network,
    identity_options: IdentityOptions,
    pub guard: Guard,
    /// `None` until there has been a whole list.
    nodes: Option<Arc<[Node]>>,
    /// This machine's Node as it last was. Deleting it must not close the ports of a running etcd.
    node: Option<Node>,
    /// Policies that are valid, but that this machine has not taken.
    candidate: Option<Arc<Policies>>,
    good: Option<Compiled>,
    origin: Origin,
    /// Whom the plan was compiled for, or `None` if policies or Nodes have changed since.
    compiled_for: Option<Identity>,
    /// Those that hold now, and so have been logged.
    warnings: BTreeSet<String>,
}

/// Where the last good policies came from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Source,
    Saved,
    /// The kernel holds newer ones, so these are only for the guard to compare with.
    SavedTooLongAgo,
}

impl Inputs {
    pub fn new(identity_options: IdentityOptions, network: Network, reads_cluster: bool) -> Self {
        let (nodes, node, candidate, good, compiled_for, warnings) = Default::default();
        let (mut guard, origin) = (Guard::default(), Origin::Saved);
        guard.api_servers = reads_cluster.then(Vec::new);
        Self {
            network,
            identity_options,
            guard,
            nodes,
            node,
            candidate,
            good,
            origin,
            compiled_for,
            warnings,
        }
    }

    /// Starts from a saved state. Of its policies and its Nodes, only what is current is put in force.
    pub fn resume(
        &mut self,
        saved: Compiled,
        node: Option<Node>,
        [policies_are_current, nodes_are_current]: [bool; 2],
    ) {
        self.nodes = nodes_are_current.then(|| saved.nodes.clone());
        self.origin = if policies_are_current { Origin::Saved } else { Origin::SavedTooLongAgo };
        (self.good, self.node) = (Some(saved), node.filter(|node| self.identity_options.may_be(node)));
    }

    /// Whether a saved state is held back, because the kernel has a newer one.
    pub fn holds_back(&self) -> bool {
        self.good.is_some() && self.compiled().is_none()
    }

    /// The kernel has lost the newer one, and the saved state is better than none.
    pub fn settle_for_saved(&mut self) {
        self.nodes = self.nodes.take().or(self.good.as_ref().map(|good| good.nodes.clone()));
        if self.origin == Origin::SavedTooLongAgo {
            self.origin = Origin::Saved;
        }
    }

    pub fn offer_policies(&mut self, policies: Option<Arc<Policies>>) {
        (self.candidate, self.compiled_for, self.guard.findings.refused) = (policies, None, Vec::new());
    }

    pub fn set_nodes(&mut self, nodes: Vec<Node>) {
        (self.nodes, self.compiled_for) = (Some(nodes.into()), None);
    }

    /// Goes back to earlier policies, which then follow the Nodes as before.
    pub fn roll_back(&mut self, earlier: Compiled) {
        (self.good, self.compiled_for) = (Some(earlier), None);
    }

    /// A listener may have gone since the guard refused a change.
    pub fn reconsider(&mut self) {
        self.compiled_for.take_if(|_| !self.guard.findings.refused.is_empty());
    }

    pub fn has_nodes(&self) -> bool {
        self.nodes
            .as_ref()
            .or(self.good.as_ref().map(|good| &good.nodes))
            .is_some_and(|nodes| !nodes.is_empty())
    }

    pub fn has_taken_policies(&self) -> bool {
        self.origin == Origin::Source
    }

    pub fn node(&self) -> Option<&Node> {
        self.node.as_ref()
    }

    pub fn last_good(&self) -> Option<&Compiled> {
        self.good.as_ref()
    }

    /// What should be in force, once that is known.
    pub fn compiled(&self) -> Option<&Compiled> {
        self.good.as_ref().filter(|_| self.origin != Origin::SavedTooLongAgo && self.nodes.is_some())
    }

    pub fn has_expired(&self) -> bool {
        self.compiled().is_some_and(Compiled::has_expired)
    }

    /// `None` if there is nothing to enforce.
    pub fn desired(&mut self) -> Option<Desired> {
        let compiled = self.compiled().filter(|compiled| !compiled.policies.is_empty())?.clone();
        let desired = self.network.desired(&compiled, self.node.as_ref());
        // With files and no label, whoever starts the agent has chosen the moment.
        let takes_turns = self.guard.api_servers.is_some() || desired.labelled_backend.is_some();
        let own = self.node.as_ref().filter(|_| takes_turns);
        Some(Desired { turn: own.map_or(Turn::AtOnce, |own| Turn::of(own, &compiled.nodes)), ..desired })
    }

    /// `None` if there was nothing new to compile. It takes as much of what is new as it can: after an
    /// error, the last good policies or roles still follow the Nodes.
    pub fn compile(&mut self) -> Option<Result<()>> {
        let (nodes, links) = (self.nodes.clone()?, &self.network.links);
        self.node = self.identity_options.node(&nodes, links).cloned().or(self.node.take());
        let identity =
            self.identity_options.identity(self.node.as_ref(), &nodes, links, &self.network.routes);
        if self.compiled_for.as_ref() == Some(&identity) && !self.has_expired() {
            return None;
        }
        let good = self.good.clone();
        let enforced = good.as_ref().filter(|good| !good.policies.is_empty());
        let old_roles = enforced.map(|good| with_roles_of(&good.identity, &identity));
        let old_roles = old_roles.filter(|old| *old != identity);

        let mut outcome = match (&self.candidate, enforced) {
            (Some(candidate), Some(good)) => candidate.may_replace(&good.policies),
            _ => Ok(()),
        };
        let candidate = self.candidate.clone().filter(|_| outcome.is_ok());
        let choices = candidate.into_iter().chain(good.iter().map(|good| good.policies.clone()));
        let attempts = choices.flat_map(|policies| {
            [&identity].into_iter().chain(&old_roles).map(move |who| (policies.clone(), who))
        });
        self.guard.findings.refused.clear();
        for (policies, identity) in attempts {
            let addresses = machine_addresses(&self.network.links);
            let pass = |new| self.guard.pass(&new, enforced, self.node.as_ref(), addresses).map(|()| new);
            match Compiled::new(&policies, &nodes, identity).and_then(pass) {
                Ok(new) => {
                    if self.candidate.take_if(|candidate| Arc::ptr_eq(candidate, &policies)).is_some() {
                        self.origin = Origin::Source;
                    }
                    self.good = Some(new);
                    break;
                }
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        self.compiled_for = Some(identity);
        Some(outcome)
    }

    pub fn warnings(&self) -> impl Iterator<Item = &String> {
        self.warnings.iter()
    }

    pub fn log_new_warnings(&mut self) {
        let Some(Compiled { policies, nodes, .. }) = &self.good else { return };
        let mut warnings: BTreeSet<_> = lint::warnings_of_no_members(&policies.set, Some(nodes))
            .iter()
            .map(ToString::to_string)
            .collect();
        if !nodes.is_empty() && self.node().is_none() {
            warnings.insert(
                "this machine is not among the Nodes, so no selector gives it a role; see --node-name".into(),
            );
        }
        warnings.extend(self.node().and_then(|node| Choice::of_label(node).err()));
        warnings.extend(self.guard.findings.would_refuse.iter().map(|cut| cut.message.clone()));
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
