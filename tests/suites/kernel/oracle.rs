//! Random policies and packets: the oracle, `explain` and the kernel must agree.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::process::Command;
use std::time::Duration;

use fastrand::Rng;
use ipnet::IpNet;
use rolewall_lab::oracle::{LINKS, Ports, Probe, Verdict, World};
use rolewall_lab::packets::{ACK, ICMP, ICMPV6, Packet, SCTP, SYN, TCP, UDP, WHOLE_PACKETS, Wire, words};
use rolewall_lab::traffic::ip;
use rolewall_lab::*;

on_each_backend!(the_kernel_agrees_with_the_oracle);

const OWN: [&str; 2] = ["10.0.0.1", "fd00::1"];
/// What the node routes by its second link.
const BEHIND_THE_SECOND: [&str; 2] = ["10.0.128.0/17", "2001:db8::/32"];
const PROBES: usize = 400;
const AH: u8 = 51;
/// Ends the data of each packet that leaves, with its number after it.
const TAG: [u8; 2] = *b"rw";

/// Notes each packet, by the number in its hardware source, as it leaves eBPF and as it leaves our
/// nftables rules. Then it drops it, so that nothing answers.
const WITNESS: &str = "
    table inet witness {
        set arrived { typeof ether saddr; flags dynamic; }
        set passed { typeof ether saddr; flags dynamic; }
        chain early { type filter hook prerouting priority -500; iifname { eth0, wan10 } add @arrived { ether saddr }; }
        chain late { type filter hook prerouting priority -160; iifname { eth0, wan10 } add @passed { ether saddr } drop; }
    }";

/// The same worlds and probes in every test.
fn cases() -> impl Iterator<Item = (u64, World, Vec<Probe>)> {
    (0..rounds(40) as u64).map(|round| {
        let seed = seed() << 32 | round;
        let mut rng = Rng::with_seed(seed);
        // The largest fill many words of a bit set, and several tiers of nftables maps.
        // Older kernels take long over many overlapping rules, so a run of less effort has fewer.
        let sizes = [rounds(600).min(200), 30, 10, 1];
        let most_rules = if round % 20 == 19 { 2048 } else { sizes[round as usize % 4] };
        let world = World::random(&mut rng, &OWN.map(ip), most_rules);
        let probes = std::iter::repeat_with(|| world.random_probe(&mut rng))
            .filter(is_sendable)
            // What leaves for another node meets that node's rules too, which takes a test with two nodes.
            .filter(|probe| !(probe.is_egress && world.may_be_a_node(probe.to)))
            .map(on_its_route)
            .take(PROBES)
            .collect();
        (seed, world, probes)
    })
}

fn on_its_route(probe: Probe) -> Probe {
    let is_second = BEHIND_THE_SECOND.iter().any(|cidr| cidr.parse::<IpNet>().unwrap().contains(&probe.to));
    if probe.is_egress { Probe { link: LINKS[usize::from(is_second)], ..probe } } else { probe }
}

/// Whether the node can route it, and no packet in the other direction could make it a reply.
fn is_sendable(probe: &Probe) -> bool {
    let is_routable = |address| match address {
        IpAddr::V4(address) => (1..224).contains(&address.octets()[0]),
        IpAddr::V6(address) => address.to_bits() > 1,
    };
    let has_its_direction = match probe.protocol {
        TCP | UDP | SCTP => true,
        // eBPF leaves to nftables any answer from a host that a pod has asked.
        ICMP | ICMPV6 if probe.is_egress => {
            [8, 13, 128, 135, 200].contains(&probe.port) && OWN.map(ip).contains(&probe.from)
        }
        ICMP | ICMPV6 => true,
        portless => probe.is_egress == [47, 89, 112].contains(&portless),
    };
    let leaves = is_routable(probe.from) && is_routable(probe.to) && !OWN.map(ip).contains(&probe.to);
    // Linux on arm64 loses a carry in the checksum of such a header, and drops it before nftables.
    let has_bad_sum = cfg!(target_arch = "aarch64") && probe.from == ip("255.255.255.255");
    has_its_direction && (leaves || !probe.is_egress) && !has_bad_sum
}

fn the_kernel_agrees_with_the_oracle(backend: Backend) {
    let lab = Lab::new();
    let (node, sender) = (lab.bare_host("node"), lab.bare_host("sender"));
    sender.set("ipv6/conf/default/disable_ipv6", "1");
    LINKS.iter().for_each(|link| node.cable(link, &sender, link));
    node.address("eth0", &OWN);
    node.nft(WITNESS);
    for (link, [ipv4, ipv6]) in LINKS.into_iter().zip([["default"; 2], BEHIND_THE_SECOND]) {
        node.sh(&format!(
            "ip neighbour add 169.254.0.1 lladdr 02:00:00:00:00:ee dev {link}; ip route add {ipv4} via 169.254.0.1 dev {link} onlink
             ip neighbour add fe80::1 lladdr 02:00:00:00:00:ee dev {link}; ip route add {ipv6} via fe80::1 dev {link}"
        ));
    }
    let wires = LINKS.map(|link| (sender.wire(link), node.mac(link)));
    let raw = ["0.0.0.0", "::"].map(|any| node.raw(any, WHOLE_PACKETS));
    let far_ends = LINKS.map(|link| [0x0800, 0x86dd].map(|ethertype| sender.receiver(link, ethertype)));
    let agent = node
        .agent(backend)
        .with_arguments(&["--node-name=node-0", "--interface=eth0", "--interface=wan10"])
        .start();

    let (mut outcomes, mut false_hits) = (BTreeSet::new(), 0);
    for (seed, world, probes) in cases() {
        // The agent reads the Nodes no later than a policy that was written after them.
        write(&agent.launch.nodes, world.nodes_text());
        agent.set_policy(&world.policy_text());
        node.sh("nft 'flush set inet witness arrived; flush set inet witness passed'");

        let mut rng = Rng::with_seed(seed);
        let (mut expected, mut passed, mut left) =
            (agent.counts(), [BTreeSet::new(), BTreeSet::new()], BTreeSet::new());
        let fate_of = world.after_masquerade().views();
        for (number, probe) in probes.iter().enumerate() {
            let (packet, fate) = (packet(probe, number as u16, &mut rng), fate_of(probe));
            let link = usize::from(probe.link != LINKS[0]);
            if probe.is_egress {
                // It fails if nftables drops the packet.
                let _ = raw[usize::from(probe.to.is_ipv6())].0.send_to(&packet.bytes(), (probe.to, 0));
                left.extend(received(&far_ends[link][usize::from(probe.to.is_ipv6())]));
            } else {
                let (wire, mac) = &wires[link];
                let mut frame = packet.frame(*mac);
                frame[9..12].copy_from_slice(&[0xaa, (number >> 8) as u8, number as u8]);
                wire.send(&frame);
            }
            world.count(probe, &fate, packet.bytes().len() as u64, &mut expected);
            passed[usize::from(probe.is_egress)].extend(fate.passes().then_some(number));
            outcomes.extend(fate.enforced.map(|verdict| (probe.is_egress, "enforced", verdict.reason)));
            outcomes.extend(fate.audited.map(|verdict| (probe.is_egress, "audited", verdict.reason)));
        }

        let context = format!("seed {seed:#x}\n{}{}", world.policy_text(), world.nodes_text());
        agent.assert_counts(&expected, &context);
        left.extend(far_ends.iter().flatten().flat_map(received));
        if backend != Backend::Nftables {
            false_hits += witnessed(&node, "arrived").difference(&passed[0]).count();
        }
        for (name, found, expected) in
            [("left", left, &passed[1]), ("passed", witnessed(&node, "passed"), &passed[0])]
        {
            let wrong: Vec<_> = found.symmetric_difference(expected).map(|&n| probes[n]).collect();
            assert!(wrong.is_empty(), "{name} differs in {wrong:?}\n{context}");
        }
    }
    // eBPF drops all but what its filter of flows mistakes for a reply, which is a few packets in 100,000.
    assert!(false_hits <= 2 + rounds(1), "eBPF has left {false_hits} drops to nftables");
    // Four outcomes of ingress and two of egress, in each mode.
    assert!(outcomes.len() >= rounds(12).clamp(4, 12), "the cases meet only {outcomes:?}");
}

fn received(wire: &Wire) -> Vec<usize> {
    let frames = std::iter::from_fn(|| wire.receive_within(Duration::ZERO));
    let number = |frame: Vec<u8>| match frame[..] {
        [.., r, w, high, low] if [r, w] == TAG => Some(u16::from_be_bytes([high, low]).into()),
        _ => None,
    };
    frames.filter_map(number).collect()
}

fn packet(
    &Probe { is_egress, from, to, protocol, port, code, .. }: &Probe,
    number: u16,
    rng: &mut Rng,
) -> Packet {
    // Lengths differ, so that the byte counts tell which packets were counted where.
    let data = [vec![is_egress.into(); rng.usize(8..400)], TAG.into(), words(&[number])].concat();
    let ports = [rng.u16(1024..), port];
    match protocol {
        TCP => Packet::tcp(from, to, ports, if is_egress || rng.bool() { SYN } else { ACK }, &data),
        UDP => Packet::udp(from, to, ports, &data),
        SCTP => Packet::new(from, to, SCTP, &[words(&ports), data].concat()),
        ICMP | ICMPV6 => Packet::icmp(from, to, [port as u8, code], &data),
        // Newer kernels drop an IPv6 packet whose chain of headers is broken, so this header says that TCP follows.
        AH => Packet::new(from, to, AH, &[vec![TCP, 4], vec![0; 42], data].concat()),
        _ => Packet::new(from, to, protocol, &data),
    }
}

pub fn witnessed(node: &Host, set: &str) -> BTreeSet<usize> {
    let listing = node.sh(&format!("nft list set inet witness {set}"));
    let number = |rest: &str| usize::from_str_radix(&rest[..5].replace(':', ""), 16).unwrap();
    listing.split("02:00:00:aa:").skip(1).map(number).collect()
}

#[test]
fn explain_agrees_with_the_oracle() {
    let host = Lab::new().bare_host("operator");
    let (policy, nodes) = (host.folder.join("policy"), host.folder.join("nodes"));
    for (seed, world, probes) in cases() {
        write(&policy, world.policy_text());
        write(&nodes, world.nodes_text());
        let fate_of = world.views();
        let spelt = probes.iter().filter_map(|probe| match (probe.protocol, probe.port) {
            (TCP | UDP | SCTP, 0) => None,
            (protocol @ (TCP | UDP | SCTP), port) => Some((probe, Ports::Range(protocol, port, port))),
            (ICMP, 8) | (ICMPV6, 128) if probe.code == 0 => Some((probe, Ports::Ping)),
            (protocol @ (ICMP | ICMPV6), kind) => {
                Some((probe, Ports::Message(protocol, kind as u8, Some(probe.code))))
            }
            (protocol, _) => Some((probe, Ports::Protocol(protocol))),
        });
        // `explain` takes the node's own address as a peer to mean loopback, and the oracle a forgery.
        let spelt = spelt.filter(|(probe, _)| {
            let peer = if probe.is_egress { probe.to } else { probe.from };
            !peer.is_loopback() && !world.nodes[0].addresses.contains(&peer)
        });
        for (probe, port) in spelt.take(rounds(50)) {
            let mut explain = Command::new(binary());
            explain
                .args(["explain", "--output=json", "--node=node-0", "--policy"])
                .arg(&policy)
                .arg("--nodes")
                .arg(&nodes);
            explain.args([
                format!("--from={}", probe.from),
                format!("--to={}", probe.to),
                format!("--port={port}"),
                format!("--interface={}", probe.link),
            ]);
            explain.args(probe.is_egress.then_some("--egress"));
            let output = explain.output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            let answer: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
            let verdict = |of: &serde_json::Value| {
                let text = |key| of[key].as_str().map(String::from);
                Some(Verdict { policy: text("policy")?, rule: text("rule")?, reason: text("reason") })
            };
            let (fate, context) =
                (fate_of(probe), format!("seed {seed:#x}, {probe:?}\n{}", world.policy_text()));
            // These notes are about what the packet meets on its way, which takes a test with two nodes.
            if answer["note"] == "between-pods" || answer["note"] == "by-the-receivers-rules" {
                assert!(probe.is_egress || !probe.is_local, "{context}");
                continue;
            }
            assert_eq!(answer["verdict"], if fate.passes() { "allow" } else { "drop" }, "{context}");
            let audited = fate.audited.clone().filter(|audited| fate.passes() && audited.reason.is_some());
            assert_eq!(verdict(&answer["audit"]), audited, "{context}");
            // Where no Enforce rule is about egress, the Audit rule that decides is named.
            let is_undecided =
                fate.enforced.as_ref().is_none_or(|first| probe.is_egress && first.rule == "default");
            let named = verdict(&answer);
            assert!(
                named == fate.enforced || is_undecided && named == fate.audited,
                "{named:?}, {fate:?}, {context}"
            );
            let rule = world.rules.iter().find(|rule| answer["rule"] == rule.name);
            let limit = rule.and_then(|rule| rule.limit).filter(|_| answer["reason"].is_null());
            let description = rule.and_then(|rule| rule.description.as_deref());
            assert_eq!(
                (answer["limit"].as_str(), answer["description"].as_str()),
                (limit, description),
                "{context}"
            );
        }
    }
}
