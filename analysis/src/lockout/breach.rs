//! A need that a plan fails, in words.

use std::fmt;

use rolewall_policy::net::Sighting;
use rolewall_policy::plan::{Reason, Series};

use super::needs::Need;
use super::trial::Loss;

/// A rule that a message offers lists no more addresses than this.
const MOST_ADDRESSES: usize = 7;

pub struct Breach<'a> {
    need: &'a Need<'a>,
    /// At least one.
    losses: Vec<Loss<'a>>,
}

impl<'a> Breach<'a> {
    pub fn new(need: &'a Need<'a>, losses: Vec<Loss<'a>>) -> Option<Self> {
        (!losses.is_empty()).then_some(Self { need, losses })
    }

    /// Of the packet that it shows.
    pub fn outcome(&self) -> &Series {
        &self.losses[0].outcome
    }

    fn who(&self) -> String {
        match (self.losses[0].machine, self.losses.len() - 1) {
            (None, _) => "every source".into(),
            (Some(machine), 0) => machine.to_string(),
            (Some(machine), more) => format!("{machine} and {more} more"),
        }
    }

    /// It opens the port no wider than the lifeline needs.
    fn missing_rule(&self) -> String {
        let Need { lifeline, direction, port, .. } = *self.need;
        let peers = match self.losses[0].machine {
            None => "YOUR-NETWORK".into(),
            Some(_) if self.need.is_for_all_nodes() => "nodes".into(),
            Some(_) => {
                let addresses = self.losses.iter().take(MOST_ADDRESSES).map(|loss| loss.packet.peer());
                addresses.map(|address| format!("\"{address}\"")).collect::<Vec<_>>().join(", ")
            }
        };
        let side = direction.peer_key();
        format!(
            "{{name: {}-{port}-{}, {side}: [{peers}], ports: [{port}/tcp]}}",
            lifeline.name(),
            direction.name()
        )
    }
}

impl fmt::Display for Breach<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (lifeline, direction) = (self.need.lifeline.name(), self.need.direction.name());
        let Sighting { source, destination, service, .. } = self.losses[0].packet;
        let Series { policy, rule, reason, is_audited, .. } = self.outcome();
        let (cuts, is) = if *is_audited { ("would cut", "would be") } else { ("cuts", "is") };
        let way = self.need.direction.peer_key();
        write!(f, "the policy {cuts} lifeline {lifeline} {way} {}: ", self.who())?;
        write!(f, "a packet from {source} to {destination} on {service} {is} dropped, as ")?;
        match reason {
            Some(Reason::Denied) => {
                write!(
                    f,
                    "rule {rule:?} of policy {policy:?} denies it; narrow that rule, or put ahead of it"
                )
            }
            Some(Reason::SourceNotAllowed) => {
                write!(f, "rule {rule:?} of policy {policy:?} does not allow its source; add")
            }
            _ => write!(f, "no rule allows it; add"),
        }?;
        write!(f, " the {direction} rule {}, or list {lifeline} in allowLockout", self.missing_rule())
    }
}
