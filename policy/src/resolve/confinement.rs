//! Keeping a team's policy within the limits that another policy sets for it.
//!
//! What goes beyond them is left out with a warning. If it were an error, a team could hold up the edit that
//! confines it.

use std::collections::{BTreeSet, HashMap};

use super::names::{Peer, Resolver, SELF};
use super::objects::Published;
use super::rule::{DEFAULT_PRIORITY, Rule};
use crate::api::{ConfinementSpec, Mode, Policy, Text, made};
use crate::diagnostic::{Diagnostic, Diagnostics, Place};
use crate::limits::{MAX_CONFINED_ENTRIES, MAX_CONFINED_RULES};
use crate::net::{ProtoPort, RangeSet, parse_ports};

struct Limits {
    /// The name of the policy that sets the limits.
    set_by: String,
    ports: RangeSet<ProtoPort>,
    namespaces: BTreeSet<String>,
}

/// The limits of each confined policy, by its name.
pub struct Confinements(HashMap<String, Limits>);

impl Confinements {
    /// Reads the limits, and takes out of the confined `policies` all that no limits can allow.
    pub fn apply(policies: &mut [Policy], diagnostics: &mut Diagnostics) -> Self {
        let mut all = HashMap::<_, Limits>::new();
        for policy in policies.iter() {
            for (name, written) in &policy.spec.confine.0 {
                let limits = Limits::read(policy, written.as_ref(), diagnostics);
                if let Some(first) = all.insert(name.value.clone(), limits) {
                    let message = format!(
                        "policy {:?} is already confined by {:?}; remove one",
                        name.value, first.set_by
                    );
                    diagnostics.push(policy.place(name).error(message));
                }
            }
        }
        let is_enforced = policies
            .iter()
            .any(|policy| policy.mode() == Mode::Enforce && !all.contains_key(&policy.name.value));
        for policy in policies {
            all.get(&policy.name.value)
                .into_iter()
                .for_each(|limits| limits.trim(policy, is_enforced, diagnostics));
        }
        Self(all)
    }

    pub fn confines(&self, policy: &Policy) -> bool {
        self.0.contains_key(&policy.name.value)
    }

    pub fn narrow(&self, rule: &mut Rule, resolver: &mut Resolver<'_>) {
        let Some(limits) = self.0.get(&*rule.policy) else { return };
        rule.is_confined = true;
        // Otherwise a deny would cover what only passes through the node, such as other teams' pods.
        rule.to = vec![Peer::Local];
        let mut warn = |what: &str| {
            resolver.diagnostics.push(limits.warning(&rule.place, &format!("rule {:?} {what}", rule.name)))
        };
        if rule.priority < DEFAULT_PRIORITY {
            rule.priority = DEFAULT_PRIORITY;
            warn(&format!("has priority {DEFAULT_PRIORITY}"));
        }
        let ports = rule.ports.intersection(&limits.ports);
        if ports != rule.ports {
            rule.ports = ports;
            warn("does not cover all of its ports");
        }
        let is_within = |namespaces: &BTreeSet<String>| namespaces.is_subset(&limits.namespaces);
        match &mut rule.published {
            Some(Published::Services { filter, .. }) => {
                let namespaces = filter.namespaces.get_or_insert_with(|| limits.namespaces.clone());
                if !is_within(namespaces) {
                    namespaces.retain(|namespace| limits.namespaces.contains(namespace));
                    warn("does not follow the Services of other namespaces");
                }
            }
            Some(Published::HostPorts(workloads)) => {
                let (all, count) = (&resolver.definitions.workloads, workloads.len());
                workloads.retain(|&workload| all[workload].pods.namespaces.as_ref().is_some_and(is_within));
                if workloads.len() < count {
                    warn("follows only workloads that list none but the allowed namespaces");
                }
            }
            None => {}
        }
    }
}

impl Limits {
    fn read(policy: &Policy, written: Option<&ConfinementSpec>, diagnostics: &mut Diagnostics) -> Self {
        let mut ports = Vec::new();
        for entry in written.iter().flat_map(|written| &written.ports) {
            match parse_ports(&entry.value) {
                Ok(ranges) => ports.extend(ranges),
                Err(message) => diagnostics.push(policy.place(entry).error(message)),
            }
        }
        let namespaces = written.iter().flat_map(|written| &written.namespaces);
        Self {
            set_by: policy.name.value.clone(),
            ports: ports.into_iter().collect(),
            namespaces: namespaces.map(|name| name.value.trim().into()).collect(),
        }
    }

    /// `is_enforced` says whether some policy that is not confined is in Enforce mode.
    fn trim(&self, policy: &mut Policy, is_enforced: bool, diagnostics: &mut Diagnostics) {
        let place = policy.place(&policy.name);
        // Two policies that confine each other would both be free, or both be helpless.
        if !policy.spec.confine.is_empty() {
            let message = format!(
                "policy {:?} is confined by {:?}, so it cannot confine others; remove its confine",
                policy.name.value, self.set_by
            );
            diagnostics.push(place.error(message));
        }
        let mut warn_if = |holds: bool, what: &str| {
            if holds {
                diagnostics.push(self.warning(&place, what));
            }
        };
        // The first policy in Enforce mode closes every port that no rule opens.
        if policy.mode() == Mode::Enforce && !is_enforced {
            policy.spec.mode = Some(made(Mode::Audit));
            warn_if(true, "the policy is in Audit mode until another is enforced");
        }
        let spec = &mut policy.spec;
        warn_if(spec.allow_lockout.take().is_some(), "allowLockout is ignored");
        warn_if(!std::mem::take(&mut spec.egress).is_empty(), "egress rules are ignored");
        let with_destinations = spec.ingress.extract_if(.., |rule| rule.to.is_some());
        warn_if(with_destinations.count() > 0, "rules that have a \"to\" are ignored");
        // Globs cost every packet time, whatever its port.
        let with_links = spec.ingress.extract_if(.., |rule| rule.interfaces.is_some());
        warn_if(with_links.count() > 0, "rules that have \"interfaces\" are ignored");
        // These would change what `pods`, `self` and `nodes` mean in every other policy.
        let is_built_in = |name: &Text| name.value == "pods" || name.value == SELF;
        let built_in = spec.networks.0.extract_if(.., |(name, _)| is_built_in(name)).count()
            + spec.roles.0.extract_if(.., |(name, _)| name.value == SELF).count()
            + spec.workloads.0.extract_if(.., |(name, _)| name.value == SELF).count();
        warn_if(built_in > 0, "what it defines as \"pods\" or \"self\" is ignored");
        for cidrs in spec.roles.0.iter_mut().filter_map(|(_, role)| role.as_mut()?.cidrs.as_mut()) {
            warn_if(!std::mem::take(cidrs).is_empty(), "the cidrs of roles are ignored");
        }
        // The limits of all policies together must leave room for an emergency deny.
        let of_networks = spec.networks.0.iter().filter_map(|(_, entries)| entries.as_ref());
        let of_rules = spec.ingress.iter().flat_map(|rule| [&rule.from, &rule.except]);
        let of_rules = of_rules.filter_map(|peers| peers.as_ref()?.value.as_ref());
        let entries: usize = of_networks.chain(of_rules).map(Vec::len).sum();
        if spec.ingress.len() > MAX_CONFINED_RULES || entries > MAX_CONFINED_ENTRIES {
            spec.ingress.clear();
            spec.networks.0.iter_mut().for_each(|(_, entries)| *entries = None);
            let limit = format!("{MAX_CONFINED_RULES} rules or {MAX_CONFINED_ENTRIES} addresses and names");
            warn_if(true, &format!("all rules are ignored, as they are past the limit of {limit}"));
        }
    }

    fn warning(&self, place: &Place, what: &str) -> Diagnostic {
        place.warning(format!("{what}, because policy {:?} confines this one", self.set_by))
    }
}
