//! Nodes that join, change and leave.

use rolewall_lab::{FAR_WORKER, WORKER, wait_until};
use serde_json::json;

use crate::Site;
use crate::policies::{extra_policy, messages_in_statuses};

/// A command that writes a Node's addresses, as its kubelet may.
fn claim(name: &str, addresses: &[&str]) -> String {
    let addresses: Vec<_> =
        addresses.iter().map(|address| json!({"type": "InternalIP", "address": address})).collect();
    let patch = json!({"status": {"addresses": addresses}});
    format!(
        "kubectl get node {name} -o json | kubectl patch --local -f - --type merge -p '{patch}' -o json |
             grep -v resourceVersion | kubectl replace --raw /api/v1/nodes/{name}/status -f -"
    )
}

pub fn nodes_change_verdicts(site: &mut Site) {
    let cluster = &site.cluster;
    // Machines with no Node yet, inside the roles' cidrs.
    let recruit = cluster.lab.machine("recruit", ["10.20.1.9", "fd20::1:9"]);
    assert!(
        recruit.reaches(cluster.controller.address(), 6443)
            && recruit.reaches(cluster.worker.address(), 10250)
    );
    assert!(site.reaches_etcd(&site.joiner) && site.keeps_from_etcd(&recruit));

    let far = cluster.lab.machine("far", FAR_WORKER);
    let rights = || (cluster.nodes().map(|node| far.reaches(node.address(), 10250)), site.reaches_etcd(&far));
    assert_eq!(rights(), ([false; 2], false));
    cluster.apply("{\"apiVersion\": \"v1\", \"kind\": \"Node\", \"metadata\": {\"name\": \"far\"}}");
    for (change, expected) in [
        (&*claim("far", &FAR_WORKER), ([true; 2], false)),
        ("kubectl label node far node-role.kubernetes.io/control-plane=", ([true; 2], true)),
        ("kubectl label node far node-role.kubernetes.io/control-plane-", ([true; 2], false)),
        ("kubectl label node far node-role.kubernetes.io/master=", ([true; 2], true)),
        (&claim("far", &["10.20.5.2"]), ([false; 2], false)),
        (&claim("far", &FAR_WORKER), ([true; 2], true)),
        ("kubectl delete node far", ([false; 2], false)),
    ] {
        cluster.run(change);
        wait_until(change, || rights() == expected);
    }
}

pub fn a_claim_gains_nothing_and_takes_nothing(site: &mut Site) {
    let cluster = &site.cluster;
    let liar = cluster.lab.machine("liar", ["10.20.5.7", "fd20::5:7"]);
    cluster.apply(&extra_policy(
        "{ingress: [{name: no-workers, action: deny, from: [worker], ports: [9790/tcp], roles: [worker]}]}",
    ));
    cluster.apply("{\"apiVersion\": \"v1\", \"kind\": \"Node\", \"metadata\": {\"name\": \"liar\"}}");
    cluster.pki.issue("liar", "/O=system:nodes/CN=system:node:liar", "DNS:liar");
    cluster.pki.hand_out("liar", &liar);
    let as_liar = format!("export KUBECONFIG={}/liar.kubeconfig;", liar.folder.display());
    cluster.run(&(as_liar.clone() + &claim("liar", &["10.20.5.7", cluster.controller.address()])));
    assert!(
        cluster
            .try_run(&(as_liar + "kubectl label node liar node-role.kubernetes.io/control-plane="))
            .is_err()
    );

    let worker = cluster.worker.address();
    wait_until("it is a worker", || cluster.nodes().iter().all(|node| liar.reaches(node.address(), 10250)));
    assert!(site.keeps_from_etcd(&liar) && liar.is_kept_from(worker, 9790));
    assert!(
        cluster.controller.host.reaches(worker, 9790),
        "the deny rule for workers has caught the controller"
    );
    assert_eq!(cluster.controller.metric("rolewall_role_held{role=\"controller\"}"), Some(1.0));
    site.assert_enforced();
    cluster.run("kubectl delete node/liar rolepolicy/extra");
}

pub fn a_wide_pod_cidr_changes_no_verdict(site: &mut Site) {
    let cluster = &site.cluster;
    let greedy = cluster.lab.machine("greedy", ["10.20.5.8", "fd20::5:8"]);
    // If all the world were pods, this would cut the joiner from etcd, and the example would open the kubelets.
    cluster
        .apply(&extra_policy("{ingress: [{name: no-pods, action: deny, from: [pods], ports: [2379/tcp]}]}"));
    cluster.pki.issue("greedy", "/O=system:nodes/CN=system:node:greedy", "DNS:greedy");
    cluster.pki.hand_out("greedy", &greedy);
    let node = json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": "greedy"},
        "spec": {"podCIDR": "0.0.0.0/0", "podCIDRs": ["0.0.0.0/0", "::/0"]},
        "status": {"addresses": [{"type": "InternalIP", "address": "10.20.5.8"}]},
    });
    cluster.run(&format!(
        "echo '{node}' | kubectl --kubeconfig {}/greedy.kubeconfig create --validate=false -f -",
        greedy.folder.display()
    ));

    wait_until("it is a worker", || cluster.nodes().iter().all(|node| greedy.reaches(node.address(), 10250)));
    site.assert_enforced();
    assert!(site.outsider.is_kept_from(WORKER[1], 10250) && site.joiner.reaches(WORKER[1], 10250));
    let warnings =
        ["0.0.0.0/0", "::/0"].map(|cidr| format!("the podCIDR {cidr} of Node \"greedy\" is ignored"));
    let names_it = |text: &str| warnings.iter().all(|warning| text.contains(warning));
    let status = cluster.status(&cluster.worker);
    assert!(names_it(&status), "{status}");
    wait_until("a policy's status names it", || names_it(&messages_in_statuses(site, "warnings")));
    cluster.run("kubectl delete node/greedy rolepolicy/extra");
}
