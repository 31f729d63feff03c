//! The packet path, run on the host against tables that are lowered from the example policy.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep};
use rolewall_datapath::egress::{self, Step};
use rolewall_datapath::flow::State;
use rolewall_datapath::flow_filter::{Epochs, FlowFilter};
use rolewall_datapath::ingress;
use rolewall_datapath::layout::{Flow, FlowKey, PackedOutcome};
use rolewall_datapath::limiter::{self, Allowance, Buckets, Line};
use rolewall_datapath::packet::Packet;
use rolewall_datapath::recorder::Stats;
use rolewall_datapath::sample::SECOND;
use rolewall_policy::net::{Direction, ProtoPort, TCP};
use rolewall_policy::plan::{Delivery, Outcome, Plan, Reason};

use super::block::{self, Settings};
use crate::model::example;

const CONTROLLER: [&str; 2] = ["10.20.0.1", "fd20::1"];
const OUTSIDER: [&str; 2] = ["10.20.99.1", "fd20::99:1"];

/// What the programs keep in maps.
#[derive(Default)]
struct Maps {
    now: Cell<u32>,
    flows: RefCell<HashMap<Vec<u8>, Flow>>,
    epochs: Cell<Epochs>,
    cells: RefCell<HashMap<u32, u8>>,
    buckets: RefCell<HashMap<u32, Line>>,
    last_counter: Cell<Option<u32>>,
}

impl FlowFilter for Maps {
    fn epochs(&self) -> Epochs {
        self.epochs.get()
    }

    fn cell(&self, index: u32) -> u8 {
        self.cells.borrow().get(&index).copied().unwrap_or(0)
    }

    fn set_cell(&self, index: u32, epoch: u8) {
        self.cells.borrow_mut().insert(index, epoch);
    }
}

impl State for Maps {
    fn now(&self) -> u32 {
        self.now.get()
    }

    fn is_unattended(&self) -> bool {
        false
    }

    fn with<R>(&self, key: &FlowKey, change: impl FnOnce(&mut Flow) -> Option<R>) -> Option<R> {
        self.flows.borrow_mut().get_mut(bytemuck::bytes_of(key)).and_then(change)
    }

    fn insert(&self, key: &FlowKey, flow: Flow) {
        self.flows.borrow_mut().insert(bytemuck::bytes_of(key).into(), flow);
    }

    fn remove(&self, key: &FlowKey) {
        self.flows.borrow_mut().remove(bytemuck::bytes_of(key));
    }
}

impl Stats for Maps {
    fn count(&self, slot: u32, _length: u32) {
        self.last_counter.set(Some(slot));
    }

    fn is_paused(&self) -> bool {
        false
    }

    fn sample(&self, _packet: &Packet, _outcome: PackedOutcome, _flags: u8, _link: u32) {}

    fn is_within(&self, packet: &Packet, id: u32, allowance: Allowance) -> bool {
        limiter::admits(packet, id, allowance, u64::from(self.now()) * SECOND, self)
    }
}

impl Buckets for Maps {
    fn with_line(&self, index: u32, act: impl FnOnce(&mut Line) -> bool) -> bool {
        act(self.buckets.borrow_mut().entry(index).or_default())
    }
}

/// The example's controller.
struct Node {
    plan: Arc<Plan>,
    tables: Vec<u64>,
    maps: Maps,
}

impl Node {
    /// A node whose packets may skip nftables, so that it keeps the exact table.
    fn new() -> Self {
        Self::with(Vec::new())
    }

    fn with(reaching_nftables: Vec<u32>) -> Self {
        let desired = example::desired();
        let plan = desired.plan.clone();
        let settings = Settings {
            slots: (0..plan.outcomes.len() as u32).collect(),
            beside_foreign_nat: false,
            keeps_exact_flows: reaching_nftables.is_empty(),
            reaching_nftables,
            adopts_until: 0,
            filters_egress: true,
        };
        let maps = Maps { epochs: Epochs { seed: 7, current: 1, previous: 1 }.into(), ..Maps::default() };
        Self { plan, tables: block::lower(&desired, &settings), maps }
    }

    fn admits(&self, frame: &[u8]) -> bool {
        ingress::filter(frame, example::LINK_INDEX, &self.tables[..], &self.maps)
    }

    fn send(&self, frame: &[u8]) {
        let (link, tables) = (example::LINK_INDEX, &self.tables[..]);
        let call = |step: Step, packet: &_, facts| step.run(frame, link, tables, &self.maps, (packet, facts));
        assert!(egress::filter(frame, link, tables, &self.maps, call));
    }

    fn take_outcome(&self) -> Option<&Outcome> {
        self.maps.last_counter.take().map(|slot| &self.plan.outcomes[slot as usize])
    }
}

fn ip(from: &str, to: &str) -> PacketBuilderStep<IpHeaders> {
    let ethernet = PacketBuilder::ethernet2(example::MAC, example::MAC);
    match (from.parse().unwrap(), to.parse().unwrap()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
        _ => panic!("{from} and {to} are of different families"),
    }
}

fn syn(from: &str, to: &str, port: u16) -> Vec<u8> {
    let mut frame = Vec::new();
    ip(from, to).tcp(40_000, port, 1, 1000).syn().write(&mut frame, &[]).unwrap();
    frame
}

fn udp(from: &str, from_port: u16, to: &str, to_port: u16) -> Vec<u8> {
    let mut frame = Vec::new();
    ip(from, to).udp(from_port, to_port).write(&mut frame, b"data").unwrap();
    frame
}

#[test]
fn each_packet_has_the_outcome_that_the_plan_gives_it() {
    let node = Node::new();
    let sources = [
        ["10.20.0.15", "fd20::f"],
        ["10.20.0.16", "fd20::10"],
        ["10.20.1.1", "fd20::1:1"],
        ["10.20.8.1", "fd20::8:1"],
        ["10.244.1.7", "fd44:0:0:1::7"],
        OUTSIDER,
    ];
    for (from, to) in sources.into_iter().flat_map(|source| source.into_iter().zip(CONTROLLER)) {
        for port in [0, 22, 80, 2378, 2379, 2380, 2381, 6443, 10250, 10255, 65535] {
            let proto_port = ProtoPort { protocol: TCP, port };
            let ends = [from.parse().ok(), to.parse().ok()];
            let (_, expected) = node.plan.evaluate(Direction::Ingress, Delivery::Local, ends, proto_port)[0];
            assert_eq!(node.admits(&syn(from, to, port)), expected.allows(), "{from} to {port}");
            assert_eq!(node.take_outcome(), Some(expected), "{from} to {port}");
        }
    }
}

#[test]
fn a_reply_passes_only_on_its_own_flow_and_until_that_has_been_idle_too_long() {
    for (own, server) in CONTROLLER.into_iter().zip(OUTSIDER) {
        let node = Node::new();
        let reply = udp(server, 53, own, 40_000);
        assert!(!node.admits(&reply));
        node.send(&udp(own, 40_000, server, 53));
        assert!(node.admits(&reply));
        assert!(!node.admits(&udp(server, 54, own, 40_000)));
        assert!(!node.admits(&udp(server, 53, own, 40_001)));
        node.maps.now.set(2 * example::TIMEOUTS.udp);
        assert!(!node.admits(&reply));
    }
}

#[test]
fn a_syn_is_never_taken_for_a_reply() {
    let node = Node::new();
    let mut request = Vec::new();
    ip(CONTROLLER[0], OUTSIDER[0]).tcp(2379, 40_000, 1, 1000).ack(1).write(&mut request, &[]).unwrap();
    node.send(&request);
    assert!(!node.admits(&syn(OUTSIDER[0], CONTROLLER[0], 2379)));
}

#[test]
fn a_packet_that_ends_before_its_ports_is_malformed() {
    let node = Node::new();
    let frame = syn(OUTSIDER[0], CONTROLLER[0], 6443);
    assert!(node.admits(&frame));
    assert!(!node.admits(&frame[..14 + 20 + 2]));
    assert_eq!(node.take_outcome().unwrap().reason, Some(Reason::Malformed));
}

#[test]
fn what_may_be_a_reply_is_left_to_nftables_until_a_whole_epoch_has_not_stamped_it() {
    let node = Node::with(vec![example::LINK_INDEX]);
    let reply = udp(OUTSIDER[0], 53, CONTROLLER[0], 40_000);
    node.send(&udp(CONTROLLER[0], 40_000, OUTSIDER[0], 53));
    for _ in 0..2 {
        assert!(node.admits(&reply));
        assert_eq!(node.take_outcome(), None);
        node.maps.epochs.set(node.maps.epochs.get().next());
    }
    assert!(!node.admits(&reply));
    assert!(node.maps.flows.borrow().is_empty());
}

#[test]
fn the_overlay_leaves_no_record() {
    let node = Node::new();
    node.send(&udp(CONTROLLER[0], 40_000, "10.20.1.1", 8472));
    assert!(node.admits(&udp("10.20.1.1", 40_000, CONTROLLER[0], 8472)));
    assert!(node.maps.flows.borrow().is_empty());
    assert!(node.maps.cells.borrow().is_empty());
}
