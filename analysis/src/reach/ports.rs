//! Cutting protocols and ports into atoms, and putting sets of those into words.

use std::collections::BTreeSet;

use indexmap::IndexSet;
use rolewall_policy::net::{
    ICMP, ICMPV6, Key, ProtoPort, Range, RangeSet, WITH_TYPES, cluster_ports, parse_ports, port_words,
};

use super::atoms::{Atoms, without};
use super::side::Side;
use super::vocabulary::{NamedSet, Vocabulary, Word};

fn named(word: &str) -> RangeSet<ProtoPort> {
    parse_ports(word).into_iter().flatten().collect()
}

pub fn atoms(sides: &[Side<'_>]) -> Atoms<ProtoPort> {
    // Plans count drops on the cluster's own ports apart, so their clauses end there too.
    let fixed: Vec<_> = port_words().map(named).chain([cluster_ports()]).collect();
    let of_rules = sides.iter().flat_map(Side::rules).map(|rule| &rule.ports);
    let of_rules =
        of_rules.chain(sides.iter().flat_map(|side| &side.published).map(|opening| &opening.ports));
    let mut layers: IndexSet<_> = of_rules.chain(&fixed).collect();
    let types = split_types(layers.iter().flat_map(|ports| ports.iter()));
    let types: Vec<_> = types.into_iter().map(|codes| RangeSet::from_iter([codes])).collect();
    layers.extend(&types);
    Atoms::new(layers.into_iter())
}

/// The ICMP types of which `ranges` hold only some codes.
fn split_types(ranges: impl Iterator<Item = Range<ProtoPort>>) -> BTreeSet<Range<ProtoPort>> {
    let inner_ends = ranges.flat_map(|Range { first, last }| {
        [
            (first != first.with_any_code().first).then_some(first),
            (last != last.with_any_code().last).then_some(last),
        ]
    });
    inner_ends
        .flatten()
        .filter(|end| WITH_TYPES.contains(&end.protocol))
        .map(ProtoPort::with_any_code)
        .collect()
}

pub fn vocabulary(atoms: &Atoms<ProtoPort>) -> Vocabulary<'_> {
    let set = |word| atoms.set(named(word).iter());
    let mut names: Vec<_> = port_words().map(|word| NamedSet::new(word, set(word))).collect();
    names.push(NamedSet::new("icmp (not ping)", without(&set("icmp"), &set("ping"))));
    let types = split_types(atoms.runs().iter().map(|&(run, _)| run));
    names.extend(types.into_iter().map(|codes| NamedSet::new(icmp_entry(codes), atoms.set([codes]))));
    Vocabulary::new(names, |set, most| Some(atoms.ranges(set).flat_map(words).take(most).collect()))
}

fn words(range: Range<ProtoPort>) -> impl Iterator<Item = Word> {
    (range.first.protocol..=range.last.protocol).flat_map(move |protocol| {
        let whole = ProtoPort::all_of(protocol);
        let part @ Range { first, last } = range.clipped(whole);
        match protocol {
            _ if part == whole => vec![Word::plain(format!("ip/{protocol}"))],
            ICMP | ICMPV6 => icmp_parts(part).map(icmp_entry).map(Word::plain).collect(),
            _ if first == last => vec![Word::plain(first.to_string())],
            // A range is two numbers to read, so `tcp except 22/tcp` wins over the ranges on each side.
            _ => vec![Word { text: format!("{}-{last}", first.port), cost: 2 }],
        }
    })
}

/// Cuts a range into whole types and single codes, as a policy cannot spell a range of either.
pub fn icmp_parts(range: Range<ProtoPort>) -> impl Iterator<Item = Range<ProtoPort>> {
    let starting_at = move |first: ProtoPort| {
        let codes = first.with_any_code();
        if codes.first == first && codes.last <= range.last { codes } else { Range::one(first) }
    };
    std::iter::successors(Some(starting_at(range.first)), move |part| {
        part.last.next().filter(|&next| next <= range.last).map(starting_at)
    })
}

/// Spells one code, or all of one type. Unlike a packet's own text, it never says `ping`, which is more than either.
pub fn icmp_entry(Range { first, last }: Range<ProtoPort>) -> String {
    let (name, [message_type, code]) =
        (if first.protocol == ICMP { "icmp" } else { "icmpv6" }, first.port.to_be_bytes());
    if first == last { format!("{name}/{message_type}/{code}") } else { format!("{name}/{message_type}") }
}
