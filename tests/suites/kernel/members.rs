//! Pods that join and leave a workload, while the rules stay as they are.

use rolewall_lab::objects::{list, pod};
use rolewall_lab::traffic::carries;
use rolewall_lab::*;
use serde_json::Value;

on_each_backend!(
    a_member_comes_and_goes_with_no_new_rules,
    joining_or_leaving_cuts_open_connections,
    a_member_that_someone_else_adds_is_removed,
);

const WORKLOADS: &str = "trusted: {namespaces: [trusted]}, suspect: {namespaces: [suspect]}";
const SCRAPE: &str = "name: scrape, from: [trusted], ports: [9100/tcp]";

/// The `others`, and a pod of each workload that stays.
fn objects(others: &[Value]) -> String {
    let trusted = pod("trusted/stays", "controller-a", &["10.244.0.200"]);
    let suspect = pod("suspect/stays", "controller-a", &["10.244.0.201"]);
    list(&Vec::from_iter(others.iter().chain([&trusted, &suspect])))
}

fn start(node: &Host, backend: Backend, rules: &[&str]) -> Agent {
    let launch = node.agent(backend).with_policy(&with_workloads(&policy(rules), WORKLOADS));
    launch.with_objects(&objects(&[])).with_no_table_owner().start()
}

fn a_member_comes_and_goes_with_no_new_rules(backend: Backend) {
    let scene = Scene::new();
    let (node, pods, worker) = (&scene.node, scene.masqueraded_pod(), scene.lab.machine("worker", WORKER));
    let agent = start(node, backend, &[SCRAPE]);
    let dials = [0, 1]
        .map(|family| [pods.dial(node, CONTROLLER[family], 9100), pods.dial(&worker, WORKER[family], 9100)]);
    let fingerprints = || node.sh("nft list chains | grep 'chain holds_plan'");
    let rules = || node.sh("nft --handle list chain inet rolewall input");
    let (first_fingerprint, first_rules) = (fingerprints(), rules());
    for _ in 0..2 {
        dials.iter().flatten().for_each(|dial| dial.assert_closed());
        agent.set_objects(&objects(&[pod("trusted/brief", "controller-a", &POD)]));
        dials.iter().flatten().for_each(|dial| dial.assert_open());
        // By the fingerprint, a later agent knows that an older saved state has other members.
        assert!(fingerprints().lines().count() == 1 && fingerprints() != first_fingerprint);
        agent.set_objects(&objects(&[]));
    }
    assert_eq!((fingerprints(), rules()), (first_fingerprint, first_rules));
    assert_eq!(agent.metrics().get("rolewall_repairs_total"), 0.0);
}

/// The stranger stands for a pod that comes by the uplink, as one on a macvlan does.
fn joining_or_leaving_cuts_open_connections(backend: Backend) {
    let Scene { node, stranger, .. } = &Scene::new();
    let rules = [
        SCRAPE,
        "name: shop, from: [any], ports: [8080-8081/tcp]",
        "name: suspects, action: deny, from: [suspect], ports: [8080-8081/tcp]",
    ];
    let agent = start(node, backend, &rules);
    let set_stranger = |name| agent.set_objects(&objects(&[pod(name, "controller-a", &OUTSIDER)]));
    for (address, port) in CONTROLLER.into_iter().zip([8080, 8081]) {
        set_stranger("trusted/stranger");
        let scrape = stranger.dial(node, address, 9100).open();
        (0..2).for_each(|_| scrape.assert_alive());
        set_stranger("other/stranger");
        assert!(!carries(&scrape.client, &scrape.server, false));

        let web = stranger.dial(node, address, port).open();
        (0..2).for_each(|_| web.assert_alive());
        set_stranger("suspect/stranger");
        assert!(!carries(&web.client, &web.server, false));
    }
}

fn a_member_that_someone_else_adds_is_removed(backend: Backend) {
    let scene = Scene::new();
    let (node, pods) = (&scene.node, scene.masqueraded_pod());
    let agent = start(node, backend, &[SCRAPE]);
    agent.set_objects(&objects(&[pod("trusted/brief", "controller-a", &["10.244.0.202"])]));
    let sets = node.sh("nft --terse list sets | grep -o 'members4_[0-9a-f_]*'");
    let additions = sets.lines().map(|set| format!("add element inet rolewall {set} {{ {} }}\n", POD[0]));
    agent.after(|| node.nft(&additions.collect::<String>()));
    pods.dial(node, CONTROLLER[0], 9100).assert_closed();
    assert_eq!(agent.metrics().get("rolewall_repairs_total"), 1.0);
}

#[test]
fn a_class_has_only_its_own_ports() {
    let scene = Scene::new();
    let (node, pods, worker) = (&scene.node, scene.masqueraded_pod(), scene.lab.machine("worker", WORKER));
    let port = |team: u16| 11_000 + 2 * team;
    let workloads =
        Vec::from_iter((0..300).map(|team| format!("team-{team}: {{namespaces: [team-{team}]}}")));
    let rules = Vec::from_iter(
        (0..300).map(|team| format!("name: team-{team}, from: [team-{team}], ports: [{}/tcp]", port(team))),
    );
    let policy = policy(&Vec::from_iter(rules.iter().map(String::as_str)));
    let launch = node.agent(Backend::Nftables).with_policy(&with_workloads(&policy, &workloads.join(", ")));
    let mut members = vec![pod("team-0/pod", "controller-a", &POD)];
    members.extend((1..100).map(|team| {
        pod(&format!("team-{team}/pod"), "controller-a", &[&format!("10.244.0.{}", 100 + team)])
    }));
    let _agent = launch.with_objects(&objects(&members)).start();
    for (host, address) in [(node, CONTROLLER[0]), (&worker, WORKER[0])] {
        pods.dial(host, address, port(0)).assert_open();
        pods.dial(host, address, port(1)).assert_closed();
        pods.dial(host, address, port(299)).assert_closed();
    }
    // Each stage and kind of node has one map of all the ports. No class has a copy.
    let mentions = node.sh("nft list table inet rolewall").matches(&format!(" {} ", port(299))).count();
    assert!((1..20).contains(&mentions), "{mentions}");
}
