//! The atoms of addresses and of ports together.

use std::net::IpAddr;

use rolewall_policy::net::{Direction, ProtoPort};
use rolewall_policy::plan::Delivery;

use super::addresses::AddressAtoms;
use super::atoms::{Atoms, Set};
use super::pairs::Block;
use super::ports;
use super::row::{Change, Reach, Way};
use super::side::Side;
use super::vocabulary::{Description, Vocabulary};
use crate::synthetic_nodes::SyntheticNodes;

pub struct Space {
    pub addresses: AddressAtoms,
    pub ports: Atoms<ProtoPort>,
}

impl Space {
    pub fn new(sides: &[Side<'_>], singles: impl IntoIterator<Item = IpAddr>) -> Self {
        Self { addresses: AddressAtoms::new(sides, singles), ports: ports::atoms(sides) }
    }

    pub fn writer(&self, sides: &[Side<'_>], synthetic: &SyntheticNodes) -> Writer<'_> {
        Writer {
            atoms: &self.addresses,
            sources: self.addresses.source_vocabulary(sides, synthetic),
            destinations: self.addresses.destination_vocabulary(sides, synthetic),
            ports: ports::vocabulary(&self.ports),
        }
    }
}

/// Turns sets of atoms into rows.
pub struct Writer<'a> {
    atoms: &'a AddressAtoms,
    sources: Vocabulary<'a>,
    destinations: Vocabulary<'a>,
    ports: Vocabulary<'a>,
}

impl Writer<'_> {
    pub fn row(
        &mut self,
        change: Option<Change>,
        on: Description,
        way: Way,
        block: &Block,
        ports: &Set,
    ) -> Reach {
        let from = self.sources.describe(&block.from);
        let to = match way.direction {
            Direction::Ingress => self.destinations.describe(&block.to),
            // A packet that leaves is never for the node itself.
            Direction::Egress => {
                self.sources.describe(&self.atoms.with_delivery(&block.to, Delivery::Transit))
            }
        };
        Reach { change, on, way, from, to, ports: self.ports.describe(ports) }
    }
}
