//! Talos's ingress firewall.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use rolewall_policy::api::{Action, Product};
use rolewall_policy::cluster::CONTROL_PLANE;
use rolewall_policy::net::Direction::Ingress;
use rolewall_policy::net::protocol::UDP;
use rolewall_policy::net::{ALL_IPV6, ICMP, ICMPV6, Range, RangeSet, TCP, WITH_PORTS, parse_prefix};

use super::draft::{Draft, Origin, Rule, warn_of_forwarding, warn_of_masquerading};
use super::findings::Findings;
use super::is_policy;
use super::labels::{Term, Test};
use super::objects::{MACHINE_CONFIG, Object, of_kind};
use super::peers::{Group, Peers};
use super::ports::{self, Ports};
use super::tree::{Result, Tree, addresses};

const DEFAULT_POD_SUBNET: &str = "10.244.0.0/16";
const DEFAULT_SERVICE_SUBNET: &str = "10.96.0.0/12";
const HOST_DNS: [&str; 2] = ["169.254.116.108", "fd54:616c:6f73::204f:5320:444e:531"];

/// A file with a machine config is for the nodes of its type. Any other is a patch for all of them.
pub fn draft(objects: &[&Object], first: &Tree, findings: &mut Findings) -> Result<Draft> {
    let mut files = BTreeMap::new();
    for machine in objects.iter().filter_map(|object| object.tree.at(&["machine", "type"])) {
        let is_control_plane = machine.word(&[("controlplane", true), ("init", true), ("worker", false)])?;
        if files.insert(is_control_plane, machine).is_some() {
            return Err(machine.error("this is the second machine config of its type; pass one of each"));
        }
    }
    warn_of_patches(objects, files.values().map(|machine| &*machine.file).collect(), findings);
    let mut draft = Draft::default();
    if let [one, other] = Vec::from_iter(files.values())[..] {
        if one.file == other.file {
            return Err(other.error("this file has two machine configs; put each in a file of its own"));
        }
        for (&is_control_plane, machine) in files.iter().rev() {
            let is_theirs = |object: &&Object| {
                files.values().all(|of| of.file == machine.file || of.file != object.tree.file)
            };
            let own: Vec<_> = objects.iter().copied().filter(is_theirs).collect();
            let (test, prefix) = match is_control_plane {
                true => (Test::exists(), "controlplane"),
                false => (Test::exists().negated(), "worker"),
            };
            let role = Term::of(CONTROL_PLANE, test);
            let for_role = |rule: Rule| Rule {
                name: format!("{prefix}-{}", rule.name).into(),
                nodes: role.clone().into(),
                ..rule
            };
            let rules = rules(&own, machine, &mut draft.pods, findings)?;
            draft.rules.extend(rules.into_iter().map(for_role));
            draft.role_names.insert(role, prefix.into());
        }
    } else {
        if let Some(machine) = files.values().next() {
            let fix = "pass the configs of both types if they differ";
            findings.warn(machine, format!("this machine's rules become those of every node; {fix}"));
        }
        draft.rules = rules(objects, first, &mut draft.pods, findings)?;
    }
    draft.rules.push(Rule::for_pods(Product::Talos, Ingress));
    warn_of_forwarding(findings, first, Product::Talos, "traffic to pods and to load balancer addresses");
    warn_of_masquerading(
        findings,
        first,
        Product::Talos,
        "where the pod network masquerades, as Flannel does",
    );
    Ok(draft)
}

/// Reports each file that has firewall rules and is not `told`, since nothing in a patch says which nodes get it.
fn warn_of_patches<'a>(objects: &[&'a Object], mut told: BTreeSet<&'a str>, findings: &mut Findings) {
    for Object { tree, .. } in objects.iter().copied().filter(|object| is_policy(object)) {
        if told.insert(&tree.file) {
            let fix = "if they are for one type, add a document such as `machine: {type: controlplane}` to it, and pass \
                       a file for the other type too";
            findings.warn(
                tree,
                format!("this file has no machine.type, so its rules become those of every node; {fix}"),
            );
        }
    }
}

/// The rules of one type of machine.
fn rules(
    objects: &[&Object],
    at: &Tree,
    pods: &mut Option<RangeSet<IpAddr>>,
    findings: &mut Findings,
) -> Result<Vec<Rule>> {
    let default = of_kind(objects.iter().copied(), "NetworkDefaultActionConfig", findings).pop();
    let blocks = match default {
        Some(Object { tree, .. }) => {
            let action = tree.only("apiVersion kind ingress")?.get("ingress");
            action.map_or(Ok(false), |action| action.word(&[("accept", false), ("block", true)]))?
        }
        None => {
            findings
                .warn(at, "with no NetworkDefaultActionConfig, Talos accepts every port that no rule names");
            false
        }
    };
    let trusted = Rule::unwritten(
        Origin::Implied,
        "trusted-links",
        Ingress,
        Action::Allow,
        "Talos never filters these links",
    );
    let mut rules = vec![Rule { interfaces: vec!["kubespan".into(), "siderolink".into()], ..trusted }];
    let subnets = Subnets::of(objects)?;
    *pods =
        subnets.as_ref().map(|subnets| subnets.pods.union(&pods.take().unwrap_or_default())).or(pods.take());
    if let Some(Object { tree, .. }) = default.filter(|_| blocks) {
        findings.warn(tree, "Talos lets in 5 ICMP packets a second in all, and the import 5 new flows a second from each source");
        if subnets.is_none() {
            let defaults = format!("{DEFAULT_POD_SUBNET} and {DEFAULT_SERVICE_SUBNET}");
            findings.warn(
                tree,
                format!("took Talos's default subnets, {defaults}; pass the machine config if yours differ"),
            );
        }
        let forwards_dns = forwards_dns(objects)?.unwrap_or_else(|| {
            let guess =
                "took forwardKubeDNSToHost to be on, as in the configs that Talos has generated since 1.8";
            findings.warn(
                tree,
                format!("{guess}; pass the machine config, or remove the rule \"host-dns\" if it is off"),
            );
            true
        });
        rules.extend(when_blocking(&subnets.unwrap_or_default(), forwards_dns));
    }
    for object in of_kind(objects.iter().copied(), "NetworkRuleConfig", findings) {
        rules.push(written(object, if blocks { Action::Allow } else { Action::Deny }, findings)?);
    }
    if !blocks {
        rules.push(Rule::unwritten(
            Origin::Default,
            "accept",
            Ingress,
            Action::Allow,
            "Talos's default action is accept",
        ));
    }
    Ok(rules)
}

/// When Talos blocks by default, a rule lets its subnets in. Otherwise it keeps all others out, whatever another says.
fn written(object: &Object, action: Action, findings: &mut Findings) -> Result<Rule> {
    let config = object.tree.only("apiVersion kind name portSelector ingress")?;
    config.need("name")?;
    let selector = config.need("portSelector")?.only("ports protocol")?;
    let written = selector.need("protocol")?;
    let protocol = written.word(&[("tcp", TCP), ("udp", UDP), ("icmp", ICMP), ("icmpv6", ICMPV6)])?;
    let range = |entry: &Tree| {
        let ends = ports::parse_ends(entry.text()?, '-');
        let (first, last) = ends.ok_or_else(|| entry.expected("a port, or a range such as 2379-2380"))?;
        Ok(ports::span(protocol, first, last))
    };
    let mut ports: Ports = selector.need("ports")?.items()?.iter().map(range).collect::<Result<_>>()?;
    if !WITH_PORTS.contains(&protocol) {
        findings.leave_out(written, action, "ports for ICMP, which has none");
        ports = Ports::default();
    }
    let entries = config.list("ingress")?;
    let subnets = entries.iter().map(|entry| entry.only("subnet except")?.need("subnet"));
    let subnets = addresses(subnets.collect::<Result<Vec<_>>>()?)?;
    // Each `except` is taken out of all the rule's subnets, not only its own.
    let except = addresses(entries.iter().filter_map(|entry| entry.filled("except")))?;
    let peer = match action {
        Action::Allow => Peers::of([subnets.into()]).without([except.into()]),
        Action::Deny if subnets.covers(Range::ALL) => Peers::of([except.into()]),
        Action::Deny => Peers::any().without([subnets.without(&except).into()]),
    };
    Ok(Rule { peer, ports, ..Rule::new(&object.name, Ingress, action) })
}

/// What Talos decides before any rule, if it blocks by default.
fn when_blocking(subnets: &Subnets, forwards_dns: bool) -> Vec<Rule> {
    let implied = |name, action, why| Rule::unwritten(Origin::Implied, name, Ingress, action, why);
    let cluster = Peers::of([Group::named("cluster-subnets", subnets.pods.union(&subnets.services))]);
    let mut rules = vec![
        Rule {
            ports: ports::of_entries("icmp/13 icmp/14 icmp/17 icmp/18"),
            ..implied("icmp-queries", Action::Deny, "Talos drops timestamp and address mask messages")
        },
        Rule {
            ports: ports::of_entries("icmp"),
            limit: Some("5/second"),
            ..implied("icmp", Action::Allow, "Talos lets ICMP in at a limited rate")
        },
        Rule {
            peer: cluster.clone(),
            own: cluster.clone(),
            ..implied(
                "cluster-subnets",
                Action::Allow,
                "Talos lets the pod and Service subnets reach each other",
            )
        },
    ];
    if forwards_dns {
        let families = if subnets.pods.within(ALL_IPV6).next().is_some() { 2 } else { 1 };
        rules.push(Rule {
            peer: cluster,
            own: Peers::of([fixed(&HOST_DNS[..families]).into()]),
            ports: ports::of_entries("53/tcp 53/udp"),
            ..implied("host-dns", Action::Allow, "Talos lets pods reach the host's DNS cache")
        });
    }
    rules
}

struct Subnets {
    pods: RangeSet<IpAddr>,
    services: RangeSet<IpAddr>,
}

impl Default for Subnets {
    fn default() -> Self {
        Self { pods: fixed(&[DEFAULT_POD_SUBNET]), services: fixed(&[DEFAULT_SERVICE_SUBNET]) }
    }
}

impl Subnets {
    fn of(objects: &[&Object]) -> Result<Option<Self>> {
        let mut found = None;
        for Object { kind, tree, .. } in objects {
            let network =
                if kind == "KubeNetworkConfig" { Some(tree) } else { tree.at(&["cluster", "network"]) };
            for (key, are_pods) in [("podSubnets", true), ("serviceSubnets", false)] {
                let Some(list) = network.and_then(|network| network.filled(key)) else { continue };
                let Self { pods, services } = found.get_or_insert_default();
                *(if are_pods { pods } else { services }) = addresses(list.items()?)?;
            }
        }
        Ok(found)
    }
}

/// Whether pods use the host's DNS cache, if the files say. A whole config that does not turn that on has it off.
fn forwards_dns(objects: &[&Object]) -> Result<Option<bool>> {
    let is_whole =
        |Object { tree, .. }: &&Object| tree.get("version").and(tree.at(&["machine", "type"])).is_some();
    objects.iter().try_fold(
        objects.iter().any(is_whole).then_some(false),
        |forwards, Object { kind, tree, .. }| {
            let path: &[_] =
                if kind == MACHINE_CONFIG { &["machine", "features", "hostDNS"] } else { &["hostDNS"] };
            Ok(tree.at(path).map_or(Ok(None), |dns| dns.flag("forwardKubeDNSToHost"))?.or(forwards))
        },
    )
}

fn fixed(cidrs: &[&str]) -> RangeSet<IpAddr> {
    cidrs.iter().copied().filter_map(parse_prefix).map(Range::from).collect()
}
