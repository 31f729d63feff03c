//! The policies, with rules added for what the nodes have audited.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::error::Error;

use rolewall_policy::api::{Action, Mode, Policy, RuleSpec, parse_documents, to_yaml};
use rolewall_policy::cluster::{Endpoint, Identity, Matcher, Membership, Snapshot};
use rolewall_policy::diagnostic::Source;
use rolewall_policy::net::{Direction, ProtoPort, overlay_ports};
use rolewall_policy::resolve::{DEFAULT_PRIORITY, PolicySet, Rule};
use serde::Serialize;

use super::directory::PeerName;
use super::grouping::{self, Grant, entries};
use super::observation::{Evidence, Observation};
use super::reasons::{self, RuleReason};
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
    reasons: Vec<RuleReason>,
    #[serde(rename = "setApart")]
    rejected: Vec<Rejected>,
    pub warnings: Vec<String>,
    /// The text of every policy, and then the reasons and the rejected traffic as comments.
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
        let (resolved, _) = PolicySet::parse(&evidence.policies)?;
        let mut policies = parse_documents(&evidence.policies)?;

        let screen = Screen::new(&evidence.observations, &policies);
        let (mut needs, mut objections) = (BTreeMap::<_, u64>::new(), Vec::new());
        for seen in &evidence.observations {
            match screen.objection(seen) {
                Some(why) => objections.push((why, seen)),
                None => {
                    let packets = needs.entry(need(seen)?).or_default();
                    *packets = packets.saturating_add(seen.packets);
                }
            }
        }
        let grants = grouping::by_purpose(unmet(&needs.keys().cloned().collect(), &resolved));
        let rejected = rejected::list(objections);

        let target = policies
            .iter_mut()
            .rev()
            .max_by_key(|policy| (policy.mode() == Mode::Audit, policy.rules().count()))
            .ok_or("there is no policy to add to; apply one in Audit mode, such as `rolewall init --audit` prints")?;
        if target.mode() != Mode::Audit && evidence.observations.is_empty() {
            warnings.push("no policy is in Audit mode, so nothing is audited; set `mode: Audit`".into());
        }
        let (policy, (rules, names)) = (target.name.value.clone(), add(target, &grants));
        let reasons = reasons::list(names.into_iter().zip(&grants), &needs);

        let result = Source {
            name: "the result".into(),
            text: to_yaml(&policies)? + &reasons::comments(&reasons) + &rejected::comments(&rejected),
        };
        PolicySet::parse(std::slice::from_ref(&result))?;
        Ok(Self { evidence, policy, rules, reasons, rejected, warnings, yaml: result.text })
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
    // The port is read back from its text, so that `ping` is one `ProtoPort` in both families.
    let proto_port = ProtoPort::parse_one(&seen.sample.proto_port.to_string(), false)?;
    let peer = seen.peer.as_ref().map_or_else(|| seen.sample.peer().to_string(), PeerName::to_string);
    // An overlay must join all nodes, even two that have had nothing to send each other so far.
    let is_overlay = matches!(seen.peer, Some(PeerName::Role(_) | PeerName::Nodes))
        && seen.to.is_none()
        && overlay_ports().any(|port| port == proto_port);
    let (peer, role) =
        if is_overlay { (PeerName::Nodes.to_string(), None) } else { (peer, seen.role.as_deref()) };
    Ok(Grant {
        direction: seen.sample.direction,
        ports: [proto_port].into(),
        peers: [peer].into(),
        roles: [role].into(),
        to: seen.to.as_ref().map(PeerName::to_string),
    })
}

/// Leaves out what a wider need covers, and what the policies have gained since the nodes were asked.
fn unmet<'a>(needs: &BTreeSet<Grant<'a>>, policies: &PolicySet) -> BTreeSet<Grant<'a>> {
    let Some(view) = policies.views.last() else { return needs.clone() };
    let no_nodes = Snapshot::default();
    let membership = Membership::new(view, &no_nodes);
    let matcher = Matcher::new(&membership, &Identity::default());
    let by_name: HashMap<_, _> =
        view.definitions.peers().filter_map(|(peer, name)| Some((name?, peer))).collect();
    let endpoint = |word: &String| match word.parse() {
        Ok(address) => Some(Endpoint::Address(address)),
        Err(_) => by_name.get(word.as_str()).copied().map(Endpoint::AllOf),
    };
    let meeting_rule = |need: &Grant<'_>| {
        let held = view.held_by(&Identity {
            roles: need.roles.iter().flatten().map(|&role| role.into()).collect(),
            ..Identity::default()
        });
        let (peer, own) =
            (endpoint(need.peers.first()?)?, need.to.as_ref().map_or(Some(Endpoint::Own), endpoint)?);
        let (ends, port) = (need.direction.peer_and_own(peer, own).into(), *need.ports.first()?);
        let mut rules =
            view.rules.iter().filter(|rule| is_as_strong_as_a_new_one(rule) && rule.applies_with(&held));
        // A need for `ping` may have come of either family.
        let has_both = |rule: &Rule| port != ProtoPort::PING || rule.ports.contains(ProtoPort::PING6);
        rules.find(|rule| matcher.matches(rule, need.direction, ends, port) && has_both(rule))
    };
    let has_wider = |need: &Grant<'a>| {
        let on_every_node = Grant { roles: [None].into(), ..need.clone() };
        on_every_node != *need && needs.contains(&on_every_node)
    };
    needs.iter().filter(|need| !has_wider(need) && meeting_rule(need).is_none()).cloned().collect()
}

fn is_as_strong_as_a_new_one(rule: &Rule) -> bool {
    let allows =
        rule.may_open_a_socket() || (rule.direction, rule.action) == (Direction::Egress, Action::Allow);
    allows && rule.priority <= DEFAULT_PRIORITY && rule.expires.is_none() && rule.interfaces.is_none()
}

/// Adds a rule for each grant. Also returns their names, in the order of the grants.
fn add(policy: &mut Policy, grants: &BTreeSet<Grant<'_>>) -> (NewRules, Vec<String>) {
    let mut taken: HashSet<_> = policy.rules().map(|(_, rule)| rule.name.value.clone()).collect();
    let (mut new, mut names) = (NewRules::default(), Vec::new());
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
        names.push(name);
    }
    (new, names)
}

/// The start of a new rule's name, such as `tcp-9100`, `ping` or `egress-udp-53-and-more`.
fn stem(grant: &Grant<'_>) -> String {
    let ports = entries(&grant.ports);
    let first = ports.first().map_or("", String::as_str);
    let name = match first.split_once('/') {
        Some(("ip" | "icmp" | "icmpv6", _)) => first.replace('/', "-"),
        Some((ports, protocol)) => format!("{protocol}-{ports}"),
        None => first.into(),
    };
    let prefix = if grant.direction == Direction::Egress { "egress-" } else { "" };
    format!("{prefix}{name}{}", if ports.len() > 1 { "-and-more" } else { "" })
}
