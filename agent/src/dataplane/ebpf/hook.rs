//! A link's hooks for eBPF programs.

use aya::programs::TcAttachType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BpfHook {
    Xdp,
    Tc(Side),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    Ingress,
    Egress,
}

impl Side {
    pub fn program(self) -> &'static str {
        match self {
            Self::Ingress => "rolewall_in",
            Self::Egress => "rolewall_out",
        }
    }

    pub fn attach_type(self) -> TcAttachType {
        match self {
            Self::Ingress => TcAttachType::Ingress,
            Self::Egress => TcAttachType::Egress,
        }
    }
}

impl BpfHook {
    pub fn pin_suffix(self) -> &'static str {
        match self {
            Self::Xdp => "_xdp",
            Self::Tc(Side::Ingress) => "_in",
            Self::Tc(Side::Egress) => "_out",
        }
    }
}

/// Who is on a hook.
#[derive(Clone, Copy, Debug, Default)]
pub struct Occupancy {
    /// The id of our program, which may be an earlier agent's.
    pub ours: Option<u32>,
    pub is_first: bool,
    pub has_others: bool,
}
