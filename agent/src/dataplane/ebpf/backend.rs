//! Putting a desired state in force in the programs, their tables and their hooks.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use aya::EbpfLoader;
use rolewall_policy::plan::Outcome;

use super::attachments::Attachments;
use super::counters::Counters;
use super::flows::{self, Flows};
use super::hook::{BpfHook, Occupancy, Side};
use super::pins::{OpenPins, Pins};
use super::programs::{self, Programs};
use super::{access, block, kept, lease, samples};
use crate::dataplane::health::Health;
use crate::host::{ExistingFlow, existing_flows, kernel_time};
use crate::model::{AttachPoint, Desired, Framing, Link};

/// How long new flow tables adopt pods' older connections. It is longer than the keepalives of most
/// connections that pods hold open.
const ADOPTION_SECONDS: u32 = 15 * 60;
/// This mark exists while only one direction's program may be filling the flow tables. An agent that finds it at its
/// start does not trust them.
const ONE_SIDED: &str = "one_sided";

/// Other tools' tc programs on the uplinks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ForeignPrograms {
    pub on_ingress: bool,
    pub on_egress: bool,
}

type WayOut = (u32, Option<[u8; 6]>);

pub struct Ebpf {
    pins: Pins,
    held: OpenPins,
    hooks: Attachments,
    loader: Option<EbpfLoader<'static>>,
    programs: Option<Programs>,
    /// The hooks that the desired state needs.
    attached: BTreeSet<(u32, BpfHook)>,
    pub foreign_programs: ForeignPrograms,
    /// The attach points that the programs are on.
    attach_points: Vec<AttachPoint>,
    /// The attach points from which every packet goes on to nftables, with no other tool's
    /// program in between.
    pub reaching_nftables: Vec<u32>,
    /// When we last adopted flows: the ways out with their hardware addresses, and whether the exact table was kept.
    adopted_for: (Vec<WayOut>, bool),
    adopts_until: u32,
    /// The settings of the block in force.
    settings: Option<block::Settings>,
    /// What the block in force has in common with the next, once the workloads' members have changed.
    draft: Option<block::Draft>,
}

impl Ebpf {
    pub fn open(pins: Pins) -> Result<Self> {
        access::raise_memlock();
        Ok(Self {
            hooks: Attachments::open(&pins)?,
            pins,
            held: OpenPins::default(),
            settings: None,
            draft: None,
            loader: None,
            programs: None,
            attached: BTreeSet::new(),
            foreign_programs: ForeignPrograms::default(),
            attach_points: Vec::new(),
            reaching_nftables: Vec::new(),
            adopted_for: Default::default(),
            adopts_until: 0,
        })
    }

    pub fn has_programs(&self) -> bool {
        programs::exist(&self.pins)
    }

    /// Whether the programs in the kernel are those of a release that kept its flows in another way.
    pub fn has_other_layout(&self) -> bool {
        self.has_programs() && !Flows::exist(&self.pins)
    }

    fn keeps_exact_flows(&self) -> bool {
        self.reaching_nftables.len() < self.attach_points.len()
    }

    pub fn pin_again(&mut self) -> Result<()> {
        self.held.pin_again(&self.pins)
    }

    /// Puts the tables in force, and tracks what leaves by any uplink or tunnel: a reply may return by another link.
    pub fn prepare(&mut self, desired: &Desired) -> Result<()> {
        self.attached.clear();
        self.draft = None;
        access::check()?;
        self.pins.create()?;
        let is_readable = |attach_point: &&AttachPoint| attach_point.link.framing != Framing::Other;
        let attach_points = || desired.uplinks.attach_points.iter().filter(is_readable);
        self.attach_points = attach_points().cloned().collect();
        let (ingress, egress) = self.survey(attach_points().map(|attach_point| attach_point.link.index))?;
        self.foreign_programs = foreign_programs(&ingress, &egress);
        self.reaching_nftables = self.find_reaching_nftables(&ingress, &egress)?;

        let exact_flows = Flows::size_exact_table(&self.pins, self.keeps_exact_flows())?;
        let has_missed_packets = self.pins.path(ONE_SIDED).exists() || programs::are_off(&self.pins)?;
        let had_flows = Flows::exist(&self.pins) && !has_missed_packets;
        if !had_flows {
            self.pins.mark(ONE_SIDED)?;
            self.adopts_until = kernel_time()? + ADOPTION_SECONDS;
        }

        let slots = Counters::create(&self.pins)?.assign(&desired.plan.outcomes)?;
        let settings = block::Settings {
            slots,
            beside_foreign_nat: self.foreign_programs.on_egress,
            reaching_nftables: self.reaching_nftables.clone(),
            keeps_exact_flows: self.keeps_exact_flows(),
            adopts_until: self.adopts_until,
            filters_egress: had_flows,
        };
        let block = block::lower(desired, &settings);
        self.settings = Some(settings);
        let exits = &desired.uplinks.other_exits;
        let vlans = attach_points().flat_map(|attach_point| attach_point.vlans.iter().copied());
        let (more_ingress, more_egress) = self.survey(vlans.chain(exits.iter().map(|exit| exit.index)))?;
        let mut hooks = [&ingress, &egress, &more_ingress, &more_egress].into_iter().flatten();
        let is_overtaken = hooks.any(|hook| hook.ours.is_some() && !hook.is_first);
        if !had_flows {
            kept::forget_all(&self.pins)?;
        } else if is_overtaken {
            // A program cannot be put on a tcx hook a second time.
            kept::retain(&self.pins, |hook| hook == BpfHook::Xdp)?;
        }
        match &mut self.programs {
            Some(programs) if programs.has_room_for(&block) && had_flows && !is_overtaken => {
                programs.switch(block)?
            }
            _ => {
                let loader = self.loader.get_or_insert_with(programs::loader);
                self.programs = Some(Programs::load(loader, &self.pins, block, exact_flows)?);
            }
        }
        let mut flows = Flows::open(&self.pins)?;

        for AttachPoint { link, .. } in attach_points() {
            let attached = self.attach(link, BpfHook::Tc(Side::Egress));
            attached.with_context(|| format!("cannot track what leaves by {}", link.name.escape_debug()))?;
        }
        for exit in exits {
            if let Err(error) = self.attach(exit, BpfHook::Tc(Side::Egress)) {
                tracing::warn!(
                    "a reply to what leaves by {:?} cannot return by an uplink: {error:#}",
                    exit.name
                );
            }
        }
        // While no agent ran, a hardware address may have changed and hidden flows from the programs.
        let was_tracking = had_flows && egress.iter().all(|hook| hook.is_first);
        let ways_out = attach_points().map(|attach_point| (attach_point.link.index, attach_point.mac));
        let ways_out =
            (ways_out.chain(exits.iter().map(|exit| (exit.index, None))).collect(), self.keeps_exact_flows());
        if !was_tracking || self.adopted_for != ways_out {
            self.adopt(&mut flows, desired, &existing_flows(&desired.own_addresses)?, was_tracking)?;
            self.adopted_for = ways_out;
        }
        Ok(())
    }

    fn adopt(
        &self,
        flows: &mut Flows,
        desired: &Desired,
        existing: &[ExistingFlow],
        was_tracking: bool,
    ) -> Result<()> {
        flows.stamp_all(existing);
        if self.keeps_exact_flows() { flows.adopt(existing, desired, was_tracking) } else { Ok(()) }
    }

    /// Whether the flow tables are new, and missed what came in before the ingress hooks were attached.
    pub fn is_unfinished(&self) -> bool {
        self.settings.as_ref().is_some_and(|settings| !settings.filters_egress)
    }

    /// Adopts the `flows` that exist now into new flow tables, and starts to filter egress.
    pub fn finish(&mut self, desired: &Desired, flows: &[ExistingFlow]) -> Result<()> {
        self.adopt(&mut Flows::open(&self.pins)?, desired, flows, false)?;
        let (programs, settings) =
            self.programs.as_mut().zip(self.settings.as_mut()).context("the programs are not loaded")?;
        settings.filters_egress = true;
        programs.switch(block::lower(desired, settings))
    }

    /// Returns `false` if the programs have no room for the new tables.
    pub fn change_members(&mut self, desired: &Desired) -> Result<bool> {
        let Some((programs, settings)) = self.programs.as_mut().zip(self.settings.as_ref()) else {
            return Ok(true);
        };
        let draft = self.draft.get_or_insert_with(|| block::draft(desired, settings));
        let block = draft.clone().with_sources(&desired.plan, settings);
        if !programs.has_room_for(&block) {
            return Ok(false);
        }
        programs.switch(block).map(|()| true)
    }

    pub fn attach(&mut self, link: &Link, hook: BpfHook) -> Result<()> {
        // The ingress program of a release with other flow tables needs its own egress program.
        let keeps_old = self.is_unfinished() && hook == BpfHook::Tc(Side::Egress);
        self.hooks.attach(
            link,
            hook,
            self.programs.as_mut().context("the programs are not loaded")?,
            keeps_old,
        )?;
        self.attached.insert((link.index, hook));
        Ok(())
    }

    pub fn is_attached(&self, link: &Link, hook: BpfHook) -> bool {
        self.hooks.occupancy(link.index, hook).is_ok_and(|occupancy| occupancy.ours.is_some())
    }

    /// The links whose drivers may have reset them since the last call.
    pub fn take_reset_links(&mut self) -> Vec<u32> {
        std::mem::take(&mut self.hooks.reset_links)
    }

    /// Marks every hook as no longer needed.
    pub fn stand_down(&mut self) {
        self.attached.clear();
        self.attach_points.clear();
        self.reaching_nftables.clear();
        (self.foreign_programs, self.settings, self.draft) = Default::default();
    }

    /// Removes what earlier states needed. Counts stay, whichever backend is in use.
    pub fn tidy(&mut self, outcomes: &[Outcome]) -> Result<()> {
        let is_unused = self.attached.is_empty();
        if is_unused {
            self.switch_off()?;
        }
        self.hooks.detach_all_but(&self.attached)?;
        kept::retain(&self.pins, |hook| self.attached.iter().any(|&(_, used)| used == hook))?;
        let pins = flows::MAPS.into_iter().chain(programs::MAPS).chain([samples::MAP]).map(|(_, pin)| pin);
        for name in self.pins.names()? {
            let is_unwanted = match pins.clone().any(|pin| pin == name) {
                true => is_unused,
                false => has_layout_number(&name) && !Counters::owns(&name),
            };
            if is_unwanted {
                self.pins.remove(&name)?;
            }
        }
        self.pins.remove(ONE_SIDED)?;
        self.held = OpenPins::all(&self.pins)?;
        Counters::open(&self.pins)?.map_or(Ok(()), |mut counters| counters.retain(outcomes))
    }

    pub fn health(&self) -> Result<Health> {
        if !self.held.are_all_pinned() {
            return Ok(Health::Damaged("one of our pins was removed"));
        }
        if programs::are_off(&self.pins)? {
            return Ok(Health::Damaged("our programs were switched off"));
        }
        let mut is_overtaken = false;
        for &(index, hook) in &self.attached {
            let occupancy = self.hooks.occupancy(index, hook)?;
            if occupancy.ours.is_none() {
                return Ok(Health::Damaged("one of our programs was removed"));
            }
            is_overtaken |= !occupancy.is_first;
        }
        if is_overtaken {
            return Ok(Health::Overtaken);
        }
        let (ingress, egress) =
            self.survey(self.attach_points.iter().map(|attach_point| attach_point.link.index))?;
        let is_as_applied = foreign_programs(&ingress, &egress) == self.foreign_programs
            && self.find_reaching_nftables(&ingress, &egress)? == self.reaching_nftables;
        Ok(if is_as_applied { Health::Intact } else { Health::Outdated })
    }

    /// Renews the programs' lease. Call it about twice a second, and only while nftables is in
    /// step with them.
    pub fn renew_lease(&self) -> Result<()> {
        if self.attached.is_empty() { Ok(()) } else { lease::renew(&self.pins) }
    }

    /// Stops the programs from leaving new addresses to nftables, which may be gone or out of step until
    /// the next renewal.
    pub fn cancel_lease(&self) -> Result<()> {
        lease::cancel(&self.pins)
    }

    /// Finds the links that get `Link::REACHES_NFTABLES`. `ingress` and `egress` say who is on each
    /// attach point's own hooks.
    fn find_reaching_nftables(&self, ingress: &[Occupancy], egress: &[Occupancy]) -> Result<Vec<u32>> {
        let mut reaching_nftables = Vec::new();
        for ((attach_point, ingress), egress) in self.attach_points.iter().zip(ingress).zip(egress) {
            let (above_in, above_out) = self.survey(attach_point.uppers.iter().copied())?;
            let mut hooks = [ingress, egress].into_iter().chain(&above_in).chain(&above_out);
            // A switch's internal link must take a frame as its port did, or nftables would count it again.
            let is_on_switch = attach_point.is_switch_port || attach_point.link.is_open_vswitch();
            if !is_on_switch && hooks.all(|hook| !hook.has_others) {
                reaching_nftables.push(attach_point.link.index);
            }
        }
        Ok(reaching_nftables)
    }

    pub fn remove(&mut self) -> Result<()> {
        self.stand_down();
        self.held = OpenPins::default();
        let switched_off = self.switch_off();
        self.hooks.remove()?;
        self.pins.remove_all().and(switched_off)
    }

    fn switch_off(&mut self) -> Result<()> {
        self.programs = None;
        if self.has_programs() {
            self.pins.mark(ONE_SIDED)?;
        }
        programs::switch_off(&self.pins)?;
        kept::forget_all(&self.pins)
    }

    /// Who is on the tc ingress and egress hooks of each link.
    fn survey(&self, links: impl Iterator<Item = u32>) -> Result<(Vec<Occupancy>, Vec<Occupancy>)> {
        let on =
            |index, side| self.hooks.occupancy(index, BpfHook::Tc(side)).context("cannot inspect a tc hook");
        links.map(|index| Ok((on(index, Side::Ingress)?, on(index, Side::Egress)?))).collect()
    }
}

fn has_layout_number(pin: &str) -> bool {
    pin.rsplit_once("_v").is_some_and(|(_, number)| number.parse::<u32>().is_ok())
}

fn foreign_programs(ingress: &[Occupancy], egress: &[Occupancy]) -> ForeignPrograms {
    let any = |hooks: &[Occupancy]| hooks.iter().any(|hook| hook.has_others);
    ForeignPrograms { on_ingress: any(ingress), on_egress: any(egress) }
}
