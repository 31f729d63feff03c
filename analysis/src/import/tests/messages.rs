//! What an import reports, and where.

use rolewall_policy::diagnostic::Source;

use super::cluster::source;
use crate::import::{Import, import};

pub const CILIUM: &str = "apiVersion: cilium.io/v2\nkind: CiliumClusterwideNetworkPolicy\nmetadata: {name: p}\nspec:\n  nodeSelector: {}\n";
pub const CALICO: &str = "apiVersion: projectcalico.org/v3\nkind: GlobalNetworkPolicy\nmetadata: {name: p}\nspec:\n  selector: all()\n";

/// The policy, and all findings as text.
pub fn run(text: &str) -> (Option<String>, String) {
    run_on(&[source("in", text)])
}

pub fn run_on(sources: &[Source]) -> (Option<String>, String) {
    let Import { policy, findings } = import(sources, "imported");
    (policy, findings.iter().map(|found| format!("{found}\n")).collect())
}

#[test]
fn what_cannot_be_carried_over_is_left_out_of_an_allow_and_fails_a_deny() {
    let of_cilium = [
        "toFQDNs: [{matchName: example.com}]",
        "toServices: [{k8sService: {serviceName: s}}]",
        "toCIDRSet: [{cidrGroupRef: g}]",
        "toEntities: [health]",
        "toEndpoints: [{matchLabels: {app: web}}]",
        "toPorts: [{ports: [{port: '443'}], rules: {http: [{}]}}]",
        "toPorts: [{ports: [{port: https}]}]",
        "toEntities: [all], narrowedBy: x",
    ];
    let of_calico = [
        "destination: {domains: [example.com]}",
        "http: {methods: [GET]}",
        "protocol: TCP, source: {ports: [443]}",
        "protocol: TCP, destination: {notPorts: [https]}",
        "destination: {selector: app contains 'x'}",
        "destination: {namespaceSelector: team == 'red'}",
        "source: {serviceAccounts: {}}",
    ];
    let of_cilium =
        of_cilium.map(|rule| ["egress", "egressDeny"].map(|key| format!("{CILIUM}  {key}:\n  - {{{rule}}}")));
    let of_calico = of_calico.map(|rule| {
        ["Allow", "Deny"].map(|action| format!("{CALICO}  egress:\n  - {{action: {action}, {rule}}}"))
    });
    for [allow, deny] in of_cilium.into_iter().chain(of_calico) {
        let is_told =
            |found: &str, how| found.lines().any(|line| line.starts_with("in:7:") && line.contains(how));
        let (policy, found) = run(&allow);
        assert!(is_told(&found, "warning: cannot carry over"), "{allow}\n{found}");
        assert!(!policy.unwrap().contains("p-egress"), "{allow}");
        let (policy, found) = run(&deny);
        assert!(policy.is_none() && is_told(&found, "error: cannot carry over"), "{deny}\n{found}");
    }
}

#[test]
fn a_mistake_is_refused_at_its_line() {
    let talos = "---\napiVersion: v1alpha1\nkind: NetworkDefaultActionConfig\ningress: block";
    let deep = format!("  ingress: [{{action: Deny, source: {{selector: '{}'}}}}]", "(".repeat(10_000));
    for (start, rest, line, message) in [
        (CILIUM, "  ingresDeny: []", 6, "did you mean \"ingressDeny\"?"),
        (CILIUM, "  ingress: [{fromCIDR: ['${NET}']}]", 6, "fill in the template"),
        (CILIUM, "  ingress: [{fromRequires: [{}]}]", 6, "narrows all other rules"),
        (CILIUM, "  ingress: [{toPorts: [{ports: [{port: 022}]}]}]", 6, "\"022\" is not a port"),
        (CILIUM, talos, 7, "both Cilium and Talos"),
        (CALICO, "  tier: security", 4, "pass its Tier"),
        (CALICO, "  ingress: [{action: Allow, source: {selector: a = 'b'}}]", 6, "cannot read the selector"),
        (CALICO, &deep, 6, "cannot read the selector"),
        ("apiVersion: v1\nkind: Service", "", 1, "no host policy"),
    ] {
        let (policy, found) = run(&format!("{start}{rest}"));
        let is_told =
            found.lines().any(|text| text.starts_with(&format!("in:{line}:")) && text.contains(message));
        assert!(policy.is_none() && is_told, "{rest}\n{found}");
    }
}

#[test]
fn names_and_labels_stay_text() {
    for name in ["1.10", "no", "010", "1e3"] {
        let text = CILIUM
            .replace("{}", &format!("{{matchLabels: {{v: {name}}}}}"))
            .replace("name: p", &format!("name: {name}"));
        let policy = run(&format!("{text}  ingress: [{{fromEntities: [all]}}]")).0.unwrap();
        assert!(
            policy.contains(&format!("name: \"{name}\"")) && policy.contains(&format!("v: \"{name}\"")),
            "{policy}"
        );
    }
}

#[test]
fn a_policy_in_a_config_map_is_read_with_its_lines_and_its_defaults() {
    let inner = format!("{CILIUM}  ingress: [{{toPorts: [{{ports: [{{port: '${{PORT:=6443}}'}}]}}]}}]");
    let (policy, found) = run(&format!(
        "apiVersion: v1\nkind: ConfigMap\ndata:\n  policy: |-\n    {}",
        inner.replace('\n', "\n    ")
    ));
    assert!(policy.unwrap().contains("ports: [6443/tcp, 6443/udp, 6443/sctp]"));
    assert!(found.contains("in:10:38: warning: took the default \"6443\" for PORT"), "{found}");
}

#[test]
fn felix_and_the_pools_give_the_failsafes_the_overlay_and_the_pods() {
    let object = |kind, spec| {
        format!(
            "---\napiVersion: crd.projectcalico.org/v1\nkind: {kind}\nmetadata: {{name: default}}\nspec: {spec}\n"
        )
    };
    let felix = object(
        "FelixConfiguration",
        "{failsafeInboundHostPorts: [{protocol: tcp, port: 2222, net: 10.1.0.0/16}]}",
    );
    let pool = object("IPPool", "{cidr: 172.16.0.0/16, vxlanMode: Always, ipipMode: Never}");
    let policy = run(&format!("{CALICO}{felix}{pool}")).0.unwrap();
    for part in [
        "from: [10.1.0.0/16], ports: [2222/tcp]",
        "from: [nodes], ports: [4789/udp]",
        "pods: [172.16.0.0/16]",
    ] {
        assert!(policy.contains(part), "{policy}");
    }
    assert!(!policy.contains("6443"), "{policy}");
}

#[test]
fn a_pass_keeps_the_pods_that_its_not_selector_leaves_out() {
    let policy =
        run(&format!("{CALICO}  ingress: [{{action: Pass, source: {{notSelector: has(app)}}}}]")).0.unwrap();
    assert!(policy.contains("except: [app, app-pods]"), "{policy}");
}

#[test]
fn nets_at_the_hosts_own_end_are_reported_where_calico_filters_what_is_forwarded() {
    let local = format!(
        "{CALICO}  order: 1\n  ingress:\n  - {{action: Allow, destination: {{nets: [10.0.0.0/8]}}}}\n"
    );
    let forwarded =
        CALICO.replace("name: p", "name: q") + "  applyOnForward: true\n  ingress:\n  - {action: Deny}\n";
    let is_told =
        |text: &str| run(text).1.lines().any(|line| line.starts_with("in:8:") && line.contains("also opens"));
    assert!(is_told(&format!("{local}---\n{forwarded}")));
    assert!(!is_told(&local));
}
