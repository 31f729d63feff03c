//! Open vSwitch owns the NIC, and steers a port past the host's IP stack, as OVN does for a NodePort.

use rolewall_lab::traffic::at;
use rolewall_lab::vm::{LINK, MAC, Vm};
use rolewall_lab::*;

use crate::agent::{POLICY_FILE, Service};
use crate::{SILENCE, Site};

const STEERED: u16 = 30080;
const LOCAL: u16 = 7000;
const RULES: [&str; 2] = [
    "name: steered, from: [controller], ports: [30080/udp]",
    "name: local, from: [controller], ports: [7000/udp]",
];
/// A namespace in the VM, on another port of the bridge. It has no role.
const GUEST: &str = "10.20.99.2";

#[test]
fn steered_packets_are_filtered_and_counted_once() {
    let site = Site::new();
    let Site { vm, friend, stranger, .. } = &site;
    build_bridge(&site);
    let service = Service::install(vm);
    let (enforced, audited) = (policy(&RULES), in_audit_mode(&policy(&RULES)));

    // Runs `send`, which says whether it was answered. Exactly one packet must be counted, as `series`.
    let check = |send: &dyn Fn(bool) -> bool, is_answered: bool, series: &str| {
        let before = service.counts();
        assert_eq!(send(is_answered), is_answered, "{series}");
        let counted = service.counts().since(&before);
        let counted: Vec<_> = counted.0.iter().map(|(series, count)| (&**series, count.packets)).collect();
        assert_eq!(counted, [(series, 1)]);
    };
    for backend in [Backend::Tc, Backend::Xdp] {
        eprintln!("On {backend:?}");
        vm.write(POLICY_FILE, &audited);
        service.enforce_with(backend);
        assert_eq!(service.placement().0, backend.name());
        for (policy, mark) in [(&audited, '~'), (&enforced, '/')] {
            let is_audit = policy == &audited;
            if !is_audit {
                service.set_policy(policy);
            }
            for (rule, port) in [("steered", STEERED), ("local", LOCAL)] {
                check(&|expected| is_echoed(friend, port, expected), true, rule);
                let series = format!("{rule}{mark}source-not-allowed");
                check(&|expected| is_echoed(stranger, port, expected), is_audit, &series);
            }
            check(
                &|expected| is_echoed_to_guest(vm, expected),
                is_audit,
                &format!("local{mark}source-not-allowed"),
            );
        }
        site.assert_protected();
    }

    // Netfilter never sees a steered packet, and the agent must not claim otherwise.
    service.restart(Backend::Nftables);
    wait_until("the agent has applied its policy", || service.metrics().get("rolewall_applies_total") > 0.0);
    let (backend, reason) = service.placement();
    assert!(backend == "nftables" && reason.contains("Open vSwitch"), "{backend}: {reason}");
    assert_eq!(service.metrics().get("rolewall_enforcing"), 0.0);
    assert!(!service.is_ready());
    assert!(is_echoed(stranger, STEERED, true));
    site.assert_protected();
}

/// As with OVN, the bridge takes the NIC's addresses, and a gateway behind it shares them.
fn build_bridge(Site { vm, friend, stranger, .. }: &Site) {
    let [ipv4, ipv6] = CONTROLLER;
    vm.sh(&format!(
        "systemctl start openvswitch-switch
         ip address flush dev {LINK}
         ovs-vsctl add-br br-ex -- set bridge br-ex other-config:hwaddr={MAC} -- add-port br-ex {LINK}
         ip address add {ipv4}/16 dev br-ex
         ip address add {ipv6}/64 dev br-ex nodad
         ip link set br-ex up

         for name in gateway guest; do
             ip netns add $name
             ip link add $name up type veth peer eth0 netns $name
             ovs-vsctl add-port br-ex $name
         done
         ip netns exec gateway sh -ec '
             echo 1 > /proc/sys/net/ipv6/conf/eth0/disable_ipv6
             ip link set eth0 address {MAC} up
             ip address add {ipv4}/16 dev eth0'
         ip netns exec guest sh -ec '
             echo 1 > /proc/sys/net/ipv6/conf/eth0/disable_ipv6
             ip link set eth0 up
             ip address add {GUEST}/16 dev eth0'
         ovs-ofctl add-flow br-ex priority=100,in_port={LINK},udp,tp_dst={STEERED},actions=output:gateway
         ovs-ofctl add-flow br-ex priority=100,in_port=gateway,actions=output:{LINK}

         systemd-run ip netns exec gateway socat UDP4-RECVFROM:{STEERED},fork PIPE
         systemd-run socat UDP4-RECVFROM:{LOCAL},fork PIPE"
    ));
    // Answers to the gateway's ARP requests would go to the host.
    for (peer, address) in [(friend, JOINER[0]), (stranger, OUTSIDER[0])] {
        let mac = peer.link("eth0")["address"].as_str().unwrap().to_owned();
        vm.sh(&format!("ip -netns gateway neighbour add {address} lladdr {mac} dev eth0"));
    }
    assert!(vm.sh("ovs-dpctl show").contains("system@ovs-system"), "it is not the kernel's datapath");
    wait_until("both servers answer", || [STEERED, LOCAL].iter().all(|&port| is_echoed(friend, port, true)));
    assert!(is_echoed_to_guest(vm, true));
}

/// Sends one datagram.
fn is_echoed(client: &Host, port: u16, is_expected: bool) -> bool {
    let socket = client.udp("0.0.0.0", 0);
    socket.send(b"hello", at(CONTROLLER[0], port));
    if is_expected { socket.receive(true).is_some() } else { socket.receive_within(SILENCE).is_some() }
}

/// Sends one datagram to the host.
fn is_echoed_to_guest(vm: &Vm, is_expected: bool) -> bool {
    let seconds = if is_expected { 10 } else { 1 };
    let script =
        format!("exec 3<>/dev/udp/{}/{LOCAL}; printf ! >&3; read -n 1 -t {seconds} <&3", CONTROLLER[0]);
    vm.try_sh(&format!("ip netns exec guest bash -c '{script}'")).is_ok()
}
