//! The chart's hook that waits for every node, against a real API server with no nodes to end its wait.

use nix::sys::signal::Signal;
use rolewall_lab::kubernetes::{Pki, start_api_server, start_etcd};
use rolewall_lab::*;
use serde_json::json;

#[test]
fn an_interrupted_roll_out_fails() {
    let lab = Lab::new();
    let node = lab.machine("controller-a", CONTROLLER);
    let _pki = Pki::new(&node);
    let _servers = (start_etcd(&node), start_api_server(&node));
    let labels = json!({"app": "agent"});
    let template =
        json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": "none"}]}});
    let daemon_set = json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "agent"},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    });
    write(&node.folder.join("agent.json"), daemon_set.to_string());
    let create = "HOME=. kubectl --kubeconfig admin.kubeconfig create -f agent.json || true";
    wait_until("the DaemonSet is made", || node.sh(create).contains("created"));

    let binary = binary();
    let roll_out = |name| {
        node.spawn([
            "env",
            "KUBECONFIG=admin.kubeconfig",
            binary.to_str().unwrap(),
            "roll-out",
            name,
            "--patch={}",
        ])
    };
    assert!(roll_out("gone").wait().success());
    let mut waiting = roll_out("agent");
    wait_until("it waits", || waiting.log().contains("waiting for"));
    waiting.signal(Signal::SIGTERM);
    assert_eq!(waiting.wait().code(), Some(1));
}
