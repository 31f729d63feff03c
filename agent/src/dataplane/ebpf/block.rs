//! Lowering the desired state to one generation of tables.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use bytemuck::Zeroable;
use rolewall_datapath::layout::{self, AddressTrie, Class, Entry, Header, Outcome, lowest_bit_hash};
use rolewall_policy::net::{Partition, Service, Spans};
use rolewall_policy::plan::{Addresses, Clause, ClauseSet, Door, Plan, Rules, Series};

use super::trie::Writer;
use crate::model::{Desired, Entrance};

const ETHERNET_HEADER_LENGTH: u32 = 14;

/// What the tables hold beside the desired state.
pub struct Settings {
    /// The counter of each of the plan's series.
    pub slots: Vec<u32>,
    pub beside_translator: bool,
    /// The entrances that get `Link::DEFERS`.
    pub deferring: Vec<u32>,
    pub adopts_until: u32,
    /// Not until the flow tables can tell answers from requests.
    pub judges_egress: bool,
}

pub fn lower(desired: &Desired, settings: &Settings) -> Vec<u64> {
    let &Settings { ref slots, beside_translator, ref deferring, adopts_until, judges_egress } = settings;
    let series = desired.plan.series.iter().zip(slots);
    let outcome = |(series, &slot): (&Series, _)| {
        desired.topics(series).fold(Outcome::new(slot, !series.drops()), Outcome::sampled_for)
    };
    let outcomes: Vec<_> = series.map(outcome).collect();
    let mut lowest_bit = [0; 64];
    (0..64).for_each(|bit| lowest_bit[lowest_bit_hash(1 << bit)] = bit);

    let mut writer = Writer::default();
    writer.push(&[Header::zeroed()]);
    let entrances = &desired.uplinks.entrances;
    let first = entrances.iter().find(|entrance| entrance.link.is_up);
    let own = desired.own_spans();
    let mut header = Header {
        first_link: first.map_or(Zeroable::zeroed(), |entrance| link(entrance, deferring)),
        first_link_index: first.map_or(0, |entrance| entrance.link.index),
        links: links(&mut writer, entrances, deferring),
        beside_translator: beside_translator.into(),
        adopts_until,
        own: address_set(&mut writer, &own),
        known: address_set(&mut writer, &own.union(&desired.plan.named_destinations())),
        usual_address: usual_address(entrances).map_or(0, Ipv4Addr::to_bits),
        lifetimes: desired.lifetimes,
        lowest_bit,
        ingress: door(&mut writer, &desired.plan, Door::Ingress, &outcomes),
        egress: door(&mut writer, &desired.plan, Door::Egress, &outcomes),
        digest: 0,
    };
    if !judges_egress {
        header.egress.stages = 0;
    }
    writer.overwrite_start(&header);
    header.digest = xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&writer.0)) as u32;
    writer.overwrite_start(&header);
    writer.0
}

fn usual_address(entrances: &[Entrance]) -> Option<Ipv4Addr> {
    let mut addresses = entrances.iter().flat_map(|entrance| entrance.link.routable_addresses());
    addresses.find_map(|address| match address {
        IpAddr::V4(address) => Some(address),
        IpAddr::V6(_) => None,
    })
}

fn link(entrance: &Entrance, deferring: &[u32]) -> layout::Link {
    let mut link = layout::Link::zeroed();
    if let Some(mac) = entrance.mac {
        (link.mac, link.header_length) = (bytemuck::cast(mac), ETHERNET_HEADER_LENGTH);
    }
    link.flags = if entrance.mac.is_some() { layout::Link::HAS_MAC } else { layout::Link::IS_BARE };
    if entrance.is_shared {
        link.flags |= layout::Link::DROPS_ONLY;
    }
    if entrance.is_switch_port || entrance.link.is_open_vswitch() {
        link.flags |= layout::Link::ON_SWITCH;
    }
    if deferring.contains(&entrance.link.index) {
        link.flags |= layout::Link::DEFERS;
    }
    link
}

fn links(writer: &mut Writer, entrances: &[Entrance], deferring: &[u32]) -> Entry {
    // A bond's new member, or a link that got another index as it was moved into a pod.
    let mut unknown = layout::Link { header_length: ETHERNET_HEADER_LENGTH, ..Zeroable::zeroed() };
    let mut bonds = entrances.iter().filter(|entrance| !entrance.members.is_empty());
    if bonds.all(|bond| deferring.contains(&bond.link.index)) {
        unknown.flags = layout::Link::DEFERS;
    }
    let unknown = writer.push(&[unknown]);
    let mut records = BTreeMap::new();
    for entrance in entrances {
        let record = writer.push(&[link(entrance, deferring)]);
        // XDP on a bond runs on its members.
        records.extend(
            entrance.members.iter().chain([&entrance.link.index]).map(|&index| (index.into(), record)),
        );
    }
    let runs =
        records.into_iter().flat_map(|(index, record): (u64, _)| [(index, record), (index + 1, unknown)]);
    writer.trie([(0, unknown)].into_iter().chain(runs), u32::MAX.into())
}

fn address_set(writer: &mut Writer, addresses: &Spans<IpAddr>) -> AddressTrie {
    let set = &Partition::of_layers([addresses].into_iter());
    let entry = |class: usize| if set.classes()[class].is_clear() { Entry::NO } else { Entry::YES };
    writer.address_trie(|family| set.within(family).map(move |(span, class)| (span.first, entry(class))))
}

fn door(writer: &mut Writer, plan: &Plan, door: Door, outcomes: &[Outcome]) -> layout::Door {
    let mut lowered = layout::Door::zeroed();
    for (stage, place) in plan.stages_at(door).zip([&mut lowered.first, &mut lowered.second]) {
        *place = rules(writer, &stage.rules, outcomes);
        lowered.stages += 1;
    }
    lowered.malformed =
        plan.stages_at(door).next().map_or(lowered.malformed, |first| outcomes[first.malformed]);
    lowered
}

fn rules(writer: &mut Writer, rules: &Rules, outcomes: &[Outcome]) -> layout::Rules {
    let partition = rules.classify_services();
    let record = |(clauses, fallback): &(ClauseSet, usize)| {
        let needs_destination =
            clauses.ones().any(|clause| rules.clauses[clause].to != Addresses::Any).into();
        class(writer, clauses, Class { summary: 0, fallback: outcomes[*fallback], needs_destination })
    };
    let records: Vec<_> = partition.classes().iter().map(record).collect();
    let services = std::array::from_fn(|protocol| {
        let runs = partition.within(Service::all_of(protocol as u8));
        writer.trie(runs.map(|(span, class)| (span.first.port.into(), records[class])), u16::MAX.into())
    });
    let by_clause: Vec<_> = rules.clauses.iter().map(|clause| outcomes[clause.series]).collect();
    layout::Rules {
        sources: addresses(writer, rules, |clause| &clause.from),
        destinations: addresses(writer, rules, |clause| &clause.to),
        outcomes: writer.push(&by_clause).0,
        services,
    }
}

fn addresses(writer: &mut Writer, rules: &Rules, side: fn(&Clause) -> &Addresses) -> AddressTrie {
    let partition = &rules.classify_addresses(0..rules.clauses.len(), side);
    let records = partition.classes().iter().map(|clauses| class(writer, clauses, Class::zeroed()));
    let records = &records.collect::<Vec<_>>();
    writer.address_trie(|family| {
        partition.within(family).map(move |(span, class)| (span.first, records[class]))
    })
}

fn class(writer: &mut Writer, clauses: &ClauseSet, mut class: Class) -> Entry {
    // Words past the last clause are never read.
    let mut words = vec![0_u64; clauses.maximum().map_or(0, |last| last / 64 + 1)];
    for clause in clauses.ones() {
        words[clause / 64] |= 1 << (clause % 64);
        class.summary |= 1 << (clause / 64);
    }
    let record = writer.push(&[class]);
    writer.push(&words);
    record
}
