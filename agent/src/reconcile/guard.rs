//! Putting a change to the lock-out guard, with what this machine knows of itself.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rolewall_analysis::lockout::{Facts, Findings, guard};
use rolewall_policy::cluster::Node;

use crate::host::tcp_sockets;
use crate::model::Compiled;
use crate::store::LockoutRefusal;

/// Longer than a restart of etcd, or a boot.
const MEMORY: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Guard {
    /// `None` with files.
    pub api_servers: Option<Vec<SocketAddr>>,
    /// What it made of the last change.
    pub findings: Findings,
    /// With when it last held.
    refusal: Option<(LockoutRefusal, Instant)>,
}

impl Guard {
    pub fn refusal(&self) -> Option<&LockoutRefusal> {
        self.refusal.as_ref().map(|(refusal, _)| refusal)
    }

    pub fn remember(&mut self, refusal: Option<LockoutRefusal>) {
        self.refusal = refusal.map(|refusal| (refusal, Instant::now()));
    }

    /// `good` is what would be replaced. `node` and `addresses` are this machine's.
    pub fn pass(
        &mut self,
        new: &Compiled,
        good: Option<&Compiled>,
        node: Option<&Node>,
        mut addresses: Vec<IpAddr>,
    ) -> Result<()> {
        if good.is_some_and(|good| Arc::ptr_eq(&good.policies, &new.policies) && good.roles() == new.roles())
        {
            return Ok(());
        }
        // An address that has just gone, and taken a role with it, may be back in a moment.
        let claims = node.map_or(&[][..], |node| &node.addresses);
        let had = good.iter().flat_map(|good| &good.identity.addresses).filter(|had| !claims.contains(had));
        let gone: Vec<_> = had.filter(|had| !addresses.contains(had)).copied().collect();
        addresses.extend(gone);

        let (listeners, connections): (Vec<_>, _) =
            tcp_sockets()?.into_iter().partition(|(_, remote)| remote.port() == 0);
        let mut facts = Facts {
            node: node.cloned(),
            addresses,
            listeners: listeners.into_iter().map(|(local, _)| local).collect(),
            connections,
            api_servers: self.api_servers.clone().unwrap_or_default(),
            reads_cluster: self.api_servers.is_some(),
        };
        let before = good.and_then(|good| good.among(&new.nodes).ok());
        let before = before.as_ref().map(|before| (&before.policies.set, &*before.plan));
        let evaluate = |facts: &Facts| guard((&new.policies.set, &new.plan), before, &new.nodes, facts);

        let (mut findings, revision) = (evaluate(&facts), new.policies.revision.clone());
        self.refusal.take_if(|(_, held)| held.elapsed() > MEMORY);
        if !findings.refused.is_empty() {
            self.remember(Some(LockoutRefusal {
                revision,
                listeners: facts.listeners,
                addresses: facts.addresses,
            }));
        } else if let Some(refusal) = self.refusal().filter(|refusal| refusal.revision == revision) {
            facts.listeners.extend(&refusal.listeners);
            facts.addresses.extend(&refusal.addresses);
            findings = evaluate(&facts);
        }
        if findings.refused.is_empty() {
            self.findings = Findings { refused: std::mem::take(&mut self.findings.refused), ..findings };
            return Ok(());
        }
        let messages: Vec<_> = findings.refused.iter().map(|cut| cut.message.clone()).collect();
        self.findings.refused.extend(findings.refused);
        bail!("{}", messages.join("\n"))
    }
}
