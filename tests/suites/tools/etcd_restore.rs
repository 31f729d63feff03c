//! A real API server whose etcd is restored from a backup, and so goes back in time.

use rolewall_lab::kubernetes::{Pki, start_api_server, start_etcd};
use rolewall_lab::*;
use serde_json::json;

#[test]
fn a_watch_starts_afresh_after_etcd_is_restored() {
    let lab = Lab::new();
    let node = lab.machine("controller-a", CONTROLLER);
    let _pki = Pki::new(&node);
    let kubectl = |words: &str| node.sh(&format!("HOME=. kubectl --kubeconfig admin.kubeconfig {words}"));
    let add_nodes = |numbers: std::ops::Range<u32>| {
        let object =
            |number| json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": format!("n{number}")}});
        let list =
            json!({"apiVersion": "v1", "kind": "List", "items": numbers.map(object).collect::<Vec<_>>()});
        write(&node.folder.join("nodes.json"), list.to_string());
        kubectl("create -f nodes.json");
    };
    let etcd = start_etcd(&node);
    let api_server = start_api_server(&node);
    node.sh(&format!("{} crd > crd.yaml", binary().display()));
    kubectl("create -f crd.yaml");
    kubectl("wait --for=condition=Established -f crd.yaml");
    let launch = node.agent(Backend::Nftables).with_policy(&in_audit_mode(EXAMPLE_POLICY));
    kubectl("create -f policy.yaml");
    add_nodes(0..1);
    drop((api_server, etcd));
    node.sh("cp -r etcd backup");

    let servers = (start_etcd(&node), start_api_server(&node));
    // The restored server must not reach the watch's version by itself.
    add_nodes(1..300);
    let command =
        ["env", "KUBECONFIG=admin.kubeconfig", binary().to_str().unwrap(), "agent", "--state-dir=state"]
            .map(String::from);
    let agent = Agent { process: node.spawn(command), launch };
    let workers = || agent.metrics().get("rolewall_role_members{role=\"worker\"}");
    wait_until("it knows every Node", || agent.is_ready() && workers() == 300.0);

    drop(servers);
    node.sh("rm -r etcd; mv backup etcd");
    let _servers = (start_etcd(&node), start_api_server(&node));
    wait_until("it knows only the backup's Node", || workers() == 1.0);
}
