//! The steps of docs/switching-on.md, on a cluster that has neither rolewall nor its CRD.

use rolewall_lab::{binary, wait_until};

use crate::Site;
use crate::lifecycle::HELM;
use crate::monitoring::start_prometheus;
use crate::workloads::{ONLY_THE_NODE, Reach, reach_of_a_neighbour};

/// It lacks the add-on for the overlay.
const VALUES: &str = "--set policy.profile=kubeadm --set 'policy.networks.admins={10.20.8.0/24}' \
    --set 'policy.roles.controller={10.20.0.0/28}' --set 'policy.roles.worker={10.20.1.0/24}'";
const COLLECT: &str = "
    for pod in $(kubectl -n kube-system get pods -l app.kubernetes.io/component=agent -o name); do
        kubectl -n kube-system exec $pod -- rolewall suggest -o json
    done > audited.json";

pub fn a_profile_goes_from_audit_to_enforce(site: &mut Site) {
    let cluster = &site.cluster;
    let left = "kubectl get crds,pods -A -l app.kubernetes.io/name=rolewall -o name";
    wait_until("the last installation is gone", || cluster.run(left).is_empty());
    let (folder, rolewall) = (cluster.controller.host.folder.display(), binary());
    let run = |script: &str| {
        cluster.run(&format!("cd {folder}; rolewall() {{ {} \"$@\"; }}\n{script}", rolewall.display()))
    };
    let counts = || cluster.nodes().map(|node| node.metrics().unwrap().counts());
    let uid = || cluster.get("rolepolicy cluster")["metadata"]["uid"].clone();

    cluster.run(&format!("{HELM} install rolewall deploy/chart {VALUES} --wait --timeout 90s"));
    let made = uid();
    cluster
        .run(&format!("{HELM} upgrade rolewall deploy/chart --reuse-values --set 'policy.addons={{web}}'"));
    site.wait_for_metric(
        r#"rolewall_allowed_packets_total{policy="cluster",rule="web",direction="ingress"}"#,
        0.0,
    );
    assert!(site.reaches_etcd(&site.outsider), "Audit drops nothing");
    use_the_cluster(site);
    assert!(counts().iter().any(|counts| !counts.audits().is_empty()));

    let overlay = "    - {name: udp-8472";
    wait_until("both nodes have seen the overlay", || {
        run(&format!("{COLLECT}; rolewall suggest audited.json > policy.yaml; cat policy.yaml"))
            .matches(overlay)
            .count()
            == 2
    });
    let suggested = run("cat policy.yaml");
    assert!(suggested.contains("#   2379/tcp from "), "{suggested}");
    let difference = run("rolewall diff --cluster policy.yaml");
    assert!(difference.contains("8472/udp") && !difference.contains("2379"), "{difference}");
    eprintln!("{suggested}\n{difference}");

    cluster.run(&format!("{HELM} upgrade rolewall deploy/chart --reuse-values --set policy.profile="));
    run("kubectl apply -f policy.yaml");
    wait_until("nothing is left to suggest", || {
        run(&format!("{COLLECT}; cat audited.json")).matches("\"port\": 8472").count() == 0
    });
    run("sed -i 's/mode: Audit/mode: Enforce/' policy.yaml; kubectl apply -f policy.yaml");
    let closed = |address| site.outsider.is_kept_from(address, 10250);
    wait_until("it is enforced", || cluster.nodes().iter().all(|node| closed(node.address())));
    assert!(site.keeps_from_etcd(&site.outsider) && site.reaches_etcd(&site.joiner));

    for node in cluster.nodes() {
        assert_eq!(reach_of_a_neighbour(site, node), ONLY_THE_NODE, "{}", node.host.name);
    }

    // A connection that was cut as the policy came into force would go on sending.
    site.outsider
        .nft("table inet mute { chain output { type filter hook output priority 0; policy drop; }; }");
    let before = counts();
    // The profile must let a controller scrape a worker.
    drop(start_prometheus(site));
    use_the_cluster(site);
    cluster.run("kubectl wait --for condition=Ready --timeout 30s nodes --all");
    for (after, before) in counts().iter().zip(&before) {
        assert_eq!(after.drops(), before.drops());
    }
    site.outsider.nft("delete table inet mute");

    cluster.run(&format!("{HELM} uninstall rolewall --timeout 90s"));
    assert_eq!(cluster.nodes().map(|node| node.traces()), ["", ""]);
    assert_eq!(uid(), made, "Helm must never delete the policy");
    // It was rolewall that closed them.
    for node in cluster.nodes() {
        let all = Reach { api_service: true, web_service: true, host_port: true };
        assert_eq!(reach_of_a_neighbour(site, node), all, "{}", node.host.name);
    }
}

/// Each pod fetches from each pod, and dials the API server.
fn use_the_cluster(site: &Site) {
    site.cluster.run(
        "for pod in controller-a worker-a; do
             for address in $(kubectl get pods -o jsonpath='{.items[*].status.podIP}'); do
                 kubectl exec $pod -- busybox timeout 5 busybox wget -qO- http://$address:8080/hostname
             done
             kubectl exec $pod -- busybox nc -w 5 10.96.0.1 443 -e busybox true
         done",
    );
}
