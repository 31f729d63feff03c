//! What the commands make of `except`, `interfaces`, `limit`, `description`, ICMP messages and ranges.

use serde_json::json;

use crate::Desk;
use crate::diff::{diff, edited};
use crate::matrix::{document, matrix};
use crate::warnings::{WITH_NODES, assert_warns, with_rules};

/// Each rule is for 7000/tcp, unless it has ports of its own. The last one gets the warning, if there are `words`.
#[track_caller]
fn assert_last_warns(desk: &Desk, rules: &[&str], words: Option<&str>) {
    let whole =
        |rule: &&str| format!("{rule}{}", if rule.contains("ports") { "" } else { ", ports: [7000/tcp]" });
    let rules: Vec<_> = rules.iter().map(whole).collect();
    let policy = with_rules(&rules.iter().map(String::as_str).collect::<Vec<_>>());
    let last = ["a", "b", "c"][rules.len() - 1];
    assert_warns(desk, WITH_NODES, &policy, &Vec::from_iter(words.map(|words| (last, words))));
}

#[test]
fn check_finds_a_field_that_leaves_nothing_or_does_nothing() {
    let desk = Desk::new();
    for (rule, words) in [
        ("from: [office], except: [any]", Some("leaves out all of its \"from\"")),
        ("from: [worker], except: [nodes]", Some("leaves out all")),
        ("from: [10.1.0.5-10.1.0.9], except: [10.1.0.0/28]", Some("leaves out all")),
        ("from: [any], interfaces: []", Some("\"interfaces\" is empty")),
        ("from: [any], interfaces: [lo]", Some("loopback is never filtered")),
        ("from: [office], except: [10.20.8.7, 10.20.9.7]", Some("excepts 10.20.9.7, which is not in")),
        ("from: [10.1.0.0/16], except: [office]", Some("excepts \"office\"")),
        ("from: [nodes], except: [pods]", Some("excepts \"pods\"")),
        ("from: [nodes], except: [worker, 10.99.0.1]", None),
        ("from: [office], except: [spare]", None),
    ] {
        assert_last_warns(&desk, &[rule], words);
    }
}

#[test]
fn a_rule_shadows_only_what_it_surely_matches() {
    let desk = Desk::new();
    for (rules, is_shadowed) in [
        (&["from: [any], except: [office]", "from: [office]"][..], false),
        (&["from: [any], except: [office]", "from: [10.1.0.0/16]"], true),
        (&["from: [any], except: [office]", "from: [office]", "from: [10.20.0.0/16]"], true),
        // A Node may come to have an address in the office, or to be a worker at any address.
        (&["from: [any], except: [office]", "from: [worker]"], false),
        (&["from: [any], except: [worker]", "from: [10.1.0.0/16]"], false),
        (&["from: [any], except: [worker]", "from: [nodes], except: [worker]"], true),
        (&["from: [10.1.0.0/17]", "from: [10.1.0.0/16], except: [10.1.128.0/17]"], true),
        (&["from: [any], interfaces: [eth0]", "from: [office]"], false),
        (&["from: [any], interfaces: [eth0]", "from: [office], interfaces: [\"eth*\"]"], false),
        (&["from: [any], interfaces: [\"eth*\"]", "from: [office], interfaces: [\"eth[01]\"]"], true),
        (&["from: [any], limit: 5/second", "from: [office]"], true),
        (&["from: [any], ports: [icmp/3/4]", "from: [any], ports: [icmp/3]"], false),
        (&["from: [any], ports: [icmp/3]", "from: [any], ports: [icmp/3/4]"], true),
    ] {
        assert_last_warns(&desk, rules, is_shadowed.then_some("it is shadowed by rule \"a\""));
    }
}

#[test]
fn a_port_is_open_to_the_world_only_if_the_world_gets_in() {
    let desk = Desk::new();
    let [open, deny] =
        ["", "action: deny, "].map(|action| format!("{action}from: [any], ports: [19531/tcp]"));
    for (rules, words) in [
        (vec![format!("{open}, except: [office]")], Some("to much of the internet")),
        (vec![format!("{open}, limit: 1/hour")], Some("to any address")),
        (
            vec![
                open.replace("[any]", "[world]")
                    + ", except: [0.0.0.0/1, 128.0.0.0/2, 192.0.0.0/3, 224.0.0.0/4]",
            ],
            None,
        ),
        (vec![format!("{open}, interfaces: [wg0]")], None),
        (vec![format!("{deny}, except: [nodes]"), open.clone()], None),
        (vec![format!("{deny}, except: [world]"), open.clone()], Some("to any address")),
        (vec![format!("{deny}, interfaces: [wg0]"), open.clone()], Some("to any address")),
    ] {
        assert_last_warns(&desk, &rules.iter().map(String::as_str).collect::<Vec<_>>(), words);
    }
}

#[test]
fn check_warns_of_a_limit_that_would_hold_up_nodes() {
    let desk = Desk::new();
    for (rule, words) in [
        ("from: [nodes], ports: [6081/udp], limit: 1000/second", None),
        ("from: [any], ports: [6443/tcp], limit: 3/minute, priority: 5", Some("6443/tcp (the API server)")),
        ("from: [any], ports: [6443/tcp], limit: 10/second, priority: 5", None),
        ("from: [any], except: [nodes], ports: [6443/tcp], limit: 3/minute, priority: 5", None),
        ("from: [any], ports: [22/tcp], limit: 3/minute", None),
        // The example's own rules come first for the nodes.
        ("from: [nodes, office], ports: [8472/udp, 10250/tcp], limit: 3/minute", None),
    ] {
        let policy = with_rules(&[rule]).replace("ports: [6443/tcp]}", "ports: [6443/tcp, 8443/tcp]}");
        assert_warns(&desk, WITH_NODES, &policy, &Vec::from_iter(words.map(|words| ("a", words))));
    }
}

#[test]
fn check_finds_only_a_lockout_that_no_link_escapes() {
    let desk = Desk::new();
    let deny = |keys: &str| format!("action: deny, from: [any], {keys}, ports: [22/tcp]");
    for command in [WITH_NODES, "check policy.yaml"] {
        let on_one_link = edited(&[("from: [office],", "from: [office], interfaces: [\"wg*\"],")]);
        assert_warns(&desk, command, &on_one_link, &[]);
        assert_warns(&desk, command, &with_rules(&[&deny("interfaces: [eth0]")]), &[]);
        assert_warns(&desk, command, &with_rules(&[&deny("except: [office]")]), &[]);
        for (links, is_cut) in [("wg0", false), ("\"w*\"", true)] {
            let rule = format!("    - {{name: no, {}}}\n", deny(&format!("interfaces: [{links}]")));
            desk.write("policy.yaml", on_one_link.clone() + &rule);
            let out = desk.run(command).out;
            assert_eq!(out.contains("cuts lifeline ssh"), is_cut, "{out}");
        }
    }
    let api_on = |links: &str| {
        edited(&[("from: [any], ports: [6443", &format!("from: [any], interfaces: [{links}], ports: [6443"))])
    };
    assert_warns(&desk, WITH_NODES, &api_on("eth0"), &[("cluster", "by interface \"cni0\"")]);
    assert_warns(&desk, WITH_NODES, &api_on("eth0, \"cali*\""), &[]);
    let policy = edited(&[("from: [any], ports: [6443", "from: [any], except: [worker], ports: [6443")]);
    assert_warns(&desk, WITH_NODES, &policy, &[("apiserver", "cuts lifeline api from Node \"worker-a\"")]);
}

#[test]
fn explain_tells_of_each_field() {
    let desk = Desk::new();
    let rules = [
        "from: [office], except: [10.20.8.5-10.20.8.9], interfaces: [\"wg*\"], ports: [7000/tcp], limit: 3/minute, \
         description: \"For the\\n  \\e[31mVPN\"",
        "from: [nodes], ports: [icmp/3/4, icmpv6/2]",
    ];
    desk.write("policy.yaml", with_rules(&rules));
    let explain = |question: &str| {
        format!("explain --policy policy.yaml --nodes nodes.yaml --node worker-a {question}")
    };
    for (question, expected) in [
        ("--from 10.20.8.4 --port 7000/tcp --interface wg0", json!(["allow", null, "3/minute", null])),
        (
            "--from 10.20.8.5 --port 7000/tcp --interface wg0",
            json!(["drop", "source-not-allowed", null, "excepted"]),
        ),
        ("--from 10.20.8.4 --port 7000/tcp --interface eth0", json!(["drop", "no-rule", null, "interface"])),
        ("--from 10.20.8.4 --port 7000/tcp", json!(["drop", "no-rule", null, "interface"])),
        ("--from worker-b --port icmp/3/4", json!(["allow", null, null, null])),
        ("--from worker-b --port icmp/3/1", json!(["drop", "no-rule", null, "port"])),
        ("--from controller-a --port icmpv6/2/7", json!(["allow", null, null, null])),
    ] {
        let answer = desk.json(&explain(question));
        let found = json!([answer["verdict"], answer["reason"], answer["limit"], answer["nearMiss"]["miss"]]);
        assert_eq!(found, expected, "{question}");
    }
    let words = desk.run(&explain("--from 10.20.8.4 --port 7000/tcp --interface wg0")).out;
    for line in [r"  about:   For the \u{1b}[31mVPN", "  limit:   3/minute", "  link:    wg0"] {
        assert!(words.contains(line), "{words}");
    }
    for (question, status, words) in [
        ("--from 10.20.8.4 --port 7000/tcp --interface wg*", 2, "the name of one link"),
        ("--from fd20::1 --port icmp/3", 1, "write icmpv6/TYPE"),
    ] {
        let outcome = desk.run(&explain(question));
        assert!(outcome.status == status && outcome.err.contains(words), "{}", outcome.err);
    }
}

#[test]
fn a_matrix_shows_interfaces_limits_and_icmp_messages() {
    let spec = r#"networks: {office: [10.20.8.0/24], guests: [10.20.8.64/28]}, ingress: [
        {name: ssh, from: [office], except: [guests], ports: [22/tcp]},
        {name: vpn, from: [guests], interfaces: ["wg*"], ports: [22/tcp], limit: 3/minute},
        {name: web, from: [any], ports: [443/tcp]},
        {name: inside, action: deny, from: [any], interfaces: [eth1], ports: [443/tcp, icmp/3/5], priority: 1},
        {name: redirects, action: deny, from: [any], ports: [icmp/3/5]},
        {name: errors, from: [any], ports: [icmp/3, icmp/11/0, icmpv6/1, icmpv6/2]}]"#;
    let expected = [
        "every node | ingress | any | self | icmp/3, icmp/11/0, icmpv6/1, icmpv6/2 except icmp/3/5 | * | -",
        "every node | ingress | office except guests | self | 22/tcp | * | -",
        "every node | ingress | guests | self | 22/tcp | wg* | 3/minute",
        "every node | ingress | any | self | 443/tcp | * except eth1 | -",
    ];
    assert_eq!(matrix(&Desk::new(), &document("a", spec)), expected);
}

#[test]
fn a_change_of_one_field_is_a_change() {
    let desk = Desk::new();
    let ssh = |keys: &str| edited(&[("from: [office],", &format!("from: [office], {keys},"))]);
    for (old, new, expected) in [
        (
            "log: false",
            "limit: 3/minute",
            &["changes limit | every node | ingress | office | self | 22/tcp | 3/minute, was none"][..],
        ),
        (
            "interfaces: [eth0]",
            "interfaces: [\"eth*\"]",
            &["opens | every node | ingress | office | self | 22/tcp | eth* except eth0"],
        ),
        ("log: false", "except: [10.20.8.7]", &["closes | every node | ingress | 10.20.8.7 | self | 22/tcp"]),
        ("interfaces: [eth0, eth1]", "interfaces: [\"eth[01]\"], description: same", &[]),
    ] {
        assert_eq!(diff(&desk, &ssh(old), &ssh(new), ""), expected);
    }
}

#[test]
fn init_takes_ranges() {
    let desk = Desk::new();
    let init = |admins: &str| {
        desk.run(&format!("init kubeadm --role controller=10.0.0.1-10.0.0.3 --network admins={admins}"))
    };
    let (sound, backwards) = (init("10.0.8.5-10.0.8.9"), init("10.0.8.9-10.0.8.5"));
    assert!(sound.status == 0 && sound.out.contains("10.0.8.5-10.0.8.9"), "{}", sound.err);
    assert!(backwards.status == 2 && backwards.err.contains("runs backwards"), "{}", backwards.err);
}
