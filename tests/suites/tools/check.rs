use rolewall_lab::EXAMPLE_POLICY;
use serde_json::json;

use crate::Desk;
use crate::watches::kubeconfig;

#[test]
fn the_example_is_valid() {
    let outcome = Desk::new().run("check policy.yaml --nodes nodes.yaml");
    assert_eq!((outcome.status, &*outcome.out), (0, "ok: 1 policy, 9 rules\n"));
}

#[test]
fn each_error_gives_its_place_and_the_fix() {
    // What to replace, with what, where in that the error points, and what it says.
    let edits = [
        ("from: [office]", "form: [office]", "form", "did you mean \"from\"?"),
        ("from: [office]", "from: [ofice]", "ofice", "did you mean \"office\"?"),
        ("roles: [worker]", "roles: [wroker]", "wroker", "did you mean \"worker\"?"),
        ("roles: [worker]", "roles: [office]", "office", "is not a role"),
        ("[22/tcp]", "[22]", "22", "write 22/tcp"),
        ("[22/tcp]", "[tcp/22]", "tcp", "write 22/tcp"),
        ("[22/tcp]", "[22/tpc]", "22", "did you mean \"tcp\"?"),
        ("[22/tcp]", "[70000/tcp]", "70000", "from 1 to 65535"),
        ("2379-2380/tcp", "2380-2379/tcp", "2380", "write 2379-2380/tcp"),
        ("10.20.8.0/24", "10.20.8.0/33", "10.20", "not an address or a CIDR"),
        ("10.20.8.0/24", "010.20.8.0/24", "010", "not an address or a CIDR"),
        ("apiVersion: ", "apiVersion:\u{a0}", "apiVersion", "no-break space"),
        ("# What", "```yaml\n# What", "```", "Markdown fence"),
        ("priority: 0", "priority: 65536", "65536", "from 0 to 65535"),
        ("action: deny", "action: denied", "denied", "deny"),
        ("name: web", "name: ssh", "ssh", "policy.yaml:22:"),
        ("    office:", "    worker:", "worker", "already defined"),
        ("    office:", "    any:", "any", "built in"),
        ("operator: Exists", "operator: Exist", "Exist", "did you mean \"Exists\"?"),
        ("kind: RolePolicy", "kind: NetworkPolicy", "Network", "write RolePolicy"),
        ("spec:\n", "spec:\n  mode: audit\n", "audit", "did you mean \"Audit\"?"),
        ("priority: 0", "expires: 2030-01-01", "2030", "write it like 2030-01-31T12:00:00Z"),
        ("priority: 0", "expires: 2030-01-01T00:00:00", "2030", "with its zone"),
        ("priority: 0", "log: often", "often", "bool"),
        ("name: web", "name: web, forwardOnly: true", "web", "whose \"to\" is not any"),
        (
            "name: ssh, from: [office]",
            "name: ssh, from: [self]",
            "ssh",
            "only for the \"to\" of an ingress rule",
        ),
        ("  ingress:", "  egress: [{name: out, ports: [any]}]\n  ingress:", "out", "has no \"to\""),
        (
            "  ingress:",
            "  egress: [{name: out, to: [office], ports: [any], forwardOnly: true}]\n  ingress:",
            "out",
            "for an ingress rule",
        ),
    ];
    let desk = Desk::new();
    for (old, new, culprit, message) in edits {
        let text = EXAMPLE_POLICY.replacen(old, new, 1);
        desk.write("policy.yaml", &text);
        let before = &text[..EXAMPLE_POLICY.find(old).expect(old) + new.find(culprit).unwrap()];
        let place = format!(
            "policy.yaml:{}:{}: error: ",
            before.split('\n').count(),
            before.split('\n').next_back().unwrap().len() + 1
        );
        let outcome = desk.run("check policy.yaml");
        assert_eq!(outcome.status, 1, "{new}");
        assert!(
            outcome.out.lines().any(|line| line.starts_with(&place) && line.contains(message)),
            "{place}\n{}",
            outcome.out
        );
    }
}

#[test]
fn json_lists_errors_and_warnings() {
    let desk = Desk::new();
    desk.write(
        "policy.yaml",
        EXAMPLE_POLICY.replace("10.20.8.0/24", "10.20.8.1/24").replace("[22/tcp]", "[22]"),
    );
    let findings = desk.json("check policy.yaml");
    assert_eq!(
        (&findings["valid"], &findings["errors"][0]["line"], &findings["warnings"][0]["line"]),
        (&json!(false), &json!(22), &json!(20))
    );
}

#[test]
fn files_as_people_save_them_mean_the_same() {
    let desk = Desk::new();
    let listed =
        format!("apiVersion: v1\nkind: List\nitems:\n  - {}", EXAMPLE_POLICY.replace('\n', "\n    "));
    let variants = [
        format!("\u{feff}{EXAMPLE_POLICY}").into_bytes(),
        EXAMPLE_POLICY.replace('\n', "\r\n").into(),
        format!("\u{feff}{EXAMPLE_POLICY}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("---\n---\n{EXAMPLE_POLICY}  egress:\n---\n").into(),
        EXAMPLE_POLICY.replace("/tcp", "/TCP").replace("  name: cluster", "  name: cluster\n  uid: 7").into(),
        listed.into(),
    ];
    for variant in variants {
        desk.write("policy.yaml", &variant);
        let answer =
            desk.json("explain --policy policy.yaml --role controller --from 10.20.0.2 --port 2379/tcp");
        assert_eq!(answer["verdict"], "allow", "{}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn text_from_a_file_cannot_steer_the_terminal() {
    let desk = Desk::new();
    desk.write("policy.yaml", EXAMPLE_POLICY.replace("from: [office]", "from: [\"\\e[2J\"], \"\\e[2J\": 1"));
    let outcome = desk.run("check policy.yaml");
    assert!(outcome.out.contains("[2J") && !outcome.out.contains('\x1b'), "{:?}", outcome.out);
}

#[test]
fn what_kubectl_prints_means_the_same() {
    let desk = Desk::new();
    let matrix = || desk.run("matrix --policy policy.yaml").out;
    let (expected, mut object) = (matrix(), desk.as_kubectl_reads("policy.yaml"));
    let fields = json!({"f:spec": {".": {}, "f:ingress": {"k:{\"name\":\"ssh\"}": {".": {}, "f:from": {}}}}});
    object["metadata"] = json!({
        "name": "cluster", "generation": 2, "resourceVersion": "412", "creationTimestamp": "2026-01-01T00:00:00Z",
        "annotations": {"kubectl.kubernetes.io/last-applied-configuration": format!("{object}\n")},
        "managedFields": [{"manager": "kubectl", "operation": "Update", "fieldsType": "FieldsV1", "fieldsV1": fields}],
    });
    object["status"] = json!({"conditions": [{"type": "Accepted", "status": "True", "message": ""}]});
    desk.write("object.json", object.to_string());
    let yaml =
        desk.sh("kubectl patch --local -f object.json --type merge -p {} -o yaml --show-managed-fields").out;
    let items = yaml.trim_end().replace('\n', "\n  ");
    let list =
        json!({"apiVersion": "v1", "items": [object], "kind": "List", "metadata": {"resourceVersion": ""}});
    let lists = [
        format!("apiVersion: v1\nitems:\n- {items}\nkind: List\nmetadata:\n  resourceVersion: \"\"\n"),
        format!("{list:#}"),
    ];
    assert!(yaml.contains("fieldsV1") && expected.contains("2379"));
    for text in lists.into_iter().chain([yaml]) {
        desk.write("policy.yaml", &text);
        assert_eq!(matrix(), expected, "{text}");
    }
}

#[test]
fn wrong_usage_and_missing_files_have_their_own_status() {
    let desk = Desk::new();
    assert_eq!(
        ["frob", "check --frob", "check absent.yaml"].map(|arguments| desk.run(arguments).status),
        [2, 2, 1]
    );
}

#[test]
fn unusable_credentials_are_reported_once() {
    let (desk, mut config) = (Desk::new(), kubeconfig("http://127.0.0.1:8080"));
    config["users"] = json!([{"name": "u", "user": {"tokenFile": "absent"}}]);
    config["contexts"][0]["context"]["user"] = json!("u");
    desk.write("kubeconfig", config.to_string());
    let said = desk.sh("KUBECONFIG=kubeconfig $ROLEWALL check").err;
    assert!(said.contains("credentials") && said.matches("No such file").count() == 1, "{said}");
}
