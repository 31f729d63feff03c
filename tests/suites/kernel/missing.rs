//! Enforcement ends only when someone says so.

use rolewall_lab::*;

const MISSING: &str = "rolewall_policy_missing";
const TRIAL: &str =
    "{apiVersion: rolewall.dev/v1alpha1, kind: RolePolicy, metadata: {name: trial}, spec: {mode: Audit}}";

#[track_caller]
fn assert_kept_and_reported(scene: &Scene, agent: &Agent) {
    wait_until("the agent misses the policy", || agent.metrics().get(MISSING) == 1.0 && agent.is_ready());
    scene.assert_protected();
    assert!(agent.launch.run("status", &[]).contains("policy missing:"));
    assert!(agent.process.log().contains("keeping the last good state"));
}

#[test]
fn a_policy_whose_file_disappears_stays_until_it_is_set_to_audit() {
    let scene = Scene::new();
    let Scene { lab, node, stranger, .. } = &scene;
    let launch = launch_with_folder(node);
    let folder = launch.policy.clone();
    write(&folder.join("trial.yaml"), TRIAL);
    let agent = launch.start();
    assert_eq!(agent.metrics().get(MISSING), 0.0);

    node.sh("rm policies/policy.yaml");
    assert_kept_and_reported(&scene, &agent);
    assert!(agent.process.log().contains("the policy \"cluster\" has disappeared"));
    let agent = agent.kill().start();
    assert_kept_and_reported(&scene, &agent);
    // What is kept goes on following the Nodes.
    agent.after(|| write(&launch.nodes, EXAMPLE_NODES.replace("10.20.5.1", "10.20.5.2")));
    lab.machine("new", ["10.20.5.2", "fd20::5:2"]).dial(node, CONTROLLER[0], 10250).assert_open();

    node.sh("rm policies/trial.yaml");
    wait_until("the folder is seen to be empty", || agent.process.log().contains("holds no policy"));
    assert_kept_and_reported(&scene, &agent);
    node.sh("rmdir policies");
    let agent = agent.kill().start();
    assert_kept_and_reported(&scene, &agent);

    node.sh("mkdir policies");
    agent.after_revising(|| write(&folder.join("policy.yaml"), in_audit_mode(EXAMPLE_POLICY)));
    stranger.dial(node, CONTROLLER[0], 2379).assert_open();
    assert_eq!(agent.metrics().get(MISSING), 0.0);
    let log = agent.process.log();
    assert!(log.lines().rfind(|line| line.contains("revision=")).unwrap().contains("auditing"), "{log}");
}

fn launch_with_folder(node: &Host) -> Launch {
    let launch = Launch { policy: node.folder.join("policies"), ..node.agent(Backend::Auto) };
    node.sh("mkdir policies; mv policy.yaml policies/");
    launch
}

#[test]
fn policies_that_disappear_one_by_one_all_stay() {
    let scene = Scene::new();
    let Scene { node, stranger, .. } = &scene;
    let launch = launch_with_folder(node);
    let blocklist = "{apiVersion: rolewall.dev/v1alpha1, kind: RolePolicy, metadata: {name: blocklist},
        spec: {ingress: [{name: block, action: deny, from: [10.20.99.1], ports: [any]}]}}";
    write(&launch.policy.join("blocklist.yaml"), blocklist);
    let agent = launch.start();

    std::fs::remove_file(launch.policy.join("blocklist.yaml")).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(200));
    std::fs::remove_file(launch.policy.join("policy.yaml")).unwrap();
    assert_kept_and_reported(&scene, &agent);
    stranger.dial(node, CONTROLLER[0], 6443).assert_closed();
    assert_eq!(agent.metrics().get("rolewall_applies_total"), 1.0);

    agent.after_revising(|| write(&launch.policy.join("policy.yaml"), EXAMPLE_POLICY));
    stranger.dial(node, CONTROLLER[0], 6443).assert_open();
}

#[test]
fn an_agent_with_no_saved_state_keeps_the_policy_in_the_kernel() {
    let scene = Scene::new();
    let Scene { node, stranger, .. } = &scene;
    let launch = launch_with_folder(node);
    write(&launch.policy.join("trial.yaml"), TRIAL);
    launch.start().kill();
    node.sh("rm state/state.json policies/policy.yaml");

    let agent = Agent { process: launch.spawn(), launch: launch.clone() };
    wait_until("the agent misses the policy", || agent.process.log().contains("has disappeared"));
    wait_until("it says so", || agent.metrics().get(MISSING) == 1.0);
    scene.assert_protected();

    agent.after(|| write(&launch.policy.join("policy.yaml"), in_audit_mode(EXAMPLE_POLICY)));
    stranger.dial(node, CONTROLLER[0], 2379).assert_open();
}
