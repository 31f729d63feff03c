//! Going back to the earlier policies: when the kernel refuses the new ones, or they cut us off from
//! the API server.

use anyhow::{Result, anyhow};
use rolewall_policy::api::{Lifeline, Mode};
use rolewall_sources::kubernetes::ApiAddress;
use rolewall_sources::policies::Policies;
use tracing::warn;

use super::Reconciler;
use super::probe::{ATTEMPTS, Probe};
use crate::model::{Compiled, ErrorSource};

impl Reconciler {
    /// The earlier policies go on following the Nodes and the clock, and the new ones are tried again.
    pub(super) fn put_off(&mut self, earlier: Option<Compiled>) -> Result<()> {
        let tried = self.inputs.last_good().map(|tried| tried.policies.clone());
        let is_other = |earlier: &Compiled| {
            tried.as_ref().is_some_and(|tried| tried.revision != earlier.policies.revision)
        };
        let Some(earlier) = earlier.filter(|earlier| is_other(earlier) && self.in_force.is_some()) else {
            return Ok(());
        };
        self.inputs.roll_back(earlier);
        drop(self.inputs.compile());
        if self.converge(false, None)?.is_ok() {
            self.note_what_is_in_force();
        }
        self.inputs.offer_policies(tried);
        Ok(())
    }

    /// An agent that was killed while it tried out a node's first policy has left nothing to go back to.
    pub(super) fn end_first_trial(&mut self) -> Result<()> {
        let is_first_trial = self.sinks.store.is_on_first_trial() && self.inputs.last_good().is_none();
        let is_cut_off = |address: &ApiAddress| (0..ATTEMPTS).all(|_| Probe::find(&address.get()).is_none());
        if is_first_trial && self.api_address.as_ref().is_some_and(is_cut_off) {
            warn!(
                "rolled back: the node's first policy was still on trial, and the API server is out of reach"
            );
            self.remove()?;
        }
        Ok(())
    }

    /// `None` unless new policies are about to be put in force, and could be rolled back.
    pub(super) fn probe_before(&self, earlier: Option<&Compiled>) -> Result<Option<Probe>> {
        let (Some(address), Some(Compiled { policies, .. })) = (&self.api_address, self.inputs.compiled())
        else {
            return Ok(None);
        };
        let is_new = match earlier {
            Some(earlier) => earlier.policies.revision != policies.revision,
            None => !self.kernel.enforcer.is_installed()?,
        };
        let is_first = earlier.is_none_or(|earlier| earlier.policies.is_empty());
        let may_cut = !policies.set.has(Mode::Enforce) || policies.set.may_cut(Lifeline::Api);
        let probe = (is_new && !may_cut).then(|| Probe::find(&address.get())).flatten();
        Ok(probe.inspect(|_| self.sinks.store.start_trial(is_first)))
    }

    /// A link that we have made its driver reset is no fault of the policy.
    pub(super) fn still_connects(&mut self, probe: &Probe) -> bool {
        match self.kernel.enforcer.wait_for_carrier() {
            true => probe.connects_after_a_reset(),
            false => probe.still_connects(),
        }
    }

    pub(super) fn roll_back(&mut self, earlier: Option<Compiled>, probe: &Probe) -> Result<Result<()>> {
        let Some(tried) = self.inputs.last_good().cloned() else { return Ok(Ok(())) };
        let nothing = || Compiled::new(&Policies::parse([])?.into(), &tried.nodes, &tried.identity);
        self.inputs.roll_back(earlier.map_or_else(nothing, Ok)?);
        drop(self.inputs.compile());
        let outcome = self.converge(false, None)?;
        if outcome.is_ok() && !self.still_connects(probe) {
            warn!("the API server is out of reach under the earlier policy too, so the new one stands");
            self.inputs.roll_back(tried);
            return self.converge(false, None);
        }
        self.has_lost_newest = true;
        let message = format!(
            "rolled back: the new policy cut the lifeline api, as no connection to {} could be made under \
             it; allow that in egress, or add api to allowLockout",
            probe.0
        );
        self.has_rolled_back = true;
        self.accept::<()>(ErrorSource::Policy, Err(anyhow!(message)));
        Ok(outcome)
    }
}
