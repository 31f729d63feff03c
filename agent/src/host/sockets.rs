//! Listing the open sockets, by sock_diag.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use anyhow::{Context, Result};
use netlink_packet_sock_diag::SockDiagMessage;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
use rolewall_datapath::packet::{TCP, UDP};

use super::missing::unless_missing;
use super::netlink::Netlink;

/// The local and remote end of each TCP socket. A listener's remote port is 0.
pub fn tcp_sockets() -> Result<Vec<(SocketAddr, SocketAddr)>> {
    sockets(TCP).context("cannot list the open sockets; load tcp_diag")
}

/// Some kernels are built without udp_diag. Conntrack then has to tell which UDP flows are open.
pub fn udp_sockets() -> Result<Vec<(SocketAddr, SocketAddr)>> {
    Ok(unless_missing(sockets(UDP)).context("cannot list the open UDP sockets")?.unwrap_or_default())
}

pub fn ephemeral_ports() -> RangeInclusive<u16> {
    let setting = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let mut ends = setting.split_whitespace().filter_map(|port| port.parse().ok());
    ends.next().unwrap_or(32768)..=ends.next().unwrap_or(60999)
}

/// The local and remote end of each socket. A listener's remote port is 0.
fn sockets(protocol: u8) -> std::io::Result<Vec<(SocketAddr, SocketAddr)>> {
    let netlink = Netlink::open(libc::NETLINK_SOCK_DIAG)?;
    let mut sockets = Vec::new();
    for (family, socket_id) in [(libc::AF_INET, SocketId::new_v4()), (libc::AF_INET6, SocketId::new_v6())] {
        let mut states = StateFlags::all() - StateFlags::TIME_WAIT;
        // An unconnected UDP socket is "closed". A TCP socket that is only bound is no listener.
        states.set(StateFlags::CLOSE, protocol == UDP);
        let request = InetRequest {
            family: family as u8,
            protocol,
            extensions: ExtensionFlags::empty(),
            states,
            socket_id,
        };
        sockets.extend(netlink.dump_messages(&SockDiagMessage::InetRequest(request), |answer| {
            let Some(SockDiagMessage::InetResponse(socket)) = answer else { return None };
            let id = socket.header.socket_id;
            let end = |address: IpAddr, port| SocketAddr::new(address.to_canonical(), port);
            Some((end(id.source_address, id.source_port), end(id.destination_address, id.destination_port)))
        })?);
    }
    Ok(sockets)
}
