//! The counters, and which slot of them each outcome has. Both outlive programs and agents.

use std::collections::{self, HashSet};

use anyhow::{Context, Result};
use aya::maps::{HashMap, IterableMap, Map, MapData, PerCpuArray, PerCpuValues};
use rolewall_datapath::layout::{COUNTER_SLOTS, Counter};
use rolewall_datapath::sample::LOSS_SLOTS;
use rolewall_policy::plan::Outcome;

use super::pins::Pins;
use super::sys;
use crate::dataplane::counts::{Counts, outcome_key};

pub const MAP: (&str, &str) = ("COUNTERS", "counters_v1");
const SLOTS_PIN: &str = "slots_v1";
/// The kernel's own error number, which libc does not have.
const ENOTSUPP: i32 = 524;

pub struct Counters {
    /// Each outcome's slot, by [`outcome_key`].
    slots: HashMap<MapData, u64, u32>,
    values: PerCpuArray<MapData, Counter>,
}

impl Counters {
    pub fn create(pins: &Pins) -> Result<Self> {
        if let Some(counters) = Self::open(pins)? {
            return Ok(counters);
        }
        [SLOTS_PIN, MAP.1].iter().try_for_each(|pin| pins.remove(pin))?;
        let needs = "cannot create the counters; eBPF needs CAP_BPF, and under SELinux the type spc_t";
        HashMap::<_, u64, u32>::create(COUNTER_SLOTS as u32, 0).context(needs)?.pin(pins.path(SLOTS_PIN))?;
        PerCpuArray::<_, Counter>::create(COUNTER_SLOTS as u32, 0).context(needs)?.pin(pins.path(MAP.1))?;
        Self::open(pins)?.context("the counters' pins were removed")
    }

    pub fn owns(pin: &str) -> bool {
        [SLOTS_PIN, MAP.1].contains(&pin)
    }

    /// A node that has never used eBPF has none.
    pub fn open(pins: &Pins) -> Result<Option<Self>> {
        let (slots, values) = (pins.path(SLOTS_PIN), pins.path(MAP.1));
        if !slots.exists() || !values.exists() {
            return Ok(None);
        }
        let open =
            |path| MapData::from_pin(path).and_then(Map::from_map_data).context("cannot open the counters");
        Ok(Some(Self { slots: open(slots)?.try_into()?, values: open(values)?.try_into()? }))
    }

    /// Returns the slot of each of `outcomes`. A new slot starts at zero.
    pub fn assign(&mut self, outcomes: &[Outcome]) -> Result<Vec<u32>> {
        let known = self.assigned()?;
        let taken: HashSet<_> = known.values().copied().collect();
        let mut free = (LOSS_SLOTS..COUNTER_SLOTS as u32).filter(|slot| !taken.contains(slot));
        let cores = sys::cores()?;
        let assign = |outcome: &Outcome| {
            let key = outcome_key(outcome);
            if let Some(&slot) = known.get(&key) {
                return Ok(slot);
            }
            let slot = free.next().context("there is no free counter")?;
            self.values.set(slot, PerCpuValues::try_from(vec![Counter::default(); cores])?, 0)?;
            self.slots.insert(key, slot, 0)?;
            Ok(slot)
        };
        outcomes.iter().map(assign).collect()
    }

    /// Those of `outcomes` that have a slot, by their slots.
    pub fn by_slot<'a>(
        pins: &Pins,
        outcomes: &'a [Outcome],
    ) -> Result<collections::HashMap<u32, &'a Outcome>> {
        let slots = Self::open(pins)?.context("the counters' pins were removed")?.assigned()?;
        Ok(outcomes
            .iter()
            .filter_map(|outcome| Some((*slots.get(&outcome_key(outcome))?, outcome)))
            .collect())
    }

    /// Frees the slots of all but `outcomes`. No table may refer to the freed slots any more.
    pub fn retain(&mut self, outcomes: &[Outcome]) -> Result<()> {
        let kept: HashSet<_> = outcomes.iter().map(outcome_key).collect();
        Ok(self
            .assigned()?
            .keys()
            .filter(|key| !kept.contains(key))
            .try_for_each(|key| self.slots.remove(key))?)
    }

    /// Adds these counters to `counts`. `keys` holds the key of each outcome in `counts`.
    pub fn add_to(&self, counts: &mut Counts, keys: &[u64]) -> Result<()> {
        let slots = self.assigned()?;
        let used = slots.values().fold(LOSS_SLOTS, |used, &slot| used.max(slot + 1));
        let totals = self.totals(used)?;
        let total = |slot: u32| totals.get(slot as usize).copied().unwrap_or_default();
        for (count, key) in counts.outcomes.iter_mut().zip(keys) {
            *count = *count + slots.get(key).copied().map(total).unwrap_or_default();
        }
        for (topic, loss, count) in &mut counts.lost {
            *count += total(topic.loss_slot(*loss)).packets;
        }
        Ok(())
    }

    /// Sums each of at least the first `used` slots over all cores.
    fn totals(&self, used: u32) -> Result<Vec<Counter>> {
        let add_up = |cores: &[Counter]| cores.iter().fold(Counter::default(), |sum, &core| sum + core);
        let mut totals = Vec::new();
        match sys::read_entries(self.values.map(), used as usize, |_: u32, cores| totals.push(add_up(cores)))
        {
            // Before Linux 5.13, an array with a value for each core cannot be read in batches.
            Err(error) if error.raw_os_error() == Some(ENOTSUPP) => {
                (0..used).map(|slot| Ok(add_up(&self.values.get(&slot, 0)?))).collect()
            }
            read => Ok(read.map(|()| totals)?),
        }
    }

    fn assigned(&self) -> Result<collections::HashMap<u64, u32>> {
        let mut slots = Vec::new();
        sys::read_entries(self.slots.map(), usize::MAX, |key, slot: &[u32]| slots.push((key, slot[0])))?;
        Ok(slots.into_iter().collect())
    }
}
