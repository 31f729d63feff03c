//! Changing an enforced policy from a laptop. These stages follow the guide's, and use its policy.yaml.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rolewall_lab::kubernetes::Node;
use rolewall_lab::traffic::at;
use rolewall_lab::{PATIENCE, named_policy, wait_until, write};
use serde_json::json;

use crate::Site;

fn web_policy(port: u16) -> String {
    let rule = format!("{{name: web, from: [any], ports: [{port}/tcp]}}");
    named_policy("web", &format!("{{rollout: {{waves: [1, 100%], pause: 1s}}, ingress: [{rule}]}}"))
}

pub fn a_typo_in_admins_heals_by_itself(site: &mut Site) {
    let laptop = site.laptop();
    let spec = || site.cluster.get("rolepolicy cluster")["spec"].clone();
    let before = spec();
    laptop.run("sed 's/admins: .*/admins: [10.20.80.1]/' policy.yaml > typo.yaml");
    laptop.assert_fails("kubectl rolewall preflight typo.yaml", &["6443/tcp", "10.20.8.1"]);

    std::thread::scope(|scope| {
        scope.spawn(|| {
            laptop.assert_fails(
                "kubectl rolewall try typo.yaml --for 6s",
                &["Not confirmed", "have gone back"],
            );
        });
        let controller = site.cluster.controller.address();
        wait_until("the laptop is locked out", || site.office.is_kept_from(controller, 6443));
    });
    laptop.wait_until_in_force("cluster");
    assert_eq!(spec(), before);
}

pub fn a_bad_edit_under_a_rollout_reaches_one_node(site: &mut Site) {
    let (laptop, nodes) = (site.laptop(), site.cluster.nodes());
    let save = |port| write(&site.office.folder.join("web.yaml"), web_policy(port));
    save(7080);
    laptop.run("kubectl apply -f web.yaml");
    laptop.wait_until_in_force("web");
    let connect = |node: &Node| {
        let listener = node.host.enter(|| TcpListener::bind(("0.0.0.0", 7080))).unwrap();
        let client = site.outsider.enter(|| TcpStream::connect(at(node.address(), 7080))).unwrap();
        let (server, _) = listener.accept().unwrap();
        server.set_read_timeout(Some(PATIENCE)).unwrap();
        (listener, client, server)
    };
    let mut connections = nodes.map(connect);
    let applies = || nodes.map(|node| node.metric("rolewall_applies_total").unwrap());

    // Only the file's policy counts as enforced, so another that is in Audit mode opens nothing.
    let audited = |name, port| {
        named_policy(
            name,
            &format!("{{mode: Audit, ingress: [{{name: web, from: [any], ports: [{port}/tcp]}}]}}"),
        )
    };
    site.cluster.apply(&audited("spare", 7080));
    laptop.wait_until_in_force("spare");
    write(&site.office.folder.join("audited.yaml"), audited("web", 7081));
    laptop.assert_fails("kubectl rolewall preflight audited.yaml", &["7080/tcp", "controller-a", "worker-a"]);

    let before = applies();
    save(7081);
    laptop.assert_fails("kubectl rolewall preflight web.yaml", &["7080/tcp", "controller-a", "worker-a"]);
    laptop.assert_fails(
        "kubectl apply -f web.yaml; kubectl rolewall rollout status web",
        &["wave 1 of 2 has halted", "worker-a lost live traffic: 7080/tcp from 10.20.99.1"],
    );
    for (_, client, server) in &mut connections {
        client.write_all(b"?").unwrap();
        server.read_exact(&mut [0]).unwrap();
    }
    assert_eq!(applies(), [before[0], before[1] + 2.0], "only the worker may take the edit, and go back");
    site.wait_for_metric("rolewall_rollout{state=\"stopped\"}", 1.0);

    laptop.assert_fails(
        "kubectl rolewall rollout approve web; kubectl rolewall rollout status web",
        &["wave 2 of 2 has halted", "controller-a lost live traffic"],
    );
    laptop.run("kubectl rolewall rollout approve web; kubectl rolewall rollout status web");
    assert!(nodes.iter().all(|node| site.outsider.is_kept_from(node.address(), 7080)));

    // An edit that is aborted in its first wave's pause goes back too.
    write(&site.office.folder.join("web.yaml"), web_policy(7080).replace("pause: 1s", "pause: 1h"));
    laptop.run("kubectl apply -f web.yaml");
    wait_until("the first wave has it", || site.outsider.reaches(nodes[1].address(), 7080));
    assert!(site.outsider.is_kept_from(nodes[0].address(), 7080));
    laptop.run(
        "kubectl -n kube-system delete pods -l app.kubernetes.io/component=agent
         kubectl -n kube-system rollout status daemonset/rolewall-agent --timeout 90s",
    );
    let reached = nodes.map(|node| site.outsider.reaches(node.address(), 7080));
    assert_eq!(reached, [false, true], "after a restart, each node must have its wave's generation");
    laptop.run("kubectl rolewall rollout abort web");
    wait_until("it has gone back", || !site.outsider.reaches(nodes[1].address(), 7080));
    laptop.assert_fails("kubectl rolewall rollout status web", &["Aborted"]);
    laptop.run("kubectl delete rolepolicy web spare");
}

pub fn a_refused_or_invalid_policy_is_named_and_holds_up_no_other(site: &mut Site) {
    let (cluster, laptop) = (&site.cluster, site.laptop());
    let with_office = "{networks: {office: [10.20.8.0/24]}}";
    cluster.apply(&named_policy("shop", with_office));
    laptop.wait_until_in_force("shop");
    write(&site.office.folder.join("bank.yaml"), named_policy("bank", with_office));
    laptop.run("kubectl rolewall check bank.yaml");
    laptop.assert_fails("kubectl rolewall check --cluster bank.yaml", &["\"office\" is already defined"]);
    laptop.run("kubectl apply -f bank.yaml; kubectl wait --for condition=Accepted=False rolepolicy/bank");

    let no_overlay = "{ingress: [{name: cut, action: deny, from: [nodes], ports: [8472/udp]}]}";
    cluster.apply(&named_policy("overlay", no_overlay));
    let refusal = "refused by controller-a, worker-a";
    let status = || laptop.run("kubectl rolewall status");
    wait_until("status names the nodes that refuse", || {
        status().contains(&format!("policy overlay: {refusal}")) && status().contains("cuts lifeline overlay")
    });
    eprintln!("{}", status());
    let table = laptop.run("kubectl get rolepolicy overlay --no-headers");
    assert_eq!(table.split_whitespace().take(4).collect::<Vec<_>>(), ["overlay", "Enforce", "True", "0/2"]);

    let (worker, controller) = (cluster.worker.address(), &cluster.controller.host);
    assert!(controller.reaches(worker, 9790));
    cluster.apply(&named_policy(
        "urgent",
        "{ingress: [{name: stop, action: deny, from: [any], ports: [9790/tcp]}]}",
    ));
    laptop.wait_until_in_force("urgent");
    assert!(controller.is_kept_from(worker, 9790));
    assert_eq!(laptop.json("status")["nodes"][1]["state"], json!("refusing"));

    laptop.run("kubectl delete rolepolicy shop bank overlay urgent");
    wait_until("no node refuses", || !status().contains("refus"));
}
