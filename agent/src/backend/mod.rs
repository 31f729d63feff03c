//! Lowering the desired state into the kernel. Start at [`Enforcer::apply`].

mod counts;
mod ebpf;
mod enforcer;
mod existing;
mod lifetimes;
mod nftables;
mod placement;
mod samples;
mod turns;

use std::net::IpAddr;
use std::sync::Arc;

use rolewall_datapath::layout::Lifetimes;
use rolewall_datapath::sample::Topic;
use rolewall_policy::{Plan, Series, Span, Spans};
use serde::{Deserialize, Serialize};

pub use self::counts::{FlowTable, Meter};
pub use self::enforcer::{Attempt, Enforcer};
pub use self::existing::tcp_sockets;
pub use self::lifetimes::lifetimes;
pub use self::placement::{Backend, Choice, Placement};
pub use self::samples::{Samples, loss_name, topic_name};
pub use self::turns::Turn;
use crate::uplinks::Uplinks;

/// All that the kernel should hold.
#[derive(Clone, PartialEq)]
pub struct Desired {
    pub plan: Arc<Plan>,
    /// The names of the policies in Enforce mode.
    pub enforcing: Vec<String>,
    pub uplinks: Uplinks,
    pub own_addresses: Vec<IpAddr>,
    pub lifetimes: Lifetimes,
    /// What the Node's label chooses, in place of `--backend`.
    pub labelled_backend: Option<Choice>,
    pub turn: Turn,
    /// Whether anyone is watching the drops.
    pub is_monitored: bool,
    pub stamps: Stamps,
}

/// Digests that go into the kernel with the rules, by which a later agent knows them.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "[String; 2]", into = "[String; 2]")]
pub struct Stamps {
    pub policies: String,
    pub plan: String,
}

impl From<[String; 2]> for Stamps {
    fn from([policies, plan]: [String; 2]) -> Self {
        Self { policies, plan }
    }
}

impl From<Stamps> for [String; 2] {
    fn from(Stamps { policies, plan }: Stamps) -> Self {
        [policies, plan]
    }
}

impl Desired {
    fn own_spans(&self) -> Spans<IpAddr> {
        self.own_addresses.iter().copied().map(Span::one).collect()
    }

    /// What the packets of `series` are sampled for.
    fn topics(&self, series: &Series) -> impl Iterator<Item = Topic> + use<> {
        let is_wanted = [series.logs, series.is_audited, series.drops() && self.is_monitored];
        Topic::ALL.into_iter().filter(move |&topic| is_wanted[topic as usize])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Whole,
    /// Another tool's program has come or gone.
    Outdated,
    Damaged(&'static str),
}

/// What eBPF has judged and counted before nftables sees it.
#[derive(Default)]
struct Coverage {
    /// An interface's index, and the hardware address that the frames are sent to.
    links: Vec<(u32, Option<[u8; 6]>)>,
    beside_ingress_program: bool,
    beside_egress_program: bool,
    /// The interfaces on which it judges and counts what leaves.
    exits: Vec<u32>,
    /// The interfaces on which it may leave packets of unknown addresses to nftables.
    deferring: Vec<u32>,
}
