use crate::Desk;

const CILIUM: &str = "apiVersion: cilium.io/v2
kind: CiliumClusterwideNetworkPolicy
metadata: {name: ssh}
spec:
  nodeSelector: {}
  ingress:
    - fromEntities: [cluster]
    - fromCIDR: [192.0.2.0/24]
      toPorts: [{ports: [{port: \"22\", protocol: TCP}]}]
";

const CALICO: &str = "apiVersion: projectcalico.org/v3
kind: GlobalNetworkPolicy
metadata: {name: \"no\"}
spec:
  selector: all()
  ingress:
    - {action: Allow, protocol: TCP, source: {nets: [192.0.2.0/24]}, destination: {ports: [443]}}
";

const TALOS: &str = "apiVersion: v1alpha1
kind: NetworkRuleConfig
name: apid
portSelector: {ports: [50000], protocol: tcp}
ingress: [{subnet: 192.0.2.0/24}]
";

#[test]
fn each_product_imports_as_an_audit_policy_that_check_and_kubectl_read() {
    let desk = Desk::new();
    for (text, name, port) in
        [(CILIUM, "ssh-2", "22/tcp"), (CALICO, "no", "443/tcp"), (TALOS, "apid", "50000/tcp")]
    {
        desk.write("source.yaml", text);
        let imported = desk.run("import source.yaml");
        assert_eq!(imported.status, 0, "{}", imported.err);
        desk.write("imported.yaml", &imported.out);
        let checked = desk.run("check imported.yaml --nodes nodes.yaml");
        assert_eq!(checked.status, 0, "{}", checked.out);
        let policy = desk.as_kubectl_reads("imported.yaml");
        assert_eq!(policy["spec"]["mode"], "Audit");
        let rules = policy["spec"]["ingress"].as_array().unwrap();
        assert!(
            rules.iter().any(|rule| rule["name"] == name && rule["ports"][0] == port),
            "{}",
            imported.out
        );
    }
}

#[test]
fn check_says_what_another_firewalls_file_is_and_points_to_import() {
    let desk = Desk::new();
    for (text, product) in [(CILIUM, "Cilium"), (CALICO, "Calico"), (TALOS, "Talos")] {
        desk.write("source.yaml", text);
        let outcome = desk.run("check source.yaml");
        assert_eq!(outcome.status, 1);
        let start = format!("source.yaml:2:1: error: this is a {product} ");
        assert!(
            outcome.out.starts_with(&start) && outcome.out.contains("`rolewall import`"),
            "{}",
            outcome.out
        );
    }
}

#[test]
fn what_is_left_out_of_an_allow_is_told_and_a_deny_fails_with_no_policy() {
    let desk = Desk::new();
    for (key, status, severity) in [("egress", 0, "warning"), ("egressDeny", 1, "error")] {
        desk.write("source.yaml", format!("{CILIUM}  {key}:\n    - toFQDNs: [{{matchName: example.com}}]\n"));
        let outcome = desk.run("import source.yaml");
        assert_eq!((outcome.status, outcome.out.is_empty()), (status, status == 1));
        let line = format!("source.yaml:11:7: {severity}: cannot carry over the field \"toFQDNs\"");
        assert!(outcome.err.contains(&line), "{}", outcome.err);
    }
}

#[test]
fn other_kinds_are_skipped_and_a_file_from_windows_reads_the_same() {
    let desk = Desk::new();
    desk.write("plain.yaml", CILIUM);
    let text = format!("\u{feff}apiVersion: v1\nkind: Service\nmetadata: {{name: web}}\n---\n{CILIUM}")
        .replace('\n', "\r\n");
    desk.write("windows.yaml", text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    let outcome = desk.run("import windows.yaml");
    assert_eq!((outcome.status, outcome.out), (0, desk.run("import plain.yaml").out));
    assert!(outcome.err.starts_with("windows.yaml:1:1: warning: skipped Service \"web\""), "{}", outcome.err);
}
