//! A kernel that lacks a module which most have.

use std::net::TcpStream;

use rolewall_lab::traffic::{at, carries};
use rolewall_lab::*;

use crate::agent::{POLICY_FILE, Service};
use crate::{ETCD, Site};

/// Raspberry Pi OS has none.
#[test]
fn it_enforces_without_udp_diag() {
    let site = Site::new();
    let vm = &site.vm;
    vm.write("/etc/modprobe.d/no-udp-diag.conf", "install udp_diag /bin/false\n");
    vm.write(POLICY_FILE, EXAMPLE_POLICY);
    let service = Service::install(vm);

    for backend in [Backend::Tc, Backend::Nftables] {
        // The agent lists the sockets when it first enforces, to find the flows that are older than it.
        let older = site.friend.enter(|| TcpStream::connect(at(CONTROLLER[0], ETCD))).unwrap();
        service.enforce_with(backend);
        assert_eq!(service.placement().0, backend.name());
        site.assert_protected();
        assert!(carries(&older, &older, true));
        assert_eq!(vm.sh("systemctl show --value --property=NRestarts rolewall"), "0");
        vm.sh("systemctl stop rolewall; rolewall uninstall");
    }
    assert_eq!(vm.sh("ls /sys/module | grep -E '^(tcp|udp)_diag$'"), "tcp_diag");
}
