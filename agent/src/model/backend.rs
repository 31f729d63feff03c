//! The backends, how one is chosen, and which one an uplink has.

use anyhow::Result;
use rolewall_policy::cluster::Node;
use serde::{Deserialize, Serialize};

use super::link::Link;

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

    /// The backend that a Node's label chooses. An error holds the text of a warning.
    pub fn of_label(node: &Node) -> Result<Option<Self>, String> {
        let read = |value: &str| {
            <Self as clap::ValueEnum>::from_str(value, true).map_err(|_| {
                format!("this Node's label {LABEL}={value:?} is ignored; use auto, xdp, tc or nftables")
            })
        };
        node.labels.get(LABEL).map(read).transpose()
    }

    /// The backend that this choice asks for. XDP resets many links and takes their offloads,
    /// so `auto` never asks for it.
    pub fn backend(self) -> Backend {
        match self {
            Self::Xdp => Backend::Xdp,
            Self::Auto | Self::Tc => Backend::Tc,
            Self::Nftables => Backend::Nftables,
        }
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
    /// The backend that was chosen cannot run here, and another stands in for it.
    pub fallback: bool,
    /// The backend that cannot run here is one that `--backend` has named.
    pub failed: bool,
    /// Some of the link's traffic goes past the backend unseen.
    pub blind: bool,
}

impl Placement {
    pub fn new(link: &Link, backend: Backend, reason: String) -> Self {
        Self { name: link.name.clone(), backend, reason, fallback: false, failed: false, blind: false }
    }
}

pub const LABEL: &str = "rolewall.dev/backend";
