//! A second, naive reading of the policy reference, which shares no code with the product.

pub mod comparison;
mod edits;
mod pods;
mod random;
mod rule;
mod text;

use std::net::IpAddr;

use ipnet::IpNet;

pub use self::pods::{Pod, Workload};
pub use self::random::LINKS;
use self::rule::literal;
pub use self::rule::{Ports, Rule, fits};
use crate::Counts;

/// Policies and Nodes. The first Node is the one that filters.
#[derive(Clone, Debug, Default)]
pub struct World {
    pub nodes: Vec<Node>,
    pub roles: Vec<Role>,
    pub networks: Vec<(String, Vec<IpNet>)>,
    pub workloads: Vec<Workload>,
    pub pods: Vec<Pod>,
    pub rules: Vec<Rule>,
    /// Whether a packet's source is what arrives, which may be a Node's address in place of its pod's.
    pub is_after_masquerade: bool,
    /// Whether the policies `a` and `b` are in Audit mode.
    pub is_audit_only: bool,
    /// What an Audit policy `c` beside them defines again. It exists if it has this, or a rule.
    pub redefined: Option<Role>,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub pool: Option<u8>,
    pub addresses: Vec<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
}

#[derive(Clone, Debug)]
pub struct Role {
    pub name: String,
    pub selector: Option<Selector>,
    pub cidrs: Vec<IpNet>,
}

/// On the label `pool`.
#[derive(Clone, Copy, Debug)]
pub enum Selector {
    Everything,
    Is(u8),
    In(u8, u8),
    NotIn(u8),
    Exists,
    DoesNotExist,
}

#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub is_egress: bool,
    pub from: IpAddr,
    pub to: IpAddr,
    /// Whether it arrives for the node itself.
    pub is_local: bool,
    pub protocol: u8,
    /// The destination port, or the ICMP type.
    pub port: u16,
    /// The ICMP code.
    pub code: u8,
    /// The link that it arrives on or leaves by.
    pub link: &'static str,
}

impl Probe {
    /// A packet that arrives on `eth0` for the node itself.
    pub fn new(from: IpAddr, to: IpAddr, protocol: u8, port: u16) -> Self {
        Self { is_egress: false, from, to, is_local: true, protocol, port, code: 0, link: "eth0" }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub policy: String,
    pub rule: String,
    /// Why it is dropped.
    pub reason: Option<String>,
}

impl Verdict {
    /// Its key in [`crate::Counts`].
    pub fn series(&self) -> String {
        self.reason.as_ref().map_or(self.rule.clone(), |reason| format!("{}/{reason}", self.rule))
    }
}

/// What becomes of a packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fate {
    /// By the Enforce policies, if there are any.
    pub enforced: Option<Verdict>,
    /// By all policies as if they were enforced, if any is in Audit mode.
    pub audited: Option<Verdict>,
}

impl Fate {
    pub fn passes(&self) -> bool {
        self.enforced.as_ref().is_none_or(|verdict| verdict.reason.is_none())
    }
}

impl World {
    /// Work them out once for many packets: the world as it is enforced, and as it is audited.
    pub fn views(&self) -> impl Fn(&Probe) -> Fate + use<> {
        let enforced = self.enforced();
        let audited = (self.is_audit_only || self.has_third_policy()).then(|| self.audited());
        move |probe| Fate {
            enforced: enforced.as_ref().map(|world| world.evaluate(probe)),
            audited: audited.as_ref().map(|world| world.evaluate(probe)),
        }
    }

    /// Its Enforce policies, which are none if it only audits.
    pub fn enforced(&self) -> Option<Self> {
        let rules = self.rules.iter().filter(|rule| rule.policy != "c").cloned().collect();
        (!self.is_audit_only).then(|| Self { rules, redefined: None, ..self.clone() })
    }

    /// All its policies, as if they were enforced.
    pub fn audited(&self) -> Self {
        let role =
            |role: &Role| self.redefined.clone().filter(|new| new.name == role.name).unwrap_or(role.clone());
        Self { roles: self.roles.iter().map(role).collect(), redefined: None, ..self.clone() }
    }

    /// Adds a packet of `length` bytes to the series that count it.
    pub fn count(&self, probe: &Probe, fate: &Fate, length: u64, counts: &mut Counts) {
        let is_counted = |verdict: &&Verdict| verdict.rule != "default" || verdict.reason.is_some();
        fate.enforced.iter().filter(is_counted).for_each(|verdict| counts.add(&verdict.series(), 1, length));
        let Some(audited) = fate.audited.as_ref().filter(is_counted).filter(|_| fate.passes()) else {
            return;
        };
        let is_enforced_egress = |rule: &Rule| {
            rule.policy != "c" && rule.is_egress && rule.has_expired != Some(true) && self.enforces(rule)
        };
        let is_alone = self.is_audit_only || probe.is_egress && !self.rules.iter().any(is_enforced_egress);
        let logs = self.rules.iter().any(|rule| rule.name == audited.rule && rule.policy == "c" && rule.logs);
        match audited.reason {
            Some(_) => counts.add(&audited.series().replace('/', "~"), 1, 0),
            None if is_alone || logs => counts.add(&audited.rule, 1, length),
            None => {}
        }
    }

    fn has_third_policy(&self) -> bool {
        self.redefined.is_some() || self.rules.iter().any(|rule| rule.policy == "c")
    }

    /// As if every rule were enforced.
    pub fn evaluate(&self, probe: &Probe) -> Verdict {
        let verdict = |policy: &str, rule: &str, reason: Option<&str>| Verdict {
            policy: policy.into(),
            rule: rule.into(),
            reason: reason.map(Into::into),
        };
        let mut rules: Vec<_> = self.rules.iter().filter(|rule| self.enforces(rule)).collect();
        rules.retain(|rule| rule.is_egress == probe.is_egress && rule.has_expired != Some(true));
        rules.sort_by_key(|rule| (rule.priority.unwrap_or(1000), !rule.denies, rule.policy));
        let is_about = |rule: &Rule| {
            let is_to = |peer: &String| match peer.as_str() {
                "self" => probe.is_local,
                "pods" if probe.is_local => false,
                _ => self.holds(peer, probe.to, rule.denies),
            };
            let is_to_default = rule.denies || probe.is_local;
            rule.opens(probe.protocol, probe.port, probe.code)
                && rule.is_on(probe.link)
                && rule.to.as_ref().map_or(is_to_default, |peers| peers.iter().any(is_to))
        };
        // A rule that names the source comes before one that admits its pods, unless it denies, or has a limit that the
        // other lacks.
        let mut for_pods = Vec::<&Rule>::new();
        for &rule in rules.iter().filter(|rule| !rule.ports.is_empty()) {
            let goes_first =
                |earlier: &&&Rule| rule.denies || rule.limit.is_some() && earlier.limit.is_none();
            let applies = is_about(rule) && !self.excepts(rule, probe);
            let is_named = applies && rule.from.iter().any(|peer| self.holds(peer, probe.from, rule.denies));
            if let Some(rule) = for_pods.iter().find(goes_first).or(is_named.then_some(&rule)) {
                return verdict(rule.policy, &rule.name, rule.denies.then_some("denied"));
            }
            for_pods.extend((applies && self.admits_masqueraded(rule, probe)).then_some(rule));
        }
        if let Some(rule) = for_pods.first() {
            return verdict(rule.policy, &rule.name, None);
        }
        rules.retain(|rule| is_about(rule));
        if probe.is_egress {
            return verdict("", "default", None);
        }
        match rules
            .iter()
            .filter(|rule| rule.chargeable_width().is_some())
            .min_by_key(|rule| rule.chargeable_width())
        {
            Some(rule) => verdict(rule.policy, &rule.name, Some("source-not-allowed")),
            None => verdict("", "default", Some("no-rule")),
        }
    }

    /// Whether a packet that arrives for `address` is for the node itself.
    pub fn is_local(&self, address: IpAddr) -> bool {
        let is_for_the_link = match address {
            IpAddr::V4(address) => address.is_broadcast(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        };
        self.nodes[0].addresses.contains(&address) || address.is_multicast() || is_for_the_link
    }

    fn enforces(&self, rule: &Rule) -> bool {
        let is_held = |role: &Role| {
            role.selects(&self.nodes[0])
                || self.nodes[0].addresses.iter().any(|&own| within(&role.cidrs, own))
        };
        rule.roles
            .as_ref()
            .is_none_or(|names| self.roles.iter().any(|role| names.contains(&role.name) && is_held(role)))
    }

    /// To be left out of an allow is as to be denied, and the reverse.
    fn excepts(&self, rule: &Rule, probe: &Probe) -> bool {
        let peer = if probe.is_egress { probe.to } else { probe.from };
        rule.except.iter().any(|name| self.holds(name, peer, !rule.denies))
    }

    /// What `denies` skips the addresses whose claims are disputed.
    fn holds(&self, peer: &str, address: IpAddr, denies: bool) -> bool {
        let claimants = || self.nodes.iter().filter(|node| node.addresses.contains(&address));
        if let Some((_, cidrs)) = self.networks.iter().find(|(name, _)| name == peer) {
            return within(cidrs, address);
        }
        if let Some(workload) = self.workloads.iter().find(|workload| workload.name == peer) {
            return self
                .pods
                .iter()
                .any(|pod| pod.addresses.contains(&address) && self.includes(workload, pod));
        }
        let in_other_cidrs =
            |node: &Node| self.roles.iter().any(|role| within(&role.cidrs, address) && !role.selects(node));
        let is_disputed =
            || denies && (claimants().any(in_other_cidrs) || self.is_in_a_network_of_others(address));
        if let Some(role) = self.roles.iter().find(|role| role.name == peer) {
            let is_lent = claimants().any(|node| role.selects(node));
            let is_claimed_twice = denies && claimants().count() > 1;
            return within(&role.cidrs, address) || is_lent && !is_claimed_twice && !is_disputed();
        }
        let in_cidrs = || self.roles.iter().any(|role| within(&role.cidrs, address));
        match peer {
            "any" => true,
            "nodes" => in_cidrs() || claimants().count() > 0 && !is_disputed(),
            "pods" => {
                (0..self.nodes.len()).any(|node| within(&self.pod_cidrs(node), address))
                    && !(denies && (in_cidrs() || self.is_in_a_network_of_others(address)))
            }
            entry => within(&literal(entry).unwrap(), address),
        }
    }

    /// Those of a Node's that count.
    fn pod_cidrs(&self, node: usize) -> Vec<IpNet> {
        let others = || (0..self.nodes.len()).filter(|&other| other != node).map(|other| &self.nodes[other]);
        let counts = |cidr: &&IpNet| {
            cidr.prefix_len() >= if cidr.addr().is_ipv4() { 16 } else { 48 }
                && !others().flat_map(|other| &other.addresses).any(|address| cidr.contains(address))
        };
        self.nodes[node].pod_cidrs.iter().filter(counts).copied().collect()
    }

    /// Whether it is in a network in which at most one Node claims anything.
    fn is_in_a_network_of_others(&self, address: IpAddr) -> bool {
        self.networks.iter().filter(|(_, cidrs)| within(cidrs, address)).any(|(_, cidrs)| {
            let claims_there = |&node: &usize| {
                self.nodes[node].addresses.iter().any(|&claim| within(cidrs, claim))
                    || self.pod_cidrs(node).iter().any(|cidr| within(cidrs, cidr.network()))
            };
            (0..self.nodes.len()).filter(claims_there).count() <= 1
        })
    }
}

fn within(cidrs: &[IpNet], address: IpAddr) -> bool {
    cidrs.iter().any(|cidr| cidr.contains(&address))
}

impl Role {
    fn selects(&self, node: &Node) -> bool {
        self.selector.is_some_and(|selector| match selector {
            Selector::Everything => true,
            Selector::Is(pool) => node.pool == Some(pool),
            Selector::In(one, other) => node.pool == Some(one) || node.pool == Some(other),
            Selector::NotIn(pool) => node.pool != Some(pool),
            Selector::Exists => node.pool.is_some(),
            Selector::DoesNotExist => node.pool.is_none(),
        })
    }
}
