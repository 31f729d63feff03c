//! The places where a node filters packets, and what a rule does at each.

use super::rules::Delivery;
use crate::api::Action;
use crate::net::Direction;
use crate::resolve::Rule;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Hook {
    Ingress,
    /// The hook for a packet that has passed ingress, as one of the node's own sockets is about to get it.
    Sockets,
    Egress,
}

/// What becomes of the packets that a rule matches at one hook, or that no rule does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    /// They pass, and count for the rule.
    Allow,
    /// They are dropped, and count for the rule.
    Deny,
    /// They pass, and are not counted.
    Pass,
    /// They are dropped, as packets that no rule allows.
    NoRule,
}

impl Hook {
    /// The hooks of each direction are in the order that a packet meets them.
    pub const ALL: [Self; 3] = [Self::Ingress, Self::Sockets, Self::Egress];

    pub fn direction(self) -> Direction {
        match self {
            Self::Ingress | Self::Sockets => Direction::Ingress,
            Self::Egress => Direction::Egress,
        }
    }

    pub fn is_crossed_by(self, direction: Direction, delivery: Delivery) -> bool {
        self.direction() == direction && (self != Self::Sockets || delivery == Delivery::Local)
    }

    pub fn effect_of(self, rule: &Rule) -> Effect {
        match (self, rule.action) {
            (Self::Sockets, _) if rule.is_forward_only => Effect::NoRule,
            (Self::Sockets, _) => Effect::Pass,
            (_, Action::Allow) => Effect::Allow,
            (_, Action::Deny) => Effect::Deny,
        }
    }

    pub fn default_effect(self) -> Effect {
        match self {
            Self::Ingress => Effect::NoRule,
            Self::Sockets | Self::Egress => Effect::Pass,
        }
    }
}
