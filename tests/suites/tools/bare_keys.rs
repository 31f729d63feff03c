//! Keys with no value, in what `kubectl get` prints. The cluster tier sends them to a real API server.

use serde_json::{Value, json};

use crate::{Desk, Outcome};

fn check(stored: &Value, applied: &Value) -> Outcome {
    let annotations =
        json!({"kubectl.kubernetes.io/last-applied-configuration": json!({"spec": applied}).to_string()});
    let policy = json!({
        "apiVersion": "rolewall.dev/v1alpha1", "kind": "RolePolicy",
        "metadata": {"name": "saved", "uid": "1", "annotations": annotations}, "spec": stored,
    });
    let desk = Desk::new();
    desk.write("saved.json", json!({"apiVersion": "v1", "kind": "List", "items": [policy]}).to_string());
    desk.run("check saved.json")
}

fn with_rule(more: Value) -> Value {
    let mut rule = json!({"name": "etcd", "from": ["any"], "ports": ["2379/tcp"]});
    rule.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    json!({"ingress": [rule]})
}

fn with_selector(selector: Value) -> Value {
    json!({"roles": {"db": {"nodeSelector": selector}}})
}

#[test]
fn a_saved_policy_with_a_trace_of_a_bare_key_is_refused() {
    let some_labels = with_selector(json!({"matchLabels": {"a": "b"}}));
    for (stored, applied, message) in [
        (with_rule(json!({})), with_rule(json!({"roles": null})), "\"roles\" of rule \"etcd\" had no value"),
        (with_rule(json!({"priority": null})), json!({}), "\"priority\" of rule \"etcd\" has no value"),
        (
            with_selector(json!({})),
            with_selector(json!({"matchLabels": null})),
            "\"matchLabels\" of role \"db\"",
        ),
        (
            some_labels,
            with_selector(json!({"matchLabels": {"a": "b", "c": null}})),
            "label \"c\" of role \"db\"",
        ),
        (json!({"confine": {}}), json!({"confine": {"shop": null}}), "\"shop\" of confine had no value"),
    ] {
        let Outcome { status, out, .. } = check(&stored, &applied);
        assert!(status == 1 && out.contains(message) && out.contains("give it one"), "{applied}: {out}");
    }
}

#[test]
fn a_stale_or_harmless_annotation_refuses_nothing() {
    let bare_roles = with_rule(json!({"roles": null}));
    let empty_label = with_selector(json!({"matchLabels": {"a": null}}));
    for (stored, applied) in [
        (with_rule(json!({"roles": ["any"]})), bare_roles.clone()),
        (with_rule(json!({"name": "another"})), bare_roles),
        (with_rule(json!({})), with_selector(json!(null))),
        (with_rule(json!({})), with_rule(json!({"log": null}))),
        (empty_label.clone(), empty_label),
        (json!({"confine": {"shop": null}}), json!({"confine": {"shop": null}})),
        (with_rule(json!({})), json!({"ingress": [null, 7, []], "roles": {"a": 1, "b": null}})),
        (with_rule(json!({})), json!(null)),
    ] {
        let Outcome { status, out, .. } = check(&stored, &applied);
        assert_eq!(status, 0, "{applied}: {out}");
    }
}
