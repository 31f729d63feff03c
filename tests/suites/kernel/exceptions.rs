//! A rule's `except` among pods, whose packets may arrive under a node's address.

use rolewall_lab::objects::{list, pod};
use rolewall_lab::*;

on_each_backend!(a_pod_is_left_out_wherever_it_dials);

const TENANT: Addresses = ["10.244.0.3", "fd44::3"];

fn a_pod_is_left_out_wherever_it_dials(backend: Backend) {
    let Scene { lab, node, stranger, .. } = &Scene::new();
    let (pods, worker) = (lab.pod(node, POD, POD_GATEWAY), lab.machine("worker", WORKER));
    pods.address("eth0", &TENANT);
    worker.route_through(CONTROLLER);
    let rules = [
        "name: hosts, from: [any], except: [pods], ports: [8080/tcp]",
        "name: tenants, from: [pods], except: [agents], ports: [8081/tcp]",
        "name: others, action: deny, from: [pods], except: [agents], ports: [8082/tcp]",
        "name: all, from: [any], ports: [8082/tcp]",
    ];
    let policy = with_workloads(&policy(&rules), "agents: {namespaces: [monitoring]}");
    let objects =
        list(&[&pod("monitoring/agent", "controller-a", &POD), &pod("shop/web", "controller-a", &TENANT)]);
    let _agents =
        [node, &worker].map(|host| host.agent(backend).with_policy(&policy).with_objects(&objects).start());
    // The pods are routed in IPv4, and masqueraded in IPv6.
    node.nft(&MASQUERADE.replace("table inet", "table ip6"));
    for family in 0..2 {
        for (server, address) in [(&worker, WORKER[family]), (node, CONTROLLER[family])] {
            let dial = |from: Addresses, port| pods.dial(server, address, port).from(from[family], 0);
            stranger.dial(server, address, 8080).assert_open();
            dial(TENANT, 8080).assert_closed();
            dial(TENANT, 8081).assert_open();
            dial(POD, 8081).assert_closed();
            dial(TENANT, 8082).assert_closed();
            dial(POD, 8082).assert_open();
        }
        node.dial(&worker, WORKER[family], 8080).assert_open();
        node.dial(&worker, WORKER[family], 8081).assert_closed();
    }
}
