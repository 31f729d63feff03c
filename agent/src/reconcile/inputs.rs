//! The last good policies and Nodes, and what they come to on this machine.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use rolewall_policy::{Identity, Node, Plan, compile};

use crate::backend::{self, Desired};
use crate::identity::{Claims, own_addresses};
use crate::sources::files::Policies;
use crate::sources::links::{self, Links};
use crate::uplinks::{Chooser, Clues};

pub struct Inputs {
    claims: Claims,
    chooser: Chooser,
    links: Links,
    default_routes: BTreeSet<u32>,
    nodes: Vec<Node>,
    /// Policies that are valid, but that do not compile for this machine as it is.
    candidate: Option<Policies>,
    pub policies: Policies,
    plan: Arc<Plan>,
    /// Whom the plan was compiled for, or `None` if policies or Nodes have changed since.
    compiled_for: Option<Identity>,
}

impl Inputs {
    pub fn new(claims: Claims, chooser: Chooser, policies: Policies, nodes: Vec<Node>) -> Result<Self> {
        let (links, default_routes) = (links::links()?, links::default_route_links()?);
        let identity = claims.identity(claims.node(&nodes, &links), &links);
        let plan = Arc::new(compile(&policies.set, &nodes, &identity)?);
        let compiled_for = Some(identity);
        Ok(Self {
            claims,
            chooser,
            links,
            default_routes,
            nodes,
            candidate: None,
            policies,
            plan,
            compiled_for,
        })
    }

    pub fn offer_policies(&mut self, policies: Option<Policies>) {
        (self.candidate, self.compiled_for) = (policies, None);
    }

    pub fn set_nodes(&mut self, nodes: Vec<Node>) {
        (self.nodes, self.compiled_for) = (nodes, None);
    }

    pub fn has_nodes(&self) -> bool {
        !self.nodes.is_empty()
    }

    pub fn read_links(&mut self, with_routes: bool) -> Result<()> {
        if with_routes {
            self.default_routes = links::default_route_links()?;
        }
        self.links = links::links()?;
        Ok(())
    }

    pub fn node(&self) -> Option<&Node> {
        self.claims.node(&self.nodes, &self.links)
    }

    /// `None` if there was nothing new to compile. After an error, the last good policies still
    /// follow the Nodes if they can.
    pub fn compile(&mut self) -> Option<Result<()>> {
        let identity = self.claims.identity(self.node(), &self.links);
        if self.compiled_for.as_ref() == Some(&identity) {
            return None;
        }
        let plan_of = |policies: &Policies| compile(&policies.set, &self.nodes, &identity);
        let (plan, error) = match self.candidate.as_ref().map(plan_of) {
            Some(Ok(plan)) => {
                self.policies = self.candidate.take()?;
                (Ok(plan), None)
            }
            refused => (plan_of(&self.policies), refused.and_then(Result::err)),
        };
        self.compiled_for = Some(identity);
        let error = error.or(plan.map(|plan| self.plan = Arc::new(plan)).err());
        Some(error.map_or(Ok(()), |error| Err(error.into())))
    }

    pub fn desired(&mut self) -> Desired {
        let node = self.claims.node(&self.nodes, &self.links);
        let clues = Clues {
            default_routes: &self.default_routes,
            is_node_address: &|address| node.is_some_and(|node| node.addresses.contains(&address)),
            is_in_a_role: &|address| self.policies.set.is_in_a_role(address),
        };
        let uplinks = self.chooser.choose(&self.links, &clues);
        let own_addresses = own_addresses(&self.links, &uplinks);
        Desired { plan: self.plan.clone(), uplinks, own_addresses, lifetimes: backend::lifetimes() }
    }
}
