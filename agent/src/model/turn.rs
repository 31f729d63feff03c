//! Taking turns at XDP. Many drivers reset the link when they get their first program or lose their last,
//! and a cluster must not lose all its links in one moment.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rolewall_policy::cluster::{CONTROL_PLANE, Node};

use super::backend::LABEL;

/// A turn is longer than a link usually takes to come back.
const TURN: Duration = Duration::from_secs(10);
/// A larger cluster has several nodes in each turn, so that none waits for over 20 minutes.
const TURNS: usize = 120;

/// When a node may attach or detach XDP.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Turn {
    #[default]
    AtOnce,
    /// The turn comes this long after the node has learned of the change.
    After(Duration),
    /// The turn is one of `count` slots that go round by the time of day. Members of etcd then never reset
    /// together, however far apart they learn of a change, as they do in a rolling upgrade.
    Slot { index: u32, count: u32 },
}

impl Turn {
    /// The control plane comes first. Of the other Nodes, only those with the same label change together.
    pub fn of(own: &Node, nodes: &[Node]) -> Self {
        let is_controller = |node: &Node| node.labels.contains_key(CONTROL_PLANE);
        let (controllers, workers): (Vec<_>, Vec<_>) = nodes.iter().partition(|node| is_controller(node));
        let count = controllers.len() as u32;
        if is_controller(own) {
            let index = controllers.iter().filter(|node| node.name < own.name).count() as u32;
            return if count > 1 { Self::Slot { index, count } } else { Self::AtOnce };
        }
        let is_ahead =
            |node: &&&Node| node.name < own.name && node.labels.get(LABEL) == own.labels.get(LABEL);
        let ahead = workers.iter().filter(is_ahead).count() % TURNS;
        // The last slot may start a whole round from now.
        let control_plane = count + u32::from(count > 1);
        Self::After(TURN * (control_plane + ahead as u32))
    }

    /// How long a node waits for its turn if it learns of a change at the time `now`.
    pub fn wait(self, now: SystemTime) -> Duration {
        match self {
            Self::AtOnce => Duration::ZERO,
            Self::After(wait) => wait,
            Self::Slot { index, count } => {
                let (start, round) = ((TURN * index).as_millis(), (TURN * count).as_millis());
                let now = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
                Duration::from_millis(((start + round - now % round) % round) as u64)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rolewall_policy::cluster::NodeFields;

    use super::*;

    fn node(name: String, label: Option<(&str, &str)>) -> Node {
        let labels = BTreeMap::from_iter(label.map(|(key, value)| (key.into(), value.into())));
        NodeFields { name, labels: labels.into(), ..NodeFields::default() }.into()
    }

    fn workers(count: usize) -> Vec<Node> {
        (0..count).map(|number| node(format!("n{number:03}"), None)).collect()
    }

    #[test]
    fn a_large_cluster_spreads_evenly() {
        let (nodes, mut sharing) = (workers(600), BTreeMap::<_, usize>::new());
        nodes.iter().for_each(|node| *sharing.entry(Turn::of(node, &nodes)).or_default() += 1);
        assert_eq!(sharing.into_values().collect::<Vec<_>>(), [5; TURNS]);
    }

    #[test]
    fn a_node_does_not_wait_for_those_that_have_no_change_to_make() {
        let mut nodes = workers(100);
        nodes.push(node("z".into(), Some((LABEL, "xdp"))));
        assert_eq!(Turn::of(&nodes[100], &nodes).wait(SystemTime::now()), Duration::ZERO);
    }

    #[test]
    fn controllers_stay_apart_whenever_each_learns_of_the_change() {
        let mut nodes = workers(1);
        nodes.extend(["x", "y", "z"].map(|name| node(name.into(), Some((CONTROL_PLANE, "")))));
        let moment = |position: usize, learns: u64| {
            let learns = Duration::from_secs(learns);
            learns + Turn::of(&nodes[position], &nodes).wait(UNIX_EPOCH + learns)
        };
        for (one, other) in (0..60).flat_map(|one| (0..60).map(move |other| (one, other))) {
            for (first, second) in [(1, 2), (2, 3), (3, 1)] {
                assert!(moment(first, one).abs_diff(moment(second, other)) >= TURN);
                assert!(moment(first, one) + TURN <= moment(0, one), "the worker comes last");
            }
        }
    }
}
