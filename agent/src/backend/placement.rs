//! Choosing each uplink's backend, and saying why.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::ebpf::{Ebpf, Hook, Side};
use super::{Coverage, Desired};
use crate::sources::links::{Framing, Link};
use crate::uplinks::Entrance;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Choice {
    Auto,
    Xdp,
    Tc,
    Nftables,
}

impl Choice {
    pub fn names_ebpf(self) -> bool {
        matches!(self, Self::Xdp | Self::Tc)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Xdp,
    Tc,
    Nftables,
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Xdp => "xdp",
            Self::Tc => "tc",
            Self::Nftables => "nftables",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub name: String,
    pub backend: Backend,
    pub reason: String,
    /// The backend that was named cannot run here, and nftables stands in for it.
    pub failed: bool,
}

pub struct Placer {
    choice: Choice,
    /// Asking again could take the hook in the moment that its owner restarts.
    xdp_refusals: HashMap<u32, String>,
}

impl Placer {
    pub fn new(choice: Choice) -> Self {
        Self { choice, xdp_refusals: HashMap::new() }
    }

    /// Attaches eBPF wherever it belongs. What it cannot cover is left to nftables.
    pub(super) fn place(&mut self, ebpf: &mut Ebpf, desired: &Desired) -> (Vec<Placement>, Coverage) {
        let uplinks = &desired.uplinks;
        self.xdp_refusals.retain(|index, _| uplinks.entrances.iter().any(|known| known.link.index == *index));
        let prepared = self.prepare(ebpf, desired).map_err(|error| format!("{error:#}"));
        let mut coverage = Coverage {
            beside_ingress_program: ebpf.neighbours.on_ingress,
            beside_egress_program: ebpf.neighbours.on_egress,
            ..Coverage::default()
        };
        let mut placements = HashMap::new();
        for entrance in &uplinks.entrances {
            let Entrance { link, mac, vlans, is_shared, .. } = entrance;
            let (backend, reason) = match &prepared {
                Ok(()) => self.attach(ebpf, link),
                Err(reason) => (Backend::Nftables, reason.clone()),
            };
            if backend != Backend::Nftables && !is_shared {
                coverage.links.extend(vlans.iter().chain([&link.index]).map(|&index| (index, *mac)));
            }
            if prepared.is_ok() && link.framing != Framing::Other && !is_shared {
                coverage.exits.extend(vlans.iter().chain([&link.index]));
            }
            let through = format!("through {}", link.name);
            placements.extend(
                vlans.iter().chain(&entrance.members).map(|&i| (i, (backend, through.clone(), false))),
            );
            placements.insert(
                link.index,
                (backend, reason, backend == Backend::Nftables && self.choice.names_ebpf()),
            );
        }
        if placements.values().all(|(backend, ..)| *backend == Backend::Nftables) {
            ebpf.stand_down();
            coverage.exits.clear();
        }
        let placement = |link: &Link| {
            let reason = match link.is("bridge") {
                true => "a bridge also carries its guests' frames, and netfilter sees which are the node's",
                false => "it has its own hardware address on another uplink",
            };
            let (backend, reason, failed) =
                placements.remove(&link.index).unwrap_or((Backend::Nftables, reason.into(), false));
            Placement { name: link.name.clone(), backend, reason, failed }
        };
        (uplinks.judged.iter().map(placement).collect(), coverage)
    }

    fn prepare(&self, ebpf: &mut Ebpf, desired: &Desired) -> Result<()> {
        ensure!(self.choice != Choice::Nftables, "named by --backend");
        ensure!(!desired.uplinks.entrances.is_empty(), "there is no link to attach to");
        let mut links = desired.uplinks.entrances.iter().map(|entrance| &entrance.link);
        if let Some(link) = links.find(|link| link.framing == Framing::Other && !link.addresses.is_empty()) {
            bail!("eBPF cannot read the frames that leave by {}, and would drop their replies", link.name);
        }
        ebpf.prepare(desired)
    }

    fn attach(&mut self, ebpf: &mut Ebpf, link: &Link) -> (Backend, String) {
        let candidates = match self.choice {
            Choice::Xdp => &[Backend::Xdp][..],
            Choice::Tc => &[Backend::Tc],
            _ => &[Backend::Xdp, Backend::Tc],
        };
        let mut reasons = Vec::new();
        for &backend in candidates {
            match self.attach_one(ebpf, link, backend) {
                Ok(()) => return (backend, self.reason(ebpf, reasons)),
                Err(error) => reasons.push(format!("not {}: {error:#}", backend.name())),
            }
        }
        (Backend::Nftables, reasons.join("; "))
    }

    fn attach_one(&mut self, ebpf: &mut Ebpf, link: &Link, backend: Backend) -> Result<()> {
        ensure!(link.framing != Framing::Other, "eBPF cannot read its frames");
        if backend == Backend::Tc {
            return ebpf.attach(link, Hook::Tc(Side::Ingress));
        }
        ensure!(link.framing != Framing::Bare, "it has no Ethernet header");
        if self.choice == Choice::Xdp {
            return ebpf.attach(link, Hook::Xdp);
        }
        ensure!(!link.is_bond(), "a bond with XDP turns away any new member whose driver lacks it");
        ensure!(link.is_up || ebpf.is_attached(link, Hook::Xdp), "it is down");
        if let Some(refusal) = self.xdp_refusals.get(&link.index) {
            bail!("{refusal}");
        }
        ebpf.attach(link, Hook::Xdp)
            .inspect_err(|error| drop(self.xdp_refusals.insert(link.index, format!("{error:#}"))))
    }

    fn reason(&self, ebpf: &Ebpf, mut reasons: Vec<String>) -> String {
        if reasons.is_empty() {
            reasons.push(
                if self.choice == Choice::Auto { "the fastest backend" } else { "named by --backend" }.into(),
            );
        }
        if ebpf.neighbours.on_egress {
            let sharing =
                "another tool's tc program may translate addresses, so nftables judges possible replies";
            reasons.push(sharing.into());
        }
        reasons.join("; ")
    }
}
