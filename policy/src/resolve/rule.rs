//! One rule, with its names resolved.

use std::sync::Arc;

use jiff::Timestamp;

use super::names::{Peer, Resolver};
use super::objects::Published;
use crate::api::{Action, Mode, Policy, RuleSpec, ServicesSpec};
use crate::diagnostic::Place;
use crate::limits::MAX_DESCRIPTION_BYTES;
use crate::net::{Direction, LinkGlobs, ProtoPort, RangeSet, Rate, parse_ports};

pub const DEFAULT_PRIORITY: u16 = 1000;

#[derive(Clone, Debug)]
pub struct Rule {
    pub policy: Arc<str>,
    pub name: Arc<str>,
    pub description: Option<String>,
    /// The mode of the rule's policy.
    pub mode: Mode,
    pub place: Place,
    pub direction: Direction,
    /// The roles that enforce the rule, by index. `None` is every node.
    pub roles: Option<Vec<usize>>,
    pub from: Vec<Peer>,
    pub to: Vec<Peer>,
    /// What is left out of the peer's end: of `from` for ingress, and of `to` for egress.
    pub except: Vec<Peer>,
    /// `None` is every link.
    pub interfaces: Option<Arc<LinkGlobs>>,
    /// The ports are empty in a rule that follows objects.
    pub ports: RangeSet<ProtoPort>,
    pub published: Option<Published>,
    pub action: Action,
    pub limit: Option<Rate>,
    pub priority: u16,
    pub logs: bool,
    pub expires: Option<Timestamp>,
    pub is_forward_only: bool,
    pub is_confined: bool,
}

impl Rule {
    pub fn follows_host_ports(&self) -> bool {
        matches!(self.published, Some(Published::HostPorts(_)))
    }

    pub fn resolve(
        resolver: &mut Resolver<'_>,
        policy: &Policy,
        direction: Direction,
        written: &RuleSpec,
    ) -> Self {
        let (name, place) = (&written.name.value, policy.place(&written.name));
        let (peer, _) = direction.peer_and_own(("from", &written.from), ("to", &written.to));
        let follows_objects = written.services.is_some() || written.host_ports.is_some();
        for ((key, field), example) in [(peer, "[any]"), (("ports", &written.ports), "[22/tcp]")] {
            if field.is_none() && !(follows_objects && key == "ports") {
                let message = format!("rule {name:?} has no {key:?}; add one, such as `{key}: {example}`");
                resolver.error(place.clone(), message);
            }
        }
        let action = resolver.optional(policy, "action", &written.action).copied().unwrap_or(Action::Allow);
        let admits = (direction, action) == (Direction::Ingress, Action::Allow);
        let mut peers = |key, field, default| match resolver.optional(policy, key, field) {
            Some(entries) => resolver.peers(policy, Vec::as_slice(entries)),
            None => vec![default],
        };
        let from = peers("from", &written.from, Peer::Any);
        let to = peers("to", &written.to, if admits || follows_objects { Peer::Local } else { Peer::Any });
        let except = resolver.optional(policy, "except", &written.except);
        let except = except.map_or_else(Vec::new, |entries| resolver.peers(policy, entries));
        if from.contains(&Peer::Local)
            || except.contains(&Peer::Local)
            || direction == Direction::Egress && to.contains(&Peer::Local)
        {
            let message = "\"self\" is only for the \"to\" of an ingress rule; name a role or a network";
            resolver.error(place.clone(), message);
        }
        if to
            .iter()
            .chain(except.iter().filter(|_| direction == Direction::Egress))
            .any(|peer| peer.is_workload())
        {
            let message =
                "a workload cannot be a destination; use hostPorts for its ports on a node, or pods";
            resolver.error(place.clone(), message);
        }
        let has_other_fields = written.to.is_some()
            || written.ports.is_some()
            || written.services.is_some() && written.host_ports.is_some();
        if follows_objects && (direction == Direction::Egress || has_other_fields) {
            let message = "services or hostPorts stands alone in place of an ingress rule's to and ports; \
                           write a rule for each";
            resolver.error(place.clone(), message);
        }
        let roles = resolver
            .optional(policy, "roles", &written.roles)
            .and_then(|names| resolver.roles(policy, names));

        let rule = Self {
            policy: policy.name.value.as_str().into(),
            name: name.as_str().into(),
            description: description(resolver, policy, written),
            mode: policy.mode(),
            place,
            direction,
            roles,
            from,
            to,
            except,
            interfaces: interfaces(resolver, policy, written),
            ports: ports(resolver, policy, written),
            published: published(resolver, policy, written),
            action,
            limit: limit(resolver, policy, written, action),
            priority: priority(resolver, policy, written),
            logs: written.log.unwrap_or(false),
            expires: expiry(resolver, policy, written),
            is_forward_only: written.forward_only.unwrap_or(false),
            is_confined: false,
        };
        // After NAT, only its destination tells a packet that the rule let in from any other.
        let names_its_destinations = !rule.to.contains(&Peer::Any) && !rule.to.contains(&Peer::Local);
        if rule.is_forward_only && !(admits && names_its_destinations) {
            let message =
                "forwardOnly is for an ingress rule that allows, and whose \"to\" is not any or self";
            resolver.error(rule.place.clone(), message);
        }
        rule
    }

    /// The rule with the lowest rank wins. Ties go by the order of policies and rules.
    pub fn rank(&self) -> impl Ord + use<> {
        (self.priority, self.action, self.is_forward_only)
    }

    /// Whether the rule can let a packet reach one of the node's own sockets.
    pub fn may_open_a_socket(&self) -> bool {
        (self.direction, self.action) == (Direction::Ingress, Action::Allow) && !self.is_forward_only
    }

    /// How many rules' room the rule takes on a node. A limit needs counters of its own.
    pub fn size(&self) -> usize {
        1 + usize::from(self.limit.is_some())
    }

    /// What `except` leaves out of `from`.
    pub fn excepted_sources(&self) -> &[Peer] {
        if self.direction == Direction::Ingress { &self.except } else { &[] }
    }

    /// What `except` leaves out of `to`.
    pub fn excepted_destinations(&self) -> &[Peer] {
        if self.direction == Direction::Egress { &self.except } else { &[] }
    }

    /// The workloads that the rule names, as sources, as exceptions or for their hostPorts.
    pub fn workloads(&self) -> impl Iterator<Item = usize> {
        let sources = self.from.iter().chain(&self.except).filter_map(|peer| match peer {
            Peer::Workload(workload) => Some(workload),
            _ => None,
        });
        let owners = match &self.published {
            Some(Published::HostPorts(workloads)) => &workloads[..],
            _ => &[],
        };
        sources.chain(owners).copied()
    }

    /// `held` says which roles the node has.
    pub fn applies_with(&self, held: &[bool]) -> bool {
        self.roles.as_ref().is_none_or(|only| only.iter().any(|&role| held[role]))
    }

    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires.is_some_and(|expires| expires <= now)
    }
}

fn ports(resolver: &mut Resolver<'_>, policy: &Policy, rule: &RuleSpec) -> RangeSet<ProtoPort> {
    let mut ports = Vec::new();
    for entry in resolver.optional(policy, "ports", &rule.ports).into_iter().flatten() {
        match parse_ports(&entry.value) {
            Ok(ranges) => ports.extend(ranges),
            Err(_) if resolver.has_seen_enough() => break,
            Err(message) => resolver.error(policy.place(entry), message),
        }
    }
    ports.into_iter().collect()
}

fn description(resolver: &mut Resolver<'_>, policy: &Policy, rule: &RuleSpec) -> Option<String> {
    let text = rule.description.as_ref()?;
    if text.len() > MAX_DESCRIPTION_BYTES {
        resolver.error(
            policy.place(&rule.name),
            format!("the description is past the limit of {MAX_DESCRIPTION_BYTES} bytes"),
        );
    }
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn interfaces(resolver: &mut Resolver<'_>, policy: &Policy, rule: &RuleSpec) -> Option<Arc<LinkGlobs>> {
    let mut globs = LinkGlobs::default();
    for entry in resolver.optional(policy, "interfaces", &rule.interfaces)? {
        if let Err(message) = globs.add(entry.value.trim()) {
            resolver.error(policy.place(entry), message);
            break;
        }
    }
    (!globs.match_every_name()).then(|| globs.into())
}

fn limit(resolver: &mut Resolver<'_>, policy: &Policy, rule: &RuleSpec, action: Action) -> Option<Rate> {
    let rate = match resolver.optional(policy, "limit", &rule.limit)? {
        _ if action == Action::Deny => {
            Err("limit is for a rule that allows; remove it, or the action".into())
        }
        text => text.parse(),
    };
    let place = policy.place(rule.limit.as_ref()?);
    rate.map_err(|message: String| resolver.error(place, message)).ok()
}

fn published(resolver: &mut Resolver<'_>, policy: &Policy, rule: &RuleSpec) -> Option<Published> {
    if let Some(names) = resolver.optional(policy, "hostPorts", &rule.host_ports) {
        return Some(Published::HostPorts(resolver.workloads(policy, names)));
    }
    let ServicesSpec { namespaces, namespace_selector, selector, types } =
        resolver.optional(policy, "services", &rule.services)?;
    let filter = resolver.object_filter(policy, namespaces, namespace_selector, ("selector", selector));
    Some(Published::Services { filter, types: resolver.optional(policy, "types", types).cloned() })
}

fn priority(resolver: &mut Resolver<'_>, policy: &Policy, rule: &RuleSpec) -> u16 {
    let Some(priority) = &rule.priority else { return DEFAULT_PRIORITY };
    u16::try_from(priority.value).unwrap_or_else(|_| {
        resolver.error(policy.place(priority), "priority must be from 0 to 65535");
        DEFAULT_PRIORITY
    })
}

fn expiry(resolver: &mut Resolver<'_>, policy: &Policy, rule: &RuleSpec) -> Option<Timestamp> {
    let text = resolver.optional(policy, "expires", &rule.expires)?;
    let expiry = text.trim().parse().ok();
    if expiry.is_none() {
        let message = format!("{text:?} is not a time with its zone; write it like 2030-01-31T12:00:00Z");
        resolver.error(policy.place(rule.expires.as_ref()?), message);
    }
    expiry
}
