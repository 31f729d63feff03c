//! Building a generation of rules beside the one in force, and switching to it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::RandomState;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rolewall_policy::api::Mode;
use rolewall_policy::plan::Plan;

use super::counters::CounterReader;
use super::drift::DriftCheck;
use super::fingerprints::{self, FLOW_SETS_VERSION};
use super::gc::Gc;
use super::transaction::Transaction;
use crate::dataplane::coverage::Coverage;
use crate::dataplane::nftables::expressions::{Name, SOCKET_IS_WILDCARD, rule};
use crate::dataplane::nftables::ruleset::{
    BaseChains, MemberSets, PREROUTING, Ruleset, Salt, Tracking, counter_name, in_mode, lower,
};
use crate::dataplane::nftables::transport::{Contents, Table};
use crate::host::ExistingFlow;
use crate::model::Desired;

const NEEDS: &str =
    "the agent needs CAP_NET_ADMIN and a kernel with nf_tables, nft_ct, nft_fib_inet, nft_limit and nft_log";
const UNREADABLE: &str = "cannot read our nftables table";

pub struct Nftables {
    table: Table,
    wants_to_own: bool,
    /// Whether the kernel has nft_socket, once we have asked.
    finds_sockets: Option<bool>,
    reader: CounterReader,
    /// The salt of our names, which is `None` until we have read the table.
    salt: Option<Salt>,
    /// This names the next sets of members. It lasts until a switch, so that a retry uses what the last try has built.
    member_hasher: RandomState,
    /// The decision in force, which a change of links alone can keep.
    decision: Option<Rc<Decision>>,
    /// Whether damage was found, and no switch has succeeded since.
    is_repairing: bool,
    written: Written,
    drift: DriftCheck,
    gc: Gc,
}

/// What the last switch has left in the table, which need not be read or written again.
#[derive(Default)]
struct Written {
    counters: HashSet<Name>,
    /// The digests of the chains.
    chains: HashSet<u128>,
    /// The chain that has the plan's fingerprint.
    plan_fingerprint: Option<Name>,
}

#[derive(Clone)]
struct Decision {
    plan: Arc<Plan>,
    without_members: Arc<Plan>,
    members: MemberSets,
    overlay_ports: BTreeSet<u16>,
    /// The first chain of each of the plan's stages.
    chains: Vec<Name>,
    /// The counter of each of the plan's outcomes.
    counters: Vec<Name>,
    /// The names of all the decision's chains, sets and counters.
    names: Vec<Name>,
    digests: Vec<u128>,
    lengths: Vec<(Name, usize)>,
}

/// A generation that is in the kernel but that no packet reaches yet.
pub struct Prepared {
    salt: Salt,
    decision: Rc<Decision>,
    tracking: Ruleset,
    present: Contents,
}

impl Nftables {
    pub fn open(reader: CounterReader, wants_to_own: bool) -> Result<Self> {
        let table = Table::open().with_context(|| format!("cannot reach nftables; {NEEDS}"))?;
        Ok(Self {
            table,
            wants_to_own,
            finds_sockets: None,
            reader,
            salt: None,
            member_hasher: RandomState::new(),
            decision: None,
            is_repairing: false,
            written: Written::default(),
            drift: DriftCheck::default(),
            gc: Gc::default(),
        })
    }

    pub fn is_installed(&self) -> Result<bool> {
        Ok(self.has(Mode::Enforce)? || self.has(Mode::Audit)?)
    }

    /// Whether the rules in force have a stage in `mode`.
    pub fn has(&self, mode: Mode) -> Result<bool> {
        self.table.has_rules_in(&in_mode(PREROUTING, mode)).with_context(|| format!("{UNREADABLE}; {NEEDS}"))
    }

    /// Whether the rules in force have the fingerprint `digest`.
    pub fn has_fingerprint(&self, digest: &str) -> Result<bool> {
        self.table.has_rules_in(&fingerprints::chain(digest)).context(UNREADABLE)
    }

    pub fn uses_our_flow_sets(&self) -> Result<bool> {
        self.has_fingerprint(FLOW_SETS_VERSION)
    }

    pub fn enforces_one_of(&self, policies: &[String]) -> Result<bool> {
        let chains = self.table.contents().context(UNREADABLE)?.chains;
        for digest in policies.iter().map(|name| fingerprints::of_policy_name(name)) {
            if chains.contains(&*fingerprints::chain(&digest)) && self.has_fingerprint(&digest)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the kernel keeps other programs from changing the table.
    pub fn is_owned(&self) -> bool {
        self.table.is_owned()
    }

    /// Whether our rules are still as we wrote them.
    pub fn is_intact(&mut self) -> Result<bool> {
        self.drift.is_intact(&self.table).context(UNREADABLE)
    }

    /// Starts tracking flows, and builds the plan's chains and maps beside those in force.
    pub fn prepare(&mut self, desired: &Desired) -> Result<Prepared> {
        self.gc.hold();
        self.table.choose_flags(self.wants_to_own).context(UNREADABLE)?;
        // The record of what is written is cleared here, and only a switch that succeeds restores it.
        let mut written = std::mem::take(&mut self.written);
        if !self.is_intact()? {
            // With a new salt, nothing is shared with what was damaged. A repair that fails keeps its salt,
            // so that the next try uses what this one has built.
            if !self.is_repairing {
                self.salt = Some(Salt::random());
            }
            self.is_repairing = true;
            self.decision = None;
            written = Written::default();
        }
        self.drift.forget_digest();
        let mut present = Contents {
            counters: written.counters,
            intact: written.chains,
            ..self.table.contents().context(UNREADABLE)?
        };
        if self.decision.as_ref().is_none_or(|last| last.plan.outcomes != desired.plan.outcomes)
            || present.counters.is_empty()
        {
            present.counters = self.table.counter_names().context(UNREADABLE)?;
        }
        let salt =
            *self.salt.get_or_insert_with(|| Salt::among(&present.chains).unwrap_or_else(Salt::random));

        self.finds_sockets = self.finds_sockets.or_else(|| Some(self.probe_for_sockets()));
        let mut tracking = self.tracking(desired).ruleset(salt);
        tracking.named_chain(&salt.chain_name(), Vec::new());
        self.install(&tracking, &mut present)?;
        let decision = match self.decision.clone().filter(|decision| {
            decision.plan == desired.plan && decision.overlay_ports == desired.overlay_ports
        }) {
            Some(decision) => decision,
            None => self.build_decision(desired, salt, &mut present)?.into(),
        };
        Ok(Prepared { salt, decision, tracking, present })
    }

    fn tracking<'a>(&self, desired: &'a Desired) -> Tracking<'a> {
        let finds_sockets = self.finds_sockets == Some(true);
        Tracking { timeouts: &desired.timeouts, overlay_ports: &desired.overlay_ports, finds_sockets }
    }

    fn probe_for_sockets(&self) -> bool {
        let (mut ruleset, mut nothing) = (Ruleset::default(), Contents::default());
        ruleset.named_chain("probe", vec![rule().is(SOCKET_IS_WILDCARD, [0])]);
        let mut transaction = Transaction::new(&self.table, &mut nothing);
        let declared = transaction.declare(&ruleset, &self.reader);
        transaction.write_rules(&ruleset);
        let probed = declared.and_then(|()| transaction.dry_run());
        let harm = "a connection that conntrack has lost will get nothing until the node sends on it";
        probed.inspect_err(|error| tracing::warn!("{harm}; load nft_socket: {error}")).is_ok()
    }

    fn build_decision(&self, desired: &Desired, salt: Salt, present: &mut Contents) -> Result<Decision> {
        let Desired { plan, without_members, overlay_ports, .. } = desired;
        let last = self.decision.as_deref();
        let counters =
            last.filter(|last| last.plan.outcomes == plan.outcomes).map(|last| last.counters.clone());
        let counters = counters.unwrap_or_else(|| plan.outcomes.iter().map(counter_name).collect());
        present.intact.extend(last.iter().flat_map(|last| &last.digests));
        let mut ruleset = Ruleset::new(salt).beside(present.sets.clone());
        ruleset.counters.extend(counters.iter().cloned());
        let earlier = last.filter(|last| last.without_members == *without_members);
        let members = MemberSets::new(plan, earlier.map(|earlier| &earlier.members), &self.member_hasher);
        members.declare(&mut ruleset);
        let mut chains = Vec::new();
        for stage in 0..plan.stages.len() {
            chains.push(lower(&mut ruleset, desired, stage, &counters, &members));
            // Each stage is installed at once, so that memory holds only one stage's elements at a time.
            self.install(&ruleset, present)?;
            ruleset.sets.clear();
        }
        let (lengths, digests) = (ruleset.lengths().collect(), ruleset.digests().collect());
        Ok(Decision {
            plan: plan.clone(),
            without_members: without_members.clone(),
            members,
            overlay_ports: overlay_ports.clone(),
            chains,
            counters,
            lengths,
            digests,
            names: ruleset.names().collect(),
        })
    }

    fn install(&self, ruleset: &Ruleset, present: &mut Contents) -> Result<()> {
        let mut transaction = Transaction::new(&self.table, present);
        transaction.declare(ruleset, &self.reader).with_context(refusal)?;
        transaction.write_rules(ruleset);
        transaction.commit().with_context(refusal)
    }

    pub fn adopt(
        &self,
        prepared: &Prepared,
        desired: &Desired,
        flows: &[ExistingFlow],
        udp_servers: &BTreeSet<u16>,
    ) -> Result<()> {
        let mut by_set = HashMap::<_, HashSet<_>>::new();
        for (set, element) in self.tracking(desired).adopt(flows, udp_servers) {
            by_set.entry(prepared.present.name_of_set(&set).clone()).or_default().insert(element);
        }
        by_set.into_iter().try_for_each(|(set, elements)| {
            let added = self.table.add_elements(&set, &Vec::from_iter(elements));
            added.with_context(|| format!("cannot add the open connections to the nftables set {set}"))
        })
    }

    /// Says whether the kernel would take a switch, and changes no verdict.
    pub fn dry_run(&self, prepared: &mut Prepared, desired: &Desired) -> Result<()> {
        let base_chains = self.declare_base_chains(prepared, desired, &Coverage::default())?;
        let mut present = prepared.present.clone();
        let mut transaction = Transaction::new(&self.table, &mut present);
        transaction.write_rules(&base_chains);
        transaction.dry_run().with_context(refusal)
    }

    /// Builds the base chains, and declares them without their rules. Their sets need a transaction of their
    /// own: some kernels fill a new set of ranges only after they have put that transaction's rules in force.
    fn declare_base_chains(
        &self,
        prepared: &mut Prepared,
        desired: &Desired,
        coverage: &Coverage,
    ) -> Result<Ruleset> {
        let mut base_chains = BaseChains::ruleset(
            desired,
            coverage,
            self.tracking(desired),
            (&prepared.decision.chains, &prepared.decision.members),
            prepared.salt,
        );
        fingerprints::add_lasting(&mut base_chains, desired);
        let mut transaction = Transaction::new(&self.table, &mut prepared.present);
        transaction
            .declare(&base_chains, &self.reader)
            .and_then(|()| transaction.commit())
            .with_context(refusal)?;
        Ok(base_chains)
    }

    /// Puts a prepared generation in force, in one transaction.
    pub fn switch(&mut self, mut prepared: Prepared, desired: &Desired, coverage: &Coverage) -> Result<()> {
        let base_chains = self.declare_base_chains(&mut prepared, desired, coverage)?;
        let Prepared { decision, tracking, mut present, .. } = prepared;
        let fingerprint = fingerprints::of_plan(desired);
        let names = [&base_chains, &tracking, &fingerprint].into_iter().flat_map(Ruleset::names);
        let names = names.chain(decision.names.iter().cloned());
        let keep: HashSet<_> = names.map(|name| present.name_of_set(&name).clone()).collect();
        let is_live = |chain: &&Name| {
            present.base_chains.contains_key(*chain) || chain.starts_with(&*fingerprints::chain(""))
        };
        let retired: Vec<_> = present.chains.difference(&keep).filter(is_live).cloned().collect();

        let mut transaction = Transaction::new(&self.table, &mut present);
        retired.iter().for_each(|chain| transaction.empty_chain(chain));
        transaction.declare(&fingerprint, &self.reader).with_context(refusal)?;
        transaction.write_rules(&fingerprint);
        transaction.write_rules(&base_chains);
        transaction.commit().with_context(refusal)?;

        let mut counters = present.counters;
        counters.retain(|name| keep.contains(name));
        let chains = base_chains.digests().chain(tracking.digests()).collect();
        self.written = Written { counters, chains, plan_fingerprint: fingerprint.names().next() };
        let lengths = base_chains.lengths().chain(tracking.lengths()).chain(decision.lengths.iter().cloned());
        self.drift = DriftCheck::expecting(lengths, decision.members.keys());
        self.gc.note_switch(keep);
        self.member_hasher = RandomState::new();
        self.decision = Some(decision);
        self.is_repairing = false;
        // The first drift check records our rules, so it must come before anyone can change them. If it
        // fails, the next check records them.
        let _ = self.is_intact();
        Ok(())
    }

    /// Changes the workloads' members in the generation in force. Returns `false` if they need a new generation.
    pub fn change_members(&mut self, desired: &Desired) -> Result<bool> {
        let is_intact = self.is_intact()?;
        let (Some(decision), Some(old_fingerprint)) =
            (&mut self.decision, &mut self.written.plan_fingerprint)
        else {
            return Ok(false);
        };
        let Some(members) = decision.members.with_members_of(&desired.plan).filter(|_| is_intact) else {
            return Ok(false);
        };
        let (keys, fingerprint, mut nothing) =
            (members.keys(), fingerprints::of_plan(desired), Contents::default());
        let mut transaction = Transaction::new(&self.table, &mut nothing);
        transaction.change_keys(&decision.members.keys(), &keys);
        transaction.delete_chain(old_fingerprint);
        transaction.declare(&fingerprint, &self.reader).with_context(refusal)?;
        transaction.write_rules(&fingerprint);
        transaction.commit().with_context(refusal)?;

        *old_fingerprint = fingerprints::chain(&desired.fingerprint.plan);
        self.gc.spare(old_fingerprint.clone());
        let decision = Rc::make_mut(decision);
        (decision.plan, decision.members) = (desired.plan.clone(), members);
        self.drift.note_change_of_keys(&self.table, keys).context(UNREADABLE)?;
        Ok(true)
    }

    pub fn sweep(&mut self) -> Result<()> {
        self.gc.sweep(&self.table).context("cannot delete an earlier generation of nftables rules")
    }

    pub fn remove(&mut self) -> Result<()> {
        (self.gc, self.decision, self.written) = Default::default();
        ensure!(
            !self.table.has_another_owner(),
            "a running agent owns our nftables table; give its --state-dir, or kill it"
        );
        self.table.remove().with_context(|| format!("cannot delete our nftables table; {NEEDS}"))
    }
}

fn refusal() -> String {
    format!("nftables refused our rules; {NEEDS}")
}
