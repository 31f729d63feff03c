//! Lowering the desired state to one generation of tables.

use std::collections::HashMap;
use std::net::IpAddr;

use bytemuck::Zeroable;
use rolewall_datapath::layout::{
    self, Address, AddressTrie, Class, Entry, Header, PackedOutcome, PortTries, lowest_bit_hash,
};
use rolewall_datapath::sample::SECOND;
use rolewall_datapath::tables::Tables;
use rolewall_policy::net::{IndexSet, Partition, ProtoPort, RangeSet};
use rolewall_policy::plan::{Addresses, Clause, ClauseSet, Hook, Limit, Outcome, Plan, Rules, Stage};

use super::link_table::LinkTable;
use super::trie::Writer;
use crate::model::{AttachPoint, Desired, topics};

/// What the tables hold beside the desired state.
pub struct Settings {
    /// The counter slot of each of the plan's outcomes.
    pub slots: Vec<u32>,
    pub beside_foreign_nat: bool,
    /// The attach points that get `Link::REACHES_NFTABLES`.
    pub reaching_nftables: Vec<u32>,
    pub keeps_exact_flows: bool,
    pub adopts_until: u32,
    /// Egress is not filtered until the flow tables can tell answers from requests.
    pub filters_egress: bool,
}

/// A block that lacks the tables of sources, which are all that a change of the workloads' members touches.
#[derive(Clone)]
pub struct Draft {
    writer: Writer,
    header: Header,
}

pub fn lower(desired: &Desired, settings: &Settings) -> Vec<u64> {
    draft(desired, settings).with_sources(&desired.plan, settings)
}

pub fn draft(desired: &Desired, settings: &Settings) -> Draft {
    let Settings { slots, reaching_nftables, .. } = settings;
    let pack = |(outcome, &slot): (&Outcome, _)| {
        let packed =
            topics(outcome).fold(PackedOutcome::new(slot, !outcome.drops()), PackedOutcome::sampled_for);
        if desired.thins(outcome) { packed.thinned() } else { packed }
    };
    let outcomes: Vec<_> = desired.plan.outcomes.iter().zip(slots).map(pack).collect();
    let mut lowest_bit = [0; 64];
    (0..64).for_each(|bit| lowest_bit[lowest_bit_hash(1 << bit)] = bit);

    let mut writer = Writer::default();
    writer.push(&[Header::zeroed()]);
    let attach_points = &desired.uplinks.attach_points;
    let first = attach_points.iter().find(|attach_point| attach_point.link.is_up);
    let own = desired.own_ranges();
    let links = LinkTable::new(&mut writer, &desired.plan, &desired.uplinks, reaching_nftables);
    let clauses = desired.plan.stages.iter().flat_map(|stage| &stage.rules.clauses);
    let limits = clauses.filter_map(|clause| clause.limit).collect();
    let lowering = Lowering { plan: &desired.plan, outcomes: &outcomes, limits, links: &links.examples };
    let has_limits = |stage: &Stage| stage.rules.clauses.iter().any(|clause| clause.limit.is_some());
    let ingress = || desired.plan.stages_at(Hook::Ingress);
    let first_link_index = first.map_or(0, |attach_point| attach_point.link.index);
    let header = Header {
        primary_addresses: primary_addresses(attach_points),
        first_link: writer.push(&[links.record(first_link_index)]),
        first_link_index,
        links: links.write(&mut writer),
        limits: writer.push(&lowering.limit_records()).0,
        audits_limits: ingress().skip(1).any(has_limits).into(),
        has_limits: ingress().any(has_limits).into(),
        beside_foreign_nat: settings.beside_foreign_nat.into(),
        keeps_exact_flows: settings.keeps_exact_flows.into(),
        overlay_ports: std::array::from_fn(|index| {
            desired.overlay_ports.iter().nth(index).copied().unwrap_or(0)
        }),
        adopts_until: settings.adopts_until,
        own: address_set(&mut writer, &own),
        known: address_set(&mut writer, &own.union(&desired.plan.named_destinations())),
        timeouts: desired.timeouts,
        lowest_bit,
        ingress: lowering.hook(&mut writer, Hook::Ingress),
        egress: lowering.hook(&mut writer, Hook::Egress),
        to_nodes: match settings.keeps_exact_flows {
            true => lowering.hook(&mut writer, Hook::PodToOtherNode),
            false => Zeroable::zeroed(),
        },
        digest: 0,
    };
    Draft { writer, header }
}

impl Draft {
    pub fn with_sources(self, plan: &Plan, settings: &Settings) -> Vec<u64> {
        let Self { mut writer, mut header } = self;
        let [ipv4, ipv6] = header.primary_addresses;
        for (hook, lowered) in [
            (Hook::Ingress, &mut header.ingress),
            (Hook::Egress, &mut header.egress),
            (Hook::PodToOtherNode, &mut header.to_nodes),
        ] {
            let stages = plan.stages_at(hook).take(lowered.stages as usize);
            for (stage, rules) in stages.zip([&mut lowered.first, &mut lowered.second]) {
                rules.sources = addresses(&mut writer, &stage.rules, |clause| &clause.from);
                let find = |address, is_ipv6| writer.0.find(&rules.destinations, address, is_ipv6);
                rules.primary_destinations = [find(ipv4, false), find(ipv6, true)];
            }
        }
        if !settings.filters_egress {
            (header.egress.stages, header.to_nodes.stages) = (0, 0);
        }
        writer.overwrite_start(&header);
        header.digest = xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&writer.0)) as u32;
        writer.overwrite_start(&header);
        writer.0
    }
}

/// A family in which the uplinks have no address gets the unspecified one.
fn primary_addresses(attach_points: &[AttachPoint]) -> [Address; 2] {
    [IpAddr::is_ipv4, IpAddr::is_ipv6].map(|is_of_family| {
        let mut addresses = attach_points.iter().flat_map(|point| point.link.routable_addresses());
        addresses.find(is_of_family).map_or_else(Address::default, Address::from)
    })
}

fn address_set(writer: &mut Writer, addresses: &RangeSet<IpAddr>) -> AddressTrie {
    let set = &Partition::of_layers([addresses].into_iter());
    let entry = |class: usize| if set.classes()[class].is_clear() { Entry::NO } else { Entry::YES };
    writer.address_trie(|family| set.within(family).map(move |(range, class)| (range.first, entry(class))))
}

struct Lowering<'a> {
    plan: &'a Plan,
    outcomes: &'a [PackedOutcome],
    limits: IndexSet<Limit>,
    /// The name of one link of each class.
    links: &'a [Option<&'a str>],
}

impl Lowering<'_> {
    fn limit_records(&self) -> Vec<layout::Limit> {
        let record = |&Limit { rate, excess }: &Limit| {
            let price = u64::from(rate.seconds) * SECOND / u64::from(rate.flows);
            layout::Limit {
                price,
                period: price * u64::from(rate.flows),
                excess: self.outcomes[excess],
                padding: 0,
            }
        };
        self.limits.iter().map(record).collect()
    }

    fn hook(&self, writer: &mut Writer, hook: Hook) -> layout::Hook {
        let mut lowered = layout::Hook::zeroed();
        for (stage, place) in self.plan.stages_at(hook).zip([&mut lowered.first, &mut lowered.second]) {
            *place = self.rules(writer, &stage.rules);
            lowered.stages += 1;
        }
        lowered.malformed = self
            .plan
            .stages_at(hook)
            .next()
            .map_or(lowered.malformed, |first| self.outcomes[first.malformed]);
        lowered
    }

    fn rules(&self, writer: &mut Writer, rules: &Rules) -> layout::Rules {
        let outcome = |clause: &Clause| {
            let (outcome, limit) = (
                self.outcomes[clause.outcome],
                clause.limit.and_then(|limit| self.limits.get_index_of(&limit)),
            );
            limit.map_or(outcome, |index| outcome.limited_by(index as u32))
        };
        layout::Rules {
            ports: self.ports(writer, rules).0,
            destinations: addresses(writer, rules, |clause| &clause.to),
            outcomes: writer.push(&Vec::from_iter(rules.clauses.iter().map(outcome))).0,
            ..Zeroable::zeroed()
        }
    }

    /// Writes the tries of ports for each class of link. A class's tries lead only to the clauses that apply on it.
    fn ports(&self, writer: &mut Writer, rules: &Rules) -> Entry {
        let (partition, mut written) = (rules.classify_ports(), HashMap::new());
        let mut write = |applying: &ClauseSet| -> PortTries {
            let record = |(clauses, fallback): &(ClauseSet, usize)| {
                let clauses = clauses & applying;
                let needs_destination =
                    clauses.ones().any(|clause| rules.clauses[clause].to != Addresses::Any).into();
                class(
                    writer,
                    &clauses,
                    Class { fallback: self.outcomes[*fallback], needs_destination, ..Class::zeroed() },
                )
            };
            let records: Vec<_> = partition.classes().iter().map(record).collect();
            std::array::from_fn(|protocol| {
                let runs = partition.within(ProtoPort::all_of(protocol as u8));
                writer.trie(
                    runs.map(|(range, class)| (range.first.port.into(), records[class])),
                    u16::MAX.into(),
                )
            })
        };
        let tries = |&link| {
            let applying = (0..rules.clauses.len()).filter(|&clause| rules.clauses[clause].applies_on(link));
            *written.entry(applying.collect()).or_insert_with_key(&mut write)
        };
        let tries: Vec<_> = self.links.iter().flat_map(tries).collect();
        writer.push(&tries)
    }
}

fn addresses(writer: &mut Writer, rules: &Rules, side: fn(&Clause) -> &Addresses) -> AddressTrie {
    let partition = &rules.classify_addresses(0..rules.clauses.len(), side);
    let records = partition.classes().iter().map(|clauses| class(writer, clauses, Class::zeroed()));
    let records = &records.collect::<Vec<_>>();
    writer.address_trie(|family| {
        partition.within(family).map(move |(range, class)| (range.first, records[class]))
    })
}

fn class(writer: &mut Writer, clauses: &ClauseSet, mut class: Class) -> Entry {
    // Words past the last clause are never read.
    let mut words = vec![0_u64; clauses.maximum().map_or(1, |last| last / 64 + 1)];
    for clause in clauses.ones() {
        words[clause / 64] |= 1 << (clause % 64);
        class.summary |= 1 << (clause / 64);
    }
    let record = writer.push(&[Class { first_word: words[0], ..class }]);
    writer.push(&words[1..]);
    record
}
