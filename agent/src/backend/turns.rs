//! Taking turns at XDP. Many drivers reset the link when they get their first program or lose their last,
//! and a cluster must not lose all its links in one moment.

use std::time::{Duration, Instant};

use rolewall_policy::{CONTROL_PLANE, Node};
use tracing::{info, warn};

use crate::sources::links;

/// Longer than a link usually takes to come back.
const TURN: Duration = Duration::from_secs(10);
/// A larger cluster has several nodes in each turn, so that none waits for over 20 minutes.
const TURNS: usize = 120;
const CARRIER_TIMEOUT: Duration = Duration::from_secs(30);
const CARRIER_POLL: Duration = Duration::from_millis(100);

/// How long `own` waits. The control plane comes first, so that no two members of etcd share a turn.
pub fn turn(own: &Node, nodes: &[Node]) -> Duration {
    fn order(node: &Node) -> (bool, &str) {
        (!node.labels.contains_key(CONTROL_PLANE), &node.name)
    }
    let own = order(own);
    let earlier = nodes.iter().filter(|node| order(node) < own).count();
    TURN * (earlier % TURNS) as u32
}

/// Returns once each of the links has its carrier, or it has been too long.
pub fn wait_for_carrier(indices: &[u32]) {
    let is_back = || indices.iter().all(|&index| links::has_carrier(index).unwrap_or(true));
    if is_back() {
        return;
    }
    info!("XDP has made a driver reset its link; waiting for the carrier");
    let deadline = Instant::now() + CARRIER_TIMEOUT;
    while !is_back() {
        if Instant::now() > deadline {
            return warn!("a link has not come back since its driver reset it for XDP; use the backend tc");
        }
        std::thread::sleep(CARRIER_POLL);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rolewall_policy::NodeFields;

    use super::*;

    fn node(name: String, is_control_plane: bool) -> Node {
        let labels = BTreeMap::from_iter(is_control_plane.then(|| (CONTROL_PLANE.into(), String::new())));
        NodeFields { name, labels: labels.into(), ..NodeFields::default() }.into()
    }

    #[test]
    fn a_large_cluster_spreads_evenly_and_keeps_its_control_plane_apart() {
        // By name alone, these five would all share a turn.
        let nodes: Vec<_> =
            (0..600).map(|number| node(format!("n{number:03}"), number % TURNS == 7)).collect();
        let mut by_turn = BTreeMap::<_, Vec<_>>::new();
        nodes.iter().for_each(|node| by_turn.entry(turn(node, &nodes)).or_default().push(node));
        assert_eq!(by_turn.len(), TURNS);
        for sharing in by_turn.values() {
            assert_eq!(sharing.len(), 5);
            assert!(sharing.iter().filter(|node| node.labels.contains_key(CONTROL_PLANE)).count() <= 1);
        }
    }
}
