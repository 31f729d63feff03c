//! Bonds that fail over and grow.

use rolewall_lab::*;

on_backends!(a_bond_fails_over_and_gains_a_member: auto = Auto, xdp = Xdp, tc = Tc, nftables = Nftables);

fn a_bond_fails_over_and_gains_a_member(backend: Backend) {
    let scene = Scene::unplugged();
    let Scene { lab, node, friend, stranger } = &scene;
    node.sh("ip link add bond0 up type bond mode active-backup miimon 50");
    let enslave = |member: &str| {
        let port = lab.plug(node, member);
        node.sh(&format!("ip link set {member} down; ip link set {member} master bond0"));
        port
    };
    let ports = [enslave("eth0"), enslave("eth1")];
    node.join("bond0", CONTROLLER);

    if backend == Backend::Xdp && kernel_is_before([5, 15]) {
        let mut refused = node.agent(backend).spawn();
        assert!(!refused.wait().success() && refused.log().contains("its driver has no XDP"));
        return;
    }
    let agent = node.agent(backend).start();
    agent.wait_for_backend("bond0", if backend == Backend::Auto { Backend::Tc } else { backend });
    let connections =
        [friend.dial(node, CONTROLLER[0], 2380).open(), node.dial(stranger, OUTSIDER[0], 8443).open()];
    let fail_over = |port: &str, to: &str| {
        lab.switch.sh(&format!("ip link set {port} down"));
        // This packet may be lost on the way, and then nothing counts it.
        assert!(stranger.dial(node, CONTROLLER[0], 2379).connect(false).is_none());
        wait_until("the bond fails over", || {
            node.link("bond0")["linkinfo"]["info_data"]["active_slave"] == to
        });
        connections.iter().for_each(|connection| connection.assert_alive());
        scene.assert_protected();
    };
    scene.assert_protected();
    agent.assert_drops(&[("etcd/source-not-allowed", 2)]);
    fail_over(&ports[0], "eth1");

    // The new member is covered with no agent to see it come.
    let launch = agent.kill();
    enslave("eth2");
    fail_over(&ports[1], "eth2");
    let agent = launch.start();
    let before = agent.counts();
    scene.assert_protected();
    assert_eq!(agent.counts().since(&before).drops(), [("etcd/source-not-allowed", 2)]);
}
