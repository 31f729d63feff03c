//! The policies, with rules added for what the nodes have audited.

use std::collections::{BTreeSet, HashSet};
use std::error::Error;

use rolewall_policy::api::{Action, Mode, Optional, Policy, RuleSpec, Text, parse_documents, to_yaml};
use rolewall_policy::diagnostic::Source;
use rolewall_policy::net::{Direction, ProtoPort, parse_ports};
use rolewall_policy::resolve::{DEFAULT_PRIORITY, PolicySet, SELF};
use serde::Serialize;

use super::directory::PeerName;
use super::grouping::{self, Grant, entries};
use super::observation::{Evidence, Observation};
use super::rejected::{self, Rejected, Screen};

type Failure = Box<dyn Error + Send + Sync>;

/// A proposal's JSON reads back as [`Evidence`].
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Proposal {
    #[serde(flatten)]
    evidence: Evidence,
    /// The name of the policy that gets the rules.
    policy: String,
    rules: NewRules,
    #[serde(rename = "setApart")]
    rejected: Vec<Rejected>,
    pub warnings: Vec<String>,
    /// The text of every policy, and then the rejected traffic as comments.
    #[serde(skip)]
    pub yaml: String,
}

#[derive(Default, Serialize)]
struct NewRules {
    ingress: Vec<RuleSpec>,
    egress: Vec<RuleSpec>,
}

impl Proposal {
    /// `policies` take the place of those that the nodes have.
    pub fn new(of_nodes: Vec<Evidence>, policies: Option<Vec<Source>>) -> Result<Self, Failure> {
        let (evidence, mut warnings) = merge(of_nodes, policies)?;
        PolicySet::parse(&evidence.policies)?;
        let mut policies = parse_documents(&evidence.policies)?;

        let screen = Screen::new(&evidence.observations, &policies);
        let (mut needs, mut objections) = (BTreeSet::new(), Vec::new());
        for seen in &evidence.observations {
            match screen.objection(seen) {
                Some(why) => objections.push((why, seen)),
                None => drop(needs.insert(need(seen)?)),
            }
        }
        let grants = grouping::fewest(&unmet(&needs, &policies));
        let rejected = rejected::list(objections);

        let target = policies
            .iter_mut()
            .rev()
            .max_by_key(|policy| (policy.mode() == Mode::Audit, policy.rules().count()))
            .ok_or("there is no policy to add to; apply one in Audit mode, such as `rolewall init --audit` prints")?;
        if target.mode() != Mode::Audit && evidence.observations.is_empty() {
            warnings.push("no policy is in Audit mode, so nothing is audited; set `mode: Audit`".into());
        }
        let (policy, rules) = (target.name.value.clone(), add(target, &grants));

        let result =
            Source { name: "the result".into(), text: to_yaml(&policies)? + &rejected::comments(&rejected) };
        PolicySet::parse(std::slice::from_ref(&result))?;
        Ok(Self { evidence, policy, rules, rejected, warnings, yaml: result.text })
    }
}

/// Merges the evidence of all nodes. It also returns warnings.
fn merge(of_nodes: Vec<Evidence>, policies: Option<Vec<Source>>) -> Result<(Evidence, Vec<String>), Failure> {
    let mut warnings = Vec::new();
    let mut versions = HashSet::new();
    for sources in of_nodes.iter().map(|node| &node.policies).collect::<HashSet<_>>() {
        versions.insert(to_yaml(&parse_documents(sources)?)?);
    }
    if versions.len() > 1 {
        let used = if policies.is_some() { "those of --policy" } else { "the first node's" };
        warnings.push(format!(
            "the nodes' policies differ, and {used} are used; let a change reach every node, and ask again"
        ));
    }
    let missed = of_nodes.iter().map(|node| node.missed).fold(0, u64::saturating_add);
    if missed > 0 {
        warnings.push(format!(
            "{missed} audited packets were missed in the last 20 minutes or found no room, so rules may be \
             lacking; apply these rules, stay in Audit, and ask again in 20 minutes"
        ));
    }
    let first = || of_nodes.iter().map(|node| &node.policies).find(|sources| !sources.is_empty()).cloned();
    let policies = policies.or_else(first).unwrap_or_default();
    let node = if let [only] = &of_nodes[..] { only.node.clone() } else { None };
    let observations = of_nodes.into_iter().flat_map(|node| node.observations).collect();
    Ok((Evidence { node, policies, observations, missed }, warnings))
}

fn need(seen: &Observation) -> Result<Grant<'_>, String> {
    // The port is read back from its text, so that `ping` or `icmp` is one `ProtoPort` in both families.
    let proto_port = ProtoPort::parse_one(&seen.sample.proto_port.to_string(), false)?;
    let peer = seen.peer.as_ref().map_or_else(|| seen.sample.peer().to_string(), PeerName::to_string);
    Ok(Grant {
        direction: seen.sample.direction,
        ports: [proto_port].into(),
        peers: [peer].into(),
        roles: [seen.role.as_deref()].into(),
        to: seen.to.as_ref().map(PeerName::to_string),
    })
}

/// Leaves out what a wider need covers, and what the policies have gained since the nodes were asked.
fn unmet<'a>(needs: &BTreeSet<Grant<'a>>, policies: &[Policy]) -> BTreeSet<Grant<'a>> {
    let has_wider = |need: &Grant<'a>| {
        let on_every_node = Grant { roles: [None].into(), ..need.clone() };
        on_every_node != *need && needs.contains(&on_every_node)
    };
    let rules = || policies.iter().flat_map(Policy::rules);
    let is_met =
        |need: &Grant<'_>| rules().any(|(way, rule)| way == need.direction && already_grants(rule, need));
    needs.iter().filter(|need| !has_wider(need) && !is_met(need)).cloned().collect()
}

/// Whether `rule` names all that a new rule for `need` would, and is as strong.
fn already_grants(rule: &RuleSpec, need: &Grant<'_>) -> bool {
    let names = |field: &Optional<Vec<Text>>, name: Option<&str>| {
        let mut words = field.iter().filter_map(|field| field.value.as_ref()).flatten();
        field.is_none() || words.any(|word| word.value == "any" || Some(word.value.as_str()) == name)
    };
    let (peers, own) = need.direction.peer_and_own(&rule.from, &rule.to);
    let opens = |proto_port: &ProtoPort| {
        let entries = rule.ports.iter().filter_map(|ports| ports.value.as_ref()).flatten();
        let mut ranges = entries.flat_map(|entry| parse_ports(&entry.value)).flatten();
        ranges.any(|range| (range.first..=range.last).contains(proto_port))
    };
    rule.action.as_ref().is_none_or(|action| action.value == Some(Action::Allow))
        && rule.priority.as_ref().is_none_or(|priority| priority.value <= DEFAULT_PRIORITY.into())
        && rule.expires.is_none()
        && rule.forward_only != Some(true)
        && need.roles.iter().all(|&role| names(&rule.roles, role))
        && need.peers.iter().all(|peer| names(peers, Some(peer)))
        && match &need.to {
            Some(to) => own.is_some() && names(own, Some(to)),
            None => names(own, Some(SELF)),
        }
        && need.ports.iter().all(opens)
}

fn add(policy: &mut Policy, grants: &BTreeSet<Grant<'_>>) -> NewRules {
    let mut taken: HashSet<_> = policy.rules().map(|(_, rule)| rule.name.value.clone()).collect();
    let mut new = NewRules::default();
    for grant in grants {
        let stem = stem(grant);
        let numbered = (2..).map(|number| format!("{stem}-{number}"));
        let name =
            [stem.clone()].into_iter().chain(numbered).find(|name| !taken.contains(name)).unwrap_or_default();
        taken.insert(name.clone());

        let roles = grant.roles.iter().map(|role| role.map(String::from)).collect();
        let (peers, ports) = (Some(grant.peers.iter().cloned().collect()), Some(entries(&grant.ports)));
        let (keys, lists) = match grant.direction {
            Direction::Ingress => {
                let to = grant.to.clone().map(|to| vec![to]);
                ([roles, peers, to, ports], [&mut policy.spec.ingress, &mut new.ingress])
            }
            Direction::Egress => ([roles, None, peers, ports], [&mut policy.spec.egress, &mut new.egress]),
        };
        lists.into_iter().for_each(|list| list.push(RuleSpec::allowing(name.clone(), keys.clone())));
    }
    new
}

/// The start of a new rule's name, such as `tcp-9100`, `ping` or `egress-udp-53-and-more`.
fn stem(grant: &Grant<'_>) -> String {
    let ports = entries(&grant.ports);
    let first = ports.first().map_or("", String::as_str);
    let name = match first.split_once('/') {
        Some(("ip", number)) => format!("ip-{number}"),
        Some((ports, protocol)) => format!("{protocol}-{ports}"),
        None => first.into(),
    };
    let prefix = if grant.direction == Direction::Egress { "egress-" } else { "" };
    format!("{prefix}{name}{}", if ports.len() > 1 { "-and-more" } else { "" })
}
