//! The roles, networks and workloads that all policies share, and what a word in a rule refers to.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use serde_saphyr::Spanned;

use super::objects::{ObjectFilter, Workload};
use crate::api::{Mode, Optional, Policy, RoleSpec, Selector, Text, WorkloadSpec};
use crate::diagnostic::{Diagnostics, Place, Severity, suggestion};
use crate::limits::{MAX_NAME_BYTES, MAX_PREFIXES};
use crate::net::{Range, RangeSet, looks_like_address, parse_prefix, parse_range};

/// With more names than this, finding what a misspelt one meant would take seconds.
const MAX_NAMES_TO_SEARCH: usize = 1000;
/// The name of [`Peer::Local`], unless a policy defines it.
pub const SELF: &str = "self";

#[derive(Clone, Debug)]
pub struct Role {
    pub name: String,
    pub policy: String,
    pub mode: Mode,
    pub place: Place,
    pub selector: Option<Selector>,
    pub cidrs: RangeSet<IpAddr>,
}

#[derive(Clone, Debug)]
pub struct Network {
    /// The name is `None` for a rule's literal addresses.
    pub name: Option<String>,
    pub place: Place,
    pub addresses: Arc<RangeSet<IpAddr>>,
    /// Whether a confined policy defines the name.
    pub is_confined: bool,
}

/// One entry of `from` or `to`. A rule's literal addresses together make an unnamed network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Peer {
    Any,
    Nodes,
    Pods,
    /// `self`: the node that enforces the rule. It is valid only as the destination of ingress.
    Local,
    Role(usize),
    Network(usize),
    Workload(usize),
}

impl Peer {
    pub fn is_workload(self) -> bool {
        matches!(self, Self::Workload(_))
    }

    /// Whether a pod can be among the peer's members. It never passes as a node.
    pub fn may_hold_pods(self) -> bool {
        !matches!(self, Self::Nodes | Self::Role(_))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Definitions {
    pub roles: Vec<Role>,
    pub networks: Vec<Network>,
    pub workloads: Vec<Workload>,
    /// The network `pods`, which replaces the Nodes' `podCIDRs` when a policy defines it.
    pub pods: Option<Network>,
}

impl Definitions {
    /// Each peer that stands for some addresses of its own, with its name. A rule's literal addresses have none.
    pub fn peers(&self) -> impl Iterator<Item = (Peer, Option<&str>)> {
        let (roles, networks) = (0..self.roles.len(), 0..self.networks.len());
        let peers = roles.map(Peer::Role).chain([Peer::Nodes, Peer::Pods]).chain(networks.map(Peer::Network));
        let peers = peers.chain((0..self.workloads.len()).map(Peer::Workload));
        peers.map(|peer| (peer, self.name_of(peer)))
    }

    pub fn name_of(&self, peer: Peer) -> Option<&str> {
        match peer {
            Peer::Any => Some("any"),
            Peer::Nodes => Some("nodes"),
            Peer::Pods => Some("pods"),
            Peer::Local => Some(SELF),
            Peer::Role(role) => Some(&self.roles[role].name),
            Peer::Network(network) => self.networks[network].name.as_deref(),
            Peer::Workload(workload) => Some(&self.workloads[workload].name),
        }
    }
}

/// Collects definitions, resolves references to them, and gathers what is wrong on the way.
pub struct Resolver<'a> {
    pub definitions: Definitions,
    pub diagnostics: Diagnostics,
    names: HashMap<&'a str, (Peer, Option<Place>)>,
    prefixes: usize,
    mode: Mode,
    /// The names that Audit policies define.
    audited: &'a HashSet<&'a str>,
}

impl<'a> Resolver<'a> {
    pub fn new(mode: Mode, audited: &'a HashSet<&'a str>, diagnostics: Diagnostics) -> Self {
        let built_in = [("any", Peer::Any), ("nodes", Peer::Nodes), ("pods", Peer::Pods)];
        let names = built_in.into_iter().map(|(name, peer)| (name, (peer, None))).collect();
        Self { definitions: Definitions::default(), diagnostics, names, prefixes: 0, mode, audited }
    }

    pub fn error(&mut self, place: Place, message: impl Into<String>) {
        self.diagnostics.push(place.error(message));
    }

    /// Whether more errors would go unreported.
    pub fn has_seen_enough(&self) -> bool {
        self.diagnostics.is_full_of(Severity::Error)
    }

    pub fn define(&mut self, policy: &'a Policy, is_confined: bool) {
        let stands = self.stands(policy);
        for (name, role) in policy.spec.roles.0.iter().filter(|(name, _)| stands(name)) {
            if self.has_seen_enough() {
                return;
            }
            self.claim(policy, name, Peer::Role(self.definitions.roles.len()));
            let role = self.role(policy, name, role.as_ref());
            self.definitions.roles.push(role);
        }
        for (name, prefixes) in policy.spec.networks.0.iter().filter(|(name, _)| stands(name)) {
            if self.has_seen_enough() {
                return;
            }
            let addresses = self.prefixes(policy, prefixes.iter().flatten()).into();
            let network =
                Network { name: Some(name.value.clone()), place: policy.place(name), addresses, is_confined };
            if name.value == "pods" {
                self.claim(policy, name, Peer::Pods);
                self.definitions.pods = Some(network);
            } else {
                let network = self.network(network);
                self.claim(policy, name, network);
            }
        }
    }

    /// Workloads name roles, so they are defined after all policies' roles.
    pub fn define_workloads(&mut self, policy: &'a Policy) {
        let stands = self.stands(policy);
        for (name, written) in policy.spec.workloads.0.iter().filter(|(name, _)| stands(name)) {
            if self.has_seen_enough() {
                return;
            }
            self.claim(policy, name, Peer::Workload(self.definitions.workloads.len()));
            let blank = WorkloadSpec::default();
            let WorkloadSpec { namespaces, namespace_selector, pod_selector, roles } =
                written.as_ref().unwrap_or(&blank);
            if namespaces.is_none() && namespace_selector.is_none() {
                let fix = "add namespaces or namespaceSelector, as any tenant can give its pods any label";
                self.error(
                    policy.place(name),
                    format!("workload {:?} names no namespace; {fix}", name.value),
                );
            }
            let workload = Workload {
                name: name.value.clone(),
                place: policy.place(name),
                pods: self.object_filter(
                    policy,
                    namespaces,
                    namespace_selector,
                    ("podSelector", pod_selector),
                ),
                roles: self.optional(policy, "roles", roles).and_then(|names| self.roles(policy, names)),
            };
            self.definitions.workloads.push(workload);
        }
    }

    /// Returns a test of whether a name of `policy` counts, which it does unless an Audit policy replaces it.
    fn stands(&self, policy: &Policy) -> impl Fn(&Text) -> bool + use<'a> {
        let (audited, yields) = (self.audited, policy.mode() != self.mode);
        move |name| !(yields && audited.contains(name.value.as_str()))
    }

    pub fn object_filter(
        &mut self,
        policy: &Policy,
        namespaces: &Optional<Vec<Text>>,
        namespace_selector: &Optional<Selector>,
        (key, selector): (&str, &Optional<Selector>),
    ) -> ObjectFilter {
        let names = self.optional(policy, "namespaces", namespaces);
        for name in names.into_iter().flatten() {
            let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
            if name.value.trim().is_empty() || !name.value.trim().chars().all(is_allowed) {
                let fix = "write it in lowercase letters, digits and dashes, or use namespaceSelector";
                self.error(policy.place(name), format!("{:?} is not a namespace's name; {fix}", name.value));
            }
        }
        ObjectFilter {
            namespaces: names.map(|names| names.iter().map(|name| name.value.trim().into()).collect()),
            namespace_selector: self
                .selector(policy, "namespaceSelector", namespace_selector)
                .filter(|all| !all.is_empty()),
            selector: self.selector(policy, key, selector).filter(|all| !all.is_empty()),
        }
    }

    fn selector(&mut self, policy: &Policy, key: &str, field: &Optional<Selector>) -> Option<Selector> {
        let selector = self.optional(policy, key, field)?;
        for (location, fault) in selector.faults() {
            self.error(Place { file: policy.file.clone(), location }, fault);
        }
        Some(selector.clone())
    }

    pub fn workloads(&mut self, policy: &Policy, names: &[Text]) -> Vec<usize> {
        let mut workloads = Vec::new();
        for name in names {
            match self.names.get(name.value.as_str()) {
                Some((Peer::Workload(workload), _)) => workloads.push(*workload),
                _ => self.undefined(policy, name, "workload", |peer| matches!(peer, Peer::Workload(_))),
            }
        }
        workloads
    }

    /// The value of a key that may be left out.
    pub fn optional<'v, T>(&mut self, policy: &Policy, key: &str, field: &'v Optional<T>) -> Option<&'v T> {
        let field = field.as_ref()?;
        if field.value.is_none() {
            self.error(policy.place(field), format!("{key:?} has no value; give it one, or remove the key"));
        }
        field.value.as_ref()
    }

    pub fn check_name(&mut self, policy: &Policy, name: &Text) {
        if name.value.is_empty() || name.value.len() > MAX_NAME_BYTES || name.value.contains(char::is_control)
        {
            let message = format!("a name must be 1 to {MAX_NAME_BYTES} bytes of printable text");
            self.error(policy.place(name), message);
        }
    }

    pub fn peers(&mut self, policy: &Policy, entries: &[Text]) -> Vec<Peer> {
        let (literals, names): (Vec<_>, Vec<_>) = entries.iter().partition(|e| looks_like_address(&e.value));
        let mut peers: Vec<_> = names.into_iter().filter_map(|name| self.peer(policy, name)).collect();
        if let Some(place) = literals.first().map(|first| policy.place(first)) {
            let addresses = self.prefixes(policy, literals).into();
            peers.push(self.network(Network { name: None, place, addresses, is_confined: false }));
        }
        peers
    }

    /// The roles that a rule is limited to, or `None` for every node.
    pub fn roles(&mut self, policy: &Policy, names: &[Text]) -> Option<Vec<usize>> {
        let mut roles = Vec::new();
        let mut every_node = false;
        for name in names {
            match self.names.get(name.value.as_str()) {
                Some((Peer::Role(role), _)) => roles.push(*role),
                Some((Peer::Any, _)) => every_node = true,
                Some(_) => self.error(
                    policy.place(name),
                    format!(
                        "{:?} is not a role; name one, or leave \"roles\" out for every node",
                        name.value
                    ),
                ),
                None => self.undefined(policy, name, "role", |peer| matches!(peer, Peer::Role(_))),
            }
        }
        (!every_node).then_some(roles)
    }

    fn peer(&mut self, policy: &Policy, name: &Text) -> Option<Peer> {
        let defined = self.names.get(name.value.as_str()).map(|&(peer, _)| peer);
        let peer = defined.or((name.value == SELF).then_some(Peer::Local));
        if peer.is_none() {
            self.undefined(policy, name, "role or network", |_| true);
        }
        peer
    }

    fn undefined(&mut self, policy: &Policy, name: &Text, kind: &str, fits: impl Fn(Peer) -> bool) {
        if self.has_seen_enough() {
            return;
        }
        let is_searchable = self.names.len() <= MAX_NAMES_TO_SEARCH;
        let known = self.names.iter().take_while(|_| is_searchable);
        let known = known.filter(|(_, (peer, _))| fits(*peer)).map(|(name, _)| *name);
        let fix = match self.audited.contains(name.value.as_str()) {
            true => "only an Audit policy defines it, which an Enforce policy cannot see".into(),
            false => {
                suggestion(&name.value, known).unwrap_or("define it, or pass the policy that does".into())
            }
        };
        self.error(policy.place(name), format!("no {kind} is named {:?}; {fix}", name.value));
    }

    fn claim(&mut self, policy: &Policy, name: &'a Text, peer: Peer) {
        self.check_name(policy, name);
        let place = policy.place(name);
        let fault = match self.names.insert(&name.value, (peer, Some(place.clone()))) {
            Some((_, Some(first))) => format!("is already defined at {first}; keep one, or rename it"),
            Some((built_in, None)) if built_in != peer => "is built in; choose another name".into(),
            _ if looks_like_address(&name.value) => "reads as an address; choose another name".into(),
            _ => return,
        };
        self.error(place, format!("{:?} {fault}", name.value));
    }

    fn role(&mut self, policy: &Policy, name: &Text, role: Option<&RoleSpec>) -> Role {
        let cidrs = role.and_then(|role| role.cidrs.as_ref());
        if cidrs.is_none() && role.is_none_or(|role| role.node_selector.is_none()) {
            let message =
                format!("role {:?} says nothing of its members; add nodeSelector or cidrs", name.value);
            self.error(policy.place(name), message);
        }
        let selector = role.and_then(|role| self.selector(policy, "nodeSelector", &role.node_selector));
        let cidrs = self.prefixes(policy, cidrs.into_iter().flatten());
        Role {
            name: name.value.clone(),
            policy: policy.name.value.clone(),
            mode: policy.mode(),
            place: policy.place(name),
            selector,
            cidrs,
        }
    }

    fn network(&mut self, network: Network) -> Peer {
        self.definitions.networks.push(network);
        Peer::Network(self.definitions.networks.len() - 1)
    }

    fn prefixes<'t>(
        &mut self,
        policy: &Policy,
        entries: impl IntoIterator<Item = &'t Spanned<String>>,
    ) -> RangeSet<IpAddr> {
        entries.into_iter().filter_map(|entry| self.prefix(policy.place(entry), entry.value.trim())).collect()
    }

    fn prefix(&mut self, place: Place, text: &str) -> Option<Range<IpAddr>> {
        if self.prefixes > MAX_PREFIXES || self.has_seen_enough() {
            return None;
        }
        self.prefixes += 1;
        if self.prefixes == MAX_PREFIXES + 1 {
            self.error(place.clone(), format!("the policies are past the limit of {MAX_PREFIXES} prefixes"));
        }
        if text.contains('-') {
            return parse_range(text).map_err(|message| self.error(place, message)).ok();
        }
        let Some(prefix) = parse_prefix(text) else {
            let message =
                format!("{text:?} is not an address or a CIDR; write it like 10.0.0.0/24 or fd00::1");
            self.error(place, message);
            return None;
        };
        if prefix != prefix.trunc() {
            let (network, host) = (prefix.trunc(), prefix.addr());
            let message =
                format!("{text} has host bits set and means all of {network}; write that, or {host}");
            self.diagnostics.push(place.warning(message));
        }
        Some(prefix.into())
    }
}
