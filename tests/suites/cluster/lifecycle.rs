//! Installing, upgrading and uninstalling.

use rolewall_lab::traffic::at;
use rolewall_lab::{artifact, wait_until};

use crate::{Site, site_policy};

pub const HELM: &str = "helm --namespace kube-system";

pub fn the_agents_start_before_the_network(site: &mut Site) {
    site.cluster.run(&format!("{HELM} install rolewall deploy/chart --wait --timeout 90s"));
    site.wait_for_metric("rolewall_idle", 1.0);
    assert!(site.reaches_etcd(&site.outsider), "with no policy, nothing is dropped");

    site.cluster.apply(&site_policy());
    site.wait_for_metric("rolewall_enforcing", 1.0);
    site.assert_enforced();
    // The worker has no bpffs.
    for (node, backend) in site.cluster.nodes().into_iter().zip(["xdp", "nftables"]) {
        assert_eq!(
            node.metric(&format!("rolewall_interface_info{{interface=\"eth0\",backend=\"{backend}\"}}")),
            Some(1.0)
        );
    }
}

pub fn an_upgrade_neither_leaks_nor_loses(site: &mut Site) {
    let Site { cluster, joiner, outsider, .. } = &*site;
    let drops =
        || cluster.nodes().map(|node| node.metrics().unwrap().counts().packets("vxlan/source-not-allowed"));
    let pods = || cluster.run("kubectl -n kube-system get pods -l app.kubernetes.io/component=agent -o name");
    let (drops_before, pods_before) = (drops(), pods());
    let digest = cluster.run(&format!(
        "tar -xOf {} index.json | grep -o 'sha256:[0-9a-f]*'",
        artifact("LAB_IMAGE").display()
    ));
    let settings = format!("--set image.digest={} --set logLevel=debug --set labels.team=net", digest.trim());

    let receivers =
        cluster.nodes().map(|node| (node.host.udp(node.address(), 4789), at(node.address(), 4789)));
    let (allowed, denied) = (joiner.udp("0.0.0.0", 0), outsider.udp("0.0.0.0", 0));
    let mut probes = 0;
    std::thread::scope(|scope| {
        let upgrade = scope.spawn(|| {
            cluster.run(&format!(
                "{HELM} upgrade rolewall deploy/chart {settings} --set agent.maxUnavailable=2,agent.restoreAtBoot=true"
            ));
            cluster.run("kubectl -n kube-system rollout status daemonset/rolewall-agent --timeout 90s");
        });
        while !upgrade.is_finished() {
            for (receiver, to) in &receivers {
                // A leak would arrive in place of the allowed datagram.
                denied.send(b"leak", *to);
                allowed.assert_reaches(receiver, *to);
            }
            probes += 1;
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
    });
    assert!(pods().lines().all(|pod| !pods_before.contains(pod)) && probes > 100);
    assert_eq!(drops(), drops_before.map(|before| before + probes));
    eprintln!("     {probes} probes of each kind at each node");
}

/// Leaves it on, for `helm uninstall` to remove.
pub fn the_boot_unit_follows_its_value(site: &mut Site) {
    let boot_files = || site.cluster.nodes().map(|node| node.boot_files().lines().count());
    assert_eq!(boot_files(), [3, 3]);
    for (is_on, count) in [(false, 0), (true, 3)] {
        site.cluster.run(&format!(
            "{HELM} upgrade rolewall deploy/chart --reuse-values --set agent.restoreAtBoot={is_on}
             kubectl -n kube-system rollout status daemonset/rolewall-agent --timeout 90s"
        ));
        assert_eq!(boot_files(), [count; 2]);
    }
}

pub fn deleting_the_last_policy_removes_enforcement(site: &mut Site) {
    site.cluster.run("kubectl delete rolepolicies --all");
    site.wait_for_metric("rolewall_idle", 1.0);
    assert!(site.reaches_etcd(&site.outsider));
    site.cluster.apply(&site_policy());
    site.wait_for_metric("rolewall_enforcing", 1.0);
    site.assert_enforced();
}

fn assert_nothing_is_left(site: &Site, uninstall: &str) {
    assert!(site.cluster.nodes().iter().all(|node| node.traces().contains("table inet rolewall")));
    site.cluster.run(uninstall);
    assert_eq!(site.cluster.nodes().map(|node| node.traces()), ["", ""]);
    assert!(site.reaches_etcd(&site.outsider));
}

pub fn helm_uninstall_leaves_nothing(site: &mut Site) {
    assert_nothing_is_left(site, &format!("{HELM} uninstall rolewall --timeout 90s"));
    let objects = "kubectl get pods,jobs,serviceaccounts,roles,clusterroles -A -l app.kubernetes.io/name=rolewall -o name";
    wait_until("its objects are gone", || site.cluster.run(objects).is_empty());
    assert_eq!(
        site.cluster.get("rolepolicies")["items"].as_array().unwrap().len(),
        1,
        "the policy must be kept"
    );
}

pub fn the_plain_manifest_installs_and_uninstalls(site: &mut Site) {
    site.cluster.run("kubectl apply -f deploy/rolewall.yaml");
    site.wait_for_metric("rolewall_enforcing", 1.0);
    site.assert_enforced();
    assert_nothing_is_left(
        site,
        "kubectl -n rolewall patch daemonset rolewall-agent --patch-file deploy/chart/files/uninstall-patch.yaml
         kubectl -n rolewall rollout status daemonset rolewall-agent --timeout 90s
         kubectl delete -f deploy/rolewall.yaml --wait=false",
    );
}
