//! What each product's policies are turned into: lists of rules in which the first that matches wins.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::rc::Rc;

use rolewall_policy::api::{Action, Product};
use rolewall_policy::limits::{MAX_NAME_BYTES, MAX_RULES_PER_NODE};
use rolewall_policy::net::{Direction, RangeSet};

use super::findings::Findings;
use super::labels::{Selection, Term};
use super::peers::{Group, Peers};
use super::ports::Ports;
use super::tree::{Result, Tree};

/// The label by which a role lists machines.
pub const HOSTNAME: &str = "kubernetes.io/hostname";

/// All roles together may have more rules than one node.
const MAX_RULES: usize = 2 * MAX_RULES_PER_NODE;

#[derive(Default)]
pub struct Draft {
    pub rules: Vec<Rule>,
    /// The pods' addresses, if the source has them.
    pub pods: Option<RangeSet<IpAddr>>,
    /// The addresses that the source gives machines, by their names.
    pub machines: BTreeMap<String, RangeSet<IpAddr>>,
    /// Names for the roles whose own terms would make poor ones.
    pub role_names: BTreeMap<Term, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The source has this rule.
    Written,
    /// The product does this with no rule.
    Implied,
    /// The product does this with what no rule decides.
    Default,
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub name: Rc<str>,
    pub description: Option<Rc<str>>,
    pub origin: Origin,
    pub direction: Direction,
    pub action: Action,
    /// The nodes that enforce the rule.
    pub nodes: Selection,
    /// With none, the rule is for every link.
    pub interfaces: Vec<String>,
    /// The source of ingress, or the destination of egress.
    pub peer: Peers,
    /// The other end. It has no exceptions.
    pub own: Peers,
    pub ports: Ports,
    pub limit: Option<&'static str>,
}

impl Rule {
    /// A rule for all that reaches any node itself, or leaves it.
    pub fn new(name: &str, direction: Direction, action: Action) -> Self {
        Self {
            name: name.into(),
            description: None,
            origin: Origin::Written,
            direction,
            action,
            nodes: Selection::everything(),
            interfaces: Vec::new(),
            peer: Peers::any(),
            own: if direction == Direction::Ingress { Peers::of([Group::Local]) } else { Peers::any() },
            ports: Ports::all(),
            limit: None,
        }
    }

    /// A rule that is named after its policy, and after its `number` in a list of several.
    pub fn numbered(policy: &str, direction: Direction, action: Action, number: Option<usize>) -> Self {
        let policy = &policy[..policy.floor_char_boundary(MAX_NAME_BYTES)];
        let way = if direction == Direction::Egress { "-egress" } else { "" };
        let number = number.map(|number| format!("-{number}")).unwrap_or_default();
        Self::new(&format!("{policy}{way}{number}"), direction, action)
    }

    /// A rule that the source does not have.
    pub fn unwritten(origin: Origin, name: &str, direction: Direction, action: Action, why: &str) -> Self {
        Self { origin, description: Some(why.into()), ..Self::numbered(name, direction, action, None) }
    }

    /// The rule for the pods' own traffic, which rolewall sees on an uplink and a host policy elsewhere does not.
    pub fn for_pods(product: Product, direction: Direction) -> Self {
        let why = format!("{product:?} does not filter this traffic, which only passes through the node");
        let peer = match direction {
            Direction::Ingress => Peers::of([Group::nodes(), Group::pods()]),
            Direction::Egress => Peers::any(),
        };
        let rule = Self::unwritten(Origin::Implied, "forwarded", direction, Action::Allow, &why);
        Self { peer, own: Peers::of([Group::pods()]), ..rule }
    }

    pub fn matches_nothing(&self) -> bool {
        self.nodes.is_empty()
            || self.peer.include.is_empty()
            || self.own.include.is_empty()
            || self.ports.is_empty()
    }
}

pub fn check_count(rules: usize, at: &Tree) -> Result<()> {
    match rules > MAX_RULES {
        true => Err(at.error(format!("the import is past the limit of {MAX_RULES} rules; join some"))),
        false => Ok(()),
    }
}

/// Says what [`Rule::for_pods`] leaves closed. `such_as` is what the product lets through.
pub fn warn_of_forwarding(findings: &mut Findings, at: &Tree, product: Product, such_as: &str) {
    let fix = "add a rule with services, hostPorts or to for the rest";
    findings.warn(
        at,
        format!(
            "{product:?} lets through what the node only forwards, such as {such_as}. rolewall filters that too, and \
             the import opens only what nodes and pods send to pods; {fix}"
        ),
    );
}

/// Says that a masqueraded pod loses its node's rights. `when` is where the product's pods have them.
pub fn warn_of_masquerading(findings: &mut Findings, at: &Tree, product: Product, when: &str) {
    let fix = "add rules from pods or workloads for the nodes' ports that they use, such as the kubelet's";
    findings.warn(
        at,
        format!(
            "{when}, {product:?} judges a pod that reaches another node by its own node's address. rolewall does not, \
             so rules for nodes or their subnets no longer let it in; {fix}"
        ),
    );
}
