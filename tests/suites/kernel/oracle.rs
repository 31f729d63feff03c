//! Random policies and packets: the oracle, `explain` and the kernel must agree.

use std::collections::BTreeSet;
use std::process::Command;

use fastrand::Rng;
use rolewall_lab::oracle::{Ports, Probe, Verdict, World};
use rolewall_lab::packets::{ACK, ICMP, ICMPV6, Packet, SCTP, SYN, TCP, UDP, words};
use rolewall_lab::traffic::ip;
use rolewall_lab::*;

on_each_backend!(the_kernel_agrees_with_the_oracle);

const OWN: [&str; 2] = ["10.0.0.1", "fd00::1"];
const PROBES: usize = 400;

/// Notes each packet, by the number in its hardware source, as it leaves eBPF and as it leaves our
/// nftables rules. Then it drops it, so that nothing answers.
const WITNESS: &str = "
    table inet witness {
        set arrived { typeof ether saddr; flags dynamic; }
        set passed { typeof ether saddr; flags dynamic; }
        chain early { type filter hook prerouting priority -500; iifname eth0 add @arrived { ether saddr }; }
        chain late { type filter hook prerouting priority -160; iifname eth0 add @passed { ether saddr } drop; }
    }";

/// The same worlds and probes in every test.
fn cases() -> impl Iterator<Item = (u64, World, Vec<Probe>)> {
    (0..rounds(40) as u64).map(|round| {
        let seed = seed() << 32 | round;
        let mut rng = Rng::with_seed(seed);
        // The largest fill many words of a bit set, and several tiers of nftables maps.
        let most_rules = if round % 20 == 19 { 2048 } else { [200, 30, 10, 1][round as usize % 4] };
        let world = World::random(&mut rng, &OWN.map(ip), most_rules);
        let probes = (0..PROBES).map(|_| world.random_probe(&mut rng)).collect();
        (seed, world, probes)
    })
}

fn the_kernel_agrees_with_the_oracle(backend: Backend) {
    let lab = Lab::new();
    let (node, sender) = (lab.bare_host("node"), lab.bare_host("sender"));
    sender.set("ipv6/conf/default/disable_ipv6", "1");
    node.cable("eth0", &sender, "eth0");
    node.address("eth0", &OWN);
    node.nft(WITNESS);
    let (wire, mac) = (sender.wire("eth0"), node.mac("eth0"));
    let agent = node.agent(backend).with_arguments(&["--node-name=node-0", "--interface=eth0"]).start();

    let mut reasons = BTreeSet::new();
    for (seed, world, probes) in cases() {
        // The agent reads the Nodes no later than a policy that was written after them.
        write(&agent.launch.nodes, world.nodes_text());
        agent.set_policy(&world.policy_text());
        node.sh("nft 'flush set inet witness arrived; flush set inet witness passed'");

        let mut rng = Rng::with_seed(seed);
        let (mut expected, mut allowed) = (agent.counts(), BTreeSet::new());
        for (number, probe) in probes.iter().enumerate() {
            let mut frame = packet(probe, &mut rng).frame(mac);
            frame[9..12].copy_from_slice(&[0xaa, (number >> 8) as u8, number as u8]);
            wire.send(&frame);
            let verdict = world.judge(probe);
            expected.add(&verdict.series(), 1, frame.len() as u64 - 14);
            allowed.extend(verdict.reason.is_none().then_some(number));
            reasons.insert(verdict.reason);
        }

        let context = format!("seed {seed:#x}\n{}{}", world.policy_text(), world.nodes_text());
        agent.assert_counts(&expected, &context);
        let sets = if backend == Backend::Nftables { &["passed"][..] } else { &["arrived", "passed"] };
        for set in sets {
            let wrong: Vec<_> =
                witnessed(&node, set).symmetric_difference(&allowed).map(|&n| probes[n]).collect();
            assert!(wrong.is_empty(), "{set} differs in {wrong:?}\n{context}");
        }
    }
    assert_eq!(reasons.len(), 4, "the cases are too few to meet every outcome");
}

fn packet(&Probe { from, to, protocol, port, .. }: &Probe, rng: &mut Rng) -> Packet {
    // Lengths differ, so that the byte counts tell which packets were counted where.
    let data = vec![0; rng.usize(8..400)];
    let ports = [rng.u16(1024..), port];
    match protocol {
        TCP => Packet::tcp(from, to, ports, if rng.bool() { SYN } else { ACK }, &data),
        UDP => Packet::udp(from, to, ports, &data),
        SCTP => Packet::new(from, to, SCTP, &[words(&ports), data].concat()),
        ICMP | ICMPV6 => Packet::icmp(from, to, [port as u8, 0], &data),
        _ => Packet::new(from, to, protocol, &data),
    }
}

fn witnessed(node: &Host, set: &str) -> BTreeSet<usize> {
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
        let spelt = probes.iter().filter_map(|probe| match (probe.protocol, probe.port) {
            (TCP | UDP | SCTP, 0) => None,
            (protocol @ (TCP | UDP | SCTP), port) => Some((probe, Ports::Range(protocol, port, port))),
            (ICMP, 8) | (ICMPV6, 128) => Some((probe, Ports::Ping)),
            (ICMP | ICMPV6, _) => Some((probe, Ports::Icmp)),
            (protocol, _) => Some((probe, Ports::Protocol(protocol))),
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
            ]);
            let output = explain.output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            let answer: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
            let text = |key| answer[key].as_str().map(String::from);
            let verdict = Verdict {
                policy: text("policy").unwrap(),
                rule: text("rule").unwrap(),
                reason: text("reason"),
            };
            assert_eq!(verdict, world.judge(probe), "seed {seed:#x}, {probe:?}\n{}", world.policy_text());
            assert_eq!(answer["verdict"], if verdict.reason.is_none() { "allow" } else { "drop" });
        }
    }
}
