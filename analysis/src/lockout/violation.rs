//! A requirement that a plan fails, in words.

use std::fmt;

use rolewall_policy::net::SampledPacket;
use rolewall_policy::plan::{Outcome, Reason};

use super::check::BlockedPeer;
use super::requirements::Requirement;

/// A rule that a message offers lists no more addresses than this.
const MAX_ADDRESSES: usize = 7;

pub struct Violation<'a> {
    requirement: &'a Requirement<'a>,
    /// There is at least one blocked peer.
    blocked_peers: Vec<BlockedPeer<'a>>,
}

impl<'a> Violation<'a> {
    pub fn new(requirement: &'a Requirement<'a>, blocked_peers: Vec<BlockedPeer<'a>>) -> Option<Self> {
        (!blocked_peers.is_empty()).then_some(Self { requirement, blocked_peers })
    }

    /// The outcome of the packet that the message shows.
    pub fn outcome(&self) -> &Outcome {
        &self.blocked_peers[0].outcome
    }

    fn who(&self) -> String {
        match (self.blocked_peers[0].machine, self.blocked_peers.len() - 1) {
            (None, _) => "every source".into(),
            (Some(machine), 0) => machine.to_string(),
            (Some(machine), more) => format!("{machine} and {more} more"),
        }
    }

    /// The rule that the message offers. It opens the port no wider than the lifeline needs.
    fn missing_rule(&self) -> String {
        let Requirement { lifeline, direction, port, .. } = *self.requirement;
        let peers = match self.blocked_peers[0].machine {
            None => "YOUR-NETWORK".into(),
            Some(_) if self.requirement.is_for_pods() => "pods".into(),
            Some(_) if self.requirement.is_for_all_nodes() => "nodes".into(),
            Some(_) => {
                let addresses = self
                    .blocked_peers
                    .iter()
                    .take(MAX_ADDRESSES)
                    .map(|blocked_peer| blocked_peer.packet.peer());
                addresses.map(|address| format!("\"{address}\"")).collect::<Vec<_>>().join(", ")
            }
        };
        let side = direction.peer_key();
        let suffix = if self.requirement.is_for_pods() { "pods" } else { direction.name() };
        let ports = self.requirement.proto_port();
        format!("{{name: {}-{port}-{suffix}, {side}: [{peers}], ports: [{ports}]}}", lifeline.name())
    }
}

impl fmt::Display for Violation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (lifeline, direction) = (self.requirement.lifeline.name(), self.requirement.direction.name());
        let SampledPacket { source, destination, proto_port, link, .. } = self.blocked_peers[0].packet;
        let Outcome { policy, rule, reason, is_audited, .. } = self.outcome();
        let (cuts, is) = if *is_audited { ("would cut", "would be") } else { ("cuts", "is") };
        let way = self.requirement.direction.peer_key();
        write!(f, "the policy {cuts} lifeline {lifeline} {way} {}: ", self.who())?;
        let by = link.map(|link| format!(" by interface {link:?}")).unwrap_or_default();
        write!(f, "a packet from {source} to {destination} on {proto_port}{by} {is} dropped, as ")?;
        match reason {
            Some(Reason::Denied) => {
                write!(
                    f,
                    "rule {rule:?} of policy {policy:?} denies it; narrow that rule, or add, with a lower priority number than it has,"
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
