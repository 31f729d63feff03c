//! The .deb and the image on a whole host: systemd, a NIC's driver, and the daemons that run beside us.
//!
//! A boot is slow, so each test takes its host through several cases.

mod agent;
mod boot;
mod daemons;
mod modules;
mod nics;
mod open_vswitch;

use std::net::TcpStream;
use std::time::Duration;

use rolewall_lab::traffic::{ARRIVAL, at, carries};
use rolewall_lab::vm::{Nic, Vm};
use rolewall_lab::*;

/// Where the stand-in for etcd listens, from early boot.
const ETCD: u16 = 2379;
/// How long we wait for what should never come. It is less than TCP waits before it tries again.
const SILENCE: Duration = Duration::from_millis(800);

/// A controller in a VM, a peer that may reach its etcd, and one that may not.
struct Site {
    vm: Vm,
    friend: Host,
    stranger: Host,
    lab: Lab,
}

impl Site {
    fn new() -> Self {
        let lab = Lab::new();
        let (friend, stranger) = (lab.machine("friend", JOINER), lab.machine("stranger", OUTSIDER));
        Self { vm: lab.vm("controller-a", CONTROLLER, Nic::Virtio), friend, stranger, lab }
    }

    #[track_caller]
    fn assert_protected(&self) {
        for address in CONTROLLER {
            assert_open(&self.friend, address, ETCD);
            assert_closed(&self.stranger, address, ETCD);
        }
    }
}

/// An echo server answers there.
#[track_caller]
fn assert_open(client: &Host, address: &str, port: u16) {
    let connected = client.enter(|| TcpStream::connect_timeout(&at(address, port), ARRIVAL));
    let Ok(stream) = connected else {
        panic!("{address} {port} is closed to {}: {connected:?}", client.name)
    };
    assert!(carries(&stream, &stream, true), "{address} {port} does not answer {}", client.name);
}

/// Sends one SYN, which must get no answer at all.
#[track_caller]
fn assert_closed(client: &Host, address: &str, port: u16) {
    let connected = client.enter(|| TcpStream::connect_timeout(&at(address, port), SILENCE));
    let is_silent = connected.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::TimedOut);
    assert!(is_silent, "{address} {port} answers {}: {connected:?}", client.name);
}
