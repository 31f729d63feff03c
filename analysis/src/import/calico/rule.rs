//! One rule of a Calico policy or profile.

use rolewall_policy::api::Action;
use rolewall_policy::net::{ALL_IPV4, ALL_IPV6, Direction, ICMP, ICMPV6, RangeSet};

use super::effort::COPY;
use super::inventory::{self, Inventory};
use super::ports;
use super::selector::{Constants, Selector};
use crate::import::draft::Rule;
use crate::import::findings::Findings;
use crate::import::peers::{Group, Peers};
use crate::import::tree::{Result, Tree, addresses};

const RULE_FIELDS: &str = "action protocol notProtocol icmp notICMP ipVersion source destination metadata";
const END_FIELDS: &str = "nets notNets selector notSelector namespaceSelector";

#[derive(Clone)]
pub struct Step<'a> {
    pub at: &'a Tree,
    /// What the step matches. One that passes has the action deny, because it too cannot be left out safely.
    pub rule: Rule,
    /// Whether a match goes on to the next tier or profile.
    pub passes: bool,
}

pub struct RuleReader<'a, 'r> {
    pub inventory: &'r Inventory<'a>,
    pub findings: &'r mut Findings,
}

/// Where a selector stands.
#[derive(Clone, Copy)]
struct Position {
    action: Action,
    /// Whether a selector that matched too few would open more.
    must_be_whole: bool,
    /// Whether the rule only closes more, and only what the node sends, if the selector takes in every pod.
    may_take_all_pods: bool,
    can_name_workloads: bool,
    /// The host's own end is a pod only in what the host forwards.
    may_be_pod: bool,
}

impl<'a> RuleReader<'a, '_> {
    /// The rules that `spec` has for one direction. Their own ends are not yet limited to the host.
    pub fn steps(
        &mut self,
        name: &str,
        spec: &'a Tree,
        direction: Direction,
        forwards: bool,
    ) -> Result<Vec<Step<'a>>> {
        let (list, mut steps) = (spec.list(direction.name())?, Vec::new());
        for (at, number) in list.iter().zip(1..) {
            let allow = Some((Action::Allow, false));
            let actions = [
                ("Allow", allow),
                ("Deny", Some((Action::Deny, false))),
                ("Pass", Some((Action::Deny, true))),
                ("Log", None),
            ];
            let Some((action, passes)) = at.need("action")?.word(&actions)? else {
                self.findings.warn(
                    at,
                    "left out a Log rule, which decides nothing; put `log: true` on the rule that does",
                );
                continue;
            };
            let rule = Rule::numbered(name, direction, action, (list.len() > 1).then_some(number));
            steps.extend(self.rule(at, rule, passes, forwards)?.into_iter().map(|rule| Step {
                at,
                rule,
                passes,
            }));
        }
        Ok(steps)
    }

    fn rule(&mut self, written: &Tree, blank: Rule, passes: bool, forwards: bool) -> Result<Vec<Rule>> {
        let action = blank.action;
        let is_known = self.findings.can_carry(written, RULE_FIELDS, action)?;
        let ports = ports::read(written, action, self.findings)?;
        let (peer, own) = blank.direction.peer_and_own("source", "destination");
        let position = |key, may_be_pod| Position {
            action,
            must_be_whole: action == Action::Deny,
            may_take_all_pods: action == Action::Deny && !passes && !forwards && key == "destination",
            can_name_workloads: key == "source",
            may_be_pod,
        };
        let (mut peers, owns) = (
            self.end(written, peer, position(peer, true), passes)?,
            self.end(written, own, position(own, forwards), passes)?,
        );
        if let Some(version) = written.get("ipVersion") {
            let family = Peers::of([version.word(&[("4", ALL_IPV4), ("6", ALL_IPV6)])?.into()]);
            // An ICMP rule is for one family anyway, and the API server adds its version.
            if written
                .filled("protocol")
                .map(ports::protocol)
                .transpose()?
                .is_none_or(|only| !is_icmp_of(only, version))
            {
                peers = self.within(version, &peers, &family)?;
            }
        }
        let mut rules = Vec::new();
        for own in owns.into_iter().filter(|_| is_known) {
            let Some(own) = own.without_exceptions() else {
                self.findings.leave_out(
                    written,
                    action,
                    "a selector of the host's own end, with notSelector or nets",
                );
                continue;
            };
            let rule = |peer: &Peers| Rule {
                peer: peer.clone(),
                own: own.clone(),
                ports: ports.clone(),
                ..blank.clone()
            };
            rules.extend(peers.iter().map(rule));
        }
        Ok(rules)
    }

    fn within(&self, at: &Tree, parts: &[Peers], limit: &Peers) -> Result<Vec<Peers>> {
        let narrowed = parts.iter().map(|part| self.inventory.effort.both(at, part, limit));
        Ok(narrowed.collect::<Result<Vec<_>>>()?.concat())
    }

    /// The `source` or the `destination`, in as many parts as it takes.
    fn end(&mut self, rule: &Tree, key: &str, position: Position, passes: bool) -> Result<Vec<Peers>> {
        let action = position.action;
        let Some(end) = rule.get(key) else { return Ok(vec![Peers::any()]) };
        let known = if key == "source" { END_FIELDS.into() } else { format!("{END_FIELDS} ports notPorts") };
        if !self.findings.can_carry(end, &known, action)? {
            return Ok(Vec::new());
        }
        if let Some(all) = end.get("serviceAccounts") {
            self.findings.leave_out(all, action, "the field \"serviceAccounts\"");
            return Ok(Vec::new());
        }
        let mut peers = Peers::any();
        let (selector, namespaces) = (end.filled("selector"), end.filled("namespaceSelector"));
        if let Some(at) = selector.or(namespaces) {
            let Some(groups) = self.selected(at, selector, namespaces, position)? else {
                return Ok(Vec::new());
            };
            peers = Peers::of(groups);
        }
        if let Some(at) = end.filled("notSelector") {
            // What a Pass matches may be allowed or denied later, so it is wrong in either direction.
            let position = Position { must_be_whole: passes || !position.must_be_whole, ..position };
            let Some(groups) = self.selected(at, Some(at), None, position)? else { return Ok(Vec::new()) };
            peers = peers.without(groups);
        }
        let (nets, not_nets) = (addresses(end.list("nets")?)?, addresses(end.list("notNets")?)?);
        // Felix applies a rule only in the families that each of its lists has an address of.
        let families = [ALL_IPV4, ALL_IPV6].into_iter();
        let families: RangeSet<_> =
            families.filter(|&all| not_nets.is_empty() || not_nets.within(all).next().is_some()).collect();
        let nets = if nets.is_empty() { families } else { nets.intersection(&families) };
        self.within(end, &[peers], &Peers::of([nets.into()]).without([not_nets.into()]))
    }

    /// What a pair of selectors matches, or `None` if that cannot be carried over.
    fn selected(
        &mut self,
        at: &Tree,
        selector: Option<&Tree>,
        namespaces: Option<&Tree>,
        Position { action, must_be_whole, may_take_all_pods, can_name_workloads, may_be_pod }: Position,
    ) -> Result<Option<Vec<Group>>> {
        self.inventory
            .effort
            .spend(at, selector.into_iter().chain(namespaces).map(inventory::cost_of_terms).sum())?;
        let selector = Selector::parse(selector, Constants::USUAL)?;
        let of_namespaces = Selector::parse(namespaces, Constants::USUAL)?;
        let pods = if may_be_pod { inventory::pods(&of_namespaces, &selector) } else { Some(Vec::new()) };
        self.inventory.effort.spend(at, COPY * pods.iter().flatten().map(Group::size).sum::<usize>())?;
        let pods = pods.filter(|groups| can_name_workloads || !groups.iter().any(Group::is_workload));
        let hosts = match inventory::spares_hosts(namespaces)? {
            _ if namespaces.is_some() && self.inventory.has_namespaced_set(&selector) => None,
            true => self.inventory.hosts_and_sets(&selector, at)?,
            false => Some(Vec::new()),
        };
        let is_in_the_files = hosts.iter().flatten().any(|group| group.addresses().is_some());
        let is_of_labels = pods.as_ref().is_none_or(|pods| pods.iter().any(Group::is_workload));
        if must_be_whole && namespaces.is_none() && is_of_labels && !is_in_the_files {
            self.findings.warn(
                at,
                "this selector matches no network set or endpoint in the files; pass any that it should",
            );
        }
        let fix = "if it is only about hosts and sets, write a selector with `namespaceSelector: global()`";
        match (hosts, pods) {
            (Some(hosts), Some(pods)) if must_be_whole || hosts.is_empty() || !is_of_labels => {
                Ok(Some([hosts, pods].concat()))
            }
            // Any tenant can give a pod the label of a host, and few who write such a rule mean to let it in.
            (Some(hosts), _) if !hosts.is_empty() && !must_be_whole => {
                let effect = "so the import closes more if a pod has such labels";
                self.findings
                    .warn(at, format!("this selector is taken to be about hosts and sets, {effect}"));
                Ok(Some(hosts))
            }
            // An allow can leave out more than its notSelector does, and so keep the rest.
            (Some(hosts), None) if !hosts.is_empty() && action == Action::Allow => {
                self.findings.leave_out(
                    at,
                    action,
                    "this rule for pods, as no rule can say which of them it means",
                );
                Ok(Some([hosts, vec![Group::pods()]].concat()))
            }
            (Some(hosts), None) if is_in_the_files && may_take_all_pods => {
                let effect = "so the import denies the nodes all pods";
                self.findings
                    .warn(at, format!("no rule can say which pods this selector matches, {effect}; {fix}"));
                Ok(Some([hosts, vec![Group::pods()]].concat()))
            }
            (Some(hosts), None) if !hosts.is_empty() => {
                self.findings.0.push(at.error(format!(
                    "cannot carry over the pods that this selector matches, and leaving them out could open what it \
                     denies; {fix}"
                )));
                Ok(None)
            }
            _ => {
                let what =
                    if can_name_workloads { "no role or workload" } else { "as a destination, no role" };
                self.findings.leave_out(at, action, &format!("this selector, which {what} can say"));
                Ok(None)
            }
        }
    }
}

fn is_icmp_of(protocol: u8, version: &Tree) -> bool {
    matches!((protocol, version.text()), (ICMP, Ok("4")) | (ICMPV6, Ok("6")))
}
