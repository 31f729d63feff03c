//! The whole path: many different packets over a veth, as fast as one core can send them.

use std::net::Ipv4Addr;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rolewall_lab::packets::{Packet, SYN};
use rolewall_lab::traffic::ip;
use rolewall_lab::{CONTROLLER, Host};

use super::contenders::{Contender, STATEFUL_NFTABLES};
use super::{Column, report};

const ROUNDS: usize = 21;
const PACKETS: usize = 20_480;
const BATCH: usize = 64;
const FLOWS: usize = 1024;

pub fn run(contenders: &[Contender]) -> Result<()> {
    let (mut rng, to) = (fastrand::Rng::with_seed(1), ip(CONTROLLER[0]));
    let mut syn = || {
        Packet::tcp(
            Ipv4Addr::from_bits(rng.u32(11 << 24..99 << 24)).into(),
            to,
            [rng.u16(1024..), 2379],
            SYN,
            &[],
        )
    };
    let dropped: Vec<_> = (0..PACKETS).map(|_| syn()).collect();
    let mut vxlan = || {
        Packet::udp(Ipv4Addr::new(10, 20, 1, rng.u8(1..255)).into(), to, [rng.u16(1024..), 8472], &[0; 100])
    };
    let allowed: Vec<_> =
        (0..FLOWS).map(|_| vxlan()).collect::<Vec<_>>().iter().cycle().take(PACKETS).cloned().collect();

    let _receivers: Vec<_> =
        contenders.iter().map(|contender| contender.node.udp(CONTROLLER[0], 8472)).collect();
    for (title, packets, is_allowed) in
        [("SYNs to etcd from random sources", dropped, false), ("VXLAN from 1,024 flows", allowed, true)]
    {
        let rows: Vec<_> = contenders.iter().filter(|contender| contender.takes(is_allowed)).collect();
        let column = Column::measure(if is_allowed { "allowed" } else { "dropped" }, &rows, ROUNDS, |row| {
            time(row, &packets, is_allowed)
        })?;
        report(&format!("Over a veth, sender included, {title}"), &rows, &[column], STATEFUL_NFTABLES);
    }
    Ok(())
}

fn time(contender: &Contender, packets: &[Packet], is_allowed: bool) -> Result<f64> {
    let mac = contender.node.mac("eth0");
    let frames: Vec<_> = packets.iter().map(|packet| packet.frame(mac)).collect();
    let counted = || {
        contender
            .agent
            .as_ref()
            .map(|agent| agent.counts().0.values().map(|count| count.packets).sum::<u64>())
    };
    let (counted_before, delivered_before) = (counted(), delivered(&contender.node)?);

    let started = Instant::now();
    frames.chunks(BATCH).for_each(|batch| contender.wire.send_all(batch));
    let elapsed = started.elapsed();

    let (name, sent) = (contender.name, frames.len() as u64);
    let delivered = delivered(&contender.node)? - delivered_before;
    // The last reading of the agent's metrics may still be closing its connection.
    ensure!(
        delivered.abs_diff(if is_allowed { sent } else { 0 }) < 3,
        "{name} delivered {delivered} of {sent}"
    );
    ensure!(counted() == counted_before.map(|before| before + sent), "{name} miscounted");
    Ok(elapsed.as_nanos() as f64 / sent as f64)
}

/// How many IPv4 packets have been handed to TCP, UDP or the like.
fn delivered(node: &Host) -> Result<u64> {
    let statistics = node.enter(|| std::fs::read_to_string("/proc/thread-self/net/snmp"))?;
    let mut lines = statistics.lines().map(str::split_whitespace);
    let (names, values) = lines.next().zip(lines.next()).context("no IP statistics")?;
    Ok(names.zip(values).find(|&(name, _)| name == "InDelivers").context("no InDelivers")?.1.parse()?)
}
