//! Whom the rules let reach an offer.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use jiff::Timestamp;
use rolewall_policy::api::Action;
use rolewall_policy::cluster::{Endpoint, Identity, Matcher, Membership, PeerGroup};
use rolewall_policy::net::{Direction, RangeSet};
use rolewall_policy::plan::{LinkClasses, Opening, Publisher};
use rolewall_policy::resolve::{Peer, Rule};
use serde::Serialize;

use super::offer::Offer;
use crate::reach::cidrs;

/// Who can reach an [`Offer`], in the policies' own names.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Access {
    pub from: Vec<String>,
    /// The sources that `except` or a deny rule takes out of some of `from`.
    pub except: Vec<String>,
    /// The rules that let them in, each as `POLICY/RULE`.
    pub rules: Vec<String>,
    /// The globs of the only links on which they get in, if there are such.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub interfaces: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<String>,
}

impl Access {
    /// The access to a node that drops nothing.
    pub fn of_anyone() -> Self {
        Self { from: vec!["any".into()], ..Self::default() }
    }
}

/// The ingress rules of one node.
pub struct Exposure<'a> {
    matcher: Matcher<'a, 'a>,
    addresses: Vec<IpAddr>,
    /// The openings are in order of precedence.
    openings: Vec<Opening<'a>>,
    links: LinkClasses,
}

/// One of a rule's sources, or what denies have left of it.
struct Source {
    /// The peer, while it is whole.
    peer: Option<Peer>,
    addresses: Arc<RangeSet<IpAddr>>,
    names: Vec<String>,
    except: Vec<String>,
}

impl<'a> Exposure<'a> {
    pub fn new(membership: &'a Membership<'a>, node: &Identity, now: Timestamp) -> Self {
        let rules = membership.view.rules_for(node);
        let rules: Vec<_> =
            rules.filter(|rule| rule.direction == Direction::Ingress && !rule.has_expired(now)).collect();
        Self {
            matcher: Matcher::new(membership, node),
            addresses: [&node.addresses[..], &node.shared_addresses].concat(),
            openings: Publisher::new(membership, node).openings_with_room(&rules).0,
            links: LinkClasses::of_rules(rules),
        }
    }

    /// An offer at all of the node's addresses counts as reachable if it is at any of them. There is one access for
    /// each set of `interfaces`, `limit` and `except` among the rules, and none if no rule opens it.
    pub fn access(&self, offer: &Offer) -> Vec<Access> {
        let addresses = offer.address.as_ref().map_or(&self.addresses[..], std::slice::from_ref);
        let (mut accesses, mut earlier) = (BTreeMap::<_, Access>::new(), Vec::new());
        for opening in self.openings.iter().filter(|opening| opening.ports.contains(offer.port)) {
            let (rule, is_for) = (opening.rule, |address: &IpAddr| self.is_for(opening, *address));
            if !addresses.iter().any(is_for) || rule.is_forward_only && offer.is_socket {
                continue;
            }
            for &peer in rule.from.iter().filter(|_| rule.action == Action::Allow) {
                let Some(Source { names, except, .. }) = self.source(opening, peer, &earlier) else {
                    continue;
                };
                let interfaces: Vec<_> =
                    rule.interfaces.iter().flat_map(|links| links.globs.clone()).collect();
                let limit = rule.limit.map(|rate| rate.to_string());
                let key = (interfaces.clone(), limit.clone(), self.names_of_all(&rule.except));
                let access = accesses.entry(key).or_insert(Access { interfaces, limit, ..Access::default() });
                access.from.extend(names);
                access.except.extend(except);
                access.rules.push(format!("{}/{}", rule.policy, rule.name));
            }
            earlier.extend((addresses.iter().all(is_for) && opening.source_ranges.is_none()).then_some(rule));
        }
        for access in accesses.values_mut() {
            for list in [&mut access.from, &mut access.except, &mut access.rules] {
                list.sort();
                list.dedup();
            }
        }
        accesses.into_values().collect()
    }

    pub fn is_closed(&self, offer: &Offer) -> bool {
        self.access(offer).iter().all(|access| access.from.is_empty())
    }

    /// What an opening admits of `peer`, once the `earlier` rules have had their turn.
    fn source(&self, opening: &Opening<'_>, peer: Peer, earlier: &[&Rule]) -> Option<Source> {
        let (rule, addresses) = (opening.rule, self.matcher.membership.addresses(PeerGroup::Peer(peer)));
        let names = match &opening.source_ranges {
            Some(ranges) => as_text(&addresses.intersection(ranges)),
            None => self.names_of(peer),
        };
        let mut source = Source { peer: Some(peer), addresses, names, except: Vec::new() };
        let links = self.links.set(rule.interfaces.as_deref());
        if links.is_clear() || self.covers(&rule.except, Action::Deny, &source) {
            return None;
        }
        source.except = self.names_of_all(&self.touching(&rule.except, Action::Deny, &source));

        // An earlier allow matters only if it puts the source under another limit.
        for other in earlier.iter().filter(|other| other.action == Action::Deny || other.limit != rule.limit)
        {
            let its_links = self.links.set(other.interfaces.as_deref());
            if its_links.is_disjoint(&links) || self.covers(&other.except, Action::Allow, &source) {
                continue;
            }
            let (spared, is_on_all) =
                (self.touching(&other.except, Action::Allow, &source), links.is_subset(&its_links));
            if is_on_all && self.covers(&other.from, other.action, &source) {
                source = self.narrowed(source, &spared)?;
            } else if other.action == Action::Deny {
                let on = other.interfaces.as_ref().filter(|_| !is_on_all).map(|links| format!("on {links}"));
                let but = (!spared.is_empty())
                    .then(|| format!("but not {}", self.names_of_all(&spared).join(", ")));
                let terms = on.into_iter().chain(but).collect::<Vec<_>>().join(", ");
                let names = self.names_of_all(&self.touching(&other.from, Action::Deny, &source));
                let word = |name| if terms.is_empty() { name } else { format!("{name} ({terms})") };
                source.except.extend(names.into_iter().map(word));
            }
        }
        Some(source)
    }

    /// The part of `source` that lies in `peers`, if they are any.
    fn narrowed(&self, source: Source, peers: &[Peer]) -> Option<Source> {
        let (mut names, mut addresses) = (Vec::new(), RangeSet::default());
        for &peer in peers {
            let all = self.addresses_of(peer, Action::Allow);
            let shared = all.intersection(&source.addresses);
            names.extend(if shared == *all { self.names_of(peer) } else { as_text(&shared) });
            addresses = addresses.union(&shared);
        }
        (!peers.is_empty()).then(|| Source { peer: None, addresses: addresses.into(), names, ..source })
    }

    /// Whether one of `peers` holds all of `source`, as a rule with this `action` takes them.
    fn covers(&self, peers: &[Peer], action: Action, source: &Source) -> bool {
        peers.iter().any(|&peer| {
            Some(peer) == source.peer
                || peer == Peer::Any
                || !source.addresses.is_empty()
                    && source.addresses.without(&self.addresses_of(peer, action)).is_empty()
        })
    }

    /// Those of `peers` that hold some of `source`.
    fn touching(&self, peers: &[Peer], action: Action, source: &Source) -> Vec<Peer> {
        peers
            .iter()
            .copied()
            .filter(|&peer| self.addresses_of(peer, action).overlaps(&source.addresses))
            .collect()
    }

    fn addresses_of(&self, peer: Peer, action: Action) -> Arc<RangeSet<IpAddr>> {
        self.matcher.membership.addresses(PeerGroup::of(peer, action))
    }

    fn names_of_all(&self, peers: &[Peer]) -> Vec<String> {
        peers.iter().flat_map(|&peer| self.names_of(peer)).collect()
    }

    fn is_for(&self, opening: &Opening<'_>, address: IpAddr) -> bool {
        match &opening.to {
            Some(group) => group.addresses.contains(address),
            None => self.matcher.matches_destination(opening.rule, Endpoint::Address(address)),
        }
    }

    fn names_of(&self, peer: Peer) -> Vec<String> {
        let membership = self.matcher.membership;
        match membership.view.definitions.name_of(peer) {
            Some(name) => vec![name.into()],
            None => as_text(&membership.addresses(PeerGroup::Peer(peer))),
        }
    }
}

fn as_text(addresses: &RangeSet<IpAddr>) -> Vec<String> {
    addresses.iter().flat_map(cidrs).collect()
}

#[cfg(test)]
mod tests {
    use rolewall_policy::cluster::Snapshot;
    use rolewall_policy::diagnostic::Source;
    use rolewall_policy::net::ProtoPort;
    use rolewall_policy::resolve::PolicySet;

    use super::*;

    /// Who reaches a listener, under rules that are all for its port.
    fn access(rules: &[&str]) -> Vec<String> {
        let rules =
            rules.iter().zip('a'..).map(|(rule, name)| format!("{{name: {name}, ports: [80/tcp], {rule}}}"));
        let text = format!(
            "{{apiVersion: rolewall.dev/v1alpha1, kind: RolePolicy, metadata: {{name: p}}, spec: {{
              networks: {{lan: [10.0.0.0/8], office: [10.8.0.0/16]}}, ingress: [{}]}}}}",
            rules.collect::<Vec<_>>().join(", ")
        );
        let (policies, _) = PolicySet::parse(&[Source { name: "p".into(), text }]).unwrap();
        let (cluster, node) =
            (Snapshot::default(), Identity { addresses: vec![[10, 0, 0, 1].into()], ..Identity::default() });
        let membership = Membership::new(&policies.views[0], &cluster);
        let offer = Offer { port: ProtoPort::tcp(80), address: None, what: String::new(), is_socket: true };
        let text = |Access { from, except, interfaces, limit, .. }| {
            [from, except, interfaces, Vec::from_iter(limit)].map(|words| words.join(",")).join("|")
        };
        Exposure::new(&membership, &node, Timestamp::UNIX_EPOCH)
            .access(&offer)
            .into_iter()
            .map(text)
            .collect()
    }

    #[test]
    fn each_set_of_terms_has_its_own_access() {
        for (rules, expected) in [
            (&["from: [lan], except: [office]", "from: [office]"][..], &["office|||", "lan|office||"][..]),
            (&["from: [office], except: [lan]"], &[]),
            (&["from: [lan], interfaces: [wg0], limit: 3/minute"], &["lan||wg0|3/minute"]),
            (&["from: [lan], limit: 3/minute", "from: [office]"], &["lan|||3/minute"]),
            (&["action: deny, from: [any], except: [office]", "from: [lan]"], &["office|||"]),
            (
                &["action: deny, from: [lan], except: [office]", "from: [any]"],
                &["any|lan (but not office)||"],
            ),
            (&["action: deny, from: [any], interfaces: [eth0]", "from: [lan]"], &["lan|any (on eth0)||"]),
            (
                &["action: deny, from: [any], interfaces: [eth0]", "from: [lan], interfaces: [wg0]"],
                &["lan||wg0|"],
            ),
            (&["action: deny, from: [any], interfaces: ['w*']", "from: [lan], interfaces: [wg0]"], &[]),
        ] {
            assert_eq!(access(rules), expected, "{rules:?}");
        }
    }
}
