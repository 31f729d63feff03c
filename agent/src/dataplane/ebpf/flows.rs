//! The agent's part in the flow tables: adopting older flows, and clearing out dead ones.

use std::time::Duration;

use anyhow::{Context, Result};
use aya::maps::{Array, HashMap, IterableMap, Map, MapData};
use nix::time::{ClockId, clock_gettime};
use rolewall_datapath::layout::{Flow, FlowKey, PortMarks, Timeouts, ticks};
use rolewall_datapath::packet::{ICMP, ICMPV6, TCP};

use super::pins::Pins;
use crate::host::{ExistingFlow, Origin};
use crate::model::FlowTableUsage;

/// Each map's name in the programs, and its pin, whose number goes up with any change of its layout.
pub const MAPS: [(&str, &str); 5] = [
    ("OPENED", "opened_v1"),
    ("SETTLED", "settled_v1"),
    ("RESERVED", "reserved_v1"),
    ("ADMITTED", "admitted_v1"),
    ("PORT_MARKS", "port_marks_v1"),
];

type FlowTable = HashMap<MapData, FlowKey, Flow>;

pub struct Flows {
    opened: FlowTable,
    settled: FlowTable,
    reserved: FlowTable,
    admitted: FlowTable,
    port_marks: Array<MapData, PortMarks>,
}

impl Flows {
    pub fn exist(pins: &Pins) -> bool {
        MAPS.iter().all(|(_, pin)| pins.path(pin).exists())
    }

    pub fn open(pins: &Pins) -> Result<Self> {
        let open = |(_, pin)| MapData::from_pin(pins.path(pin)).and_then(Map::from_map_data);
        let [opened, settled, reserved, admitted, port_marks] =
            MAPS.map(|map| open(map).context("cannot open a flow table"));
        Ok(Self {
            opened: opened?.try_into()?,
            settled: settled?.try_into()?,
            reserved: reserved?.try_into()?,
            admitted: admitted?.try_into()?,
            port_marks: port_marks?.try_into()?,
        })
    }

    /// Enters existing flows in the tables. With `was_tracking`, what the tables already say of a flow
    /// stands, because conntrack may have it backwards.
    pub fn adopt(&mut self, flows: &[ExistingFlow], timeouts: &Timeouts, was_tracking: bool) -> Result<()> {
        let now = now()?;
        for existing in flows {
            let key = key(existing);
            let knows = |table: &&FlowTable| table.get(&key, 0).is_ok_and(|flow| flow.expires >= now);
            if was_tracking && [&self.settled, &self.reserved, &self.opened, &self.admitted].iter().any(knows)
            {
                continue;
            }
            let flow =
                Flow { expires: now + timeouts.of(existing.protocol, existing.phase), phase: existing.phase };
            match (existing.origin, existing.protocol) {
                (Origin::Peer, TCP | ICMP | ICMPV6) => {}
                (Origin::Peer, _) => {
                    self.admitted.insert(key, flow, 0)?;
                    // Our egress program may have taken the node's answer for a request.
                    let _ = self.opened.remove(&key);
                }
                (Origin::Node, protocol) => {
                    self.mark(key.port_mark())?;
                    let is_established = protocol == TCP && flow.phase == Flow::OPEN;
                    if !is_established || self.settled.insert(key, flow, 0).is_err() {
                        self.opened.insert(key, flow, 0)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Removes the flows that have expired, and counts the others.
    pub fn tend(&mut self) -> Result<Vec<FlowTableUsage>> {
        let now = now()?;
        let tend = |(name, table): (&str, &mut FlowTable)| {
            let capacity = table.map().info()?.max_entries();
            let (mut flows, mut expired) = (0, Vec::new());
            // A walk starts over when its last key has just been deleted, so it needs a bound.
            for (key, flow) in table.iter().take(capacity as usize).flatten() {
                if flow.expires < now { expired.push(key) } else { flows += 1 }
            }
            for key in expired {
                if table.get(&key, 0).is_ok_and(|flow| flow.expires < now) {
                    let _ = table.remove(&key);
                }
            }
            Ok(FlowTableUsage { name: name.into(), flows, capacity: capacity.into() })
        };
        let tables = [
            ("opened", &mut self.opened),
            ("settled", &mut self.settled),
            ("reserved", &mut self.reserved),
            ("admitted", &mut self.admitted),
        ];
        tables.into_iter().map(tend).collect()
    }

    /// Marks a port and its seven neighbours, because writing back what we read could undo a program's mark.
    fn mark(&mut self, port_mark: u32) -> Result<()> {
        Ok(self.port_marks.set(port_mark / size_of::<PortMarks>() as u32, [1; size_of::<PortMarks>()], 0)?)
    }
}

pub fn now() -> Result<u32> {
    Ok(ticks(Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?).as_nanos() as u64))
}

fn key(flow: &ExistingFlow) -> FlowKey {
    FlowKey {
        local: flow.local.ip().into(),
        remote: flow.remote.ip().into(),
        local_port: flow.local.port(),
        remote_port: flow.remote.port(),
        protocol: flow.protocol.into(),
        is_ipv6: flow.local.is_ipv6().into(),
    }
}
