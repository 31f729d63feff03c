//! Audited traffic for which no rule is proposed, and the reasons.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use rolewall_policy::api::Policy;
use rolewall_policy::net::{
    Audience, Direction, Hook, Part, ProtoPort, RangeSet, SSH_PORT, cluster_ports, parse_ports,
    sensitive_ports,
};
use serde::Serialize;

use super::audit_store::is_stray;
use super::directory::PeerName;
use super::grouping::entries;
use super::observation::Observation;

/// A peer that is audited on more ports than this is taken to be scanning.
const MAX_PORTS: usize = 64;
const LINES_FOR_EACH_REASON: usize = 8;
const RANGES_OF_A_SCAN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum RejectReason {
    Ssh,
    Sensitive,
    Spoofed,
    ForwardOnly,
    Denied,
    LeftOut,
    Expired,
    Scan,
    UnknownName,
    Stranger,
    StrayReply,
    Malformed,
}

impl RejectReason {
    fn in_words(self) -> &'static str {
        match self {
            Self::Ssh => "it would open SSH, which you should only do by hand",
            Self::Sensitive => "it would open etcd, the kubelet, VXLAN or the journal gateway too widely",
            Self::Spoofed => "a pod sent it under a source that is not its own",
            Self::ForwardOnly => "a forwardOnly rule keeps it from the sockets of the node",
            Self::Denied => "a rule denies it, or a part of what its rule would admit",
            Self::LeftOut => {
                "a rule leaves it out by except or interfaces, or a part of what its rule would admit"
            }
            Self::Expired => "the rule that admitted it has expired",
            Self::Scan => "the peer tried very many ports",
            Self::UnknownName => "its node used a name that these policies lack",
            Self::Stranger => "no role or network singles out the source",
            Self::StrayReply => "it looks like a stray reply",
            Self::Malformed => "it is malformed",
        }
    }
}

pub(super) struct Screen<'a> {
    scanners: HashSet<(Direction, IpAddr)>,
    roles: HashSet<&'a str>,
    names: HashSet<&'a str>,
    cluster_ports: RangeSet<ProtoPort>,
}

impl<'a> Screen<'a> {
    pub fn new(observations: &[Observation], policies: &'a [Policy]) -> Self {
        let mut tried = HashMap::<_, HashSet<_>>::new();
        for sample in observations.iter().map(|seen| &seen.sample).filter(|sample| !is_stray(sample)) {
            tried.entry((sample.direction, sample.peer())).or_default().insert(sample.proto_port);
        }
        tried.retain(|_, ports| ports.len() > MAX_PORTS);
        let roles = policies.iter().flat_map(|policy| &policy.spec.roles.0);
        Self {
            scanners: tried.into_keys().collect(),
            roles: roles.map(|(name, _)| name.value.as_str()).collect(),
            names: policies.iter().flat_map(Policy::definitions).chain(["nodes", "pods"]).collect(),
            cluster_ports: cluster_ports(),
        }
    }

    /// Why no rule is proposed for `seen`, or `None` if one may be.
    pub fn objection(&self, seen: &Observation) -> Option<RejectReason> {
        let (sample, proto_port) = (&seen.sample, seen.sample.proto_port);
        let is_ingress = sample.direction == Direction::Ingress;
        let is_node = matches!(seen.peer, Some(PeerName::Role(_) | PeerName::Nodes));
        let audience =
            sensitive_ports().find(|known| known.proto_port == proto_port).and_then(|known| known.only_for);
        let is_sensitive = match audience {
            None => false,
            Some(Audience::ControlPlane) => !seen.may_use_etcd,
            Some(Audience::Nodes) => !is_node,
            Some(Audience::NodesAndPods) => !is_node && seen.peer != Some(PeerName::Pods),
        };
        // A Node that serves many NodePorts looks like a scanner, and still needs its overlay.
        let is_scan = self.scanners.contains(&(sample.direction, sample.peer()))
            && !(is_node && self.cluster_ports.contains(proto_port));
        let is_known =
            |name: &PeerName| matches!(name, PeerName::Address(_)) || self.names.contains(&*name.to_string());
        let are_names_known = seen.role.as_deref().is_none_or(|role| self.roles.contains(role))
            && seen.peer.iter().chain(&seen.to).all(is_known);
        // No rule can name port 0, or an extension header.
        let is_malformed = sample.part == Part::Malformed || parse_ports(&proto_port.to_string()).is_err();
        let objections = [
            (sample.hook == Some(Hook::Spoofed), RejectReason::Spoofed),
            (is_malformed, RejectReason::Malformed),
            (is_ingress && seen.peer.is_none(), RejectReason::Stranger),
            (is_stray(sample), RejectReason::StrayReply),
            (is_scan, RejectReason::Scan),
            (seen.denied_by.is_some(), RejectReason::Denied),
            (seen.left_out_by.is_some(), RejectReason::LeftOut),
            (seen.is_blocklisted, RejectReason::Stranger),
            (seen.is_forward_only, RejectReason::ForwardOnly),
            (seen.once_allowed_by.is_some(), RejectReason::Expired),
            (is_ingress && proto_port == ProtoPort::tcp(SSH_PORT), RejectReason::Ssh),
            (is_ingress && is_sensitive, RejectReason::Sensitive),
            (!are_names_known, RejectReason::UnknownName),
        ];
        objections.into_iter().find_map(|(holds, why)| holds.then_some(why))
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
struct Traffic {
    reason: RejectReason,
    direction: Direction,
    peer: IpAddr,
    name: Option<String>,
    /// The port is `None` for a scan, which is one entry with all its `ports`.
    port: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    service: Option<String>,
    denied_by: Option<String>,
    once_allowed_by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    left_out_by: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Rejected {
    #[serde(flatten)]
    traffic: Traffic,
    /// The first ranges of ports. `more_ports` says how many more there are.
    ports: Vec<String>,
    more_ports: usize,
    packets: u64,
}

/// Sums up the rejected traffic, sorted by reason and then with the busiest first.
pub(super) fn list(objections: Vec<(RejectReason, &Observation)>) -> Vec<Rejected> {
    let mut counts = BTreeMap::<_, (u64, BTreeSet<_>)>::new();
    for (reason, seen) in objections {
        let traffic = Traffic {
            reason,
            direction: seen.sample.direction,
            peer: seen.sample.peer(),
            name: seen.peer.as_ref().map(PeerName::to_string),
            port: (reason != RejectReason::Scan).then(|| seen.sample.proto_port.to_string()),
            service: seen.service.clone().filter(|_| reason != RejectReason::Scan),
            denied_by: seen.denied_by.clone().filter(|_| reason == RejectReason::Denied),
            once_allowed_by: seen.once_allowed_by.clone().filter(|_| reason == RejectReason::Expired),
            left_out_by: seen.left_out_by.clone().filter(|_| reason == RejectReason::LeftOut),
        };
        let (count, ports) = counts.entry(traffic).or_default();
        *count = count.saturating_add(seen.packets);
        ports.insert(seen.sample.proto_port);
    }
    let rejected = |(traffic, (packets, ports))| {
        let mut ports = entries(&ports);
        ports.dedup();
        let more_ports = ports.len().saturating_sub(RANGES_OF_A_SCAN);
        ports.truncate(RANGES_OF_A_SCAN);
        Rejected { traffic, ports, more_ports, packets }
    };
    let mut list: Vec<_> = counts.into_iter().map(rejected).collect();
    list.sort_by_key(|rejected| (rejected.traffic.reason, std::cmp::Reverse(rejected.packets)));
    list
}

/// Writes `list` as YAML comments, of bounded length.
pub(super) fn comments(list: &[Rejected]) -> String {
    let mut lines = Vec::new();
    for group in list.chunk_by(|a, b| a.traffic.reason == b.traffic.reason) {
        lines.push(format!("Not proposed, because {}:", group[0].traffic.reason.in_words()));
        lines.extend(group.iter().take(LINES_FOR_EACH_REASON).map(Rejected::in_words));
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

impl Rejected {
    fn in_words(&self) -> String {
        let Traffic { direction, peer, name, service, denied_by, once_allowed_by, left_out_by, .. } =
            &self.traffic;
        let way = direction.peer_key();
        let more = if self.more_ports > 0 { format!(" and {} more", self.more_ports) } else { String::new() };
        let service = service.as_ref().map(|service| format!(" (Service {service})")).unwrap_or_default();
        let ports = self.ports.join(", ") + &more + &service;
        let name = name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        let rule = denied_by.as_ref().or(once_allowed_by.as_ref()).or(left_out_by.as_ref());
        let rule = rule.map(|rule| format!(", by {rule}")).unwrap_or_default();
        let packets = if self.packets == 1 { "packet" } else { "packets" };
        format!("  {ports} {way} {peer}{name}{rule}: {} {packets}", self.packets)
    }
}
