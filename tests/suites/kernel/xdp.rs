//! Choosing XDP, and keeping from the driver all that may make it reset its link.

use std::time::{Duration, Instant};

use rolewall_lab::prober::{DROPS, RULES};
use rolewall_lab::*;

/// The example's Nodes, with the label that chooses a backend on `controller-a` and `worker-a`.
pub fn labelled(backend: &str) -> String {
    let label = format!("labels: {{rolewall.dev/backend: {backend}");
    let nodes = EXAMPLE_NODES.replace("labels: {", &format!("{label}, "));
    nodes.replace("{name: worker-a}", &format!("{{name: worker-a, {label}}}}}"))
}

fn has_xdp(host: &Host) -> bool {
    !host.link("eth0")["xdp"].is_null()
}

#[test]
fn only_a_label_or_the_option_brings_xdp() {
    let scene = Scene::new();
    let agent = scene.node.agent(Backend::Auto).with_rules(&RULES).start();
    assert!(!has_xdp(&scene.node));
    let probes = scene.while_probing(Duration::from_millis(1), || {
        for backend in [Backend::Xdp, Backend::Nftables, Backend::Xdp, Backend::Tc] {
            write(&agent.launch.nodes, labelled(backend.name()));
            agent.wait_for_backend("eth0", backend);
            assert_eq!(has_xdp(&scene.node), backend == Backend::Xdp);
        }
    });
    agent.assert_drops(&[(DROPS, probes.to_closed_port)]);

    write(&agent.launch.nodes, labelled("fast"));
    let warning = "label rolewall.dev/backend=\"fast\" is ignored";
    wait_until("the label is reported", || agent.launch.run("status", &[]).contains(warning));
    assert_eq!(agent.placement("eth0").unwrap().0, "tc");
}

#[test]
fn nodes_take_xdp_and_give_it_up_one_after_another() {
    let scene = Scene::new();
    let worker = scene.lab.machine("worker", WORKER);
    let agents = [&scene.node, &worker].map(|host| host.agent(Backend::Auto).start());
    for (backend, meanwhile) in [(Backend::Xdp, "tc"), (Backend::Tc, "xdp")] {
        let started = Instant::now();
        agents.iter().for_each(|agent| write(&agent.launch.nodes, labelled(backend.name())));
        wait_until("the worker waits", || {
            agents[1].placement("eth0").is_some_and(|(now, why)| now == meanwhile && why.contains("turn"))
        });
        assert_eq!(agents[1].metrics().get("rolewall_backend_fallback{interface=\"eth0\"}"), 0.0);
        scene.stranger.dial(&worker, WORKER[0], 10250).assert_closed();
        agents[0].wait_for_backend("eth0", backend);
        wait_until("it is the worker's turn", || has_xdp(&worker) == (backend == Backend::Xdp));
        assert!(started.elapsed() >= Duration::from_secs(10));
        agents[1].wait_for_backend("eth0", backend);
    }
}

#[test]
fn xdp_is_swapped_only_for_larger_tables_and_never_detached() {
    let scene = Scene::new();
    // The first program of another tool takes new programs of ours, which have an exact table of flows.
    let _bystander = neighbour::Neighbour::bystander(&scene.node);
    let agent = scene.node.agent(Backend::Xdp).start();
    // An XDP link is attached from its creation to its end, so its id is the proof.
    let ids = |agent: &Agent| {
        let link = agent.pinned_link("eth0", "xdp").unwrap();
        assert_eq!(scene.node.link("eth0")["xdp"]["prog"]["id"], link.program_id());
        (link.id(), link.program_id())
    };
    let (link, program) = ids(&agent);
    agent.set_policy(&policy(&["name: more, from: [any], ports: [7000/tcp]"]));
    assert_eq!(ids(&agent), (link, program));

    // The program that is kept must follow the new agent's policy, and count for it.
    let agent = agent.kill().with_rules(&["name: other, from: [any], ports: [7001/tcp]"]).start();
    assert_eq!(ids(&agent), (link, program));
    scene.stranger.dial(&scene.node, CONTROLLER[0], 7000).assert_closed();
    scene.stranger.dial(&scene.node, CONTROLLER[0], 7001).assert_open();
    agent.assert_drops(&[("default/no-rule", 1)]);

    // Another tool's program overtakes ours on tc, which takes new tc programs alone.
    let _neighbour =
        agent.after(|| neighbour::Neighbour::translator(&scene.node, "eth0", neighbour::Position::First));
    assert_eq!(ids(&agent), (link, program));

    // The tables outgrow their room, which takes new programs as an upgrade does.
    write(&agent.launch.nodes, scale::nodes(3000));
    agent.set_policy(&scale::policy(100));
    let (same_link, grown) = ids(&agent);
    assert!(same_link == link && grown != program);
    assert_eq!(ids(&agent.kill().start()), (link, grown));
}

#[test]
fn programs_whose_maps_were_unpinned_are_not_kept() {
    let scene = Scene::new();
    let launch = scene.node.agent(Backend::Xdp).start().kill();
    std::fs::remove_file(launch.pin_dir.join("rolewall_counters_v1")).unwrap();
    let agent = launch.start();
    scene.assert_protected();
    agent.assert_drops(&[("etcd/source-not-allowed", 2)]);
}
