//! All that the kernel should hold.

use std::net::IpAddr;
use std::sync::Arc;

use rolewall_datapath::layout::Lifetimes;
use rolewall_datapath::sample::Topic;
use rolewall_policy::net::{Span, Spans};
use rolewall_policy::plan::{Plan, Series};
use serde::{Deserialize, Serialize};

use super::backend::Choice;
use super::turn::Turn;
use super::uplinks::Uplinks;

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
    pub fn own_spans(&self) -> Spans<IpAddr> {
        self.own_addresses.iter().copied().map(Span::one).collect()
    }

    /// What the packets of `series` are sampled for.
    pub fn topics(&self, series: &Series) -> impl Iterator<Item = Topic> + use<> {
        let is_wanted = [series.logs, series.is_audited, series.drops() && self.is_monitored];
        Topic::ALL.into_iter().filter(move |&topic| is_wanted[topic as usize])
    }
}
