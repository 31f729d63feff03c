//! The JSON Schema for editors, in a validator that is not ours.

use rolewall_lab::EXAMPLE_POLICY;
use rolewall_lab::profiles::TABLES;

use crate::{Desk, Outcome};

fn validate(desk: &Desk, policy: &str) -> Outcome {
    desk.write("policy.yaml", policy);
    desk.write("policy.json", desk.as_kubectl_reads("policy.yaml").to_string());
    desk.sh("$ROLEWALL schema > schema.json; /usr/bin/python3 -m jsonschema -i policy.json schema.json")
}

#[test]
fn the_schema_takes_good_policies() {
    let desk = Desk::new();
    let profiles = TABLES.iter().map(|table| desk.run(&format!("init {}", table.init)).out);
    let in_any_case = EXAMPLE_POLICY.replace("[22/tcp]", "[22/TCP, Ping, IP/89]");
    let narrowed = EXAMPLE_POLICY.replace(
        "[22/tcp]",
        "[22/tcp, icmp/3/4, icmpv6/128], except: [10.20.8.5-10.20.8.9], interfaces: ['eth*'], limit: 3/minute, \
         description: Any text.",
    );
    for policy in profiles.chain([EXAMPLE_POLICY.into(), in_any_case, narrowed]) {
        let outcome = validate(&desk, &policy);
        assert_eq!(outcome.status, 0, "{}", outcome.err);
    }
    assert!(!desk.run("schema").out.contains("(?"), "ECMA 262 has no inline flags");
}

#[test]
fn the_schema_refuses_what_check_does() {
    let desk = Desk::new();
    for (old, new, message) in [
        ("from: [office]", "from: [office], prority: 1", "'prority' was unexpected"),
        ("  networks:", "  network:", "'network' was unexpected"),
        ("spec:\n", "specs: {}\nspec:\n", "'specs' was unexpected"),
        ("v1alpha1", "v1", "was expected"),
        ("from: [office], ", "", "'from' is a required"),
        ("spec:\n", "spec:\n  egress: [{name: out, ports: [any]}]\n", "'to' is a required"),
        ("spec:\n", "spec:\n  mode: Watch\n", "is not one of"),
        ("[22/tcp]", "[22]", "is not of type"),
        ("[22/tcp]", "[70000/tcp]", "does not match"),
        ("[22/tcp]", "[icmp/256]", "does not match"),
        ("[22/tcp]", "[22/tcp], limit: 10/day", "does not match"),
        ("[22/tcp]", "[22/tcp], except: [10.0.0.5-9]", "does not match"),
        ("[22/tcp]", "[22/tcp], interfaces: ['eth0 eth1']", "does not match"),
        ("10.20.8.0/24", "10.20.8.0/33", "does not match"),
        ("priority: 0", "priority: 65536", "maximum"),
        ("roles: [worker]", "roles: null", "is not of type"),
        ("  roles:\n", "  roles:\n    empty: {}\n", "{}"),
        ("  networks:\n", "  networks:\n    any: []\n", "'any' should not be valid"),
    ] {
        let outcome = validate(&desk, &EXAMPLE_POLICY.replacen(old, new, 1));
        assert!(outcome.status == 1 && outcome.err.contains(message), "{new}: {}", outcome.err);
        assert_eq!(desk.run("check policy.yaml").status, 1, "{new}");
    }
}
