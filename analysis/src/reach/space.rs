//! The atoms of addresses, ports and links together.

use std::net::IpAddr;

use rolewall_policy::net::{Direction, ProtoPort};
use rolewall_policy::plan::{Delivery, LinkClasses};

use super::addresses::AddressAtoms;
use super::atoms::{Atoms, Set};
use super::pairs::Block;
use super::row::{Kind, Reach};
use super::side::Side;
use super::vocabulary::{Description, Vocabulary};
use super::{links, ports};
use crate::synthetic_nodes::SyntheticNodes;

pub struct Space {
    pub addresses: AddressAtoms,
    pub ports: Atoms<ProtoPort>,
    pub links: LinkClasses,
}

impl Space {
    pub fn new(sides: &[Side<'_>], singles: impl IntoIterator<Item = IpAddr>) -> Self {
        Self {
            addresses: AddressAtoms::new(sides, singles),
            ports: ports::atoms(sides),
            links: LinkClasses::of_rules(sides.iter().flat_map(Side::rules)),
        }
    }

    pub fn writer(&self, sides: &[Side<'_>], synthetic: &SyntheticNodes) -> Writer<'_> {
        Writer {
            atoms: &self.addresses,
            sources: self.addresses.source_vocabulary(sides, synthetic),
            destinations: self.addresses.destination_vocabulary(sides, synthetic),
            ports: ports::vocabulary(&self.ports),
            links: links::vocabulary(&self.links),
        }
    }
}

/// Turns sets of atoms into rows.
pub struct Writer<'a> {
    atoms: &'a AddressAtoms,
    sources: Vocabulary<'a>,
    destinations: Vocabulary<'a>,
    ports: Vocabulary<'a>,
    links: Vocabulary<'a>,
}

impl Writer<'_> {
    pub fn row(&mut self, kind: Kind, on: Description, block: &Block, ports: &Set, links: &Set) -> Reach {
        let Kind { change, way, limit, old_limit } = kind;
        let from = self.sources.describe(&block.from);
        let to = match way.direction {
            Direction::Ingress => self.destinations.describe(&block.to),
            // A packet that leaves is never for the node itself.
            Direction::Egress => {
                self.sources.describe(&self.atoms.with_delivery(&block.to, Delivery::Transit))
            }
        };
        let interfaces = (!links.is_full()).then(|| self.links.describe(links));
        let [limit, old_limit] = [limit, old_limit].map(|rate| rate.as_ref().map(ToString::to_string));
        Reach { change, on, way, from, to, ports: self.ports.describe(ports), interfaces, limit, old_limit }
    }
}
