//! The nftables backend. It is the whole firewall where eBPF cannot be, and beside eBPF it guards
//! every link that eBPF does not cover.

mod answers;
mod beside_ebpf;
mod counts;
mod decision;
mod doors;
mod draft;
mod ffi;
mod flow_sets;
mod judge;
mod links;
mod log;
mod sampling;
mod section;
mod syntax;
mod table;
mod tracking;

use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rolewall_policy::{Mode, Plan};

pub use self::counts::Reader;
use self::counts::counter_name;
use self::doors::{Doors, PREROUTING};
use self::draft::Draft;
use self::judge::in_mode;
pub use self::log::Log;
use self::section::{Salt, Section};
use self::syntax::{Name, Verdict, rule};
use self::table::{Contents, Table};
use self::tracking::Tracking;
use super::existing::ExistingFlow;
use super::{Coverage, Desired};

const TABLE: &str = "rolewall";
const NEEDS: &str =
    "the agent needs CAP_NET_ADMIN and a kernel with nf_tables, nft_ct, nft_fib_inet, nft_limit and nft_log";
/// Far longer than a packet stays in the rules.
const GRACE: Duration = Duration::from_millis(100);
/// Under a stream of changes, we stop and wait for a sweep after this many.
const MOST_UNSWEPT: usize = 8;

pub struct Nftables {
    table: Table,
    reader: Reader,
    /// `None` until we have read the table.
    salt: Option<Salt>,
    /// The decision in force, which a change of links alone can keep.
    decision: Option<Rc<Decision>>,
    /// The counters in force, and the digests of the chains. They need not be read or written again.
    written: (HashSet<Name>, HashSet<u128>),
    /// The chains, sets and counters in force, while there may be others to sweep away.
    keep: Option<HashSet<Name>>,
    /// When each switch since the last sweep was made.
    switches: Vec<Instant>,
    /// How many rules each chain in force should have, and the version of the ruleset when it last did.
    lengths: Vec<(Name, usize)>,
    inspected: Vec<u8>,
    /// Of those chains, as the first inspection after a switch found them.
    digest: Option<u64>,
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
    pub fn open(reader: Reader) -> Result<Self> {
        let table = Table::open().with_context(|| format!("cannot reach nftables; {NEEDS}"))?;
        Ok(Self {
            table,
            salt: None,
            reader,
            digest: None,
            decision: None,
            written: Default::default(),
            keep: None,
            switches: Vec::new(),
            lengths: Vec::new(),
            inspected: Vec::new(),
        })
    }

    pub fn is_enforcing(&self) -> Result<bool> {
        let has = |mode| self.table.has_rules_in(&in_mode(PREROUTING, mode));
        let found = has(Mode::Enforce).and_then(|enforces| Ok(enforces || has(Mode::Audit)?));
        found.with_context(|| format!("cannot read our nftables table; {NEEDS}"))
    }

    /// Whether the rules in force bear `stamp`.
    pub fn bears(&self, stamp: &str) -> Result<bool> {
        self.table.has_rules_in(&stamp_chain(stamp)).context("cannot read our nftables table")
    }

    /// Whether our rules are still as we wrote them. They are only read when some table has changed.
    pub fn is_whole(&mut self) -> Result<bool> {
        let version = self.table.ruleset_version().context("cannot reach nftables")?;
        if version != self.inspected {
            let (chains, lengths): (Vec<_>, Vec<_>) = self.lengths.iter().cloned().unzip();
            let (found, digest) = self.table.inspect(&chains).context("cannot read our nftables table")?;
            if found != lengths || *self.digest.get_or_insert(digest) != digest {
                return Ok(false);
            }
            self.inspected = version;
        }
        Ok(true)
    }

    /// Starts tracking flows, and builds the plan's chains and maps beside those in force.
    pub fn prepare(&mut self, desired: &Desired) -> Result<Prepared> {
        self.keep = None;
        // Only a switch that succeeds says again what is written.
        let mut written = std::mem::take(&mut self.written);
        if !self.is_whole()? {
            // With other names, nothing is shared with what was damaged.
            (self.salt, self.decision, written) = (Some(Salt::random()), None, Default::default());
        }
        self.digest = None;
        let mut present = Contents { counters: written.0, intact: written.1, ..self.contents()? };
        if self.decision.as_ref().is_none_or(|last| last.plan.series != desired.plan.series)
            || present.counters.is_empty()
        {
            present.counters = self.counter_names()?;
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
            chains.push(decision::lower(&mut section, stage, &plan.series, &counters));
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
        for stamp in [&desired.stamps.policies, &desired.stamps.plan] {
            doors.chain(&stamp_chain(stamp), vec![rule().then(Verdict::Return)]);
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
        self.written = (counters, doors.digests().chain(tracking.digests()).collect());
        (self.keep, self.digest) = (Some(keep), None);
        self.lengths =
            doors.lengths().chain(tracking.lengths()).chain(decision.lengths.iter().cloned()).collect();
        self.decision = Some(decision);
        self.switches.push(Instant::now());
        Ok(())
    }

    /// Deletes earlier generations. It comes a while after the switch, because the kernel empties a
    /// deleted map at once, under any packet that is still in the old rules.
    pub fn sweep(&mut self) -> Result<()> {
        let wait = self.switches.last().map_or(Duration::ZERO, |last| GRACE.saturating_sub(last.elapsed()));
        if !wait.is_zero() && self.switches.len() < MOST_UNSWEPT {
            return Ok(());
        }
        let Some(keep) = self.keep.take() else { return Ok(()) };
        std::thread::sleep(wait);
        self.switches.clear();
        let mut unused = Contents { counters: self.counter_names()?, ..self.contents()? };
        for names in [&mut unused.chains, &mut unused.sets, &mut unused.counters] {
            names.retain(|name| !keep.contains(name));
        }
        self.table.delete(&unused).context("cannot delete an earlier generation of nftables rules")
    }

    pub fn remove(&mut self) -> Result<()> {
        (self.keep, self.decision, self.written) = Default::default();
        self.table.remove().with_context(|| format!("cannot delete our nftables table; {NEEDS}"))
    }

    fn contents(&self) -> Result<Contents> {
        self.table.contents().context("cannot read our nftables table")
    }

    fn counter_names(&self) -> Result<HashSet<Name>> {
        self.table.counter_names().context("cannot read our nftables table")
    }
}

fn refusal() -> String {
    format!("nftables refused our rules; {NEEDS}")
}

/// No packet enters it.
fn stamp_chain(stamp: &str) -> String {
    format!("holds_{stamp}")
}
