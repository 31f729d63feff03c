//! Where the desired state comes from.

pub mod cluster;
pub mod files;
pub mod follow;
pub mod links;

use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, bail};
use rolewall_policy::{Diagnostics, Mode, Node, PolicySet, Source};
use xxhash_rust::xxh3::Xxh3;

#[derive(Clone)]
pub struct Policies {
    pub set: PolicySet,
    pub sources: Arc<[Source]>,
    /// A digest of their text.
    pub revision: String,
    pub warnings: Diagnostics,
}

impl Policies {
    pub fn parse(sources: impl Into<Arc<[Source]>>) -> Result<Self, Diagnostics> {
        let sources = sources.into();
        let (set, warnings) = PolicySet::parse(&sources)?;
        let mut digest = Xxh3::new();
        sources.iter().for_each(|source| digest.update(source.text.as_bytes()));
        Ok(Self { set, sources, revision: format!("{:016x}", digest.digest()), warnings })
    }

    /// Only a cluster can have none.
    pub fn is_empty(&self) -> bool {
        self.set.policy_names().is_empty()
    }

    /// Whether it lacks a policy that `earlier` enforces.
    pub fn lacks_some_of(&self, earlier: &Self) -> bool {
        // The names are sorted.
        earlier.set.enforcing_names().iter().any(|name| self.set.policy_names().binary_search(name).is_err())
    }

    /// Enforcement ends only when someone has set an enforcing policy to Audit. Pruning, a bad merge or a
    /// slip of the hand can each make a policy vanish.
    pub fn may_replace(&self, earlier: &Self) -> Result<()> {
        let enforced = earlier.set.enforcing_names();
        let is_still_there = |name: &String| self.set.policy_names().contains(name);
        match enforced.first() {
            Some(name) if !self.set.has(Mode::Enforce) && !enforced.iter().any(is_still_there) => {
                bail!(PolicyMissing(format!(
                    "the policy {name:?} has disappeared, and stays in force; put it back, or to stop \
                     enforcing, put it back with `mode: Audit`"
                )))
            }
            _ => Ok(()),
        }
    }
}

/// The error when a policy, its file or its folder is gone.
#[derive(Debug)]
pub struct PolicyMissing(pub String);

impl fmt::Display for PolicyMissing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Default)]
pub struct Nodes {
    pub list: Vec<Node>,
    /// False if the agent has policy files and no list of Nodes.
    pub were_asked_for: bool,
    pub warnings: Diagnostics,
}

/// What has changed, read again and whole. Where a text is at fault, the error is a [`Diagnostics`].
#[derive(Default)]
pub struct Update {
    pub policies: Option<Result<Policies>>,
    /// With invalid policies, the ones that the rest of the cluster enforces.
    pub last_accepted: Option<Policies>,
    pub nodes: Option<Result<Nodes>>,
    /// The endpoints of the `kubernetes` Service. They come with a cluster's policies, if they can be read.
    pub api_servers: Option<Vec<SocketAddr>>,
}

/// Holds only the newest of each input, so that a busy loop builds up no backlog.
#[derive(Clone, Default)]
pub struct Mailbox(Arc<Mutex<Update>>);

impl Mailbox {
    pub fn put(&self, new: Update) {
        let mut held = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if new.policies.is_some() {
            (held.policies, held.last_accepted) = (new.policies, new.last_accepted);
        }
        held.nodes = new.nodes.or(held.nodes.take());
        held.api_servers = new.api_servers.or(held.api_servers.take());
    }

    pub fn take(&self) -> Update {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// The policies and, unless only policy files are named, the Nodes: from files, or else the cluster.
pub fn read_once(files: &files::Files) -> Result<(Result<Policies>, Option<Result<Nodes>>)> {
    if !files.policies.is_empty() {
        return Ok((files.read_policies(), files.nodes.is_some().then(|| files.read_nodes())));
    }
    let (policies, nodes) = crate::kubernetes::block_on(cluster::read_once())?;
    Ok((policies, Some(if files.nodes.is_some() { files.read_nodes() } else { nodes })))
}
