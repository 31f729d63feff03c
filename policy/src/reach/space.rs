//! The atoms of addresses and of services together.

use std::net::IpAddr;

use super::addresses::AddressAtoms;
use super::atoms::{Atoms, Set};
use super::pairs::Block;
use super::side::Side;
use super::vocabulary::{Description, Vocabulary};
use super::witnesses::Witnesses;
use super::{Change, Reach, Way, ports};
use crate::service::Service;

pub struct Space {
    pub addresses: AddressAtoms,
    pub ports: Atoms<Service>,
}

impl Space {
    pub fn new(sides: &[Side<'_>], apart: impl IntoIterator<Item = IpAddr>) -> Self {
        Self { addresses: AddressAtoms::new(sides, apart), ports: ports::atoms(sides) }
    }

    pub fn writer(&self, sides: &[Side<'_>], witnesses: &Witnesses) -> Writer<'_> {
        Writer {
            addresses: self.addresses.vocabulary(sides, witnesses),
            ports: ports::vocabulary(&self.ports),
        }
    }
}

/// Turns sets of atoms into rows.
pub struct Writer<'a> {
    addresses: Vocabulary<'a>,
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
        let (from, to) = (self.addresses.describe(&block.from), self.addresses.describe(&block.to));
        Reach { change, on, way, from, to, ports: self.ports.describe(ports) }
    }
}
