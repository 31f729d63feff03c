//! A pod has a pod's rights at every node, whatever address its packets arrive under.

use rolewall_lab::objects::{list, pod};
use rolewall_lab::packets::{Packet, TCP, UDP};
use rolewall_lab::traffic::{at, ip};
use rolewall_lab::*;
use serde_json::json;

on_each_backend!(
    a_masqueraded_pod_is_not_its_node,
    a_rule_for_pods_admits_them_masqueraded_and_not_their_node,
    a_pod_cannot_send_under_a_nodes_address,
    a_pod_cannot_pose_as_an_end_of_the_nodes_own_flow,
    a_link_local_source_is_not_spoofed,
    a_rule_that_may_not_apply_lends_a_pod_nothing,
    an_egress_rule_sees_the_source_before_nat,
    a_service_leads_a_pod_to_no_port_that_it_may_not_dial,
    an_address_that_is_used_again_inherits_nothing,
    a_routed_pod_does_not_pass_as_a_workload_at_an_ephemeral_port,
);

const PROMETHEUS: &str =
    "prometheus: {namespaces: [monitoring], podSelector: {matchLabels: {app: prometheus}}}";
const SCRAPE: &str = "name: scrape, from: [prometheus], ports: [9100/tcp]";

fn a_masqueraded_pod_is_not_its_node(backend: Backend) {
    let scene = Scene::new();
    let Scene { lab, node, friend, stranger } = &scene;
    let (pod, worker) = (scene.masqueraded_pod(), lab.machine("worker", WORKER));
    let forbidden = [(friend, JOINER, 2379, TCP), (&worker, WORKER, 8472, UDP), (&worker, WORKER, 4240, TCP)];
    let dials = |client| {
        forbidden.into_iter().flat_map(move |(server, addresses, port, protocol)| {
            addresses.map(|address| Host::dial(client, server, address, port).over(protocol))
        })
    };

    let agent = node.agent(backend).with_policy(&in_audit_mode(EXAMPLE_POLICY)).start();
    dials(&pod).for_each(|dial| dial.assert_open());
    let counts = agent.counts();
    let audited: Vec<_> = counts.audits().into_iter().map(|(series, _)| series).collect();
    assert_eq!(audited, ["etcd~source-not-allowed", "health~source-not-allowed", "vxlan~source-not-allowed"]);

    let open = pod.dial(friend, JOINER[0], 2380).open();
    agent.set_policy(EXAMPLE_POLICY);
    dials(&pod).for_each(|dial| dial.assert_closed());
    dials(node).for_each(|dial| dial.assert_open());
    for family in 0..2 {
        pod.dial(friend, JOINER[family], 6443).assert_open();
        pod.dial(&worker, WORKER[family], 10250).assert_open();
        pod.dial(stranger, OUTSIDER[family], 2379).assert_open();
    }
    agent.assert_drops(&[
        ("etcd/source-not-allowed", 2),
        ("health/source-not-allowed", 2),
        ("vxlan/source-not-allowed", 2),
    ]);
    assert!(!traffic::carries(&open.client, &open.server, false), "an open connection is cut too");
}

fn a_rule_for_pods_admits_them_masqueraded_and_not_their_node(backend: Backend) {
    const TENANT: Addresses = ["10.244.0.3", "fd44::3"];
    let scene = Scene::new();
    let Scene { lab, node, stranger, .. } = &scene;
    let (pods, worker) = (scene.masqueraded_pod(), lab.machine("worker", WORKER));
    pods.address("eth0", &TENANT);
    let policy = with_workloads(&policy(&[SCRAPE, "name: app, from: [pods], ports: [8080/tcp]"]), PROMETHEUS);
    let objects = list(&[
        &pod("monitoring/prometheus", "controller-a", &POD),
        &pod("shop/prometheus", "controller-a", &TENANT),
    ]);
    let [sender, receiver] =
        [node, &worker].map(|host| host.agent(backend).with_policy(&policy).with_objects(&objects).start());

    for family in 0..2 {
        for (server, address) in [(&worker, WORKER[family]), (node, CONTROLLER[family])] {
            pods.dial(server, address, 9100).from(POD[family], 0).assert_open();
            pods.dial(server, address, 8080).from(TENANT[family], 0).assert_open();
            pods.dial(server, address, 9100).from(TENANT[family], 0).assert_closed();
        }
        node.dial(&worker, WORKER[family], 8080).assert_closed();
        node.dial(&worker, WORKER[family], 9100).assert_closed();
        stranger.dial(&worker, WORKER[family], 9100).assert_closed();
    }
    sender.assert_drops(&[("app/source-not-allowed", 2), ("scrape/source-not-allowed", 6)]);
    receiver.assert_drops(&[("scrape/source-not-allowed", 2)]);
}

fn a_pod_cannot_send_under_a_nodes_address(backend: Backend) {
    let Scene { lab, node, .. } = &Scene::new();
    let (pod, worker) = (lab.pod(node, POD, POD_GATEWAY), lab.machine("worker", WORKER));
    // The kernel would refuse the node's own address as a source, but not on the way to its overlay.
    node.set("ipv4/conf/all/accept_local", "1");
    pod.address("lo", &[FAR_WORKER, JOINER].concat());
    let mut attempts = Vec::new();
    for family in 0..2 {
        for (server, to) in [(node, CONTROLLER[family]), (&worker, WORKER[family])] {
            let overlay = server.udp(to, 8472);
            let forgers = [FAR_WORKER, JOINER].map(|from| pod.udp(from[family], 0));
            forgers[0].assert_reaches(&overlay, at(to, 8472));
            attempts.push((forgers, overlay, at(to, 8472)));
        }
    }
    let agent = node.agent(backend).start();
    for (forgers, overlay, to) in &attempts {
        forgers.iter().for_each(|forger| forger.assert_misses(overlay, *to));
    }
    agent.assert_drops(&[("default/spoofed", 8)]);
}

fn a_link_local_source_is_not_spoofed(backend: Backend) {
    let Scene { lab, node, .. } = &Scene::new();
    let pod = lab.pod(node, POD, POD_GATEWAY);
    // A link that has just come up has no such route yet.
    node.sh("ip -6 route flush fe80::/64 dev pod0");
    let agent = node.agent(backend).with_rules(&["name: app, from: [any], ports: [7000/udp]"]).start();
    let server = node.udp(CONTROLLER[1], 7000);
    pod.wire("eth0")
        .send(&Packet::udp(ip("fe80::9"), ip(CONTROLLER[1]), [7000, 7000], b"?").frame(node.mac("pod0")));
    assert!(server.receive(true).is_some());
    agent.assert_drops(&[]);
}

fn a_pod_cannot_pose_as_an_end_of_the_nodes_own_flow(backend: Backend) {
    let Scene { lab, node, .. } = &Scene::new();
    let (pod, worker) = (lab.pod(node, POD, POD_GATEWAY), lab.machine("worker", WORKER));
    let wire = pod.wire("eth0");
    let agent = node.agent(backend).start();
    for (own, other) in CONTROLLER.into_iter().zip(WORKER) {
        let (client, server) = (node.udp(own, 4789), worker.udp(other, 4789));
        server.assert_reaches(&client, client.assert_reaches(&server, at(other, 4789)));
        for (from, to, end) in [(other, own, &client), (own, other, &server)] {
            wire.send(&Packet::udp(ip(from), ip(to), [4789, 4789], b"forged").frame(node.mac("pod0")));
            assert_eq!(end.receive(false), None, "from {from}");
        }
    }
    agent.assert_drops(&[("default/spoofed", 4)]);
}

fn a_rule_that_may_not_apply_lends_a_pod_nothing(backend: Backend) {
    let scene = Scene::new();
    let (Scene { lab, node, friend, .. }, pod) = (&scene, scene.masqueraded_pod());
    let worker = lab.machine("worker", WORKER);
    let policy = policy(&[
        "name: through, priority: 65535, from: [any], to: [10.20.1.0/24], ports: [any], forwardOnly: true",
        "name: lab, roles: [lab], from: [pods], ports: [any]",
    ]);
    let agent = node
        .agent(backend)
        .with_policy(&policy.replacen("  roles:\n", "  roles:\n    lab: {cidrs: []}\n", 1))
        .start();
    pod.dial(friend, JOINER[0], 2379).assert_closed();
    pod.dial(&worker, WORKER[0], 4240).assert_closed();
    // The worker may have that role, and is the one to judge. The friend has no Node, and may be any server.
    pod.dial(&worker, WORKER[0], 53).assert_open();
    node.dial(friend, JOINER[0], 53).assert_open();
    agent.assert_drops(&[("etcd/source-not-allowed", 1), ("health/source-not-allowed", 1)]);
}

fn an_egress_rule_sees_the_source_before_nat(backend: Backend) {
    let scene = Scene::new();
    let (Scene { node, stranger, .. }, pod) = (&scene, scene.masqueraded_pod());
    let [ipv4, ipv6] = OUTSIDER;
    let metadata =
        format!("name: metadata, action: deny, from: [pods], to: [{ipv4}, '{ipv6}'], ports: [80/tcp]");
    let own = format!("name: own, action: deny, from: [nodes], to: [{ipv4}, '{ipv6}'], ports: [81/tcp]");
    let agent = node.agent(backend).with_policy(&egress_policy(&[], &[&metadata, &own])).start();
    for address in OUTSIDER {
        pod.dial(stranger, address, 80).assert_closed();
        node.dial(stranger, address, 80).assert_open();
        pod.dial(stranger, address, 81).assert_open();
        node.dial(stranger, address, 81).assert_closed();
    }
    agent.assert_drops(&[("metadata/denied", 2), ("own/denied", 2)]);
}

fn a_service_leads_a_pod_to_no_port_that_it_may_not_dial(backend: Backend) {
    const CLUSTER_IP: Addresses = ["10.96.0.1", "fd96::1"];
    let scene = Scene::new();
    let (Scene { node, friend, .. }, pod) = (&scene, scene.masqueraded_pod());
    node.nft(
        "table inet proxy {
            chain prerouting {
                type nat hook prerouting priority dstnat
                dnat ip to tcp dport map { 443 : 10.20.0.2 . 6443, 444 : 10.20.0.2 . 2379 }
                dnat ip6 to tcp dport map { 443 : fd20::2 . 6443, 444 : fd20::2 . 2379 }
            }
        }",
    );
    let agent = node.agent(backend).start();
    for address in CLUSTER_IP {
        pod.dial(friend, address, 443).translated_to(6443).assert_open();
        pod.dial(friend, address, 444).translated_to(2379).assert_closed();
    }
    agent.assert_drops(&[("etcd/source-not-allowed", 2)]);
}

fn an_address_that_is_used_again_inherits_nothing(backend: Backend) {
    let scene = Scene::new();
    let (pods, worker) = (scene.masqueraded_pod(), scene.lab.machine("worker", WORKER));
    let member = pod("monitoring/prometheus", "controller-a", &POD);
    let tenant = pod("shop/tenant", "controller-a", &POD);
    let (mut terminating, mut finished) = (member.clone(), member.clone());
    terminating["metadata"]["deletionTimestamp"] = json!("2027-01-01T00:00:00Z");
    finished["status"]["phase"] = json!("Succeeded");
    let mut draining = terminating.clone();
    draining["status"]["containerStatuses"] = json!([{"state": {"running": {}}}]);
    let launch = scene.node.agent(backend).with_policy(&with_workloads(&policy(&[SCRAPE]), PROMETHEUS));
    let agent = launch.with_objects(&list(&[])).start();
    let dial = pods.dial(&worker, WORKER[0], 9100);
    dial.assert_closed();
    // The API server may show the new pod before the old one's end, or after it.
    for (before, later) in [
        (&member, &[&member, &tenant][..]),
        (&draining, &[&draining, &tenant]),
        (&draining, &[&terminating]),
        (&member, &[&finished]),
    ] {
        agent.set_objects(&list(&[before]));
        dial.assert_open();
        agent.set_objects(&list(later));
        dial.assert_closed();
    }
}

/// The receiver lets in the pod's own address, though not its node's.
fn a_routed_pod_does_not_pass_as_a_workload_at_an_ephemeral_port(backend: Backend) {
    let scene = Scene::new();
    let (node, pods, worker) = (&scene.node, scene.masqueraded_pod(), scene.lab.machine("worker", WORKER));
    node.nft("delete table inet cni");
    let rule = "name: push, from: [prometheus], except: [controller], ports: [40000/udp]";
    let policy = with_workloads(&policy(&[rule]), PROMETHEUS);
    let objects = list(&[&pod("shop/tenant", "controller-a", &POD)]);
    let [sender, _receiver] =
        [node, &worker].map(|host| host.agent(backend).with_policy(&policy).with_objects(&objects).start());
    for address in WORKER {
        pods.dial(&worker, address, 40000).over(UDP).assert_closed();
    }
    sender.assert_drops(&[("push/source-not-allowed", 2)]);
}
