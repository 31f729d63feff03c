//! Beside other tools' programs and tables.

use rolewall_lab::neighbour::{Neighbour, Position};
use rolewall_lab::packets::{TCP, UDP};
use rolewall_lab::traffic::at;
use rolewall_lab::*;

on_backends!(replies_to_a_tc_masquerade_arrive: auto = Auto, xdp = Xdp, tc = Tc, nftables = Nftables);
// nftables never sees what a tc program redirects, which is why `auto` prefers eBPF.
on_backends!(a_redirected_node_port_is_dropped_first: auto = Auto, xdp = Xdp, tc = Tc);
on_backends!(we_run_first_and_pass_packets_on: xdp = Xdp, tc = Tc);
on_backends!(lost_hooks_are_repaired: xdp = Xdp, tc = Tc);
on_each_backend!(a_flushed_table_comes_back, other_tables_are_left_alone);

/// Where the translator attaches, and whether it is there before the agent.
const ARRIVALS: [(Position, bool); 5] = [
    (Position::First, true),
    (Position::Filter, true),
    (Position::First, false),
    (Position::Last, false),
    (Position::Filter, false),
];

fn beside_translator(
    scene: &Scene,
    launch: &Launch,
    (position, is_earlier): (Position, bool),
) -> (Agent, Neighbour) {
    let attach = || Neighbour::translator(&scene.node, "eth0", position);
    let earlier = is_earlier.then(attach);
    let agent = launch.start();
    let translator = earlier.unwrap_or_else(attach);
    if launch.backend != Backend::Nftables {
        wait_until("the agent has seen it", || agent.placement("eth0").unwrap().1.contains("may translate"));
        // It may have looked between the translator's two programs.
        wait_until("the agent is done", || {
            let applies = agent.metrics().get("rolewall_applies_total");
            std::thread::sleep(traffic::SILENCE);
            agent.is_ready() && agent.metrics().get("rolewall_applies_total") == applies
        });
    }
    (agent, translator)
}

fn replies_to_a_tc_masquerade_arrive(backend: Backend) {
    for arrival in ARRIVALS {
        let scene = Scene::new();
        let Scene { lab, node, stranger, .. } = &scene;
        let pod = lab.pod(node, POD, POD_GATEWAY);
        let (agent, mut translator) = beside_translator(&scene, &node.agent(backend), arrival);
        let flows = [
            (&pod, POD[0], 5000, None),
            (&pod, POD[0], 5001, Some("pod0")),
            (node, CONTROLLER[0], 5002, None),
        ];
        for (client, address, port, redirect) in flows {
            translator.translate(at(address, port), at(CONTROLLER[0], port + 40_000), redirect);
            let dial = client.dial(stranger, OUTSIDER[0], 443).from(address, port);
            let connection = dial.open();
            connection.assert_alive();
            assert_eq!(connection.server.peer_addr().unwrap(), at(CONTROLLER[0], port + 40_000));
            dial.over(UDP).assert_open();
        }
        agent.assert_drops(&[]);

        // What only looks like such a reply reaches none of the host's sockets.
        stranger.dial(node, CONTROLLER[0], 50_000).from(OUTSIDER[0], 443).over(UDP).assert_closed();
        stranger.dial(node, CONTROLLER[0], 50_000).from(OUTSIDER[0], 443).assert_closed();
        agent.assert_drops(&[("default/no-rule", 2)]);
    }
}

fn a_redirected_node_port_is_dropped_first(backend: Backend) {
    for arrival in ARRIVALS {
        let scene = Scene::new();
        let Scene { lab, node, friend, stranger } = &scene;
        let pod = lab.pod(node, POD, POD_GATEWAY);
        let rule = "name: shop, from: [controller], ports: [30080/tcp, 30080/udp, 51820/tcp, 51820/udp]";
        let (agent, mut translator) =
            beside_translator(&scene, &node.agent(backend).with_rules(&[rule]), arrival);
        // The second is a hostPort in the range that the translator's replies come to.
        for (outside, inside) in [(30080, 80), (51820, 81)] {
            translator.translate(at(POD[0], inside), at(CONTROLLER[0], outside), Some("pod0"));
            for protocol in [TCP, UDP] {
                friend.dial(&pod, CONTROLLER[0], outside).translated_to(inside).over(protocol).assert_open();
                stranger
                    .dial(&pod, CONTROLLER[0], outside)
                    .translated_to(inside)
                    .over(protocol)
                    .assert_closed();
            }
        }
        agent.assert_drops(&[("shop/source-not-allowed", 4)]);
    }
}

fn we_run_first_and_pass_packets_on(backend: Backend) {
    for arrival in ARRIVALS {
        let scene = Scene::new();
        let (agent, mut translator) = beside_translator(&scene, &scene.node.agent(backend), arrival);
        scene.stranger.dial(&scene.node, CONTROLLER[0], 8472).over(UDP).assert_closed();
        assert_eq!(translator.seen(), 0, "{arrival:?}");
        scene.friend.dial(&scene.node, CONTROLLER[0], 8472).over(UDP).assert_open();
        assert_eq!(translator.seen(), 1, "{arrival:?}");
        scene.assert_protected();

        agent.launch.uninstall();
        let seen = translator.seen();
        scene.stranger.dial(&scene.node, CONTROLLER[0], 8472).over(UDP).assert_open();
        assert_eq!(translator.seen(), seen + 1, "its program went with ours");
    }
}

fn lost_hooks_are_repaired(backend: Backend) {
    let scene = Scene::new();
    let Scene { node, stranger, .. } = &scene;
    let agent = node.agent(backend).start();
    let watch = node.dial(stranger, OUTSIDER[0], 8443).open();
    // Filters and pinned links, whichever this kernel has.
    let damage = format!(
        "tc qdisc del dev eth0 clsact || true; rm -f {}/rolewall_link_*",
        agent.launch.pin_dir.display()
    );

    agent.process.signal(nix::sys::signal::Signal::SIGSTOP);
    node.sh(&damage);
    wait_until("XDP is detached", || node.link("eth0")["xdp"].is_null());
    stranger.dial(node, CONTROLLER[0], 2379).assert_closed();
    agent.process.signal(nix::sys::signal::Signal::SIGCONT);

    wait_until("the repair", || agent.metrics().get("rolewall_repairs_total") == 1.0 && agent.is_ready());
    assert_eq!(node.link("eth0")["xdp"].is_null(), backend == Backend::Tc);
    watch.assert_alive();
    // With the agent gone and its table too, eBPF alone is left to do this.
    agent.kill();
    node.sh("nft delete table inet rolewall");
    scene.assert_protected();
}

fn a_flushed_table_comes_back(backend: Backend) {
    let scene = Scene::new();
    let pod = scene.lab.pod(&scene.node, POD, POD_GATEWAY);
    let agent = scene.node.agent(backend).start();
    let watch = scene.node.dial(&scene.stranger, OUTSIDER[0], 8443).open();
    agent.after(|| scene.node.sh("nft flush ruleset"));
    assert_eq!(agent.metrics().get("rolewall_repairs_total"), 1.0);
    assert!(traffic::carries(&watch.server, &watch.client, true));
    pod.dial(&scene.node, CONTROLLER[0], 2379).assert_closed();
    scene.assert_protected();
}

fn other_tables_are_left_alone(backend: Backend) {
    let scene = Scene::new();
    let Scene { node, friend, .. } = &scene;
    node.nft(MASQUERADE);
    node.nft(
        "table inet other { chain input { type filter hook input priority filter; tcp dport 2380 drop; }; }",
    );
    let before = node.sh("nft list ruleset");
    let agent = node.agent(backend).start();
    friend.dial(node, CONTROLLER[0], 2379).assert_open();
    friend.dial(node, CONTROLLER[0], 2380).assert_closed();

    // kube-proxy and others list the whole ruleset, and must not choke on ours.
    let listing = node.sh("nft list ruleset 2>&1");
    assert!(listing.starts_with(&before) && listing.contains("table inet rolewall"), "{listing}");
    serde_json::from_str::<serde_json::Value>(&node.sh("nft -j list ruleset 2>&1")).unwrap();
    agent.launch.uninstall();
    assert_eq!(node.sh("nft list ruleset"), before);
}

#[test]
fn a_taken_xdp_hook_is_left_to_its_owner() {
    let scene = Scene::new();
    let mut owner = Neighbour::new(&scene.node, "eth0");
    let program = owner.attach_xdp("xdp_pass_all");

    let mut refused = scene.node.agent(Backend::Xdp).spawn();
    assert_eq!(refused.wait().code(), Some(1));
    assert!(refused.log().contains("another program holds its XDP hook"));
    scene.stranger.dial(&scene.node, CONTROLLER[0], 2379).assert_open();

    let agent = scene.node.agent(Backend::Auto).start();
    assert_eq!(
        agent.placement("eth0").unwrap(),
        ("tc".into(), "not xdp: another program holds its XDP hook".into())
    );
    scene.assert_protected();
    assert_eq!(scene.node.link("eth0")["xdp"]["prog"]["id"], program);
}
