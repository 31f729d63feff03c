//! Made-up Nodes for when there is no list of real ones, so that selectors still have members.

use std::iter;
use std::net::IpAddr;

use rolewall_policy::api::{NodeLabels, Selector};
use rolewall_policy::cluster::{Identity, Node, NodeFields, Snapshot, group_by_roles};
use rolewall_policy::net::{ALL_IPV4, ALL_IPV6, Key, Partition, Range};
use rolewall_policy::resolve::PolicySet;

/// How the name of each made-up Node starts.
pub const NODES_LIKE: &str = "Nodes like";

#[derive(Default)]
pub struct SyntheticNodes {
    /// Each Node is named by its labels, and no two match the same selectors.
    pub cluster: Snapshot,
    /// In each family, an address that no rule or name tells from those around the made-up ones.
    pub surroundings: Vec<IpAddr>,
}

impl SyntheticNodes {
    pub fn new(sides: &[&PolicySet]) -> Self {
        let roles: Vec<_> = sides.iter().flat_map(|side| side.roles()).collect();
        let selectors = roles.iter().filter_map(|role| role.selector.as_ref());
        let labellings =
            iter::once(NodeLabels::default()).chain(selectors.flat_map(Selector::borderline_labels));
        let candidates: Vec<_> =
            labellings.map(|labels| Identity { labels: Some(labels), ..Identity::default() }).collect();
        let mut nodes: Vec<_> = group_by_roles(&roles, &candidates)
            .values()
            .filter_map(|alike| candidates[alike[0]].labels.clone())
            .map(|labels| NodeFields { name: name(&labels), labels, ..NodeFields::default() })
            .collect();

        // Each workload may need a few made-up pods.
        let workloads =
            sides.iter().flat_map(|side| &side.views).flat_map(|view| &view.definitions.workloads);
        let pods = 1 + 4 * workloads.count();
        let mut surroundings = Vec::new();
        for mut free in quiet_addresses(sides, 1 + pods + nodes.len()).into_iter().map(Vec::into_iter) {
            surroundings.extend(free.next());
            nodes[0].pod_cidrs.extend(free.by_ref().take(pods).map(ipnet::IpNet::from));
            nodes.iter_mut().for_each(|node| node.addresses.extend(free.next()));
        }
        let cluster = Snapshot::of_nodes(nodes.into_iter().map(Node::from).collect::<Vec<_>>());
        Self { cluster, surroundings }
    }

    /// Every made-up address.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.owners().flat_map(|(_, addresses)| addresses)
    }

    /// What to call the made-up addresses: each owner's together, and then one by one.
    pub fn examples(&self) -> impl Iterator<Item = (String, Vec<IpAddr>)> {
        self.owners().flat_map(|(name, addresses)| {
            let alone = move |address: IpAddr| {
                (format!("{name} ({})", if address.is_ipv4() { "IPv4" } else { "IPv6" }), vec![address])
            };
            iter::once((name.into(), addresses.clone())).chain(addresses.into_iter().map(alone))
        })
    }

    fn owners(&self) -> impl Iterator<Item = (&str, Vec<IpAddr>)> {
        let pods =
            self.cluster.nodes().first().map(|node| node.pod_cidrs.iter().map(|cidr| cidr.addr()).collect());
        let nodes = self.cluster.nodes().iter().map(|node| (node.name.as_str(), node.addresses.clone()));
        nodes.chain(pods.map(|pods| ("the Nodes' podCIDRs", pods))).filter(|(_, own)| !own.is_empty())
    }
}

fn name(labels: &NodeLabels) -> String {
    let labels: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    format!("{NODES_LIKE} {{{}}}", labels.join(" "))
}

/// In each family, `count` adjacent addresses that lie in as few lists of CIDRs as can be. A fixed reserved
/// range would not do: a policy may well deny those.
fn quiet_addresses(sides: &[&PolicySet], count: usize) -> [Vec<IpAddr>; 2] {
    let mut layers = Vec::new();
    for definitions in sides.iter().flat_map(|side| &side.views).map(|view| &view.definitions) {
        layers.extend(definitions.roles.iter().map(|role| &role.cidrs));
        layers
            .extend(definitions.networks.iter().chain(&definitions.pods).map(|network| &*network.addresses));
    }
    let partition = Partition::of_layers(layers.into_iter());
    [ALL_IPV4, ALL_IPV6].map(|family| {
        let mut runs: Vec<_> = partition.within(family).collect();
        runs.sort_by_cached_key(|&(_, class)| partition.classes()[class].count_ones(..));
        let start = |&(run, _): &(Range<IpAddr>, _)| {
            let all = iter::successors(Some(run.first), |address| address.next());
            all.take_while(|&address| address <= run.last).take(count).collect::<Vec<_>>()
        };
        runs.iter().map(start).find(|addresses| addresses.len() == count).unwrap_or_default()
    })
}
