//! `matrix` and `diff` against the oracle, in small random worlds.

use std::net::IpAddr;

use fastrand::Rng;
use ipnet::IpNet;
use rolewall_lab::oracle::comparison::{Limit, Receiver, entry_fits, entry_holds, probes, receivers};
use rolewall_lab::oracle::{Probe, World};
use rolewall_lab::{rounds, seed};
use serde_json::Value;

use crate::Desk;

/// The worlds that give a row's names their meanings, by the tag that a name may have.
struct Meanings(Vec<(String, World)>);

impl Meanings {
    fn of(sides: &[(&str, &World)]) -> Self {
        let views = |&(tag, world): &(&str, &World)| {
            [
                (tag.into(), world.enforced().unwrap_or(world.audited())),
                (format!("{tag} Audit"), world.audited()),
            ]
        };
        Self(sides.iter().flat_map(views).collect())
    }

    fn worlds<'a>(&'a self, word: &'a str) -> impl Iterator<Item = (&'a str, &'a World)> {
        let (name, tag) = word.strip_suffix(')').and_then(|w| w.split_once(" (")).unwrap_or((word, ""));
        self.0.iter().filter(move |(known, _)| tag.is_empty() || known == tag).map(move |(_, w)| (name, w))
    }

    fn holds_address(&self, word: &str, address: IpAddr) -> bool {
        let literal = word.parse::<IpNet>().or(word.parse::<IpAddr>().map(IpNet::from)).ok();
        let named = || self.worlds(word).find_map(|(name, world)| world.peer_holds(name, address));
        literal.map(|cidr| cidr.contains(&address)).or_else(named).expect(word)
    }

    fn holds_receiver(&self, word: &str, receiver: &Receiver) -> bool {
        let is_named = match receiver {
            Receiver::Node(number) => word == format!("node-{number}"),
            Receiver::Machine(own) => {
                word.strip_prefix("machines in ").is_some_and(|c| self.holds_address(c, *own))
            }
            Receiver::Told(role) => word == format!("--role {role}"),
        };
        is_named || word == "every node" || self.worlds(word).any(|(name, w)| w.has_role(receiver, name))
    }

    fn holds_probe(&self, row: &Value, probe: &Probe) -> bool {
        (row["direction"] == "egress") == probe.is_egress
            && holds(&row["ports"], |entry| entry_holds(entry, probe))
            && (row["interfaces"].is_null()
                || holds(&row["interfaces"], |entry| entry_fits(entry, probe.link)))
            && holds(&row["from"], |word| self.holds_address(word, probe.from))
            && holds(&row["to"], |word| self.holds_destination(word, probe))
    }

    fn holds_destination(&self, word: &str, probe: &Probe) -> bool {
        if let Some(word) = word.strip_suffix(" on self") {
            probe.is_local && self.holds_address(word, probe.to)
        } else if let Some(word) = word.strip_suffix(" beyond self") {
            !probe.is_local && self.holds_address(word, probe.to)
        } else if word == "self" {
            probe.is_local
        } else {
            self.holds_address(word, probe.to) && !(word.starts_with("pods") && probe.is_local)
        }
    }
}

fn holds(description: &Value, word_holds: impl Fn(&str) -> bool) -> bool {
    let any =
        |key| description[key].as_array().unwrap().iter().any(|word| word_holds(word.as_str().unwrap()));
    any("include") && !any("except")
}

fn rows(desk: &Desk, command: &str) -> Vec<Value> {
    desk.json(command)["rows"].as_array().unwrap().clone()
}

/// A change, with the limits before and after it as a row gives them.
type Change<'a> = (&'a str, Option<&'a str>, Option<&'a str>);

/// What `diff` should say of a packet at `receiver`.
fn changes_at(sides: [&World; 2], receiver: &Receiver) -> impl Fn(&Probe) -> Vec<Change<'static>> + use<> {
    let enforced = sides.map(|world| world.enforced().map(|world| world.passes_at(receiver)));
    let audited = sides.map(|world| world.audited().passes_at(receiver));
    let change = |passes: [Option<Limit>; 2]| match passes {
        [None, Some(limit)] => Some((0, None, limit)),
        [Some(_), None] => Some((1, None, None)),
        [Some(old), Some(new)] if old != new => Some((2, old, new)),
        _ => None,
    };
    move |probe| {
        let real = change(
            enforced.each_ref().map(|passes| passes.as_ref().map_or(Some(None), |passes| passes(probe))),
        );
        let would =
            change(audited.each_ref().map(|passes| passes(probe))).filter(|&would| Some(would) != real);
        let names =
            [["opens", "closes", "changes-limit"], ["would-open", "would-close", "would-change-limit"]];
        let named = names.into_iter().zip([real, would]);
        named.filter_map(|(names, change)| change.map(|(kind, old, new)| (names[kind], old, new))).collect()
    }
}

#[test]
fn a_diff_holds_exactly_the_packets_whose_fate_changes() {
    let (desk, mut rng, rounds) = (Desk::new(), Rng::with_seed(seed()), rounds(100));
    let mut differing = 0;
    for round in 0..rounds {
        let old = World::small(&mut rng);
        let (mut new, is_reworded) = (old.clone(), rng.u8(..3) == 0);
        for _ in 0..rng.usize(2..5) {
            if is_reworded || rng.u8(..4) == 0 { new.reword(&mut rng) } else { new.change(&mut rng) }
        }
        desk.write("old.yaml", old.policy_text());
        desk.write("new.yaml", new.policy_text());
        desk.write("nodes.yaml", old.nodes_text());
        let found = rows(&desk, "diff old.yaml new.yaml --nodes nodes.yaml");
        let story = || {
            let table = desk.run("diff old.yaml new.yaml --nodes nodes.yaml").out;
            format!(
                "round {round}\n{}\n{}\n{}\n{table}",
                old.policy_text(),
                new.policy_text(),
                old.nodes_text()
            )
        };

        let (meanings, mut differs) = (Meanings::of(&[("new", &new), ("old", &old)]), false);
        let probes = probes(&[&old, &new]);
        for receiver in receivers(&[&old, &new]) {
            let is_here = |row: &&Value| holds(&row["on"], |word| meanings.holds_receiver(word, &receiver));
            let here: Vec<_> = found.iter().filter(is_here).collect();
            let changes = changes_at([&old, &new], &receiver);
            for &probe in &probes {
                let expected = changes(&probe);
                differs |= !expected.is_empty();
                let said = here.iter().filter(|row| meanings.holds_probe(row, &probe));
                let said: Vec<_> = said
                    .map(|row| {
                        (row["change"].as_str().unwrap(), row["oldLimit"].as_str(), row["limit"].as_str())
                    })
                    .collect();
                assert!(said == expected, "{said:?} of {probe:?} at {receiver:?}, {}", story());
            }
        }
        assert_eq!(!found.is_empty(), differs, "{}", story());
        if is_reworded {
            assert!(found.is_empty() && rows(&desk, "diff old.yaml new.yaml").is_empty(), "{}", story());
        }
        differing += usize::from(differs);
    }
    assert!((rounds / 4..=rounds * 3 / 4).contains(&differing), "{differing} of {rounds} differed");
}

#[test]
fn a_matrix_holds_exactly_the_packets_that_pass() {
    let (desk, mut rng, mut outcomes) = (Desk::new(), Rng::with_seed(seed()), [0, 0]);
    for round in 0..rounds(60) {
        let world = World::small(&mut rng);
        desk.write("policy.yaml", world.policy_text());
        desk.write("nodes.yaml", world.nodes_text());
        let found = rows(&desk, "matrix --policy policy.yaml --nodes nodes.yaml");
        let (meanings, shown) = (Meanings::of(&[("", &world)]), world.enforced().unwrap_or(world.audited()));
        for role in &world.roles {
            let receiver = Receiver::Told(role.name.clone());
            let here: Vec<_> = found.iter().filter(|row| row["on"]["include"][0] == role.name).collect();
            let (passes, filters_egress) =
                (shown.passes_at(&receiver), here.iter().any(|r| r["direction"] == "egress"));
            for probe in probes(&[&world]) {
                let rows = here.iter().filter(|row| meanings.holds_probe(row, &probe));
                let unfiltered = (probe.is_egress && !filters_egress).then_some(None);
                let said: Vec<_> = rows.map(|row| row["limit"].as_str()).chain(unfiltered).collect();
                let expected = Vec::from_iter(passes(&probe));
                assert_eq!(said, expected, "round {round}: {probe:?} at {receiver:?} in {world:?}: {here:?}");
                outcomes[expected.len()] += usize::from(!probe.is_egress);
            }
        }
    }
    assert!(outcomes[1] * 50 > outcomes[0], "too little passed: {outcomes:?}");
}
