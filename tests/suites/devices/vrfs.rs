//! An uplink that belongs to a VRF.

use rolewall_lab::*;

on_each_backend!(a_packet_is_filtered_once_by_its_uplink);

fn a_packet_is_filtered_once_by_its_uplink(backend: Backend) {
    let scene = Scene::unplugged();
    let Scene { lab, node, stranger, .. } = &scene;
    lab.plug(node, "eth0");
    node.sh("ip link add blue up type vrf table 10; ip link set eth0 master blue");
    node.join("eth0", CONTROLLER);
    node.set("ipv4/tcp_l3mdev_accept", "1");
    let rule = "name: app, from: [any], interfaces: [eth0], ports: [8080/tcp], limit: 1/hour";
    let _agent = node.agent(backend).with_rules(&[rule]).start();
    for own in CONTROLLER {
        stranger.dial(node, own, 8080).assert_open();
        stranger.dial(node, own, 8080).assert_closed();
        stranger.dial(node, own, 8081).assert_closed();
    }
}
