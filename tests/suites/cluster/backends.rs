//! The backend that a Node's label chooses.

use std::time::{Duration, Instant};

use rolewall_lab::kubernetes::Node;
use rolewall_lab::wait_until;

use crate::Site;

pub const FALLBACK: &str = "rolewall_backend_fallback{interface=\"eth0\"}";

/// The worker must have its bpffs by now. The nodes keep XDP, for the stages that restart and uninstall.
pub fn labelled_nodes_take_turns_at_xdp(site: &mut Site) {
    let cluster = &site.cluster;
    let has_xdp = |node: &Node| node.host.link("eth0").get("xdp").is_some();
    assert_eq!(cluster.nodes().map(has_xdp), [false; 2], "the default touches no driver");

    let labelled = Instant::now();
    cluster.run("kubectl label nodes --all rolewall.dev/backend=xdp");
    wait_until("the controller has XDP", || cluster.controller.runs("xdp"));
    assert_eq!(cluster.nodes().map(has_xdp), [true, false]);
    assert!(cluster.worker.runs("tc"));
    assert_eq!(cluster.worker.metric(FALLBACK), Some(0.0), "waiting is no fallback");
    site.assert_enforced();

    wait_until("the worker has XDP", || has_xdp(&cluster.worker));
    assert!(labelled.elapsed() >= Duration::from_secs(10), "it did not wait for its turn");
    wait_until("the worker says so", || cluster.worker.runs("xdp"));
    site.assert_enforced();
}
