//! Whom a Cilium rule is about.

use std::net::IpAddr;

use rolewall_policy::api::Action;
use rolewall_policy::cluster::CONTROL_PLANE;
use rolewall_policy::net::{ALL_IPV4, ALL_IPV6, Direction, Range, RangeSet};

use super::selector::{NAMESPACE, Requirement, Subject, requirements};
use crate::import::findings::Findings;
use crate::import::labels::{Term, Test};
use crate::import::peers::{Group, NAMESPACE_NAME, Peers};
use crate::import::tree::{Result, Tree, addresses};

/// The fields that name peers, each after `from` or `to`.
const KINDS: [&str; 5] = ["Entities", "CIDR", "CIDRSet", "Nodes", "Endpoints"];

pub struct PeerReader<'a> {
    pub direction: Direction,
    pub action: Action,
    pub findings: &'a mut Findings,
}

/// To Cilium, a node or a pod is never the world, nor in any CIDR.
#[derive(Default)]
struct Found {
    members: Vec<Group>,
    outside: Vec<Range<IpAddr>>,
}

impl PeerReader<'_> {
    /// The peers of a rule, in as many parts as it takes, or `None` if it names none.
    pub fn read(&mut self, rule: &Tree) -> Result<Option<Vec<Peers>>> {
        let (side, _) = self.direction.peer_and_own("from", "to");
        if let Some(requires) = rule.filled(&format!("{side}Requires")) {
            let why = "it narrows all other rules, so leaving it out would open more; add its labels to those rules";
            return Err(requires.error(format!("cannot carry over {side}Requires: {why}")));
        }
        let keys = KINDS.map(|kind| format!("{side}{kind}"));
        let needs_no_proof =
            rule.at(&["authentication", "mode"]).is_some_and(|mode| mode.text() == Ok("disabled"));
        let known = format!(
            "{} toPorts icmps {}",
            keys.join(" "),
            if needs_no_proof { "authentication" } else { "" }
        );
        if !self.findings.can_carry(rule, &known, self.action)? {
            return Ok(Some(Vec::new()));
        }
        let given: Vec<_> = KINDS.iter().zip(&keys).filter(|(_, key)| rule.get(key).is_some()).collect();
        // An empty list selects no one, whatever else the rule has.
        if given.iter().any(|(_, key)| rule.filled(key).is_none()) {
            return Ok(Some(Vec::new()));
        }
        let (kind, key) = match given[..] {
            [] => return Ok(None),
            [only] => only,
            [(_, one), (_, other), ..] => {
                return Err(rule.error(format!(
                    "Cilium refuses a rule with both {one} and {other}; write a rule for each"
                )));
            }
        };
        let mut found = Found::default();
        for entry in rule.list(key)? {
            match *kind {
                "Entities" => self.entity(entry, entry.text()?, &mut found),
                "CIDR" => found.outside.extend(addresses([entry])?.iter()),
                "CIDRSet" if self.findings.can_carry(entry, "cidr except", self.action)? => {
                    let cidr = addresses([entry.need("cidr")?])?;
                    found.outside.extend(cidr.without(&addresses(entry.list("except")?)?).iter());
                }
                "CIDRSet" => {}
                _ => self.selected(entry, *kind == "Nodes", &mut found)?,
            }
        }
        let (members, outside) = (Peers::of(found.members), RangeSet::from_iter(found.outside));
        let cluster = [Group::nodes(), Group::pods()];
        let has = |group: &Group| members.include.contains(group);
        if outside.covers(Range::ALL) && cluster.iter().all(has) {
            return Ok(Some(vec![Peers::any()]));
        }
        let outside = Peers::of([outside.into()]).without(cluster);
        Ok(Some([members, outside].into_iter().filter(|part| !part.include.is_empty()).collect()))
    }

    fn entity(&mut self, at: &Tree, name: &str, found: &mut Found) {
        match name {
            "all" => found.members.push(Group::any()),
            "world" => found.outside.push(Range::ALL),
            "world-ipv4" => found.outside.push(ALL_IPV4),
            "world-ipv6" => found.outside.push(ALL_IPV6),
            "cluster" => found.members.extend([Group::nodes(), Group::pods()]),
            "remote-node" => found.members.push(Group::nodes()),
            // What a node sends to itself is never filtered.
            "host" | "none" => {}
            "kube-apiserver" if self.action == Action::Allow => {
                found.members.push(Group::Nodes(Term::of(CONTROL_PLANE, Test::exists())));
                let fix = "add its addresses if it runs elsewhere";
                self.findings.warn(at, format!("took kube-apiserver to be the control-plane Nodes; {fix}"));
            }
            _ => self.findings.leave_out(at, self.action, &format!("the entity {name:?}")),
        }
    }

    fn selected(&mut self, selector: &Tree, are_nodes: bool, found: &mut Found) -> Result<()> {
        let subject = if are_nodes { Subject::PeerNode } else { Subject::Endpoint };
        let requirements = requirements(selector, subject, self.findings)?;
        if let [Requirement { at, key, test }] = &requirements[..]
            && let Some(entity) = key.strip_prefix("reserved:")
            && !are_nodes
            && test.accepts(Some(""))
            && !test.accepts(None)
        {
            self.entity(at, entity, found);
            return Ok(());
        }
        // Cilium keeps a selector to pods by asking for a namespace, but not if the selector has that key itself.
        if !are_nodes
            && requirements.iter().any(|requirement| requirement.key == NAMESPACE)
            && requirements.iter().all(|requirement| requirement.test.accepts(None))
        {
            let what = "the nodes and the world, which this selector matches too unless it asks that a namespace Exists";
            self.findings.leave_out(selector, self.action, what);
        }
        let (mut namespace, mut own) = (Some(Term::default()), Some(Term::default()));
        for Requirement { at, key, test } in &requirements {
            let (term, key) = match key.strip_prefix("io.cilium.k8s.namespace.labels.") {
                Some(key) if !are_nodes => (&mut namespace, key),
                _ if *key == NAMESPACE && !are_nodes => match *test == Test::exists() {
                    true => continue,
                    false => (&mut namespace, NAMESPACE_NAME),
                },
                _ if *key == "io.cilium.k8s.policy.cluster" && *test == Test::exists() => continue,
                // These are Cilium's own, such as the pod's service account or its cluster.
                _ if key.contains(':') || key.starts_with("io.cilium.") => {
                    self.findings.leave_out(
                        at,
                        self.action,
                        &format!("the label {key:?}, which only Cilium knows"),
                    );
                    return Ok(());
                }
                _ => (&mut own, *key),
            };
            *term = term.take().and_then(|term| term.with(key, test));
        }
        let Some((namespace, own)) = namespace.zip(own) else { return Ok(()) };
        match if are_nodes { Group::Nodes(own) } else { Group::Pods { namespace, pod: own } } {
            group if self.direction == Direction::Egress && group.is_workload() => {
                self.findings.leave_out(selector, self.action, "a choice of pods as the destination");
            }
            group => found.members.push(group),
        }
        Ok(())
    }
}
