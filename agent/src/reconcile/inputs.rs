//! The last good policies and Nodes, and what they come to on this machine.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use rolewall_policy::{Identity, Node, Plan, compile};
use tracing::warn;

use crate::backend::{self, Desired};
use crate::identity::{Claims, own_addresses};
use crate::sources::Policies;
use crate::sources::links::{self, Links};
use crate::uplinks::{Chooser, Clues};

/// A plan, and what it was made of.
#[derive(Clone)]
pub struct Compiled {
    pub policies: Arc<Policies>,
    pub nodes: Arc<[Node]>,
    pub identity: Identity,
    pub plan: Arc<Plan>,
}

impl Compiled {
    fn new(policies: &Arc<Policies>, nodes: &Arc<[Node]>, identity: &Identity) -> Result<Self> {
        // With no policy there are no roles either, whatever `--role` says.
        let identity = if policies.is_empty() { Identity::default() } else { identity.clone() };
        let plan = compile(&policies.set, nodes, &identity, Timestamp::now())?.into();
        Ok(Self { policies: policies.clone(), nodes: nodes.clone(), identity, plan })
    }
}

pub struct Inputs {
    claims: Claims,
    chooser: Chooser,
    links: Links,
    default_routes: BTreeSet<u32>,
    /// `None` until there has been a whole list.
    nodes: Option<Arc<[Node]>>,
    /// This machine's Node as it last was. Deleting it must not close the ports of a running etcd.
    node: Option<Node>,
    /// Policies that are valid, but that have not compiled for this machine.
    candidate: Option<Arc<Policies>>,
    good: Option<Compiled>,
    /// Whom the plan was compiled for, or `None` if policies or Nodes have changed since.
    compiled_for: Option<Identity>,
    /// Those that hold now, and so have been logged.
    warnings: BTreeSet<String>,
}

impl Inputs {
    pub fn new(claims: Claims, chooser: Chooser) -> Result<Self> {
        let (links, default_routes) = (links::links()?, links::default_route_links()?);
        let (nodes, node, candidate, good, compiled_for, warnings) = Default::default();
        Ok(Self {
            claims,
            chooser,
            links,
            default_routes,
            nodes,
            node,
            candidate,
            good,
            compiled_for,
            warnings,
        })
    }

    pub fn offer_policies(&mut self, policies: Option<Policies>) {
        (self.candidate, self.compiled_for) = (policies.map(Arc::new), None);
    }

    pub fn set_nodes(&mut self, nodes: Vec<Node>) {
        (self.nodes, self.compiled_for) = (Some(nodes.into()), None);
    }

    pub fn has_nodes(&self) -> bool {
        self.nodes.as_ref().is_some_and(|nodes| !nodes.is_empty())
    }

    pub fn read_links(&mut self, with_routes: bool) -> Result<()> {
        if with_routes {
            self.default_routes = links::default_route_links()?;
        }
        self.links = links::links()?;
        Ok(())
    }

    pub fn node(&self) -> Option<&Node> {
        self.node.as_ref()
    }

    /// `None` until some have compiled.
    pub fn policies(&self) -> Option<&Policies> {
        self.good.as_ref().map(|good| &*good.policies)
    }

    pub fn compiled(&self) -> Option<&Compiled> {
        self.good.as_ref()
    }

    /// Whether a rule of the plan has.
    pub fn has_expired(&self) -> bool {
        self.good.as_ref().and_then(|good| good.plan.valid_until).is_some_and(|end| end <= Timestamp::now())
    }

    /// `None` if there was nothing new to compile. After an error, the last good policies still
    /// follow the Nodes if they can.
    pub fn compile(&mut self) -> Option<Result<()>> {
        let nodes = self.nodes.as_ref()?;
        self.node = self.claims.node(nodes, &self.links).cloned().or(self.node.take());
        let identity = self.claims.identity(self.node.as_ref(), nodes, &self.links);
        if self.compiled_for.as_ref() == Some(&identity) && !self.has_expired() {
            return None;
        }
        let outcome = match self.candidate.as_ref().map(|policies| Compiled::new(policies, nodes, &identity))
        {
            Some(Ok(compiled)) => {
                (self.candidate, self.good) = (None, Some(compiled));
                Ok(())
            }
            refused => refused
                .transpose()
                .and(self.good.as_mut().map_or(Ok(()), |good| renew(good, nodes, &identity))),
        };
        self.compiled_for = Some(identity);
        self.warn_of_membership();
        Some(outcome)
    }

    /// `None` if there is nothing to enforce.
    pub fn desired(&mut self, is_monitored: bool) -> Option<Desired> {
        let Compiled { policies, plan, .. } = self.good.as_ref().filter(|good| !good.policies.is_empty())?;
        let node = self.node.as_ref();
        let clues = Clues {
            default_routes: &self.default_routes,
            is_node_address: &|address| node.is_some_and(|node| node.addresses.contains(&address)),
            is_in_a_role: &|address| policies.set.is_in_a_role(address),
        };
        let uplinks = self.chooser.choose(&self.links, &clues);
        let own_addresses = own_addresses(&self.links, &uplinks);
        Some(Desired {
            plan: plan.clone(),
            uplinks,
            own_addresses,
            lifetimes: backend::lifetimes(),
            is_monitored,
        })
    }

    fn warn_of_membership(&mut self) {
        let (Some(policies), Some(nodes)) = (self.policies(), &self.nodes) else { return };
        let mut warnings: BTreeSet<_> =
            policies.set.warnings_of_no_members(Some(nodes)).iter().map(ToString::to_string).collect();
        if !nodes.is_empty() && self.node().is_none() {
            warnings.insert(
                "this machine is not among the Nodes, so no selector gives it a role; see --node-name".into(),
            );
        }
        warnings.difference(&self.warnings).for_each(|warning| warn!("{warning}"));
        self.warnings = warnings;
    }
}

/// If the node's new roles are refused, it keeps the old ones, and rules still expire.
fn renew(good: &mut Compiled, nodes: &Arc<[Node]>, identity: &Identity) -> Result<()> {
    let (renewed, outcome) = match Compiled::new(&good.policies, nodes, identity) {
        Ok(renewed) => (renewed, Ok(())),
        Err(error) => (Compiled::new(&good.policies, nodes, &good.identity)?, Err(error)),
    };
    *good = renewed;
    outcome
}
