//! The packets that eBPF and nftables have sampled.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;
use rolewall_datapath::layout::Address;
use rolewall_datapath::packet::{ICMP, ICMPV6, Kind};
use rolewall_datapath::sample::{Sample, Topic};
use rolewall_policy::net::{Direction, Part, ProtoPort, SampledPacket};

use super::ebpf::Ring;
use super::meter::Meter;
use super::nftables::{Log, Nftables};

pub struct Samples {
    ring: Ring,
    log: Option<Log>,
}

impl Samples {
    /// Opens the samples, or returns `None` if another process has them. A node has one reader of samples,
    /// whatever folders it is given, so this is also the lock that keeps two agents apart.
    pub fn open(meter: &Meter) -> Result<Option<Self>> {
        // A lack of privilege and a held lock give the same error below, so privilege is tested first.
        Nftables::open(meter.nftables.clone())?.is_enforcing()?;
        let log = match Log::open() {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::EBUSY)) => return Ok(None),
            log => log.inspect_err(|error| {
                tracing::warn!("nftables can give no samples; load nfnetlink_log: {error}")
            }),
        };
        Ok(Some(Self { ring: Ring::new(meter.pins.clone()), log: log.ok() }))
    }

    /// Returns the samples since the last call, and how many did not fit in the socket meanwhile.
    pub fn drain(&mut self) -> Result<(Vec<(Topic, SampledPacket)>, u64)> {
        let mut samples = Vec::new();
        self.ring.drain(&mut samples)?;
        let lost = self.log.as_mut().map_or(Ok(0), |log| log.drain(&mut samples))?;
        let read = |sample: Sample| Some((*Topic::ALL.get(usize::from(sample.topic))?, packet(&sample)));
        Ok((samples.into_iter().filter_map(read).collect(), lost))
    }
}

fn packet(sample: &Sample) -> SampledPacket {
    let has = |flag| sample.flags & flag != 0;
    let is = |kinds: &[Kind]| kinds.iter().any(|&kind| kind as u8 == sample.kind);
    let address = |Address { high, low }| match has(Sample::IS_IPV6) {
        true => IpAddr::from(Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low))),
        false => Ipv4Addr::from_bits(low as u32).into(),
    };
    SampledPacket {
        direction: if has(Sample::IS_EGRESS) { Direction::Egress } else { Direction::Ingress },
        source: address(sample.source),
        destination: address(sample.destination),
        source_port: if matches!(sample.protocol, ICMP | ICMPV6) { 0 } else { sample.source_port },
        proto_port: ProtoPort { protocol: sample.protocol, port: sample.destination_port },
        part: match () {
            () if has(Sample::IS_MALFORMED) => Part::Malformed,
            () if is(&[Kind::Syn, Kind::Query]) => Part::Request,
            () if is(&[Kind::Reset, Kind::Answer, Kind::Error]) => Part::Response,
            () => Part::Either,
        },
    }
}
