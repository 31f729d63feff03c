//! Joining the needed grants into few rules that admit exactly the same traffic.

use std::collections::{BTreeMap, BTreeSet};

use rolewall_policy::net::{Direction, ProtoPort, protocol};

/// On nodes of each of the `roles`, each of the `peers` is allowed on each of the `ports`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Grant<'a> {
    pub direction: Direction,
    pub ports: BTreeSet<ProtoPort>,
    pub peers: BTreeSet<String>,
    /// A role of `None` is every node.
    pub roles: BTreeSet<Option<&'a str>>,
    pub to: Option<String>,
}

#[derive(Clone, Copy)]
enum Axis {
    Ports,
    Peers,
    Roles,
}

/// The smallest result of joining along the three axes in each order. The true minimum is NP-hard to find.
pub(super) fn fewest<'a>(needs: &BTreeSet<Grant<'a>>) -> BTreeSet<Grant<'a>> {
    use Axis::{Peers, Ports, Roles};
    let orders = [
        [Peers, Roles, Ports],
        [Roles, Peers, Ports],
        [Ports, Roles, Peers],
        [Ports, Peers, Roles],
        [Roles, Ports, Peers],
        [Peers, Ports, Roles],
    ];
    let best = |direction| {
        let needs: BTreeSet<_> = needs.iter().filter(|need| need.direction == direction).cloned().collect();
        orders.iter().map(|order| order.iter().copied().fold(needs.clone(), join)).min_by_key(BTreeSet::len)
    };
    [Direction::Ingress, Direction::Egress].into_iter().filter_map(best).flatten().collect()
}

/// Makes one grant of those that differ only along `axis`.
fn join(grants: BTreeSet<Grant<'_>>, axis: Axis) -> BTreeSet<Grant<'_>> {
    let mut joined = BTreeMap::new();
    for grant in grants {
        let mut rest = grant.clone();
        match axis {
            Axis::Ports => rest.ports.clear(),
            Axis::Peers => rest.peers.clear(),
            Axis::Roles => rest.roles.clear(),
        }
        let whole = joined.entry(rest).or_insert_with_key(Grant::clone);
        whole.ports.extend(grant.ports);
        whole.peers.extend(grant.peers);
        whole.roles.extend(grant.roles);
    }
    joined.into_values().collect()
}

/// Spells `ports` as a rule's entries, with adjacent ports joined.
pub(super) fn entries(ports: &BTreeSet<ProtoPort>) -> Vec<String> {
    let are_adjacent = |one: &&ProtoPort, next: &&ProtoPort| {
        protocol::WITH_PORTS.contains(&one.protocol)
            && one.protocol == next.protocol
            && one.port + 1 == next.port
    };
    let entry = |range: &[&ProtoPort]| match range {
        [first, .., last] => format!("{}-{last}", first.port),
        _ => range[0].to_string(),
    };
    Vec::from_iter(ports).chunk_by(are_adjacent).map(entry).collect()
}
