//! What else runs on a host: firewalld, keepalived, and a proxy that puts Services on a dummy link.

use rolewall_lab::vm::{LINK, unpacked};
use rolewall_lab::*;

use crate::agent::{POLICY_FILE, Service};
use crate::{ETCD, Site, assert_closed, assert_open};

const BACKENDS: [Backend; 3] = [Backend::Tc, Backend::Xdp, Backend::Nftables];
const DROPS: &str = "etcd/source-not-allowed";
/// Both lie in the workers' `cidrs`.
const FLOATING: &str = "10.20.1.200";
const SERVICE: &str = "10.20.1.201";
/// The example policy opens it on workers alone.
const WEB: u16 = 80;
/// firewalld says that it runs once its rules are in.
const WAIT_FOR_FIREWALLD: &str = "until firewall-cmd --state; do sleep 1; done";

#[test]
fn firewalld_disturbs_nothing() {
    let site = Site::new();
    let vm = &site.vm;
    vm.write(
        "/etc/firewalld/zones/public.xml",
        &format!("<zone><port protocol=\"tcp\" port=\"{ETCD}\"/></zone>"),
    );
    vm.sh(&format!(
        "systemd-run socat TCP4-LISTEN:6443,fork PIPE; systemctl start firewalld; {WAIT_FOR_FIREWALLD}"
    ));
    assert_open(&site.stranger, CONTROLLER[0], ETCD);

    let service = Service::install(vm);
    vm.write(POLICY_FILE, EXAMPLE_POLICY);
    let mut drops = 0;
    for backend in [Backend::Auto, Backend::Nftables] {
        service.enforce_with(backend);
        for command in ["firewall-cmd --reload", "systemctl restart firewalld"] {
            vm.sh(&format!("{command}; {WAIT_FOR_FIREWALLD}"));
            site.assert_protected();
            drops += CONTROLLER.len() as u64;
            assert_eq!(service.counts().drops(), [(DROPS, drops)], "{backend:?}, after {command}");
            assert_eq!(service.metrics().get("rolewall_repairs_total"), 0.0);
        }
        // What we allow, firewalld may still refuse.
        let refusal = site.stranger.enter(|| std::net::TcpStream::connect((CONTROLLER[0], 6443)));
        assert_eq!(refusal.unwrap_err().kind(), std::io::ErrorKind::HostUnreachable);
    }
}

#[test]
fn floating_and_service_addresses_bring_no_role() {
    let site = Site::new();
    let Site { vm, friend, stranger, .. } = &site;
    let service = Service::install(vm);
    let vrrp = "name: vrrp, from: [controller], ports: [vrrp]";
    vm.write(POLICY_FILE, &policy(&[vrrp]));
    vm.sh(&format!("systemd-run socat TCP4-LISTEN:{WEB},fork PIPE"));
    service.enforce_with(Backend::Auto);

    // The peer is a second keepalived, which takes the address whenever it runs.
    vm.write("/etc/keepalived/keepalived.conf", &keepalived(LINK, 100));
    write(&friend.folder.join("keepalived.conf"), keepalived("eth0", 200));
    vm.sh("systemctl start keepalived; ip link add kube-dummy-if up type dummy");
    let holds_address = || vm.sh(&format!("ip address show dev {LINK}")).contains(FLOATING);
    let assert_only_a_controller = || {
        assert_eq!(service.roles(), ["controller"]);
        assert_closed(stranger, CONTROLLER[0], WEB);
    };

    for backend in BACKENDS {
        eprintln!("On {backend:?}");
        vm.sh("ip address flush dev kube-dummy-if");
        let peer = start_keepalived(friend);
        wait_until("the address has moved to the peer", || !holds_address());
        service.enforce_with(backend);
        // It would take the address back if the policy dropped the peer's advertisements.
        wait_until("advertisements are counted", || service.counts().packets("vrrp") > 0);
        assert!(!holds_address());

        stop_keepalived(peer);
        wait_until("the address has moved to the node", holds_address);
        wait_until("the address is open", || friend.reaches(FLOATING, ETCD));
        assert_open(friend, FLOATING, ETCD);
        assert_closed(stranger, FLOATING, ETCD);
        assert_closed(stranger, FLOATING, WEB);
        assert_only_a_controller();

        // As kube-router does. The host answers for it on any link.
        let applies = || service.metrics().get("rolewall_applies_total");
        let before = applies();
        vm.sh(&format!("ip address add {SERVICE}/32 dev kube-dummy-if"));
        wait_until("the agent has seen the address", || applies() > before);
        assert_closed(friend, SERVICE, ETCD);
        assert_closed(stranger, SERVICE, WEB);
        assert_only_a_controller();
    }

    // It is the agent that has kept them closed.
    vm.sh("systemctl stop rolewall; rolewall uninstall");
    for address in [FLOATING, SERVICE] {
        assert_open(stranger, address, WEB);
    }
}

fn keepalived(link: &str, priority: u8) -> String {
    format!(
        "vrrp_instance api {{
             interface {link}
             virtual_router_id 1
             priority {priority}
             virtual_ipaddress {{
                 {FLOATING}/32
             }}
         }}\n"
    )
}

fn start_keepalived(host: &Host) -> Process {
    let keepalived = unpacked("usr/sbin/keepalived");
    let file = host.folder.join("keepalived.conf");
    let command =
        format!("{keepalived} --vrrp --dont-fork --log-console --no-syslog --use-file={}", file.display());
    host.spawn(command.split_whitespace())
}

fn stop_keepalived(mut keepalived: Process) {
    keepalived.signal(nix::sys::signal::Signal::SIGTERM);
    keepalived.wait();
}
