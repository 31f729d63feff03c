//! The ports at which something on a node answers.

use std::net::{IpAddr, SocketAddr};

use rolewall_policy::cluster::{Pod, Service};
use rolewall_policy::net::{ProtoPort, usual_listener};

use crate::traffic::Machine;

/// A port at which something answers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Offer {
    pub port: ProtoPort,
    /// The one address at which it answers, or `None` for all of the node's.
    pub address: Option<IpAddr>,
    /// What answers, such as `the kubelet` or `Service shop/web`.
    pub what: String,
    /// Whether a socket of the node's gets the packets, and not a pod.
    pub(super) is_socket: bool,
}

impl Offer {
    /// The sockets that other machines could reach.
    pub fn of_listeners(machine: &Machine) -> impl Iterator<Item = Self> {
        let tcp = machine.tcp_listeners.iter().map(|socket| (socket, ProtoPort::tcp(socket.port())));
        let udp = machine.udp_listeners.iter().map(|socket| (socket, ProtoPort::udp(socket.port())));
        let offer = |(socket, port): (&SocketAddr, _)| Self {
            port,
            address: Some(socket.ip()).filter(|address| !address.is_unspecified()),
            what: usual_listener(port).unwrap_or("a listener").into(),
            is_socket: true,
        };
        tcp.chain(udp).filter(|(socket, _)| !socket.ip().is_loopback()).map(offer)
    }

    pub fn of_service(service: &Service) -> impl Iterator<Item = Self> {
        let node_ports = service.node_ports.iter().map(|&port| (port, None));
        let balanced = service
            .addresses
            .iter()
            .flat_map(|&address| service.ports.iter().map(move |&port| (port, Some(address))));
        let what = format!("Service {}", service.meta);
        balanced.chain(node_ports).map(move |(port, address)| Self {
            port,
            address,
            what: what.clone(),
            is_socket: false,
        })
    }

    pub fn of_pod(pod: &Pod) -> impl Iterator<Item = Self> {
        let reachable = pod
            .host_ports
            .iter()
            .filter(|(_, address)| !address.is_some_and(|address| address.is_loopback()));
        reachable.map(|&(port, address)| Self {
            port,
            address,
            what: format!("Pod {}", pod.meta),
            is_socket: false,
        })
    }
}
