//! Following the files.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::time::Duration;

use rolewall_lab::*;

on_each_backend!(each_way_of_saving_takes_effect, nodes_change_verdicts, a_switch_neither_leaks_nor_loses);

fn opening(port: u16) -> String {
    policy(&[&format!("name: app, from: [any], ports: [{port}/tcp]")])
}

fn each_way_of_saving_takes_effect(backend: Backend) {
    let Scene { node, stranger, .. } = &Scene::new();
    let agent = node.agent(backend).with_policy(&opening(7000)).start();
    let (path, folder) = (&agent.launch.policy, &node.folder);
    // As the kubelet updates a ConfigMap's volume.
    let swap = |port| {
        let version = format!("..{port}");
        fs::create_dir(folder.join(&version)).unwrap();
        write(&folder.join(&version).join("policy.yaml"), opening(port));
        symlink(&version, folder.join("..new")).unwrap();
        fs::rename(folder.join("..new"), folder.join("..data")).unwrap();
    };
    let ways: [&dyn Fn(u16); 5] = [
        &|port| write(path, opening(port)),
        &|port| {
            write(&folder.join("new"), opening(port));
            fs::rename(folder.join("new"), path).unwrap();
        },
        &|port| {
            swap(port);
            symlink("..data/policy.yaml", folder.join("new")).unwrap();
            fs::rename(folder.join("new"), path).unwrap();
        },
        &swap,
        &swap,
    ];
    for (save, port) in ways.into_iter().zip(7001..) {
        agent.after_revising(|| save(port));
        stranger.dial(node, CONTROLLER[0], port).open();
        stranger.dial(node, CONTROLLER[0], port - 1).assert_closed();
    }
    assert_eq!(agent.counts().packets("app"), 15, "the rule's count was not kept");
    assert_eq!(agent.metrics().get("rolewall_rejections_total{source=\"policy\"}"), 0.0);
}

#[test]
fn a_folders_files_are_merged_and_followed() {
    let scene = Scene::new();
    let Scene { node, stranger, .. } = &scene;
    let mut launch = node.agent(Backend::Auto);
    launch.policy.clone_from(&node.folder);
    write(&node.folder.join(".policy.yaml.swp.yaml"), "not a policy");
    let agent = launch.start();
    let extra = "{apiVersion: rolewall.dev/v1alpha1, kind: RolePolicy, metadata: {name: extra},
                  spec: {ingress: [{name: app, roles: [controller], from: [any], ports: [7000/tcp]}]}}";
    agent.after_revising(|| write(&node.folder.join("extra.yml"), extra));
    stranger.dial(node, CONTROLLER[0], 7000).assert_open();
    agent.after_revising(|| fs::remove_file(node.folder.join("extra.yml")).unwrap());
    stranger.dial(node, CONTROLLER[0], 7000).assert_closed();
    scene.assert_protected();
}

#[test]
fn a_bad_edit_leaves_the_last_good_policy() {
    let scene = Scene::new();
    let Scene { node, stranger, .. } = &scene;
    let agent = node.agent(Backend::Auto).with_policy(&opening(7000)).start();
    let (policy_file, nodes_file) = (&agent.launch.policy, &agent.launch.nodes);
    let too_many: Vec<_> = (0..2049).map(|n| format!("name: r{n}, from: [any], ports: [1/tcp]")).collect();
    let edits: [(&str, &dyn Fn(), &str); 8] = [
        (
            "policy",
            &|| write(policy_file, EXAMPLE_POLICY.replace("from: [controller]", "from: [controler]")),
            "did you mean",
        ),
        ("policy", &|| write(policy_file, ""), "holds no policy"),
        ("policy", &|| fs::remove_file(policy_file).unwrap(), "No such file"),
        (
            "policy",
            &|| write(policy_file, EXAMPLE_POLICY.replace("spec:", "spec:\n  mode: Adit")),
            "unknown value",
        ),
        (
            "policy",
            &|| write(policy_file, policy(&too_many.iter().map(|rule| &**rule).collect::<Vec<_>>())),
            "limit of 2048",
        ),
        ("nodes", &|| write(nodes_file, EXAMPLE_NODES.replace("kind: List", "")), "not a whole list"),
        ("nodes", &|| write(nodes_file, "{items: [], kind: List}"), "has become empty"),
        ("nodes", &|| write(nodes_file, "items: ["), "nodes.yaml:1:"),
    ];
    for (source, edit, message) in edits {
        let rejections = || agent.metrics().get(&format!("rolewall_rejections_total{{source=\"{source}\"}}"));
        let before = rejections();
        edit();
        wait_until(message, || rejections() == before + 1.0);
        wait_until(message, || agent.process.log().contains(message));
        assert!(agent.status()["rejected"][source].as_str().unwrap().contains(message));
        assert_eq!(agent.metrics().get(&format!("rolewall_rejected{{source=\"{source}\"}}")), 1.0);
        assert!(agent.is_ready());
        stranger.dial(node, CONTROLLER[0], 7000).assert_open();
    }
    scene.assert_protected();

    write(nodes_file, EXAMPLE_NODES);
    agent.set_policy(EXAMPLE_POLICY);
    assert_eq!(agent.status()["rejected"], serde_json::json!({}));
    stranger.dial(node, CONTROLLER[0], 7000).assert_closed();
}

#[test]
fn a_node_keeps_its_roles_when_its_own_node_is_deleted() {
    let Scene { node, friend, .. } = &Scene::new();
    // Only the selector makes this machine a controller.
    let agent = node
        .agent(Backend::Auto)
        .with_policy(&EXAMPLE_POLICY.replace("10.20.0.0/28, \"fd20::/124\"", JOINER[0]))
        .start();
    let without = EXAMPLE_NODES
        .replace("controller-a", "other")
        .replace(CONTROLLER[0], "10.20.0.9")
        .replace("fd20::1\"", "fd20::9\"");
    agent.after(|| write(&agent.launch.nodes, without));
    friend.dial(node, CONTROLLER[0], 2379).assert_open();
}

#[test]
fn a_half_written_policy_is_not_applied_even_if_it_is_valid() {
    let scene = Scene::new();
    let agent = scene.node.agent(Backend::Auto).start();
    let text = opening(7000);
    let (start, rest) = text.split_at(text.find("    - {name: etcd").unwrap());
    let mut file = File::create(&agent.launch.policy).unwrap();
    file.write_all(start.as_bytes()).unwrap();
    std::thread::sleep(Duration::from_millis(1500));
    scene.assert_protected();
    agent.after_revising(move || file.write_all(rest.as_bytes()).unwrap());
    scene.stranger.dial(&scene.node, CONTROLLER[0], 7000).assert_open();
    assert_eq!(agent.metrics().get("rolewall_applies_total"), 2.0);
}

fn nodes_change_verdicts(backend: Backend) {
    let Scene { lab, node, .. } = &Scene::new();
    let far = lab.machine("far", FAR_WORKER);
    let agent = node.agent(backend).start();
    let promoted = EXAMPLE_NODES
        .replace("{name: worker-b}", "{name: worker-b, labels: {node-role.kubernetes.io/control-plane: ''}}");
    let gone = EXAMPLE_NODES.replace("10.20.5.1", "10.20.5.2").replace("fd20::5:1", "fd20::5:2");
    for (nodes, reaches_etcd, reaches_kubelet) in
        [(&*promoted, true, true), (EXAMPLE_NODES, false, true), (&gone, false, false)]
    {
        agent.after(|| write(&agent.launch.nodes, nodes));
        for own in CONTROLLER {
            for (port, is_open) in [(2379, reaches_etcd), (10250, reaches_kubelet)] {
                assert_eq!(far.dial(node, own, port).connect(is_open).is_some(), is_open, "{own} {port}");
            }
        }
    }
}

/// The two policies give the same verdicts by other rules, in other places in the tables.
fn a_switch_neither_leaks_nor_loses(backend: Backend) {
    let Scene { node, friend, .. } = &Scene::new();
    let policies = [
        policy(&["name: open, from: [controller], ports: [7000/udp]"]),
        policy(&[
            "name: shut, action: deny, from: [nodes], ports: [7001/udp]",
            "name: all, from: [any], ports: [udp]",
        ]),
    ];
    let agent = node.agent(backend).start();
    let chains = || node.sh("nft list chains").matches("chain ").count();
    let of_one_generation = chains();
    agent.set_policy(&policies[0]);
    let [(client, open), (_, closed)] =
        [7000, 7001].map(|port| friend.dial(node, CONTROLLER[0], port).datagram_ends());
    let switches = rounds(20);
    std::thread::scope(|scope| {
        let switcher =
            scope.spawn(|| (1..=switches).for_each(|round| agent.set_policy(&policies[round % 2])));
        while !switcher.is_finished() {
            client.send(b"leak", traffic::at(CONTROLLER[0], 7001));
            client.assert_reaches(&open, traffic::at(CONTROLLER[0], 7000));
        }
    });
    assert_eq!(closed.receive(false), None);
    agent.set_policy(&policy(&[]));
    wait_until("earlier generations are swept away", || chains() == of_one_generation);
}
