//! Reading back what the kernel has put in our sets.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use rolewall_control::report::FlowTableUsage;
use rolewall_datapath::layout::Flow;

use crate::dataplane::nftables::ruleset::{
    ADMITTED, CACHE, CACHE_CAPACITY, LIMITED, LIMITED_CAPACITY, OPENED, RESERVED, SETTLED,
};
use crate::dataplane::nftables::transport::Table;
use crate::host::{ExistingFlow, Origin, existing_flows};

/// The flows that conntrack and the socket table know of, and the untracked ones that the node has opened.
pub fn open_flows(own: &[IpAddr]) -> Result<Vec<ExistingFlow>> {
    Ok([existing_flows(own)?, untracked_flows(Origin::Node)?].concat())
}

/// The flows of one origin that conntrack cannot be trusted with.
pub fn untracked_flows(origin: Origin) -> Result<Vec<ExistingFlow>> {
    let kinds: &[_] = match origin {
        Origin::Node => &[(SETTLED, Flow::OPEN), (OPENED, Flow::OPENING), (RESERVED, Flow::OPENING)],
        Origin::Peer => &[(ADMITTED, Flow::INBOUND)],
    };
    let read = || {
        let (table, mut flows) = (Table::open()?, Vec::new());
        for set in table.contents()?.sets {
            // A name goes on with its family, and that of a set of flows without ports with `_peers` too.
            if let Some(&(_, phase)) = kinds.iter().find(|(kind, _)| set.starts_with(kind.name)) {
                flows.extend(table.keys_in(&set, |key| flow(key, origin, phase))?);
            }
        }
        std::io::Result::Ok(flows)
    };
    read().context("cannot read our nftables sets")
}

/// How full the fullest cache is, and the fullest set of limited sources.
pub fn set_usage() -> Result<Vec<FlowTableUsage>> {
    let usage = |(name, capacity): (&str, u32)| {
        let (table, mut entries) = (Table::open()?, 0);
        for set in table.contents()?.sets.iter().filter(|set| set.starts_with(name)) {
            entries = entries.max(table.keys_in(set, |_| Some(()))?.len());
        }
        Ok(FlowTableUsage { name: name.into(), flows: entries as u64, capacity: capacity.into() })
    };
    let all = [(CACHE, CACHE_CAPACITY), (LIMITED, LIMITED_CAPACITY)].into_iter().map(usage);
    all.collect::<std::io::Result<_>>().context("cannot read our nftables sets")
}

/// A key is two addresses, the protocol and maybe two ports, each padded to four bytes.
fn flow(key: &[u8], origin: Origin, phase: u32) -> Option<ExistingFlow> {
    let address_length = if key.len() > 32 { 16 } else { 4 };
    let (addresses, rest) = key.split_at_checked(2 * address_length)?;
    let (local, remote) = addresses.split_at(address_length);
    let end = |octets: &[u8], port_at: usize| {
        let address =
            <[u8; 4]>::try_from(octets).map(IpAddr::from).or(<[u8; 16]>::try_from(octets).map(IpAddr::from));
        let port =
            rest.get(port_at..).and_then(<[u8]>::first_chunk).map_or(0, |port| u16::from_be_bytes(*port));
        Some(SocketAddr::new(address.ok()?, port))
    };
    Some(ExistingFlow {
        protocol: *rest.first()?,
        local: end(local, 4)?,
        remote: end(remote, 8)?,
        origin,
        phase,
        is_in_conntrack: false,
        may_be_outbound: origin == Origin::Node,
    })
}
