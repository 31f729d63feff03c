//! Other firewalls' policies of any size, for `import`. Each rule opens a port to a subnet of its own.

/// Of each product, the file's name and a policy with `rules` rules.
pub fn policies(rules: usize) -> [(&'static str, String); 3] {
    let cilium = |subnet: &str, port| {
        format!("  - {{fromCIDR: [{subnet}], toPorts: [{{ports: [{{port: '{port}', protocol: TCP}}]}}]}}\n")
    };
    let calico = |subnet: &str, port| {
        format!(
            "  - {{action: Allow, protocol: TCP, source: {{nets: [{subnet}]}}, destination: {{ports: [{port}]}}}}\n"
        )
    };
    let talos = |subnet: &str, port| {
        format!(
            "---\napiVersion: v1alpha1\nkind: NetworkRuleConfig\nname: port-{port}\n\
             portSelector: {{ports: [{port}], protocol: tcp}}\ningress: [{{subnet: {subnet}}}]\n"
        )
    };
    let after = |start: &str, rule: &dyn Fn(&str, usize) -> String| {
        let rules = (0..rules).map(|at| rule(&format!("10.{}.{}.0/24", at / 256, at % 256), 20_000 + at));
        [start.to_owned()].into_iter().chain(rules).collect()
    };
    [
        ("cilium.yaml", after(CILIUM, &cilium)),
        ("calico.yaml", after(CALICO, &calico)),
        ("talos.yaml", after(TALOS, &talos)),
    ]
}

const CILIUM: &str = "apiVersion: cilium.io/v2
kind: CiliumClusterwideNetworkPolicy
metadata: {name: hosts}
spec:
  nodeSelector: {}
  ingress:
";

const CALICO: &str = "apiVersion: projectcalico.org/v3
kind: GlobalNetworkPolicy
metadata: {name: hosts}
spec:
  selector: all()
  ingress:
";

const TALOS: &str = "apiVersion: v1alpha1
kind: NetworkDefaultActionConfig
ingress: block
";
