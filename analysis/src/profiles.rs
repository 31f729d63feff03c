//! The built-in profiles and add-ons, merged into one policy. The chart's templates/policy.yaml does so too.

use std::error::Error;
use std::str::FromStr;

use indexmap::IndexSet;
use jiff::Timestamp;
use rolewall_policy::api::{Mode, Policy, Spec, made, parse_file, to_yaml};
use rolewall_policy::diagnostic::{Diagnostic, Source, suggestion};
use rolewall_policy::net::{
    ProtoPort, RangeSet, looks_like_address, parse_ports, parse_prefix, parse_range, width,
};
use rolewall_policy::resolve::PolicySet;

pub const PROFILES: &[BuiltIn] = include!(concat!(env!("OUT_DIR"), "/profiles"));
pub const ADDONS: &[BuiltIn] = include!(concat!(env!("OUT_DIR"), "/addons"));

type Failure = Box<dyn Error + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BuiltIn {
    pub name: &'static str,
    text: &'static str,
}

impl BuiltIn {
    /// The description's first line.
    /// The file is not parsed, because every start of the program builds the help.
    pub fn description(&self) -> Option<&'static str> {
        let mut lines = self.text.lines();
        lines.find_map(|line| line.trim().strip_prefix("rolewall.dev/description: ")?.strip_suffix('.'))
    }

    fn parse(&self) -> Result<Policy, Failure> {
        let source = Source { name: self.name.into(), text: self.text.into() };
        Ok(parse_file(&source).map_err(|error| error.to_string())?.swap_remove(0))
    }
}

/// Each add-on's name, and the ports that it opens on the nodes themselves. A rule for very many ports says
/// nothing of what uses one of them, so it is left out.
pub(crate) fn ports_of_addons() -> Vec<(&'static str, RangeSet<ProtoPort>)> {
    const MAX_WIDTH: u32 = 16;
    let ports = |addon: &BuiltIn| {
        let policy = addon.parse().ok()?;
        let allowing = policy.spec.ingress.iter().filter(|rule| rule.action.is_none() && rule.to.is_none());
        let entries = allowing.filter_map(|rule| rule.ports.as_ref()?.value.as_ref()).flatten();
        let sets = entries.filter_map(|entry| Some(RangeSet::from_iter(parse_ports(&entry.value).ok()?)));
        let narrow = sets.filter(|ports| width(ports) <= MAX_WIDTH && !ports.contains(ProtoPort::PING));
        Some((addon.name, narrow.fold(RangeSet::default(), |all, ports| all.union(&ports))))
    };
    ADDONS.iter().filter_map(ports).collect()
}

/// The names in an annotation.
fn listed<'a>(policy: &'a Policy, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let names = policy.annotations.get(&format!("rolewall.dev/{key}")).and_then(Option::as_ref);
    names.into_iter().flat_map(|names| names.split(','))
}

/// A role or a network from the command line, written as `NAME=CIDR,..`.
#[derive(Clone, Debug)]
pub struct Definition {
    pub name: String,
    pub prefixes: Vec<String>,
}

impl FromStr for Definition {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, prefixes) = text
            .split_once('=')
            .filter(|(name, _)| !name.trim().is_empty())
            .ok_or("write a name and its addresses, such as admins=10.0.8.0/24,fd00:8::/64")?;
        let prefixes = prefixes.split(',').map(str::trim).filter(|prefix| !prefix.is_empty());
        let checked = |prefix: &str| match parse_prefix(prefix) {
            Some(_) => Ok(prefix.into()),
            None if prefix.contains('-') && looks_like_address(prefix) => {
                parse_range(prefix).map(|_| prefix.into())
            }
            None => {
                Err(format!("{prefix:?} is not an address or a CIDR; write it like 10.0.0.0/24 or fd00::1"))
            }
        };
        Ok(Self { name: name.trim().into(), prefixes: prefixes.map(checked).collect::<Result<_, _>>()? })
    }
}

pub struct Recipe {
    pub profile: BuiltIn,
    pub addons: Vec<BuiltIn>,
    pub roles: Vec<Definition>,
    pub networks: Vec<Definition>,
    pub mode: Mode,
    /// The time that each rule with an `expires` key is given.
    pub expires: Timestamp,
}

impl Recipe {
    /// The policy as YAML, and warnings.
    pub fn write(&self) -> Result<(String, Vec<String>), Failure> {
        let mut policy = self.profile.parse()?;
        for addon in self.addons_with_includes()? {
            merge(&mut policy.spec, addon.parse()?.spec);
        }
        let mut warnings = self.define(&mut policy.spec)?;
        self.check_needs(&policy.spec, &self.needs()?)?;
        warnings.extend(self.advice(&policy));

        let spec = &mut policy.spec;
        spec.mode = Some(made(self.mode));
        let expiries =
            spec.ingress.iter_mut().chain(&mut spec.egress).filter_map(|rule| rule.expires.as_mut());
        expiries.for_each(|expires| expires.value = Some(self.expires.strftime("%FT%TZ").to_string()));
        policy.name = made("cluster".into());
        policy.annotations.clear();

        // The messages go without positions, which would point into a text that nobody has seen.
        let message = |found: &Diagnostic| found.message.clone();
        let source = Source { name: "cluster".into(), text: to_yaml(&[policy])? };
        let (_, found) = PolicySet::parse(std::slice::from_ref(&source))
            .map_err(|found| found.iter().map(message).collect::<Vec<_>>().join("\n"))?;
        warnings.extend(found.iter().map(message));
        Ok((source.text, warnings))
    }

    /// The roles and networks whose addresses must be given.
    pub fn needs(&self) -> Result<IndexSet<String>, Failure> {
        let mut needs = IndexSet::new();
        for part in [self.profile].into_iter().chain(self.addons_with_includes()?) {
            needs.extend(listed(&part.parse()?, "needs").map(String::from));
        }
        Ok(needs)
    }

    /// The add-ons and those that they include, each once. An included add-on includes nothing more.
    fn addons_with_includes(&self) -> Result<IndexSet<BuiltIn>, Failure> {
        let mut all = IndexSet::new();
        for &addon in &self.addons {
            all.insert(addon);
            for name in listed(&addon.parse()?, "includes") {
                all.extend(ADDONS.iter().find(|known| known.name == name).copied());
            }
        }
        Ok(all)
    }

    /// Adds the given roles and networks to `spec`, and returns warnings.
    fn define(&self, spec: &mut Spec) -> Result<Vec<String>, Failure> {
        let mut given = self.roles.iter().chain(&self.networks);
        if let Some(Definition { name, .. }) = given.find(|given| spec.workloads.has(&given.name)) {
            return Err(format!("{name:?} is a workload, which has no addresses; use another name").into());
        }
        let mut warnings = Vec::new();
        let is_network = |spec: &Spec, name: &str| spec.networks.has(name) || name == "pods";
        for Definition { name, prefixes } in &self.roles {
            if is_network(spec, name) {
                return Err(format!("{name:?} is a network; give it with --network").into());
            }
            warnings.extend((!spec.roles.has(name)).then(|| unused(spec, name)));
            let cidrs = spec.roles.entry(name).get_or_insert_default().cidrs.get_or_insert_default();
            cidrs.extend(prefixes.iter().cloned().map(made));
        }
        for Definition { name, prefixes } in &self.networks {
            if spec.roles.has(name) {
                return Err(format!("{name:?} is a role; give it with --role").into());
            }
            warnings.extend((!is_network(spec, name)).then(|| unused(spec, name)));
            spec.networks.entry(name).get_or_insert_default().extend(prefixes.iter().cloned().map(made));
        }
        Ok(warnings)
    }

    fn gives(&self, name: &str) -> bool {
        self.roles.iter().chain(&self.networks).any(|given| given.name == name && !given.prefixes.is_empty())
    }

    /// A profile may advise one name, as `NAME: what happens without it`.
    fn advice(&self, profile: &Policy) -> Option<String> {
        let (name, harm) = profile.annotations.get("rolewall.dev/advises")?.as_ref()?.split_once(": ")?;
        (!self.gives(name)).then(|| format!("{harm}; add {}", flag(&profile.spec, name)))
    }

    fn check_needs(&self, spec: &Spec, needs: &IndexSet<String>) -> Result<(), Failure> {
        let missing = needs.iter().filter(|name| !self.gives(name));
        let flags: Vec<_> = missing.map(|name| flag(spec, name)).collect();
        if flags.is_empty() {
            return Ok(());
        }
        Err(format!("the policy needs addresses that only you know; add {}", flags.join(" ")).into())
    }
}

fn flag(spec: &Spec, name: &str) -> String {
    format!("--{} {name}=CIDR", if spec.roles.has(name) { "role" } else { "network" })
}

fn unused(spec: &Spec, name: &str) -> String {
    let roles = spec.roles.0.iter().map(|(name, _)| name.value.as_str());
    let known = roles.chain(spec.networks.0.iter().map(|(name, _)| name.value.as_str())).chain(["pods"]);
    let fix = suggestion(name, known).unwrap_or("add an add-on or a rule that does".into());
    format!("no rule names {name:?}; {fix}")
}

/// Of two definitions of a name, the first stands.
fn merge(spec: &mut Spec, addon: Spec) {
    for (name, role) in addon.roles.0 {
        spec.roles.entry(&name.value).get_or_insert(role.unwrap_or_default());
    }
    for (name, network) in addon.networks.0 {
        spec.networks.entry(&name.value).get_or_insert(network.unwrap_or_default());
    }
    for (name, workload) in addon.workloads.0 {
        spec.workloads.entry(&name.value).get_or_insert(workload.unwrap_or_default());
    }
    spec.ingress.extend(addon.ingress);
    spec.egress.extend(addon.egress);
}
