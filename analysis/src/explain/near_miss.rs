//! The rule that would have given a packet the opposite verdict, but for one thing.

use jiff::Timestamp;
use rolewall_policy::api::Action;
use rolewall_policy::cluster::{Endpoint, Identity, Matcher, Membership};
use rolewall_policy::net::{Direction, ProtoPort, Range, covers_all_tcp_or_udp, protocol, width};
use rolewall_policy::resolve::{Peer, Rule, View};
use serde::Serialize;

use super::packet::Packet;
use crate::reach::icmp_entry;

#[derive(Clone, Debug, Serialize)]
pub struct NearMiss {
    pub policy: String,
    pub rule: String,
    /// `allow` or `deny`.
    pub action: &'static str,
    pub miss: Miss,
    /// The miss in words, as a phrase whose subject is the rule.
    pub why: String,
}

/// What keeps a rule from deciding, the nearest miss first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Miss {
    Expired,
    Outranked,
    Interface,
    /// The rule names the peer, and leaves it out by `except`.
    Excepted,
    Source,
    Role,
    Destination,
    Protocol,
    Port,
}

/// One packet, matched against each rule of a view.
pub struct RuleMatches<'a> {
    view: &'a View,
    packet: Packet,
    /// Each rule with its misses, in order of precedence. Rules for quite another port are left out.
    misses: Vec<(&'a Rule, Vec<Miss>)>,
}

impl<'a> RuleMatches<'a> {
    pub fn new(membership: &Membership<'a>, node: &Identity, packet: Packet, now: Timestamp) -> Self {
        let view = membership.view;
        let held = view.held_by(node);
        let matcher = Matcher::new(membership, node);
        let [from, to] =
            [packet.from, packet.to].map(|address| address.map_or(Endpoint::Own, Endpoint::Address));
        let (mut misses, mut is_decided) = (Vec::new(), false);
        for rule in view.rules.iter().filter(|rule| rule.direction == packet.direction) {
            let Some((port_miss, _)) = nearest_port(rule, packet.proto_port) else { continue };
            let is_excepted = matcher.excepts(rule, packet.direction.peer_and_own(from, to).0);
            let is_excepted_in = |direction| is_excepted && packet.direction == direction;
            let tests = [
                (Miss::Expired, !rule.has_expired(now)),
                (Miss::Outranked, !is_decided),
                (Miss::Interface, rule.applies_on(packet.link.as_deref())),
                (Miss::Excepted, !is_excepted),
                (Miss::Source, is_excepted_in(Direction::Ingress) || matcher.matches_source(rule, from)),
                (Miss::Role, rule.applies_with(&held)),
                (
                    Miss::Destination,
                    is_excepted_in(Direction::Egress) || matcher.matches_destination(rule, to),
                ),
            ];
            let failed = tests.into_iter().filter(|&(_, passes)| !passes).map(|(miss, _)| miss);
            let failed: Vec<_> = failed.chain(port_miss).collect();
            is_decided |= failed.is_empty();
            misses.push((rule, failed));
        }
        Self { view, packet, misses }
    }

    pub fn winner(&self) -> Option<&'a Rule> {
        self.misses.iter().find(|(_, misses)| misses.is_empty()).map(|&(rule, _)| rule)
    }

    /// The nearest miss among the rules that have `action`.
    pub fn nearest(&self, action: Action) -> Option<NearMiss> {
        let near = self.misses.iter().filter_map(|(rule, misses)| match misses[..] {
            [miss] if rule.action == action => Some((*rule, miss)),
            _ => None,
        });
        let (rule, miss) = near.min_by_key(|&(rule, miss)| {
            // A rule that gives others every port is near every packet, and says little of this one.
            let is_vague = miss > Miss::Excepted && covers_all_tcp_or_udp(&rule.ports);
            (is_vague, miss, width(&rule.ports))
        })?;
        Some(NearMiss {
            policy: rule.policy.to_string(),
            rule: rule.name.to_string(),
            action: if action == Action::Allow { "allow" } else { "deny" },
            miss,
            why: self.why(rule, miss)?,
        })
    }

    fn why(&self, rule: &Rule, miss: Miss) -> Option<String> {
        Some(match miss {
            Miss::Expired => format!("expired at {}", rule.expires?),
            Miss::Outranked => {
                let winner = self.winner()?;
                let how = match (winner.priority, rule.priority) {
                    (first, second) if first < second => format!("priority {first} comes before {second}"),
                    _ if winner.action != rule.action => "at equal priority, deny wins".into(),
                    _ => "at equal priority, it comes first".into(),
                };
                format!("is outranked by rule {:?}: {how}", winner.name)
            }
            Miss::Interface => match rule.interfaces.as_deref()? {
                links if links.globs.is_empty() => "is for other interfaces: its list is empty".into(),
                links if self.packet.link.is_some() => format!("is for other interfaces: {links}"),
                links => format!("is only for some interfaces: {links}; name one with --interface"),
            },
            Miss::Excepted => format!("leaves it out by except: {}", self.names(rule.except.iter().copied())),
            Miss::Source => format!("is for other sources: {}", self.names(rule.from.iter().copied())),
            Miss::Role => {
                let roles = rule.roles.iter().flatten().map(|&role| Peer::Role(role));
                format!("is for nodes of other roles: {}", self.names(roles))
            }
            Miss::Destination if rule.to == [Peer::Local] => {
                "is only for addresses that the node holds, floating ones among them".into()
            }
            Miss::Destination => {
                format!("is for other destinations: {}", self.names(rule.to.iter().copied()))
            }
            Miss::Protocol | Miss::Port => {
                let spell = |port: ProtoPort| match protocol::WITH_TYPES.contains(&port.protocol) {
                    true => icmp_entry(Range::one(port)),
                    false => port.to_string(),
                };
                let asked = self.packet.proto_port;
                format!("is for {}, not {}", spell(nearest_port(rule, asked)?.1), spell(asked))
            }
        })
    }

    fn names(&self, peers: impl Iterator<Item = Peer>) -> String {
        let definitions = &self.view.definitions;
        let name = |peer| match (definitions.name_of(peer), peer) {
            (None, Peer::Network(network)) => {
                format!("the addresses at {}", definitions.networks[network].place)
            }
            (name, _) => name.unwrap_or_default().into(),
        };
        let names: Vec<String> = peers.map(name).collect();
        if names.is_empty() { "its list is empty".into() } else { names.join(", ") }
    }
}

/// `asked` if the rule has it, or else a port of the rule's that is one slip away, and which slip that is.
fn nearest_port(rule: &Rule, asked: ProtoPort) -> Option<(Option<Miss>, ProtoPort)> {
    if protocol::WITH_TYPES.contains(&asked.protocol) && !rule.ports.contains(asked) {
        return rule.ports.within(asked.with_any_code()).next().map(|codes| (Some(Miss::Port), codes.first));
    }
    let protocols =
        protocol::WITH_PORTS.map(|protocol| (Some(Miss::Protocol), ProtoPort { protocol, ..asked }));
    let ports = [asked.port.saturating_sub(1), asked.port.saturating_add(1)];
    let ports = ports.map(|port| (Some(Miss::Port), ProtoPort { port, ..asked }));
    let slips = protocols.into_iter().chain(ports).filter(|_| protocol::WITH_PORTS.contains(&asked.protocol));
    [(None, asked)].into_iter().chain(slips).find(|&(_, proto_port)| rule.ports.contains(proto_port))
}
