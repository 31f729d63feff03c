//! A bound on the work of one import. Selectors meet every endpoint, and a Pass rule meets every later rule, so a
//! small file can ask for very much.

use std::cell::Cell;

use crate::import::draft::Rule;
use crate::import::peers::Peers;
use crate::import::tree::{Result, Tree};

/// A step is about one comparison of labels.
const MAX_STEPS: usize = 10_000_000;

/// What it takes to copy one label or value.
pub const COPY: usize = 4;

#[derive(Default)]
pub struct Effort(Cell<usize>);

impl Effort {
    pub fn spend(&self, at: &Tree, steps: usize) -> Result<()> {
        self.0.set(self.0.get().saturating_add(steps));
        match self.0.get() > MAX_STEPS {
            true => Err(at.error(format!(
                "the policies are past the limit of {MAX_STEPS} steps to work out; import fewer endpoints, selectors \
                 or Pass rules"
            ))),
            false => Ok(()),
        }
    }

    /// What is in both, in as many parts as it takes.
    pub fn both(&self, at: &Tree, one: &Peers, other: &Peers) -> Result<Vec<Peers>> {
        if one.is_any() || other.is_any() {
            self.spend(at, one.groups().chain(other.groups()).count())?;
            return Ok(vec![if one.is_any() { other } else { one }.clone()]);
        }
        let size = one.size() + other.size();
        self.spend(at, size.saturating_mul(one.include.len() * other.include.len()))?;
        Ok(one.and(other))
    }

    /// `rule`, for only the packets that `limit` matches too. Their own ends may still have exceptions.
    pub fn narrowed(&self, at: &Tree, rule: &Rule, limit: &Rule) -> Result<Vec<Rule>> {
        let [ones, others] = [&rule.nodes, &limit.nodes];
        let of_nodes = match ones.is_everything() || others.is_everything() {
            true => 0,
            false => COPY * (ones.size() * others.0.len() + others.size() * ones.0.len()),
        };
        self.spend(at, of_nodes + rule.ports.len() + limit.ports.len())?;
        let (nodes, ports) = (ones.and(others), rule.ports.intersection(&limit.ports));
        let owns = self.both(at, &rule.own, &limit.own)?;
        let mut parts = Vec::new();
        for peer in self.both(at, &rule.peer, &limit.peer)? {
            let part = |own: &Peers| Rule {
                nodes: nodes.clone(),
                ports: ports.clone(),
                peer: peer.clone(),
                own: own.clone(),
                ..rule.clone()
            };
            parts.extend(owns.iter().map(part).filter(|part| !part.matches_nothing()));
        }
        Ok(parts)
    }
}
