use rolewall_lab::{EXAMPLE_NODES, EXAMPLE_POLICY, in_audit_mode};

use crate::Desk;

pub const WITH_NODES: &str = "check policy.yaml --nodes nodes.yaml";
const HEAD: &str = "apiVersion: rolewall.dev/v1alpha1\nkind: RolePolicy\nmetadata: {name: trial}\n";
const CONTROLLER_CIDRS: &str = "      cidrs: [10.20.0.0/28, \"fd20::/124\"]\n";
const WORKER_CIDRS: &str = "      cidrs: [10.20.1.0/24, \"fd20::1:0/112\"]\n";

/// Each warning, after the text that its line and column point at.
#[track_caller]
fn warnings(desk: &Desk, command: &str, policy: &str) -> Vec<String> {
    desk.write("policy.yaml", policy);
    let findings = desk.json(command);
    assert_eq!(findings["valid"], true, "{findings}");
    let describe = |found: &serde_json::Value| {
        let [line, column] = ["line", "column"].map(|key| found[key].as_u64().unwrap() as usize - 1);
        let word = policy.lines().nth(line).unwrap()[column..].split([',', ':', '}']).next().unwrap();
        format!("{word}> {}", found["message"].as_str().unwrap())
    };
    findings["warnings"].as_array().unwrap().iter().map(describe).collect()
}

/// `expected` holds where each warning points, and some of its words.
#[track_caller]
pub fn assert_warns(desk: &Desk, command: &str, policy: &str, expected: &[(&str, &str)]) {
    let found = warnings(desk, command, policy);
    let fits = |(found, (place, words)): (&String, &(&str, &str))| {
        found.starts_with(&format!("{place}> ")) && found.contains(words) && found.contains("; ")
    };
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(fits), "{policy}\n{found:#?}");
}

/// The example with more ingress rules, named `a`, `b` and so on.
pub fn with_rules(rules: &[&str]) -> String {
    let rules = rules.iter().zip('a'..).map(|(rule, name)| format!("    - {{name: {name}, {rule}}}\n"));
    let networks = "  networks:\n    world: [0.0.0.0/1, 128.0.0.0/1]\n    spare: []\n";
    EXAMPLE_POLICY.replace("  networks:\n", networks) + &rules.collect::<String>()
}

fn with_role(role: &str) -> String {
    EXAMPLE_POLICY.replace("  networks:\n", &format!("    extra: {role}\n  networks:\n"))
}

#[test]
fn strict_fails_on_a_warning() {
    let desk = Desk::new();
    assert_eq!(desk.run(&format!("{WITH_NODES} --strict")).status, 0);
    let policy = EXAMPLE_POLICY.replace("10.20.8.0/24", "10.20.8.1/24");
    assert_warns(&desk, WITH_NODES, &policy, &[("10.20.8.1/24", "host bits")]);
    let (lenient, strict) = (desk.run(WITH_NODES), desk.run(&format!("{WITH_NODES} --strict")));
    assert!(lenient.status == 0 && lenient.out.ends_with("ok: 1 policy, 9 rules\n"));
    assert!(strict.status == 1 && strict.out.starts_with("policy.yaml:20:14: warning: "), "{}", strict.out);
}

#[test]
fn the_cluster_s_own_ports_are_not_for_everyone() {
    let desk = Desk::new();
    let deny = "action: deny, from: [any], ports: [19531/tcp]";
    let open = "from: [any], ports: [19000-20000/tcp]";
    let expires = "expires: 2999-01-01T00:00:00Z";
    for (rules, words) in [
        (&["from: [any], ports: [2379/tcp]"][..], Some("etcd (2379/tcp) to any")),
        (&["from: [0.0.0.0/0], ports: [8472/udp]"], Some("VXLAN (8472/udp)")),
        (&["from: [\"::/0\"], ports: [4789/udp]"], Some("VXLAN (4789/udp)")),
        (&["from: [world], ports: [10000-11000/tcp]"], Some("opens the kubelet (10250/tcp) to")),
        (&[open], Some("the journal gateway")),
        (&[open, &format!("{deny}, roles: [worker]")], Some("the journal gateway")),
        (&[open, &deny.replace("any", "world")], Some("the journal gateway")),
        (&[open, deny], None),
        (&["from: [\"2000::/3\"], ports: [2379/tcp]"], Some("etcd (2379/tcp) to much of the internet")),
        (&["from: [1.0.0.0/8, 128.0.0.0/1], ports: [2379/tcp]"], Some("etcd (2379/tcp) to much of")),
        (&["from: [\"2000::/3\"], ports: [19531-19532/tcp]", deny], None),
        (&[open, &format!("{deny}, {expires}")], Some("to any address once an earlier deny expires")),
        (&[&format!("{open}, {expires}"), &format!("{deny}, {expires}")], None),
        (&["from: [any], ports: [2379/udp, 8472/tcp]"], None),
        (&["from: [10.0.0.0/8], ports: [2379/tcp]"], None),
        (&["from: [any], to: [10.9.0.0/24], ports: [tcp], forwardOnly: true"], None),
        (&["from: [any], to: [pods], ports: [any]"], None),
    ] {
        assert_warns(&desk, WITH_NODES, &with_rules(rules), words.map(|words| ("a", words)).as_slice());
    }
}

#[test]
fn a_rule_that_can_never_win_is_told_what_shadows_it() {
    let desk = Desk::new();
    let rule = |from: &str, rest: &str| format!("from: [{from}], ports: [7000/tcp]{rest}");
    let ports = |ports: &str| format!("from: [office], ports: [{ports}/tcp]");
    let (soon, late) = (", expires: 2998-01-01T00:00:00Z", ", expires: 2999-01-01T00:00:00Z");
    let (by_a, by_both) = (Some("shadowed by rule \"a\";"), Some("by rule \"a\" and rule \"b\";"));
    for (rules, words) in [
        (vec![rule("any", ", action: deny"), rule("pods", "")], by_a),
        (vec![rule("nodes", ""), rule("worker, controller, 10.20.1.7", "")], by_a),
        (vec![rule("10.20.0.0/16", ", to: [any]"), rule("10.20.8.0/25", ", to: [worker]")], by_a),
        (vec![rule("any", late), rule("office", soon)], by_a),
        (vec![rule("worker", ""), rule("office", ""), rule("office, worker", "")], by_both),
        (vec![rule("0.0.0.0/0", ""), rule("\"::/0\"", ""), rule("any", "")], by_both),
        (vec![ports("1-5"), ports("6-9"), ports("2-8")], by_both),
        (
            vec![
                rule("any", ", roles: [worker]"),
                rule("any", ", roles: [controller]"),
                rule("pods", ", roles: [controller, worker]"),
            ],
            by_both,
        ),
        (vec![rule("", "")], Some("\"from\" is empty")),
        (vec![rule("any", ", roles: []")], Some("\"roles\" is empty")),
        (vec![rule("any", ", to: []")], Some("\"to\" is empty")),
        (vec!["from: [any], ports: []".into()], Some("\"ports\" is empty")),
        (vec![rule("spare", "")], None),
        (vec![ports("1-5"), ports("7-9"), ports("2-8")], None),
        (vec![rule("any", soon), rule("office", late)], None),
        (vec![rule("any", ""), rule("office", ", action: deny")], None),
        (vec![rule("any", ", roles: [worker, controller]"), rule("office", "")], None),
        (vec![rule("any", ", to: [worker]"), rule("office", "")], None),
        // These hold all of today's members, but not all that there may be.
        (vec![rule("worker, controller", ""), rule("nodes", "")], None),
        (vec![rule("10.0.0.0/8, \"fd20::/16\"", ""), rule("worker", "")], None),
    ] {
        let last = ["a", "b", "c"][rules.len() - 1];
        let policy = with_rules(&rules.iter().map(String::as_str).collect::<Vec<_>>());
        assert_warns(&desk, WITH_NODES, &policy, words.map(|words| (last, words)).as_slice());
    }
    let egress = "  egress:
    - {name: out, to: [any], ports: [22/tcp]}
    - {name: again, from: [office], to: [office], ports: [22/tcp]}\n";
    assert_warns(&desk, WITH_NODES, &(with_rules(&[]) + egress), &[("again", "by rule \"out\"")]);
}

#[test]
fn time_and_mode_are_warned_of() {
    let desk = Desk::new();
    let old = with_rules(&["from: [any], ports: [2379/tcp], expires: 2020-01-01T00:00:00Z"]);
    assert_warns(&desk, WITH_NODES, &old, &[("a", "expired at 2020-01-01T00:00:00Z")]);
    let audit = in_audit_mode(EXAMPLE_POLICY);
    assert_warns(&desk, WITH_NODES, &audit, &[]);
    // The copy's rules are not shadowed by the enforced ones, which it is there to replace.
    let both = format!("{EXAMPLE_POLICY}---\n{}", audit.replace("name: cluster", "name: trial"));
    assert_warns(&desk, WITH_NODES, &both, &[("trial", "beside an Enforce policy")]);
}

#[test]
fn a_name_with_no_members_is_warned_of() {
    let desk = Desk::new();
    let unmatched = with_role("{nodeSelector: {matchLabels: {node-role.kubernetes.io/gpu: \"\"}}}");
    assert_warns(&desk, WITH_NODES, &unmatched, &[("extra", "matches no Node")]);
    assert_warns(&desk, "check policy.yaml", &unmatched, &[]);
    assert_warns(&desk, "check policy.yaml", &with_role("{cidrs: []}"), &[("extra", "cidrs are empty")]);
    let outside = with_role("{cidrs: [10.99.0.0/24]}");
    assert_warns(&desk, WITH_NODES, &outside, &[]);
    let enforcing = outside.replace("roles: [worker]", "roles: [extra]");
    assert_warns(&desk, WITH_NODES, &enforcing, &[("extra", "no Node lies in its cidrs")]);

    desk.write("nodes.yaml", EXAMPLE_NODES.replace("podCIDRs", "other"));
    assert_warns(&desk, WITH_NODES, EXAMPLE_POLICY, &[("kubelet", "no Node has podCIDRs")]);
    let defined = EXAMPLE_POLICY.replace("  networks:\n", "  networks:\n    pods: [10.244.0.0/16]\n");
    assert_warns(&desk, WITH_NODES, &defined, &[]);
}

#[test]
fn a_selector_needs_a_label_that_a_kubelet_cannot_set() {
    let desk = Desk::new();
    let protected = "node-restriction.kubernetes.io/db";
    for (needed, barred, culprit) in [
        (&["db"][..], &[][..], Some("db")),
        (&["example.com/db"], &[], Some("example.com/db")),
        (&["notkubernetes.io/db"], &[], Some("notkubernetes.io/db")),
        (&["kubernetes.io/hostname"], &[], Some("kubernetes.io/hostname")),
        (&["a.node.kubernetes.io/db"], &[], Some("a.node.kubernetes.io/db")),
        (&["db"], &[protected], Some("db")),
        (&[], &["db"], Some("db")),
        (&["db", protected], &[], None),
        (&["a.k8s.io/db"], &["db"], None),
        (&[], &["db", protected], None),
        (&[], &[], None),
    ] {
        let needed = needed.iter().map(|key| format!("{{key: {key}, operator: Exists}}"));
        let barred = barred.iter().map(|key| format!("{{key: {key}, operator: NotIn, values: [x]}}"));
        let all = needed.chain(barred).collect::<Vec<_>>().join(", ");
        let policy = with_role(&format!("{{nodeSelector: {{matchExpressions: [{all}]}}}}"));
        let words = culprit.map(|label| format!("{label:?}, which a kubelet can set"));
        assert_warns(&desk, "check policy.yaml", &policy, words.as_deref().map(|w| ("extra", w)).as_slice());
    }
}

#[test]
fn a_joining_machine_needs_cidrs() {
    let desk = Desk::new();
    let no_controllers = EXAMPLE_POLICY.replace(CONTROLLER_CIDRS, "");
    assert_warns(&desk, WITH_NODES, &no_controllers, &[("controller", "\"etcd\" keeps a joining machine")]);
    let wide = no_controllers.replace("2379-2380/tcp", "tcp");
    assert_warns(&desk, WITH_NODES, &wide, &[("controller", "from 443/tcp")]);

    let no_workers = EXAMPLE_POLICY.replace(WORKER_CIDRS, "");
    let for_pods = "    - {name: for-pods, roles: [controller], from: [pods], ports: [6443/tcp]}\n";
    let api = |from: &str| no_workers.replace("from: [any], ports: [6443/tcp]", from) + for_pods;
    for from in ["worker", "nodes"] {
        let policy = api(&format!("from: [{from}], ports: [6443/tcp]"));
        assert_warns(&desk, WITH_NODES, &policy, &[("worker", "from 6443/tcp")]);
        let also_open = policy + "    - {name: open, roles: [controller], from: [any], ports: [6443/tcp]}\n";
        assert_warns(&desk, WITH_NODES, &also_open, &[]);
    }
    assert_warns(&desk, WITH_NODES, &api("priority: 2000, from: [worker], ports: [tcp]"), &[]);
    let known = api("from: [nodes], ports: [6443/tcp]")
        .replace("  networks:\n", "    lan: {cidrs: [10.20.0.0/16]}\n  networks:\n");
    assert_warns(&desk, WITH_NODES, &known, &[]);
}

#[test]
fn ranges_that_take_in_too_much_are_warned_of() {
    let desk = Desk::new();
    let wide = EXAMPLE_POLICY.replace("10.20.0.0/28", "10.20.0.0/16");
    assert_warns(&desk, WITH_NODES, &wide, &[("controller", "Node \"worker-a\" and 1 more")]);
    let pods = EXAMPLE_POLICY.replace("  networks:\n", "  networks:\n    pods: [10.0.0.0/8]\n");
    assert_warns(&desk, "check policy.yaml", &pods, &[("pods", "overlaps \"nodes\" at 10.20.0.0")]);
    let role = with_role("{cidrs: [10.244.1.0/28]}");
    assert_warns(&desk, WITH_NODES, &role, &[("extra", "overlaps \"nodes\" at 10.244.1.0")]);
}

#[test]
fn the_profiles_given_their_cidrs_have_no_warnings() {
    let desk = Desk::new();
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/chart/profiles");
    let profiles: Vec<_> = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!profiles.is_empty());
    for profile in profiles {
        let mut policy = std::fs::read_to_string(profile).unwrap().replace("      cidrs: []\n", "");
        for (role, number) in ["controller", "worker", "etcd", "bootstrap"].iter().zip(0..) {
            let key = format!("\n    {role}:\n");
            policy = policy.replace(&key, &format!("{key}      cidrs: [10.20.{number}.0/24]\n"));
        }
        let policy = policy.replace("1970-", "2999-").replace("admins: []", "admins: [10.20.8.0/24]");
        assert_warns(&desk, "check policy.yaml", &policy, &[]);
        // GKE's control plane has no Nodes.
        if !policy.contains("name: gke") {
            let found = warnings(&desk, WITH_NODES, &policy);
            assert!(found.iter().all(|found| !found.contains("lifeline")), "{found:#?}");
        }
    }
}

#[test]
fn tangled_rules_and_many_roles_hide_no_warning() {
    let desk = Desk::new();
    // Stripes one way and then the other, which leave one corner of each later rule open.
    let stripes = (1..=680).flat_map(|n| {
        let host = format!("10.0.{}.{}", n / 256, n % 256);
        [
            format!("{{name: p{n}, priority: 1, from: [10.0.0.0/23], ports: [{n}/udp]}}"),
            format!("{{name: s{n}, priority: 2, from: [{host}], ports: [1-700/udp]}}"),
            format!("{{name: w{n}, from: [10.0.0.0/22], to: [{host}], ports: [1-700/udp]}}"),
        ]
    });
    let roles: Vec<_> =
        (0..3000).map(|n| format!("r{n}: {{cidrs: [10.1.{}.{}]}}", n / 256, n % 256)).collect();
    let each = (0..3000).map(|n| format!("{{name: r{n}, roles: [r{n}], from: [nodes], ports: [80/tcp]}}"));
    let twins = ["first", "twin"].map(|name| format!("{{name: {name}, from: [10.0.0.1], ports: [9/sctp]}}"));
    for (roles, rules) in [(String::new(), stripes.collect::<Vec<_>>()), (roles.join(", "), each.collect())] {
        let rules = [&rules[..], &twins].concat().join(",\n ");
        let policy = format!("{HEAD}spec: {{roles: {{{roles}}}, ingress: [{rules}]}}\n");
        let found = warnings(&desk, "check policy.yaml", &policy);
        assert!(found.iter().any(|found| found.starts_with("twin> ")), "{found:?}");
    }
}
