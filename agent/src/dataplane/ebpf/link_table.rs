//! Writing what the programs need to know of each link.

use std::collections::BTreeMap;

use bytemuck::Zeroable;
use rolewall_datapath::layout::{self, Entry, PortTries};
use rolewall_policy::net::{IndexSet, LinkGlobs};
use rolewall_policy::plan::Plan;

use super::trie::Writer;
use crate::model::{AttachPoint, Link, Uplinks};

const ETHERNET_HEADER_LENGTH: u32 = 14;
const VLAN_IDS: u16 = 4096;

pub struct LinkTable<'a> {
    globs: IndexSet<&'a LinkGlobs>,
    /// For each class of link, which of `globs` match it. The first class is of the links that none matches.
    classes: IndexSet<Vec<bool>>,
    /// The name of one link of each class.
    pub examples: Vec<Option<&'a str>>,
    reaching_nftables: &'a [u32],
    records: BTreeMap<u32, layout::Link>,
    unknown: layout::Link,
}

impl<'a> LinkTable<'a> {
    pub fn new(
        writer: &mut Writer,
        plan: &'a Plan,
        uplinks: &'a Uplinks,
        reaching_nftables: &'a [u32],
    ) -> Self {
        let clauses = plan.stages.iter().flat_map(|stage| &stage.rules.clauses);
        let globs: IndexSet<_> = clauses.filter_map(|clause| clause.links.as_deref()).collect();
        // An unknown link is a bond's new member, or a link that got another index as it was moved into a pod.
        let mut unknown = layout::Link { header_length: ETHERNET_HEADER_LENGTH, ..Zeroable::zeroed() };
        let mut bonds = uplinks.attach_points.iter().filter(|attach_point| !attach_point.members.is_empty());
        if bonds.all(|bond| reaching_nftables.contains(&bond.link.index)) {
            unknown.flags |= layout::Link::REACHES_NFTABLES;
        }
        if !globs.is_empty() {
            unknown.flags |= layout::Link::NEEDS_VLAN_ID;
        }
        let classes = IndexSet::from_iter([vec![false; globs.len()]]);
        let mut table = Self {
            globs,
            classes,
            examples: vec![None],
            reaching_nftables,
            records: BTreeMap::new(),
            unknown,
        };
        uplinks.attach_points.iter().for_each(|attach_point| table.add(writer, attach_point, uplinks));
        for exit in &uplinks.other_exits {
            let link = table.named(framed(exit.mac()), exit);
            table
                .records
                .insert(exit.index, layout::Link { flags: link.flags | layout::Link::IS_OTHER_EXIT, ..link });
        }
        table
    }

    pub fn record(&self, index: u32) -> layout::Link {
        self.records.get(&index).copied().unwrap_or(self.unknown)
    }

    /// Writes the trie from a link's index to its record.
    pub fn write(&self, writer: &mut Writer) -> Entry {
        let unknown = writer.push(&[self.unknown]);
        let mut runs = vec![(0, unknown)];
        for (&index, &record) in &self.records {
            runs.extend([(index.into(), writer.push(&[record])), (u64::from(index) + 1, unknown)]);
        }
        writer.trie(runs, u32::MAX.into())
    }

    fn add(&mut self, writer: &mut Writer, attach_point: &'a AttachPoint, uplinks: &'a Uplinks) {
        let AttachPoint { link, ip_link, ip_links_of_vlans, members, uppers, vlans, .. } = attach_point;
        let mut lowest = self.named(framed(attach_point.mac), ip_link);
        let reaches_nftables = self.reaching_nftables.contains(&link.index);
        let mut macvlans =
            uplinks.filtered.iter().filter(|upper| uppers.contains(&upper.index) && upper.is("macvlan"));
        let has_other_rules = |upper: &Link| {
            let lower = uplinks.filtered.iter().find(|lower| Some(lower.index) == upper.lower);
            lower.is_none_or(|lower| self.class_of(lower) != self.class_of(upper))
        };
        for (flag, holds) in [
            (layout::Link::DROPS_ONLY, attach_point.is_shared),
            (layout::Link::IS_STACKED, attach_point.is_switch_port || link.is_open_vswitch()),
            (layout::Link::REACHES_NFTABLES, reaches_nftables),
            (layout::Link::HAS_OTHER_MACVLAN, reaches_nftables && macvlans.any(has_other_rules)),
        ] {
            lowest.flags |= if holds { flag } else { 0 };
        }
        for vlan in uplinks.filtered.iter().filter(|upper| vlans.contains(&upper.index)) {
            let stacked =
                self.named(layout::Link { flags: lowest.flags | layout::Link::IS_STACKED, ..lowest }, vlan);
            self.records.insert(vlan.index, stacked);
        }
        if !ip_links_of_vlans.is_empty() {
            let untagged = lowest;
            let mut by_id = vec![writer.push(&[untagged]); VLAN_IDS.into()];
            for (&id, vlan) in ip_links_of_vlans.range(..VLAN_IDS) {
                let tagged = self.named(untagged, vlan);
                by_id[usize::from(id)] = writer.push(&[tagged]);
                lowest.flags |= if tagged.ports == untagged.ports { 0 } else { layout::Link::NEEDS_VLAN_ID };
            }
            lowest.vlans = writer.push(&by_id).0;
        }
        // XDP on a bond runs on its members.
        self.records.extend(members.iter().chain([&link.index]).map(|&index| (index, lowest)));
    }

    fn class_of(&self, link: &Link) -> Vec<bool> {
        self.globs.iter().map(|globs| globs.matches(&link.name)).collect()
    }

    /// Gives `record` the index and the class of `link`.
    fn named(&mut self, record: layout::Link, link: &'a Link) -> layout::Link {
        let (class, is_new) = self.classes.insert_full(self.class_of(link));
        self.examples.extend(is_new.then_some(Some(&*link.name)));
        layout::Link { index: link.index, ports: (class * size_of::<PortTries>()) as u32, ..record }
    }
}

fn framed(mac: Option<[u8; 6]>) -> layout::Link {
    match mac {
        Some(mac) => layout::Link {
            mac: bytemuck::cast(mac),
            flags: layout::Link::HAS_MAC,
            header_length: ETHERNET_HEADER_LENGTH,
            ..Zeroable::zeroed()
        },
        None => layout::Link { flags: layout::Link::IS_BARE, ..Zeroable::zeroed() },
    }
}
