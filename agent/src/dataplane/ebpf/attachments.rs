//! Attaching the programs so that they outlive the agent, run first, and are swapped in place.

use std::collections::BTreeSet;
use std::os::fd::AsFd;

use anyhow::{Context, Result, anyhow};
use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::tc::TcAttachOptions;
use aya::programs::{LinkOrder, ProgramError, SchedClassifier, Xdp, XdpMode};

use super::clsact::Clsact;
use super::hook::{BpfHook, Occupancy, Side};
use super::pins::Pins;
use super::programs::Programs;
use super::sys;
use crate::host::{links, unless_missing};
use crate::model::{LOOPBACK_INDEX, Link};

const PIN_PREFIX: &str = "link_";

pub struct Attachments {
    pins: Pins,
    clsact: Clsact,
    has_tcx: bool,
    /// The links that had a carrier when we last changed their XDP program.
    pub reset_links: Vec<u32>,
}

impl Attachments {
    pub fn open(pins: &Pins) -> Result<Self> {
        let has_tcx = sys::tcx_programs(LOOPBACK_INDEX, Side::Ingress).is_ok();
        Ok(Self { pins: pins.clone(), clsact: Clsact::open(pins)?, has_tcx, reset_links: Vec::new() })
    }

    pub fn occupancy(&self, index: u32, hook: BpfHook) -> Result<Occupancy> {
        let pinned = unless_missing(sys::open_pin(&self.pins.path(&pin(index, hook))))?;
        let ends = pinned.map(|link| sys::link_ends(link.as_fd())).transpose()?;
        let ours = ends.filter(|&(_, interface)| interface == index).map(|(program, _)| program);
        let BpfHook::Tc(side) = hook else {
            return Ok(Occupancy { ours, is_first: ours.is_some(), has_others: false });
        };

        let filters = self.clsact.occupancy(index, side)?;
        if !self.has_tcx {
            return Ok(filters);
        }
        let programs = sys::tcx_programs(index, side)?;
        Ok(Occupancy {
            ours,
            is_first: ours.is_some() && programs.first() == ours.as_ref(),
            has_others: filters.has_others || programs.iter().any(|&program| Some(program) != ours),
        })
    }

    /// A program that is on a tcx hook, but not first, cannot be put there a second time.
    /// With `keeps_old`, the previous tc program runs on behind the new one until [`Self::detach_all_but`].
    pub fn attach(
        &mut self,
        link: &Link,
        hook: BpfHook,
        programs: &mut Programs,
        keeps_old: bool,
    ) -> Result<()> {
        let mut occupancy = self.occupancy(link.index, hook)?;
        let [pin, old] = ["", "_old"].map(|suffix| self.pins.path(&(pin(link.index, hook) + suffix)));
        if keeps_old && self.has_tcx && occupancy.ours.is_some() && !old.exists() {
            std::fs::rename(pin, old)?;
            occupancy = Occupancy::default();
        }
        match hook {
            BpfHook::Xdp => {
                // Before Linux 5.18 the multi-buffer program does not load.
                let name =
                    if programs.xdp("rolewall_xdp_mb").is_ok() { "rolewall_xdp_mb" } else { "rolewall_xdp" };
                self.attach_xdp(link, occupancy, programs.xdp(name)?)
            }
            BpfHook::Tc(side) => {
                let program = programs.classifier(side.program())?;
                if occupancy.is_first && occupancy.ours == Some(program.info()?.id()) {
                    Ok(())
                } else if self.has_tcx {
                    self.attach_tcx(link, side, occupancy, program).context("cannot attach to its tcx hook")
                } else {
                    self.clsact.attach(link, side, program, keeps_old)
                }
            }
        }
    }

    fn attach_xdp(&mut self, link: &Link, occupancy: Occupancy, program: &mut Xdp) -> Result<()> {
        let pin = pin(link.index, BpfHook::Xdp);
        if occupancy.ours == Some(program.info()?.id()) {
            return Ok(());
        }
        let had_carrier = links::has_carrier(link.index)?;
        if occupancy.ours.is_some() {
            program.attach_to_link(self.pinned(&pin)?.try_into()?).map_err(xdp_refusal)?;
        } else {
            let attached = program.attach_to_if_index(link.index, XdpMode::Driver).map_err(xdp_refusal)?;
            self.replace(&pin, Some(program.take_link(attached)?.try_into()?))?;
        }
        self.reset_links.extend(had_carrier.then_some(link.index));
        Ok(())
    }

    fn attach_tcx(
        &self,
        link: &Link,
        side: Side,
        occupancy: Occupancy,
        program: &mut SchedClassifier,
    ) -> Result<()> {
        let pin = pin(link.index, BpfHook::Tc(side));
        if occupancy.is_first {
            program.attach_to_link(self.pinned(&pin)?.try_into()?)?;
            return Ok(());
        }
        let order = TcAttachOptions::TcxOrder(LinkOrder::first());
        let attached = program.attach_with_options(&link.name, side.attach_type(), order)?;
        self.replace(&pin, Some(program.take_link(attached)?.try_into()?))
    }

    pub fn detach_all_but(&mut self, kept: &BTreeSet<(u32, BpfHook)>) -> Result<()> {
        let kept_pins: Vec<_> = kept.iter().map(|&(index, hook)| pin(index, hook)).collect();
        let mut names = self.pins.names()?;
        // An ingress program that outlived its egress program would drop replies.
        names.sort_by_key(|name| name.contains(BpfHook::Tc(Side::Egress).pin_suffix()));
        for name in names {
            if name.starts_with(PIN_PREFIX) && !kept_pins.contains(&name) {
                let has_carrier = |&index: &u32| links::has_carrier(index).unwrap_or(false);
                self.reset_links.extend(link_of_xdp_pin(&name).filter(has_carrier));
                self.replace(&name, None)?;
            }
        }
        if self.has_tcx { Ok(()) } else { self.clsact.detach_all_but(kept) }
    }

    pub fn remove(&mut self) -> Result<()> {
        self.detach_all_but(&BTreeSet::new())?;
        self.clsact.delete_qdiscs()
    }

    fn pinned(&self, pin: &str) -> Result<FdLink> {
        Ok(PinnedLink::from_pin(self.pins.path(pin))?.into())
    }

    fn replace(&self, pin: &str, new: Option<FdLink>) -> Result<()> {
        let old = unless_missing(sys::open_pin(&self.pins.path(pin))).context("cannot open a pinned hook")?;
        self.pins.remove(pin)?;
        new.map(|new| new.pin(self.pins.path(pin))).transpose()?;
        old.map_or(Ok(()), |old| sys::detach(old.as_fd())).context("cannot detach a program")
    }
}

fn pin(index: u32, hook: BpfHook) -> String {
    format!("{PIN_PREFIX}{index}{}", hook.pin_suffix())
}

fn link_of_xdp_pin(pin: &str) -> Option<u32> {
    pin.strip_prefix(PIN_PREFIX)?.strip_suffix(BpfHook::Xdp.pin_suffix())?.parse().ok()
}

fn xdp_refusal(error: ProgramError) -> anyhow::Error {
    let code = match &error {
        ProgramError::SyscallError(error) => error.io_error.raw_os_error(),
        _ => None,
    };
    match code {
        Some(libc::EOPNOTSUPP) => anyhow!("its driver has no XDP, or none in its present set-up"),
        Some(libc::EBUSY | libc::EEXIST) => anyhow!("another program holds its XDP hook"),
        _ => anyhow::Error::from(error).context("its driver refuses XDP, as many do at a large MTU"),
    }
}
