//! Each profile and add-on opens only what its description says.
//!
//! A description's sentences read "Nodes and pods reach 22 and 53/udp on controllers."

use std::collections::BTreeSet;
use std::path::Path;

use rolewall_lab::kubernetes::repository;
use rolewall_lab::oracle::Probe;
use rolewall_lab::oracle::comparison::entry_holds;
use rolewall_lab::packets::{ICMP, ICMPV6, Packet, SCTP, SYN, TCP, UDP, words};
use rolewall_lab::profiles::FAR_POD;
use rolewall_lab::traffic::ip;
use rolewall_lab::*;

on_each_backend!(only_what_is_described_is_open);

const ADDRESSES: &str = "--role controller=10.20.0.0/28,fd20::/124 --role worker=10.20.1.0/24,fd20::1:0/112 \
    --network pods=10.244.0.0/16,fd44::/32 --network services=10.96.0.0/12,fd96::/112 \
    --network admins=10.20.8.0/24 --network clients=10.20.10.0/24 --network vips=10.20.13.0/24 \
    --network upstreams=10.20.12.0/24 --network joining=10.20.11.0/24";
const FLOATING: Addresses = ["10.20.7.1", "fd20::7:1"];
/// NAT leads the first to the pod. The second is on the link where kube-proxy puts them for IPVS.
const CLUSTER_IP: Addresses = ["10.96.0.80", "fd96::80"];
const IPVS_ADDRESS: Addresses = ["10.96.0.81", "fd96::81"];
const SECOND_POD: Addresses = ["10.244.0.3", "fd44::3"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    /// It has no name in the policy, and sends through the node whatever the destination.
    Stranger,
    Worker,
    /// It arrives by the uplink, as on a network with no overlay.
    FarPod,
    OwnPod,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Destination {
    Node,
    Floating,
    PodGateway,
    ClusterIp,
    IpvsAddress,
    Pod,
}

/// Notes each packet that has passed all of the firewall, by the number in its hardware source, and drops it.
const WITNESS: &str = "
    table inet witness {
        set passed { typeof ether saddr; flags dynamic; size 65535; }
        chain note { ether saddr & 00:00:00:ff:00:00 == 00:00:00:aa:00:00 add @passed { ether saddr } drop; }
        chain input { type filter hook input priority 500; jump note; }
        chain forward { type filter hook forward priority 500; jump note; }
        chain proxy {
            type nat hook prerouting priority dstnat
            ip daddr 10.96.0.80 dnat ip to 10.244.0.3
            ip6 daddr fd96::80 dnat ip6 to fd44::3
        }
    }";

/// A pod's way to other pods is no uplink, so it is open whatever the policy says.
fn is_beyond_the_policy(from: Source, to: Destination) -> bool {
    from == Source::OwnPod && matches!(to, Destination::Pod | Destination::ClusterIp)
}

struct BuiltIn {
    name: String,
    text: String,
}

fn built_in(folder: &str) -> Vec<BuiltIn> {
    let read = |path: &Path| BuiltIn {
        name: path.file_stem().unwrap().to_str().unwrap().into(),
        text: std::fs::read_to_string(path).unwrap(),
    };
    let files = std::fs::read_dir(repository().join("deploy/chart").join(folder)).unwrap();
    files.map(|file| read(&file.unwrap().path())).collect()
}

impl BuiltIn {
    fn describes(&self, from: Source, to: Destination, role: &str, probe: &Probe) -> bool {
        let (_, rest) = self.text.split_once("rolewall.dev/description: ").unwrap();
        let lines = rest.lines().skip(1).take_while(|line| line.starts_with("      "));
        let description = lines.map(str::trim).collect::<Vec<_>>().join(" ").to_lowercase() + " ";
        let sources: &[&str] = match from {
            Source::Stranger => &["anyone"],
            // The packet may be a masqueraded pod's, which only the worker itself can tell.
            Source::Worker if to == Destination::Node => &["anyone", "nodes", "workers", "pods"],
            Source::Worker => &["anyone", "nodes", "workers"],
            // Only the pod's own node knows which workloads it is in.
            Source::FarPod if to == Destination::Node => &["anyone", "pods", "etcd-clients"],
            Source::FarPod | Source::OwnPod => &["anyone", "pods"],
        };
        let destinations = match to {
            Destination::Node | Destination::Floating | Destination::PodGateway => {
                vec!["every node".into(), format!("{role}s")]
            }
            Destination::ClusterIp | Destination::IpvsAddress => vec!["services".into()],
            Destination::Pod => vec!["pods".into(), format!("{role}s' pods")],
        };
        let holds = |entry: &str| match entry {
            "anything" => true,
            _ if entry.ends_with(|c: char| c.is_ascii_digit()) => entry_holds(&format!("{entry}/tcp"), probe),
            _ => entry_holds(entry, probe),
        };
        description.split(". ").any(|sentence| {
            let Some((who, rest)) = sentence.split_once(" reach ").or(sentence.split_once(" reaches "))
            else {
                return false;
            };
            let (ports, whom) = rest.split_once(" on ").expect(sentence);
            listed(who).any(|word| sources.contains(&word))
                && listed(whom).any(|word| destinations.iter().any(|name: &String| name == word))
                && listed(ports).any(holds)
        })
    }
}

fn listed(words: &str) -> impl Iterator<Item = &str> {
    words.split(" and ").flat_map(|part| part.split(", "))
}

/// Each end of every range that any of the files has, and each kind of protocol.
fn services<'a>(files: impl Iterator<Item = &'a BuiltIn>) -> BTreeSet<(u8, u16)> {
    let mut services = BTreeSet::from([(TCP, 7777), (UDP, 7777), (SCTP, 7777), (ICMP, 0)]);
    services.extend([4, 47, 50, 51, 112].map(|portless| (portless, 0)));
    for word in files.flat_map(|file| file.text.split([' ', ',', '[', ']'])) {
        for (suffix, protocol) in [("/tcp", TCP), ("/udp", UDP)] {
            let ends = word.strip_suffix(suffix).into_iter().flat_map(|range| range.split('-'));
            services.extend(ends.map(|port| (protocol, port.parse().expect(word))));
        }
    }
    services
}

fn only_what_is_described_is_open(backend: Backend) {
    for (role, own, worker) in [("controller", CONTROLLER, WORKER), ("worker", WORKER, FAR_WORKER)] {
        std::thread::spawn(move || sweep(backend, role, own, worker)).join().unwrap();
    }
}

fn sweep(backend: Backend, role: &str, own: Addresses, worker: Addresses) {
    let lab = Lab::new();
    let (node, sender) = (lab.bare_host("node"), lab.bare_host("sender"));
    node.cable("eth0", &sender, "eth0");
    node.join("eth0", own);
    node.address("eth0", &FLOATING);
    node.sh("ip link add kube-ipvs0 up type bridge; ip route add default dev eth0; ip -6 route add default dev eth0");
    node.address("kube-ipvs0", &IPVS_ADDRESS);
    let pod = lab.pod(&node, POD, POD_GATEWAY);
    node.sh(
        "ip link add pod1 up type bridge; ip route add 10.244.0.3 dev pod1; ip route add fd44::3 dev pod1
             ip route add 10.244.2.0/24 dev eth0; ip route add fd44:0:0:2::/64 dev eth0",
    );
    node.nft(WITNESS);
    let wires = [(sender.wire("eth0"), node.mac("eth0")), (pod.wire("eth0"), node.mac("pod0"))];

    let (profiles, addons) = (built_in("profiles"), built_in("addons"));
    let sources = [
        (Source::Stranger, OUTSIDER),
        (Source::Worker, worker),
        (Source::FarPod, FAR_POD),
        (Source::OwnPod, POD),
    ];
    let destinations = [
        (Destination::Node, own),
        (Destination::Floating, FLOATING),
        (Destination::PodGateway, POD_GATEWAY),
        (Destination::ClusterIp, CLUSTER_IP),
        (Destination::IpvsAddress, IPVS_ADDRESS),
        (Destination::Pod, SECOND_POD),
    ];
    let mut probes = Vec::new();
    for (protocol, port) in services(profiles.iter().chain(&addons)) {
        for ((source, from), (destination, to)) in sources.iter().flat_map(|&s| destinations.map(|d| (s, d)))
        {
            for family in 0..2 {
                let (protocol, port) =
                    if protocol == ICMP { [(ICMP, 8), (ICMPV6, 128)][family] } else { (protocol, port) };
                let (from, to) = (ip(from[family]), ip(to[family]));
                probes.push((
                    source,
                    destination,
                    Probe { is_local: false, ..Probe::new(from, to, protocol, port) },
                ));
            }
        }
    }

    let agent = node.agent(backend).with_arguments(&["--interface=eth0"]).start();
    let base = profiles.iter().find(|profile| profile.name == "kubeadm").unwrap();
    let alone = profiles.iter().map(|profile| (profile.name.clone(), vec![profile]));
    let added = addons.iter().map(|addon| (format!("kubeadm --with {}", addon.name), vec![base, addon]));
    for (recipe, files) in alone.chain(added) {
        // In `gke`, every Node is a worker.
        let role = if recipe == "gke" { "worker" } else { role };
        agent.set_policy(&node.sh(&format!("{} init {recipe} {ADDRESSES}", binary().display())));
        node.sh("nft flush set inet witness passed");
        for (number, (source, _, probe)) in probes.iter().enumerate() {
            let (wire, mac) = &wires[usize::from(*source == Source::OwnPod)];
            let mut frame = first_packet(probe).frame(*mac);
            frame[9..12].copy_from_slice(&[0xaa, (number >> 8) as u8, number as u8]);
            wire.send(&frame);
        }

        let open: Vec<_> = crate::oracle::witnessed(&node, "passed").into_iter().map(|n| probes[n]).collect();
        let is_described = |&(from, to, probe): &(Source, Destination, Probe)| {
            is_beyond_the_policy(from, to) || files.iter().any(|file| file.describes(from, to, role, &probe))
        };
        let surprises: Vec<_> = open.iter().filter(|probe| !is_described(probe)).take(10).collect();
        assert!(surprises.is_empty(), "{recipe} on a {role} also opens {surprises:#?}");

        // Every profile opens its metrics, so this shows that probes arrive and are noted.
        for (source, destination) in
            sources[1..].iter().flat_map(|s| destinations[..3].iter().map(|d| (s.0, d.0)))
        {
            let scrapes = open
                .iter()
                .filter(|(from, to, probe)| (*from, *to, probe.port) == (source, destination, 9790));
            assert_eq!(scrapes.count(), 2, "{recipe} on a {role}: {source:?} to {destination:?}");
        }
    }
}

fn first_packet(&Probe { from, to, protocol, port, .. }: &Probe) -> Packet {
    let ports = [40000, port];
    match protocol {
        TCP => Packet::tcp(from, to, ports, SYN, &[]),
        UDP => Packet::udp(from, to, ports, b"probe"),
        SCTP => Packet::new(from, to, SCTP, &words(&[40000, port, 0, 0, 0, 0])),
        ICMP | ICMPV6 => Packet::icmp(from, to, [port as u8, 0], &[0; 8]),
        _ => Packet::new(from, to, protocol, &[0; 24]),
    }
}
