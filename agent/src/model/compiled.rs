//! A plan, and what it was made of.

use std::hash::BuildHasher;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use rolewall_policy::cluster::{Identity, Snapshot};
use rolewall_policy::plan::{Compiler, Plan};
use rolewall_sources::policies::Policies;
use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use super::desired::Fingerprint;

#[derive(Clone)]
pub struct Compiled {
    pub policies: Arc<Policies>,
    pub cluster: Arc<Snapshot>,
    pub identity: Identity,
    pub plan: Arc<Plan>,
    /// The part of the plan that stays the same while pods come and go.
    pub without_members: Arc<Plan>,
    digest_without_members: u64,
    pub fingerprint: Fingerprint,
}

impl Compiled {
    pub fn new(policies: &Arc<Policies>, cluster: &Arc<Snapshot>, identity: &Identity) -> Result<Self> {
        // With no policy there are no roles either, whatever `--role` says.
        let identity = if policies.is_empty() { Identity::default() } else { identity.clone() };
        let compiler = Compiler::new(&policies.set, cluster, Timestamp::now());
        let plan = Arc::new(compiler.compile_without_members(&identity)?);
        let digest = Xxh3DefaultBuilder.hash_one(&plan);
        let compiled = Self {
            policies: policies.clone(),
            cluster: cluster.clone(),
            identity,
            plan: plan.clone(),
            without_members: plan,
            digest_without_members: digest,
            fingerprint: Fingerprint::new(&policies.revision, digest),
        };
        Ok(compiled.with_members(&compiler))
    }

    /// Gives what [`Self::new`] would for `cluster`, if no more than the workloads' members have changed.
    pub fn with_pods_of(&self, cluster: &Arc<Snapshot>) -> Option<Self> {
        let compiler = Compiler::new(&self.policies.set, cluster, Timestamp::now());
        (!self.has_expired() && compiler.differs_only_in_members(&self.cluster))
            .then(|| Self { cluster: cluster.clone(), ..self.clone() }.with_members(&compiler))
    }

    fn with_members(self, compiler: &Compiler<'_>) -> Self {
        if self.plan.members().next().is_none() {
            return self;
        }
        let plan = compiler.add_members(Plan::clone(&self.without_members));
        let digest =
            Xxh3DefaultBuilder.hash_one((self.digest_without_members, Vec::from_iter(plan.members())));
        Self { plan: plan.into(), fingerprint: Fingerprint::new(&self.policies.revision, digest), ..self }
    }

    pub fn roles(&self) -> Vec<&str> {
        self.plan.roles.iter().filter(|role| role.held).map(|role| role.name.as_str()).collect()
    }

    /// Whether one of the plan's rules has expired.
    pub fn has_expired(&self) -> bool {
        self.plan.valid_until.is_some_and(|end| end <= Timestamp::now())
    }
}
