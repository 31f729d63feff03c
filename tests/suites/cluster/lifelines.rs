//! The lock-out guard.

use rolewall_lab::{binary, wait_until};

use crate::Site;
use crate::failures::REJECTED;
use crate::policies::extra_policy;

pub fn a_policy_that_cuts_the_api_server_is_refused(site: &mut Site) {
    let cluster = &site.cluster;
    cluster.apply(&extra_policy(
        "{ingress: [{name: cut, roles: [controller], action: deny, from: [worker], ports: [6443/tcp]}]}",
    ));
    let cut = "cuts lifeline api from Node \"worker-a\"";
    wait_until("the Event and the status name the lifeline", || {
        let described = cluster.run("kubectl describe rolepolicy extra");
        let warning = &cluster.get("rolepolicy extra")["status"]["warnings"][0];
        described.lines().any(|line| line.contains("PolicyRefused") && line.contains(cut))
            && warning.as_str().is_some_and(|warning| warning.contains(cut))
    });
    assert_eq!(cluster.controller.metric(REJECTED), Some(1.0));
    assert!(cluster.worker.host.reaches(cluster.controller.address(), 6443));
    assert!(cluster.run(&format!("{} check", binary().display())).contains(cut));
    site.assert_enforced();

    cluster.run("kubectl delete rolepolicy extra");
    site.wait_for_metric(REJECTED, 0.0);
}
