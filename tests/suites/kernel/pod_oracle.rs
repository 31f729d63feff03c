//! Random policies on two nodes: for what their pods and processes send, the oracle, `explain` and the kernel agree.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::process::Command;
use std::rc::Rc;
use std::time::Instant;

use fastrand::Rng;
use rolewall_lab::oracle::{Node, Ports, Probe, World};
use rolewall_lab::packets::{Packet, SYN, TCP, WHOLE_PACKETS};
use rolewall_lab::traffic::ip;
use rolewall_lab::*;
use serde_json::Value;

on_each_backend!(the_kernel_agrees_with_the_oracle);

const NODES: [Addresses; 2] = [CONTROLLER, WORKER];
const PODS_PER_NODE: usize = 3;
/// Each packet has this length plus its number, as NAT leaves nothing else of it as it was.
const FIRST_LENGTH: usize = 200;

/// Notes each packet that has passed the firewall, and drops it so that nothing answers.
const WITNESS: &str = "
    table inet witness {
        set passed { typeof meta length; flags dynamic; }
        chain late { type filter hook input priority 500; iif != lo meta length 200-1000 meta l4proto { tcp, udp } add @passed { meta length } drop; }
    }";

fn pod_addresses(node: usize, host: usize) -> [String; 2] {
    [format!("10.244.{node}.{host}"), format!("fd44:0:0:{node}::{host}")]
}

/// A packet to one of the nodes.
#[derive(Debug)]
struct Case {
    sender: usize,
    /// The position of the pod that sends it, or `None` for a process of the node.
    pod: Option<usize>,
    receiver: usize,
    probe: Probe,
}

fn worlds() -> impl Iterator<Item = (u64, World, Vec<Case>)> {
    let node = |number: usize| Node {
        pool: None,
        addresses: NODES[number].map(ip).into(),
        pod_cidrs: pod_addresses(number, 0)
            .iter()
            .zip([24, 64])
            .map(|(first, length)| format!("{first}/{length}").parse().unwrap())
            .collect(),
    };
    let pods = (0..2 * PODS_PER_NODE)
        .map(|pod| (pod % 2, pod_addresses(pod % 2, 2 + pod / 2).map(|address| ip(&address)).into()));
    let (nodes, pods) = ([node(0), node(1)], Vec::from_iter(pods));
    (0..rounds(24) as u64).map(move |round| {
        let seed = seed() << 32 | round;
        let world = World::random_cluster(&mut Rng::with_seed(seed), &nodes, &pods);
        let senders = [(0, None), (1, None)]
            .into_iter()
            .chain(pods.iter().enumerate().map(|(pod, (node, _))| (*node, Some(pod))));
        let mut cases = Vec::new();
        for (sender, pod) in senders {
            for receiver in (0..2).filter(|&receiver| pod.is_some() || receiver != sender) {
                for (family, (protocol, port)) in
                    (0..2).flat_map(|family| World::CLUSTER_PORTS.map(|port| (family, port)))
                {
                    let from = pod.map_or(nodes[sender].addresses[family], |pod| pods[pod].1[family]);
                    let to = nodes[receiver].addresses[family];
                    let link = if sender == receiver { "pod0" } else { "eth0" };
                    let probe = Probe { link, ..Probe::new(from, to, protocol, port) };
                    cases.push(Case { sender, pod, receiver, probe });
                }
            }
        }
        (seed, world, cases)
    })
}

impl Case {
    /// A receiver that denies a node cannot tell that node's masqueraded pods from it.
    fn is_meant_to_pass(&self, world: &World, is_masqueraded: bool) -> bool {
        let is_hidden = is_masqueraded && self.pod.is_some() && self.sender != self.receiver;
        world.at_node(self.receiver).evaluate(&self.probe).reason.is_none()
            && (!is_hidden || self.passes_as_its_node(world))
    }

    fn passes_as_its_node(&self, world: &World) -> bool {
        let from: IpAddr = ip(NODES[self.sender][usize::from(self.probe.to.is_ipv6())]);
        world
            .at_node(self.receiver)
            .after_masquerade()
            .evaluate(&Probe { from, ..self.probe })
            .reason
            .is_none()
    }

    fn passes(&self, world: &World, is_masqueraded: bool) -> bool {
        let is_stopped_by_its_node = self.pod.is_some()
            && self.sender != self.receiver
            && world.at_node(self.receiver).at_the_sender().evaluate(&self.probe).reason.is_some();
        self.is_meant_to_pass(world, is_masqueraded) && !is_stopped_by_its_node
    }
}

fn the_kernel_agrees_with_the_oracle(backend: Backend) {
    let lab = Lab::new();
    let nodes = NODES.map(|addresses| lab.machine("node", addresses));
    let pods = [0, 1].map(|number| {
        let [gateway, first] = [1, 2].map(|host| pod_addresses(number, host).map(|address| &*address.leak()));
        let (node, other) = (&nodes[number], NODES[1 - number]);
        let pods = lab.pod(node, first, gateway);
        node.route_through(other);
        node.nft(WITNESS);
        // A packet that waits for a neighbour would arrive after the count.
        assert!((0..2).all(|family| pods.pings(gateway[family], true) && node.pings(other[family], true)));
        pods
    });
    let raw = |host: &Host| ["0.0.0.0", "::"].map(|any| host.raw(any, WHOLE_PACKETS));
    let (of_nodes, of_pods) = (nodes.each_ref().map(raw), pods.each_ref().map(raw));
    let agents = [0, 1].map(|number| {
        nodes[number]
            .agent(backend)
            .with_objects(&objects::list(&[]))
            .with_arguments(&[&format!("--node-name=node-{number}")])
            .start()
    });

    let mut kinds = BTreeSet::new();
    let steps = worlds().flat_map(|(seed, world, cases)| {
        let cases = Rc::new(cases);
        as_pods_come_and_go(seed, world)
            .into_iter()
            .enumerate()
            .map(move |(step, world)| (seed, step, world, cases.clone()))
    });
    for (round, (seed, step, world, cases)) in steps.enumerate() {
        let is_masqueraded = seed % 3 != 0;
        for (node, agent) in nodes.iter().zip(&agents) {
            node.nft(&format!(
                "flush set inet witness passed\n{MASQUERADE}\ndelete table inet cni\n{}",
                if is_masqueraded { MASQUERADE } else { "" }
            ));
            // With no NAT to move it, a flow is lost if masquerade has given its port to an earlier one.
            node.sh("conntrack -F");
            if step == 0 {
                write(&agent.launch.nodes, world.nodes_text());
                agent.set_policy(&world.policy_text());
            }
            set_objects(agent, &world, round);
        }
        let dropped = || {
            agents
                .iter()
                .map(|agent| agent.counts().drops().iter().map(|(_, packets)| packets).sum::<u64>())
                .sum::<u64>()
        };
        let (before, mut expected) = (dropped(), BTreeSet::new());
        for (number, case) in cases.iter().enumerate() {
            let Probe { from, to, protocol, port, .. } = case.probe;
            let ports = [1024 + (round % 200) as u16 * 256 + number as u16, port];
            let packet = |data: &[u8]| {
                if protocol == TCP {
                    Packet::tcp(from, to, ports, SYN, data)
                } else {
                    Packet::udp(from, to, ports, data)
                }
            };
            let packet = packet(&vec![0; FIRST_LENGTH + number - packet(&[]).bytes().len()]);
            let sockets = if case.pod.is_some() { &of_pods } else { &of_nodes };
            // It fails if the sender's own node drops the packet.
            let _ = sockets[case.sender][usize::from(to.is_ipv6())].0.send_to(&packet.bytes(), (to, 0));
            let passes = case.passes(&world, is_masqueraded);
            expected.extend(passes.then_some(number));
            kinds.insert((case.pod.is_some(), case.sender == case.receiver, passes));
        }
        // The wait ends early, so that the checks below can say which packet is missing.
        let (mut passed, started) = (BTreeSet::new(), Instant::now());
        wait_until("each packet has passed or is counted", || {
            passed = nodes.iter().flat_map(witnessed).collect();
            passed.len() + (dropped() - before) as usize >= cases.len() || started.elapsed() > PATIENCE / 2
        });
        let wrong: Vec<_> = passed
            .symmetric_difference(&expected)
            .map(|&number| (&cases[number], passed.contains(&number)))
            .collect();
        let context = format!(
            "seed {seed:#x}, step {step}\n{}{}\n{}",
            world.policy_text(),
            world.nodes_text(),
            world.objects_text()
        );
        assert!(
            wrong.is_empty(),
            "with masquerade {is_masqueraded}, the kernel differs in {wrong:?}\n{context}"
        );
        assert_eq!(passed.len() + (dropped() - before) as usize, cases.len(), "{context}");
    }
    assert_eq!(kinds.len(), 6, "the cases meet only {kinds:?}");
}

/// The world with all its pods, and then twice with some of them.
fn as_pods_come_and_go(seed: u64, world: World) -> [World; 3] {
    let mut worlds = [world.clone(), world.clone(), world];
    let mut rng = Rng::with_seed(seed);
    worlds[1..].iter_mut().for_each(|world| world.pods.retain(|_| rng.bool()));
    worlds
}

/// The agent may have nothing to apply. So the list has an object that it cannot read, and which it names when it is done.
fn set_objects(agent: &Agent, world: &World, round: usize) {
    let (mut list, name) =
        (serde_json::from_str::<Value>(&world.objects_text()).unwrap(), format!("round-{round}-ends"));
    let mut unreadable = objects::pod(&format!("default/{name}"), "node-0", &[]);
    unreadable["spec"] = 0.into();
    list["items"].as_array_mut().unwrap().push(unreadable);
    write(&agent.launch.objects(), list.to_string());
    wait_until("the agent has the objects", || agent.status().to_string().contains(&name));
}

fn witnessed(node: &Host) -> Vec<usize> {
    let listing = node.sh("nft list set inet witness passed");
    let elements = listing.split_once("elements").map_or("", |(_, rest)| rest);
    let lengths = elements.split(|c: char| !c.is_ascii_digit()).filter_map(|word| word.parse::<usize>().ok());
    lengths.map(|length| length - FIRST_LENGTH).collect()
}

#[test]
fn explain_agrees_with_the_oracle() {
    let folder = Lab::new().bare_host("operator").folder;
    for (seed, world, cases) in worlds() {
        for (name, text) in [
            ("policy", world.policy_text()),
            ("nodes", world.nodes_text()),
            ("objects", world.objects_text()),
        ] {
            write(&folder.join(name), text);
        }
        for case in Rng::with_seed(seed).choose_multiple(cases.iter(), 24) {
            let Probe { from, protocol, port, link, .. } = case.probe;
            let from = match case.pod.map(|pod| &world.pods[pod]) {
                Some(pod) if from.is_ipv4() => format!("{}/{}", pod.namespace, pod.name),
                _ => from.to_string(),
            };
            let arguments = format!(
                "explain --output=json --policy=policy --nodes=nodes --objects=objects --node=node-{} --from={from} --interface={link} --port={}",
                case.receiver,
                Ports::Range(protocol, port, port)
            );
            let output =
                Command::new(binary()).args(arguments.split(' ')).current_dir(&folder).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
            let context = format!(
                "seed {seed:#x}, {case:?}\n{answer}\n{}{}",
                world.policy_text(),
                world.objects_text()
            );
            let is_allowed = answer["verdict"] == "allow";
            assert_eq!(is_allowed, case.is_meant_to_pass(&world, false), "{context}");
            assert_eq!(
                is_allowed && answer["note"] != "denied-if-masqueraded",
                case.is_meant_to_pass(&world, true),
                "{context}"
            );
            assert_eq!(answer["rule"], world.at_node(case.receiver).evaluate(&case.probe).rule, "{context}");
        }
    }
}
