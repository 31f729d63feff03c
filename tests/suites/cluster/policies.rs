//! RolePolicy as a resource.

use rolewall_lab::{EXAMPLE_POLICY, binary, named_policy, wait_until};
use serde_json::json;

use crate::Site;

pub fn extra_policy(spec: &str) -> String {
    named_policy("extra", spec)
}

/// The `errors` or the `warnings` of every policy.
pub fn messages_in_statuses(site: &Site, list: &str) -> String {
    site.cluster.run(&format!(
        "kubectl get rolepolicies -o jsonpath='{{range .items[*]}}{{.status.{list}[*]}}{{end}}'"
    ))
}

pub fn the_api_server_refuses_what_it_can(site: &mut Site) {
    for (old, new, message) in [
        ("from: [office]", "form: [office]", "unknown field"),
        ("from: [office], ", "", "from: Required"),
        ("[22/tcp]", "[22]", "must be of type string"),
        ("[22/tcp]", "[70000/tcp]", "should match"),
        ("10.20.8.0/24", "10.20.8.0/33", "should match"),
        ("from: [office]", "from: [10.0.0.300]", "should match"),
        ("[22/tcp]", "[ip/999]", "should match"),
        ("    office:", "    any:", "built in"),
        ("  roles:\n", "  roles:\n    all: {nodeSelector: {matchLabels: {a: }}}\n", "empty value"),
        ("priority: 0", "priority: 65536", "65535"),
        ("action: deny", "action: drop", "Unsupported value"),
        ("name: web", "name: ssh", "Duplicate"),
        ("operator: Exists", "operator: In", "In and NotIn need values"),
        ("  roles:\n", "  roles:\n    empty: {}\n", "a role needs"),
        ("spec:\n", "spec:\n  mode: Watch\n", "Unsupported value"),
        ("spec:\n", "spec:\n  egress: [{name: out, ports: [any]}]\n", "to: Required"),
        ("priority: 0", "expires: tomorrow", "date-time"),
        ("priority: 0", "limit: 1/second", "limit is for a rule that allows"),
        ("[22/tcp]", "[22/tcp], limit: 10/day", "should match"),
        ("[22/tcp]", "[icmp/256]", "should match"),
        ("[22/tcp]", "[22/tcp], except: [10.0.0.5-9]", "should match"),
        ("[22/tcp]", "[22/tcp], interfaces: ['eth0 eth1']", "should match"),
    ] {
        let refusal = site.cluster.try_apply(&EXAMPLE_POLICY.replacen(old, new, 1)).expect_err(new);
        assert!(refusal.contains(message), "{new}: {refusal}");
    }
    let rule = "name: all, description: Any text., from: [10.0.0.5-10.0.0.9, 'fd00::1-fd00::9'], except: [10.0.0.7], \
                interfaces: ['eth*'], ports: [icmp/3/4, icmpv6/128, icmpv6], limit: 3/minute";
    let policy = extra_policy(&format!("{{ingress: [{{{rule}}}]}}"));
    site.cluster.run(&format!("kubectl apply --dry-run=server -f - <<'END'\n{policy}END"));
    assert!(
        site.cluster.run("kubectl explain rolepolicy.spec.ingress.priority").contains("lowest priority wins")
    );
}

pub fn status_and_commands_describe_the_policies(site: &mut Site) {
    let cluster = &site.cluster;
    let misspelt =
        "{roles: {storage: {nodeSelector: {matchLabels: {node-restriction.kubernetes.io/stroage: ssd}}}}}";
    cluster.apply(&extra_policy(misspelt));
    cluster.run("kubectl wait --for condition=InForce --timeout 60s rolepolicies --all");
    let table = cluster.run("kubectl get rolepolicies");
    assert_eq!(
        table.split_whitespace().skip(5).take(4).collect::<Vec<_>>(),
        ["cluster", "Enforce", "True", "2/2"],
        "{table}"
    );
    let roles = json!([{"name": "controller", "members": 1}, {"name": "worker", "members": 1}]);
    assert_eq!(cluster.get("rolepolicy cluster")["status"]["roles"], roles);

    let status = &cluster.get("rolepolicy extra")["status"];
    let warning = "the selector of role \"storage\" matches no Node; check its labels";
    assert_eq!((&status["warnings"], &status["roles"][0]["members"]), (&json!([warning]), &json!(0)));
    site.wait_for_metric("rolewall_role_members{role=\"storage\"}", 0.0);

    let rolewall = binary().display().to_string();
    let findings = cluster.run(&format!("{rolewall} check"));
    assert!(findings.contains(warning) && findings.ends_with("ok: 2 policies, 10 rules\n"), "{findings}");
    let answer =
        cluster.run(&format!("{rolewall} explain --node controller-a --from 10.20.1.1 --port 2379/tcp"));
    assert!(answer.starts_with("drop (source-not-allowed): rule \"etcd\""), "{answer}");
    let status = cluster.run("kubectl -n kube-system exec daemonset/rolewall-agent -- rolewall status");
    assert!(status.contains("enforcing") && status.contains("cluster, extra"), "{status}");

    cluster.run("kubectl delete rolepolicy extra");
    let is_gone = || {
        cluster.nodes().iter().all(|node| node.metric("rolewall_role_members{role=\"storage\"}").is_none())
    };
    wait_until("the agents have let go of it", is_gone);

    // The kubelets report every two seconds. Neither the agents nor the controller may stir.
    let versions = |what| {
        cluster.run(&format!("kubectl get {what} -o jsonpath='{{.items[*].metadata.resourceVersion}}'"))
    };
    let work = || {
        (cluster.nodes().map(|node| node.metric("rolewall_updates_total").unwrap()), versions("rolepolicies"))
    };
    let before = work();
    for _ in 0..2 {
        let nodes = versions("nodes");
        wait_until("a heartbeat", || versions("nodes") != nodes);
    }
    assert_eq!(work(), before);
}

pub fn the_agents_can_change_only_their_status(site: &mut Site) {
    let rights = |account: &str, namespace: &str| {
        let user = format!("system:serviceaccount:kube-system:rolewall-{account}");
        let listed =
            site.cluster.run(&format!("kubectl auth can-i --list --no-headers -n {namespace} --as {user}"));
        // Every account may read some paths, and ask about itself.
        let resources =
            listed.lines().filter(|line| !line.starts_with(' ') && !line.starts_with("selfsubject"));
        let mut rights: Vec<_> = resources
            .map(|line| line.split_whitespace().filter(|word| *word != "[]").collect::<Vec<_>>().join(" "))
            .collect();
        rights.sort();
        rights
    };
    let with_reads = |more: &[&str]| {
        let reads = ["namespaces", "nodes", "pods", "rolepolicies.rolewall.dev", "services"];
        let mut all: Vec<_> = reads.map(|resource| format!("{resource} [list watch]")).into();
        all.extend(more.iter().map(|right| right.to_string()));
        all.sort();
        all
    };
    let of_agents = ["nodeslices.rolewall.dev [list watch]", "nodestatuses.rolewall.dev [create patch]"];
    assert_eq!(rights("agent", "kube-system"), with_reads(&of_agents));
    let in_default = ["endpointslices.discovery.k8s.io [kubernetes] [get]", "events [create]"];
    assert_eq!(rights("agent", "default"), with_reads(&[of_agents, in_default].concat()));
    let of_the_controller = [
        "events [create]",
        "nodeslices.rolewall.dev [list create patch delete]",
        "nodestatuses.rolewall.dev [list watch delete]",
        "rolepolicies.rolewall.dev/status [patch]",
    ];
    assert_eq!(rights("controller", "kube-system"), with_reads(&of_the_controller));
}
