//! The packet path, run on the host against tables that are lowered from the example policy.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep};
use rolewall_datapath::filter::{self, Stats};
use rolewall_datapath::flow::{FlowTable, State};
use rolewall_datapath::layout::{Flow, FlowKey, PackedOutcome};
use rolewall_datapath::packet::Packet;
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
    flows: RefCell<HashMap<(u8, Vec<u8>), Flow>>,
    port_marks: RefCell<HashSet<u32>>,
    last_counter: Cell<Option<u32>>,
}

fn flow_key(table: FlowTable, key: &FlowKey) -> (u8, Vec<u8>) {
    (table as u8, bytemuck::bytes_of(key).into())
}

impl State for Maps {
    fn now(&self) -> u32 {
        self.now.get()
    }

    fn moment(&self) -> u64 {
        self.now.get().into()
    }

    fn with<R>(
        &self,
        table: FlowTable,
        key: &FlowKey,
        change: impl FnOnce(&mut Flow) -> Option<R>,
    ) -> Option<R> {
        self.flows.borrow_mut().get_mut(&flow_key(table, key)).and_then(change)
    }

    fn insert(&self, table: FlowTable, key: &FlowKey, flow: Flow) -> bool {
        self.flows.borrow_mut().insert(flow_key(table, key), flow);
        true
    }

    fn remove(&self, table: FlowTable, key: &FlowKey) {
        self.flows.borrow_mut().remove(&flow_key(table, key));
    }

    fn is_marked(&self, port_mark: u32) -> bool {
        self.port_marks.borrow().contains(&port_mark)
    }

    fn mark(&self, port_mark: u32) {
        self.port_marks.borrow_mut().insert(port_mark);
    }

    fn is_unattended(&self) -> bool {
        false
    }

    fn repeats(&self, _digest: u64) -> bool {
        false
    }
}

impl Stats for Maps {
    fn count(&self, slot: u32, _length: u32) {
        self.last_counter.set(Some(slot));
    }

    fn sample(&self, _packet: &Packet, _outcome: PackedOutcome, _flags: u8) {}
}

/// The example's controller.
struct Node {
    plan: Arc<Plan>,
    tables: Vec<u64>,
    maps: Maps,
}

impl Node {
    fn new() -> Self {
        let desired = example::desired();
        let plan = desired.plan.clone();
        let settings = Settings {
            slots: (0..plan.outcomes.len() as u32).collect(),
            beside_foreign_nat: false,
            deferring: Vec::new(),
            adopts_until: 0,
            filters_egress: true,
        };
        Self { plan, tables: block::lower(&desired, &settings), maps: Maps::default() }
    }

    fn admits(&self, frame: &[u8]) -> bool {
        filter::ingress(frame, example::LINK_INDEX, &self.tables[..], &self.maps)
    }

    fn send(&self, frame: &[u8]) {
        assert!(filter::egress(frame, example::LINK_INDEX, &self.tables[..], &self.maps));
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
