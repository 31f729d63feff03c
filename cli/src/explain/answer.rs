//! What `explain` prints, as JSON and in words.

use std::net::IpAddr;

use rolewall_analysis::explain::{Explanation, NearMiss, Note, Packet};
use rolewall_policy::cluster::Whois;
use rolewall_policy::diagnostic::printable;
use rolewall_policy::net::{Direction, LinkName};
use rolewall_policy::plan::{Outcome, Reason};
use serde::Serialize;

use crate::style::{BAD, CAUTION, GOOD, paint};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    /// What really happens: an audited packet is allowed.
    verdict: &'static str,
    #[serde(flatten)]
    outcome: Cause,
    #[serde(skip_serializing_if = "Option::is_none")]
    description: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<String>,
    /// The roles of the node that filters the packet.
    roles: Vec<String>,
    direction: Direction,
    port: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    interface: Option<LinkName>,
    from: Party,
    to: Party,
    audit: Option<Cause>,
    forward_only: Option<Cause>,
    near_miss: Option<NearMiss>,
    note: Option<Note>,
}

#[derive(PartialEq, Serialize)]
struct Cause {
    policy: String,
    rule: String,
    /// Why the packet is dropped, or would be.
    reason: Option<Reason>,
}

#[derive(Serialize)]
struct Party {
    /// The address is `None` for the node itself, if it has no known address of the family.
    address: Option<IpAddr>,
    #[serde(flatten)]
    whois: Whois,
    /// The Service that is published there, as `NAMESPACE/NAME`.
    #[serde(skip_serializing_if = "Option::is_none")]
    service: Option<String>,
}

impl From<Outcome> for Cause {
    fn from(outcome: Outcome) -> Self {
        Self { policy: outcome.policy.to_string(), rule: outcome.rule.to_string(), reason: outcome.reason }
    }
}

impl Answer {
    pub fn new(
        explanation: Explanation,
        packet: Packet,
        port: String,
        service: Option<String>,
        whois: impl Fn(IpAddr) -> Whois,
    ) -> Self {
        let Explanation { roles, outcome, description, limit, audit, forward_only, near_miss, note } =
            explanation;
        let end = |address: Option<IpAddr>| Party {
            address,
            whois: address.map(&whois).unwrap_or_default(),
            service: None,
        };
        Self {
            verdict: if outcome.drops() { "drop" } else { "allow" },
            outcome: outcome.into(),
            description,
            limit: limit.map(|rate| rate.to_string()),
            roles,
            direction: packet.direction,
            port,
            interface: packet.link,
            from: end(packet.from),
            to: Party { service, ..end(packet.to) },
            audit: audit.map(Cause::from),
            forward_only: forward_only.map(Cause::from),
            near_miss,
            note,
        }
    }

    pub fn in_words(&self) -> String {
        let would_drop = |audit| format!("{}{}", paint(CAUTION, "would be dropped"), self.cause(audit));
        let mut lines = vec![match &self.audit {
            Some(audit) if *audit == self.outcome => {
                format!("{}, but {}", paint(GOOD, "allow"), would_drop(audit))
            }
            _ if self.outcome.reason.is_none() => {
                format!("{}{}", paint(GOOD, "allow"), self.cause(&self.outcome))
            }
            _ => format!("{}{}", paint(BAD, "drop"), self.cause(&self.outcome)),
        }];
        let mut add = |label: &str, text: String| lines.push(format!("  {label:<9}{text}"));
        if let Some(description) = &self.description {
            add("about:", printable(&description.split_whitespace().collect::<Vec<_>>().join(" ")));
        }
        if let Some(limit) = &self.limit {
            add("limit:", format!("{limit} of new flows from each source; the rest count as rate-limited"));
        }
        if let Some(audit) = self.audit.as_ref().filter(|&audit| *audit != self.outcome) {
            add("audit:", would_drop(audit));
        }
        add("from:", self.from.in_words());
        add("to:", self.to.in_words());
        if let Some(link) = &self.interface {
            add("link:", printable(link));
        }
        match &self.roles[..] {
            [] => add("node:", "has no role".into()),
            [role] => add("node:", format!("has the role {}", printable(role))),
            roles => add("node:", format!("has the roles {}", printable(&roles.join(", ")))),
        }
        if let Some(Cause { policy, rule, .. }) = &self.forward_only {
            let effect = "it lets the packet through the node, but not into the node's own sockets";
            add("note:", format!("{} is forwardOnly: {effect}", called(policy, rule)));
        }
        match self.note {
            Some(Note::OwnTraffic) => add("note:", "what a node sends to itself is never filtered".into()),
            Some(Note::MayBeOwnAddress) => {
                let (to, effect) =
                    (self.to.address_in_words(), "\"pods\" leaves it out, and the agent drops the packet");
                add(
                    "note:",
                    format!("{to} may be the node's own address on the pod network; if so, {effect}"),
                );
            }
            Some(Note::BetweenPods) => {
                add(
                    "note:",
                    "pods that are routed with no overlay would need a rule with `to: [pods]`".into(),
                );
            }
            Some(Note::DeniedIfMasqueraded) => {
                add(
                    "note:",
                    "if the pod is masqueraded, a rule that denies its node drops the packet".into(),
                );
            }
            Some(Note::ApiIfMasqueraded) => {
                add(
                    "note:",
                    "if the pod is masqueraded it gets in as its node, since the API is a lifeline".into(),
                );
            }
            Some(Note::ByTheReceiversRules) => {
                add(
                    "note:",
                    "the sender's node applies the ingress rules of the node that the packet is for".into(),
                );
            }
            None => {}
        }
        if let Some(NearMiss { policy, rule, action, why, .. }) = &self.near_miss {
            add("nearly:", format!("{} would {action} it, but {}", called(policy, rule), printable(why)));
        }
        lines.join("\n")
    }

    /// The words that follow a verdict, and give its cause.
    fn cause(&self, Cause { policy, rule, reason }: &Cause) -> String {
        let (rule, port) = (called(policy, rule), &self.port);
        let by_receiver = (self.note == Some(Note::ByTheReceiversRules)).then_some(Direction::Ingress);
        let (peer, way, allows) = match by_receiver.unwrap_or(self.direction) {
            Direction::Ingress => (self.from.address_in_words(), "from", "admits"),
            Direction::Egress => (self.to.address_in_words(), "to", "lets out"),
        };
        let traffic = format!("{port} {way} {peer}");
        let cause = match reason {
            None if self.note == Some(Note::OwnTraffic) => format!("{traffic} stays within the node"),
            None if self.note == Some(Note::BetweenPods) => {
                format!("{traffic} goes to a pod within the node or inside the overlay, and is not filtered")
            }
            None if policy.is_empty() => format!("no rule matches {traffic}, and egress passes by default"),
            None => format!("{rule} {allows} {traffic}"),
            Some(Reason::Denied) => format!("{rule} denies {traffic}"),
            Some(Reason::SourceNotAllowed) => format!("{rule} opens {port}, but not to {peer}"),
            Some(_) if self.forward_only.is_some() => format!("no rule admits {traffic} to the node itself"),
            Some(_) => format!("no rule admits {traffic}"),
        };
        reason.map_or(format!(": {cause}"), |reason| format!(" ({}): {cause}", reason.name()))
    }
}

impl Party {
    fn address_in_words(&self) -> String {
        self.address.map_or("the node itself".into(), |address| address.to_string())
    }

    fn in_words(&self) -> String {
        let about = match self.whois.to_string() {
            _ if self.address.is_none() => "its address is unknown".into(),
            _ if self.service.is_some() => {
                format!("Service {}", printable(self.service.as_deref().unwrap_or_default()))
            }
            names if names.is_empty() => "in no role or network".into(),
            names => names,
        };
        format!("{} ({about})", self.address_in_words())
    }
}

fn called(policy: &str, rule: &str) -> String {
    format!("rule {rule:?} of policy {policy:?}")
}
