//! Building a generation of rules beside the one in force, and switching to it.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use rolewall_policy::api::Mode;
use rolewall_policy::plan::Plan;

use super::counters::CounterReader;
use super::drift::Inspector;
use super::gc::Sweeper;
use super::transaction::Draft;
use crate::dataplane::coverage::Coverage;
use crate::dataplane::nftables::expressions::{Name, Verdict, rule};
use crate::dataplane::nftables::ruleset::{
    Doors, PREROUTING, Salt, Section, Tracking, counter_name, in_mode, lower,
};
use crate::dataplane::nftables::transport::{Contents, Table};
use crate::host::ExistingFlow;
use crate::model::Desired;

const NEEDS: &str =
    "the agent needs CAP_NET_ADMIN and a kernel with nf_tables, nft_ct, nft_fib_inet, nft_limit and nft_log";
/// The table names this many enforcing policies, for an agent that has lost its saved state.
const MOST_NAMED_POLICIES: usize = 64;
const UNREADABLE: &str = "cannot read our nftables table";

pub struct Nftables {
    table: Table,
    reader: CounterReader,
    /// `None` until we have read the table.
    salt: Option<Salt>,
    /// The decision in force, which a change of links alone can keep.
    decision: Option<Rc<Decision>>,
    written: Written,
    inspector: Inspector,
    sweeper: Sweeper,
}

/// What the last switch has left in the table, and need not be read or written again.
#[derive(Default)]
struct Written {
    counters: HashSet<Name>,
    /// By their digests.
    chains: HashSet<u128>,
}

struct Decision {
    plan: Arc<Plan>,
    /// One for each of its stages.
    chains: Vec<Name>,
    /// One for each of its series.
    counters: Vec<Name>,
    /// Of its chains, sets and counters.
    names: Vec<Name>,
    digests: Vec<u128>,
    lengths: Vec<(Name, usize)>,
}

/// A generation that is in the kernel but that no packet reaches yet.
pub struct Prepared {
    salt: Salt,
    decision: Rc<Decision>,
    tracking: Section,
    present: Contents,
}

impl Nftables {
    pub fn open(reader: CounterReader) -> Result<Self> {
        let table = Table::open().with_context(|| format!("cannot reach nftables; {NEEDS}"))?;
        let (salt, decision, written, inspector, sweeper) = Default::default();
        Ok(Self { table, reader, salt, decision, written, inspector, sweeper })
    }

    pub fn is_enforcing(&self) -> Result<bool> {
        Ok(self.has(Mode::Enforce)? || self.has(Mode::Audit)?)
    }

    /// Whether the rules in force have a stage in `mode`.
    pub fn has(&self, mode: Mode) -> Result<bool> {
        self.table.has_rules_in(&in_mode(PREROUTING, mode)).with_context(|| format!("{UNREADABLE}; {NEEDS}"))
    }

    /// Whether the rules in force bear `stamp`.
    pub fn bears(&self, stamp: &str) -> Result<bool> {
        self.table.has_rules_in(&stamp_chain(stamp)).context(UNREADABLE)
    }

    pub fn enforces_one_of(&self, policies: &[String]) -> Result<bool> {
        let chains = self.table.contents().context(UNREADABLE)?.chains;
        for stamp in policies.iter().map(|name| enforcing_stamp(name)) {
            if chains.contains(&*stamp_chain(&stamp)) && self.bears(&stamp)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether our rules are still as we wrote them.
    pub fn is_whole(&mut self) -> Result<bool> {
        self.inspector.is_whole(&self.table).context(UNREADABLE)
    }

    /// Starts tracking flows, and builds the plan's chains and maps beside those in force.
    pub fn prepare(&mut self, desired: &Desired) -> Result<Prepared> {
        self.sweeper.hold();
        // Only a switch that succeeds says again what is written.
        let mut written = std::mem::take(&mut self.written);
        if !self.is_whole()? {
            // With other names, nothing is shared with what was damaged.
            (self.salt, self.decision, written) = (Some(Salt::random()), None, Written::default());
        }
        self.inspector.forget_digest();
        let mut present = Contents {
            counters: written.counters,
            intact: written.chains,
            ..self.table.contents().context(UNREADABLE)?
        };
        if self.decision.as_ref().is_none_or(|last| last.plan.series != desired.plan.series)
            || present.counters.is_empty()
        {
            present.counters = self.table.counter_names().context(UNREADABLE)?;
        }
        let salt =
            *self.salt.get_or_insert_with(|| Salt::among(&present.chains).unwrap_or_else(Salt::random));

        let mut tracking = Tracking(&desired.lifetimes).section(salt);
        tracking.chain(&salt.chain_name(), Vec::new());
        self.install(&tracking, &mut present)?;
        let decision = match self.decision.clone().filter(|decision| decision.plan == desired.plan) {
            Some(decision) => decision,
            None => self.build_decision(&desired.plan, salt, &mut present)?.into(),
        };
        Ok(Prepared { salt, decision, tracking, present })
    }

    fn build_decision(&self, plan: &Arc<Plan>, salt: Salt, present: &mut Contents) -> Result<Decision> {
        let last = self.decision.as_deref();
        let counters = last.filter(|last| last.plan.series == plan.series).map(|last| last.counters.clone());
        let counters = counters.unwrap_or_else(|| plan.series.iter().map(counter_name).collect());
        present.intact.extend(last.iter().flat_map(|last| &last.digests));
        let mut section = Section::new(salt).beside(present.sets.clone());
        section.counters.extend(counters.iter().cloned());
        let mut chains = Vec::new();
        for stage in &plan.stages {
            chains.push(lower(&mut section, stage, &plan.series, &counters));
            // One stage's elements are enough to hold at a time.
            self.install(&section, present)?;
            section.sets.clear();
        }
        let (lengths, digests) = (section.lengths().collect(), section.digests().collect());
        Ok(Decision {
            plan: plan.clone(),
            chains,
            counters,
            lengths,
            digests,
            names: section.names().collect(),
        })
    }

    fn install(&self, section: &Section, present: &mut Contents) -> Result<()> {
        let mut draft = Draft::new(&self.table, present);
        draft.declare(section, &self.reader).with_context(refusal)?;
        draft.write_rules(section);
        draft.commit().with_context(refusal)
    }

    pub fn adopt(&self, desired: &Desired, flows: &[ExistingFlow]) -> Result<()> {
        let mut by_set = HashMap::<_, HashSet<_>>::new();
        for (set, element) in Tracking(&desired.lifetimes).adopt(flows) {
            by_set.entry(set).or_default().insert(element);
        }
        by_set.into_iter().try_for_each(|(set, elements)| {
            let added = self.table.add_elements(&set, &Vec::from_iter(elements));
            added.with_context(|| format!("cannot add the open connections to the nftables set {set}"))
        })
    }

    /// Says whether the kernel would take a switch, and changes no verdict.
    pub fn rehearse(&self, prepared: &mut Prepared, desired: &Desired) -> Result<()> {
        let doors = self.declare_doors(prepared, desired, &Coverage::default())?;
        let mut present = prepared.present.clone();
        let mut draft = Draft::new(&self.table, &mut present);
        draft.write_rules(&doors);
        draft.rehearse().with_context(refusal)
    }

    /// Their sets need a transaction of their own: some kernels fill a new set of ranges only after they
    /// have put that transaction's rules in force.
    fn declare_doors(
        &self,
        prepared: &mut Prepared,
        desired: &Desired,
        coverage: &Coverage,
    ) -> Result<Section> {
        let mut doors = Doors::section(desired, coverage, &prepared.decision.chains, prepared.salt);
        let enforcing = desired.enforcing.iter().take(MOST_NAMED_POLICIES).map(|name| enforcing_stamp(name));
        for stamp in enforcing.chain([desired.stamps.policies.clone(), desired.stamps.plan.clone()]) {
            doors.chain(&stamp_chain(&stamp), vec![rule().then(Verdict::Return)]);
        }
        let mut draft = Draft::new(&self.table, &mut prepared.present);
        draft.declare(&doors, &self.reader).and_then(|()| draft.commit()).with_context(refusal)?;
        Ok(doors)
    }

    /// Puts a prepared generation in force, in one transaction.
    pub fn switch(&mut self, mut prepared: Prepared, desired: &Desired, coverage: &Coverage) -> Result<()> {
        let doors = self.declare_doors(&mut prepared, desired, coverage)?;
        let Prepared { decision, tracking, mut present, .. } = prepared;
        let keep: HashSet<_> =
            doors.names().chain(tracking.names()).chain(decision.names.iter().cloned()).collect();
        let is_live =
            |chain: &&Name| present.base_chains.contains(*chain) || chain.starts_with(&stamp_chain(""));
        let retired: Vec<_> = present.chains.difference(&keep).filter(is_live).cloned().collect();

        let mut draft = Draft::new(&self.table, &mut present);
        retired.iter().for_each(|chain| draft.empty_chain(chain));
        draft.write_rules(&doors);
        draft.commit().with_context(refusal)?;

        let mut counters = present.counters;
        counters.retain(|name| keep.contains(name));
        self.written = Written { counters, chains: doors.digests().chain(tracking.digests()).collect() };
        let lengths = doors.lengths().chain(tracking.lengths()).chain(decision.lengths.iter().cloned());
        self.inspector = Inspector::expecting(lengths);
        self.sweeper.note_switch(keep);
        self.decision = Some(decision);
        // The first inspection takes note of our rules, so it must come before anyone can change them.
        // If it fails, the next one does that.
        let _ = self.is_whole();
        Ok(())
    }

    pub fn sweep(&mut self) -> Result<()> {
        self.sweeper.sweep(&self.table).context("cannot delete an earlier generation of nftables rules")
    }

    pub fn remove(&mut self) -> Result<()> {
        (self.sweeper, self.decision, self.written) = Default::default();
        self.table.remove().with_context(|| format!("cannot delete our nftables table; {NEEDS}"))
    }
}

fn refusal() -> String {
    format!("nftables refused our rules; {NEEDS}")
}

fn enforcing_stamp(policy: &str) -> String {
    format!("enforcing_{:016x}", xxhash_rust::xxh3::xxh3_64(policy.as_bytes()))
}

/// No packet enters it.
fn stamp_chain(stamp: &str) -> String {
    format!("holds_{stamp}")
}
