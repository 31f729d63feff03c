//! What was audited, and is never proposed.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use rolewall_policy::api::Policy;
use rolewall_policy::net::{Direction, Part, Service, Spans, cluster_services, parse_ports};
use serde::Serialize;

use super::directory::Name;
use super::grouping::entries;
use super::observation::Observation;
use super::tally::is_stray;
use crate::exposure::{Audience, GUARDED};

/// A peer that misses more ports than this is looking for them.
const MOST_PORTS: usize = 64;
const LINES_FOR_EACH_REASON: usize = 8;
const RANGES_OF_A_SCAN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Why {
    Sensitive,
    ForwardOnly,
    Denied,
    Expired,
    Scan,
    UnknownName,
    Stranger,
    StrayReply,
    Malformed,
}

impl Why {
    fn in_words(self) -> &'static str {
        match self {
            Self::Sensitive => "it would open etcd, the kubelet, VXLAN or the journal gateway too widely",
            Self::ForwardOnly => "a forwardOnly rule keeps it from the sockets of the node",
            Self::Denied => "a rule denies it, or a part of what its rule would admit",
            Self::Expired => "the rule that admitted it has expired",
            Self::Scan => "the peer tried very many ports",
            Self::UnknownName => "its node used a name that these policies lack",
            Self::Stranger => "no role or network singles out the source",
            Self::StrayReply => "it looks like a stray reply",
            Self::Malformed => "it is malformed",
        }
    }
}

pub(super) struct Sieve<'a> {
    scanners: HashSet<(Direction, IpAddr)>,
    roles: HashSet<&'a str>,
    names: HashSet<&'a str>,
    cluster_services: Spans<Service>,
}

impl<'a> Sieve<'a> {
    pub fn new(observations: &[Observation], policies: &'a [Policy]) -> Self {
        let mut tried = HashMap::<_, HashSet<_>>::new();
        for sample in observations.iter().map(|seen| &seen.sample).filter(|sample| !is_stray(sample)) {
            tried.entry((sample.direction, sample.peer())).or_default().insert(sample.service);
        }
        tried.retain(|_, services| services.len() > MOST_PORTS);
        let roles = policies.iter().flat_map(|policy| &policy.spec.roles.0);
        Self {
            scanners: tried.into_keys().collect(),
            roles: roles.map(|(name, _)| name.value.as_str()).collect(),
            names: policies.iter().flat_map(Policy::definitions).chain(["nodes", "pods"]).collect(),
            cluster_services: cluster_services(),
        }
    }

    /// `None` for what may be proposed.
    pub fn objection(&self, seen: &Observation) -> Option<Why> {
        let (sample, service) = (&seen.sample, seen.sample.service);
        let is_ingress = sample.direction == Direction::Ingress;
        let is_node = matches!(seen.peer, Some(Name::Role(_) | Name::Nodes));
        let is_sensitive = GUARDED.iter().any(|&(_, guarded, audience)| {
            guarded == service
                && !match audience {
                    // A pod that is masqueraded arrives as its node.
                    Audience::ControlPlane => seen.may_use_etcd,
                    Audience::Nodes => is_node,
                    Audience::NodesAndPods => is_node || seen.peer == Some(Name::Pods),
                }
        });
        // A Node that serves many NodePorts looks like a scanner, and still needs its overlay.
        let is_scan = self.scanners.contains(&(sample.direction, sample.peer()))
            && !(is_node && self.cluster_services.contains(service));
        let is_known =
            |name: &Name| matches!(name, Name::Address(_)) || self.names.contains(&*name.to_string());
        let are_names_known = seen.role.as_deref().is_none_or(|role| self.roles.contains(role))
            && seen.peer.iter().chain(&seen.to).all(is_known);
        // No rule can name port 0, or an extension header.
        let is_malformed = sample.part == Part::Malformed || parse_ports(&service.to_string()).is_err();
        let objections = [
            (is_malformed, Why::Malformed),
            (is_ingress && seen.peer.is_none(), Why::Stranger),
            (is_stray(sample), Why::StrayReply),
            (is_scan, Why::Scan),
            (seen.denied_by.is_some(), Why::Denied),
            (seen.is_blocklisted, Why::Stranger),
            (seen.is_forward_only, Why::ForwardOnly),
            (seen.once_allowed_by.is_some(), Why::Expired),
            (is_ingress && is_sensitive, Why::Sensitive),
            (!are_names_known, Why::UnknownName),
        ];
        objections.into_iter().find_map(|(holds, why)| holds.then_some(why))
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
struct Traffic {
    reason: Why,
    direction: Direction,
    peer: IpAddr,
    name: Option<String>,
    /// A scan is one entry, with `ports`.
    port: Option<String>,
    denied_by: Option<String>,
    once_allowed_by: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Apart {
    #[serde(flatten)]
    traffic: Traffic,
    /// The first ranges, and how many more there are.
    ports: Vec<String>,
    more_ports: usize,
    packets: u64,
}

/// By reason, and then the busiest first.
pub(super) fn list(objections: Vec<(Why, &Observation)>) -> Vec<Apart> {
    let mut counts = BTreeMap::<_, (u64, BTreeSet<_>)>::new();
    for (reason, seen) in objections {
        let traffic = Traffic {
            reason,
            direction: seen.sample.direction,
            peer: seen.sample.peer(),
            name: seen.peer.as_ref().map(Name::to_string),
            port: (reason != Why::Scan).then(|| seen.sample.service.to_string()),
            denied_by: seen.denied_by.clone().filter(|_| reason == Why::Denied),
            once_allowed_by: seen.once_allowed_by.clone().filter(|_| reason == Why::Expired),
        };
        let (count, services) = counts.entry(traffic).or_default();
        *count = count.saturating_add(seen.packets);
        services.insert(seen.sample.service);
    }
    let apart = |(traffic, (packets, services))| {
        let mut ports = entries(&services);
        ports.dedup();
        let more_ports = ports.len().saturating_sub(RANGES_OF_A_SCAN);
        ports.truncate(RANGES_OF_A_SCAN);
        Apart { traffic, ports, more_ports, packets }
    };
    let mut list: Vec<_> = counts.into_iter().map(apart).collect();
    list.sort_by_key(|apart| (apart.traffic.reason, std::cmp::Reverse(apart.packets)));
    list
}

/// As YAML comments, of bounded length.
pub(super) fn comments(list: &[Apart]) -> String {
    let mut lines = Vec::new();
    for group in list.chunk_by(|a, b| a.traffic.reason == b.traffic.reason) {
        lines.push(format!("Not proposed, because {}:", group[0].traffic.reason.in_words()));
        lines.extend(group.iter().take(LINES_FOR_EACH_REASON).map(Apart::in_words));
        if group.len() > LINES_FOR_EACH_REASON {
            lines.push(format!(
                "  and {} more; --output json lists them",
                group.len() - LINES_FOR_EACH_REASON
            ));
        }
    }
    // A line break in a name would end the comment.
    lines.iter().map(|line| format!("# {}\n", line.escape_debug())).collect()
}

impl Apart {
    fn in_words(&self) -> String {
        let Traffic { direction, peer, name, denied_by, once_allowed_by, .. } = &self.traffic;
        let way = direction.peer_key();
        let more = if self.more_ports > 0 { format!(" and {} more", self.more_ports) } else { String::new() };
        let ports = self.ports.join(", ") + &more;
        let name = name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        let rule = denied_by.as_ref().or(once_allowed_by.as_ref());
        let rule = rule.map(|rule| format!(", by {rule}")).unwrap_or_default();
        let packets = if self.packets == 1 { "packet" } else { "packets" };
        format!("  {ports} {way} {peer}{name}{rule}: {} {packets}", self.packets)
    }
}
