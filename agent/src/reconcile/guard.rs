//! Putting a change to the lock-out guard, with what this machine knows of itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use rolewall_analysis::lockout::{self, Facts, Findings};
use rolewall_control::report::ErrorSource;
use rolewall_policy::cluster::Node;
use rolewall_policy::plan::Compiler;

use crate::host::{PeerLinks, machine_addresses, tcp_sockets, tunnel_ports};
use crate::model::{Compiled, Links, Rejection};
use crate::store::LockoutRefusal;

/// How long a refusal outlasts the listener that it was for. It is longer than a restart of etcd, or a boot.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Guard {
    /// Whether the policies come from an API server, and not from files.
    pub reads_cluster: bool,
    /// What the guard found in the last change that it let through.
    pub findings: Findings,
    /// The last refusal, and when its reason was last seen to hold.
    refusal: Option<(LockoutRefusal, Instant)>,
}

impl Guard {
    pub fn new(reads_cluster: bool) -> Self {
        Self { reads_cluster, findings: Findings::default(), refusal: None }
    }

    pub fn refusal(&self) -> Option<&LockoutRefusal> {
        self.refusal.as_ref().map(|(refusal, _)| refusal)
    }

    pub fn remember(&mut self, refusal: Option<LockoutRefusal>) {
        self.refusal = refusal.map(|refusal| (refusal, Instant::now()));
    }

    /// Checks the change from `active` to `new`. `node` and `links` are this machine's.
    pub fn check(
        &mut self,
        new: &Compiled,
        active: Option<&Compiled>,
        node: Option<&Node>,
        links: &Links,
    ) -> Result<(), Rejection> {
        if active.is_some_and(|old| Arc::ptr_eq(&old.policies, &new.policies) && old.roles() == new.roles()) {
            return Ok(());
        }
        let mut addresses = machine_addresses(links);
        // An address that has just gone, and taken a role with it, may be back in a moment.
        let claims = node.map_or(&[][..], |node| &node.addresses);
        let had = active.iter().flat_map(|active| &active.identity.addresses);
        let gone: Vec<_> =
            had.filter(|had| !claims.contains(had) && !addresses.contains(had)).copied().collect();
        addresses.extend(gone);

        let sockets = tcp_sockets().map_err(|error| Rejection::new(ErrorSource::Policy, &error))?;
        let (listeners, connections): (Vec<_>, _) =
            sockets.into_iter().partition(|(_, remote)| remote.port() == 0);
        let compiler = Compiler::new(&new.policies.set, &new.cluster, Timestamp::now());
        let plan = lockout::plan_for_guard(&compiler, &new.identity)
            .map_err(|error| Rejection::new(ErrorSource::Policy, &error.into()))?;
        let before = active.and_then(|Compiled { policies, identity, .. }| {
            Some((
                &policies.set,
                lockout::plan_for_guard(&Compiler::new(&policies.set, &new.cluster, compiler.now), identity)
                    .ok()?,
            ))
        });
        let before = before.as_ref().map(|(policies, plan)| (*policies, plan));
        let mut facts = Facts {
            node: node.cloned(),
            addresses,
            listeners: listeners.into_iter().map(|(local, _)| local).collect(),
            connections,
            api_servers: new.cluster.api_servers.clone(),
            tunnel_ports: tunnel_ports(links),
            reads_cluster: self.reads_cluster,
            pods: compiler.memberships.first().map(lockout::example_pods).unwrap_or_default(),
        };
        let peer_links =
            PeerLinks::new(links).map_err(|error| Rejection::new(ErrorSource::Policy, &error))?;
        let links = lockout::Links { own: &peer_links.own(), route: &|peer| peer_links.link_to(peer) };
        let find =
            |facts: &Facts| lockout::guard((&new.policies.set, &plan), before, &new.cluster, facts, links);

        let (mut findings, revision) = (find(&facts), new.policies.revision.clone());
        self.refusal.take_if(|(_, seen)| seen.elapsed() > REFUSAL_TIMEOUT);
        if !findings.refused.is_empty() {
            self.remember(Some(LockoutRefusal {
                revision,
                listeners: facts.listeners,
                addresses: facts.addresses,
            }));
        } else if let Some(refusal) = self.refusal().filter(|refusal| refusal.revision == revision) {
            facts.listeners.extend(&refusal.listeners);
            facts.addresses.extend(&refusal.addresses);
            findings = find(&facts);
        }
        if findings.refused.is_empty() {
            self.findings = findings;
            return Ok(());
        }
        let refused = &findings.refused;
        let messages: Vec<_> = refused.iter().map(|lockout| lockout.message.as_str()).collect();
        let lifelines = refused.iter().map(|lockout| lockout.lifeline).collect();
        let policy = refused.iter().find_map(|lockout| lockout.policy.clone());
        Err(Rejection::of_lockouts(messages.join("\n"), lifelines, policy))
    }
}
