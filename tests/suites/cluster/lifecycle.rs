//! Installing, upgrading and uninstalling.

use rolewall_lab::kubernetes::BUSYBOX;
use rolewall_lab::traffic::at;
use rolewall_lab::{artifact, in_audit_mode, wait_until, write};
use serde_json::json;

use crate::backends::FALLBACK;
use crate::{Site, site_policy};

pub const HELM: &str = "helm --namespace kube-system";
const BOOT_COVERED: &str = "rolewall_boot_covered";

pub fn the_agents_start_before_the_network(site: &mut Site) {
    site.cluster.run(&format!("{HELM} install rolewall deploy/chart --wait --timeout 90s"));
    site.wait_for_metric("rolewall_idle", 1.0);
    assert!(site.reaches_etcd(&site.outsider), "with no policy, nothing is dropped");

    site.cluster.apply(&site_policy());
    site.wait_for_metric("rolewall_enforcing", 1.0);
    site.assert_enforced();

    let cluster = &site.cluster;
    assert!(cluster.controller.runs("tc") && cluster.worker.runs("nftables"), "the worker has no bpffs");
    assert_eq!(cluster.nodes().map(|node| node.metric(FALLBACK)), [Some(0.0), Some(1.0)]);
    assert_eq!(cluster.nodes().map(|node| node.metric(BOOT_COVERED)), [Some(1.0), Some(0.0)]);
    let status = cluster.status(&cluster.worker);
    assert!(status.contains("not covered: the host has no /etc/systemd/system"), "{status}");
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
                "{HELM} upgrade rolewall deploy/chart {settings} --set agent.maxUnavailable=2"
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

/// The two share their rollouts. It leaves the unit on, for `helm uninstall` to remove, and the worker on tc.
pub fn the_boot_unit_and_seccomp_follow_their_values(site: &mut Site) {
    let cluster = &site.cluster;
    let boot_files = || cluster.nodes().map(|node| node.boot_files().lines().count());
    let upgrade = |settings: &str| {
        cluster.run(&format!(
            "{HELM} upgrade rolewall deploy/chart --reuse-values --set agent.maxUnavailable=2,{settings}
             kubectl -n kube-system rollout status daemonset/rolewall-agent --timeout 90s"
        ))
    };
    assert_eq!(boot_files(), [3, 0]);

    // Only the worker's profile denies bpf(), as CRI-O's default one did.
    cluster.worker.mount_bpffs();
    let denials = [json!([]), json!([{"names": ["bpf"], "action": "SCMP_ACT_ERRNO"}])];
    for (node, denied) in cluster.nodes().into_iter().zip(denials) {
        let folder = node.host.folder.join("node/lib/kubelet/seccomp");
        std::fs::create_dir_all(&folder).unwrap();
        write(
            &folder.join("lab"),
            json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": denied}).to_string(),
        );
    }
    upgrade(
        "agent.restoreAtBoot=false,agent.seccompProfile.type=Localhost,agent.seccompProfile.localhostProfile=lab",
    );
    assert_eq!(boot_files(), [0, 0]);
    assert_eq!(cluster.controller.metric(BOOT_COVERED), Some(0.0));
    let status = cluster.status(&cluster.worker);
    assert!(status.contains("not covered: agent.restoreAtBoot is turned off"), "{status}");
    assert!(cluster.worker.runs("nftables") && status.contains("seccomp"), "{status}");
    site.assert_enforced();

    upgrade("agent.restoreAtBoot=true,agent.seccompProfile.type=RuntimeDefault");
    assert_eq!(boot_files(), [3, 0]);
    assert_eq!(cluster.controller.metric(BOOT_COVERED), Some(1.0));
    assert!(cluster.worker.runs("tc"), "private mounts must not keep it from eBPF");
    assert_eq!(cluster.worker.metric(FALLBACK), Some(0.0));
}

pub fn audit_mode_ends_enforcement(site: &mut Site) {
    site.cluster.apply(&in_audit_mode(&site_policy()));
    site.wait_for_metric("rolewall_mode{mode=\"Enforce\"}", 0.0);
    assert!(site.reaches_etcd(&site.outsider));
    site.cluster.run("kubectl delete rolepolicies --all");
    site.wait_for_metric("rolewall_idle", 1.0);
    site.wait_for_metric("rolewall_policy_missing", 0.0);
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
    // Its namespace is not kube-system, so its agents start only if it brings a quota.
    let critical = r#"--overrides '{"spec": {"priorityClassName": "system-node-critical"}}'"#;
    let refusal =
        site.cluster.try_run(&format!("kubectl run x --image {BUSYBOX} --dry-run=server {critical}"));
    assert!(refusal.unwrap_err().contains("insufficient quota"));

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
