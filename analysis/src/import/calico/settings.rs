//! What Felix, Calico's agent, does with no policy, by the FelixConfiguration and the IPPools.

use std::net::IpAddr;

use indexmap::IndexMap;
use rolewall_policy::api::{Action, Product};
use rolewall_policy::net::Direction::{self, Egress, Ingress};
use rolewall_policy::net::protocol::{TCP, WITH_PORTS};
use rolewall_policy::net::{Range, RangeSet};

use super::overlay::{self, Overlay};
use super::ports::protocol;
use crate::import::draft::{Origin, Rule, warn_of_masquerading};
use crate::import::findings::Findings;
use crate::import::objects::{Object, of_kind};
use crate::import::peers::Peers;
use crate::import::ports::{of_entries, span};
use crate::import::tree::{Result, Tree, addresses};

/// Each direction's field, with its default.
const FAILSAFES: [(Direction, &str, &str); 2] = [
    (
        Ingress,
        "failsafeInboundHostPorts",
        "22/tcp 68/udp 179/tcp 2379-2380/tcp 5473/tcp 6443/tcp 6666-6667/tcp",
    ),
    (
        Egress,
        "failsafeOutboundHostPorts",
        "53/udp 67/udp 179/tcp 2379-2380/tcp 5473/tcp 6443/tcp 6666-6667/tcp",
    ),
];

pub struct Settings {
    /// These come before every policy.
    pub failsafes: Vec<Rule>,
    pub overlay: Overlay,
    /// Whether Felix uses eBPF, if the files say.
    pub uses_ebpf: Option<bool>,
    pub pods: Option<RangeSet<IpAddr>>,
}

pub fn read(objects: &[&Object], first: &Tree, findings: &mut Findings) -> Result<Settings> {
    let mut felix = None;
    for Object { name, tree, .. } in of_kind(objects.iter().copied(), "FelixConfiguration", findings) {
        let has_failsafes = FAILSAFES.iter().any(|(_, key, _)| tree.at(&["spec", key]).is_some());
        match &**name {
            "default" => felix = tree.get("spec"),
            _ if has_failsafes => {
                return Err(
                    tree.error("cannot carry over the failsafe ports of only some nodes; make them a policy")
                );
            }
            _ => findings
                .warn(tree, format!("skipped FelixConfiguration {name:?}, which is not the default one")),
        }
    }
    let setting = |key| felix.and_then(|spec| spec.get(key));
    let mut failsafes = Vec::new();
    for (direction, key, default) in FAILSAFES {
        failsafes.extend(failsafe_rules(direction, setting(key), default)?);
    }
    if setting(FAILSAFES[0].1).is_none() {
        let fix = "pass the FelixConfiguration if yours differ, or narrow that rule";
        findings.warn(
            first,
            format!(
                "the rule \"failsafe\" opens Calico's default ports, such as SSH and etcd, to anyone; {fix}"
            ),
        );
    }
    let pools = of_kind(objects.iter().copied(), "IPPool", findings);
    let pools = pools.into_iter().map(|pool| pool.tree.need("spec")).collect::<Result<Vec<_>>>()?;
    let masquerades = pools.iter().map(|pool| pool.flag("natOutgoing")).collect::<Result<Vec<_>>>()?;
    if pools.is_empty() || masquerades.contains(&Some(true)) {
        warn_of_masquerading(findings, first, Product::Calico, "with natOutgoing");
    }
    if let Some(action) = setting("defaultEndpointToHostAction")
        && action.text()?.eq_ignore_ascii_case("Drop")
    {
        findings.warn(
            action,
            "Felix drops all that a pod sends to its own node, unless its environment overrides this, as in a stock \
             install. The import lets in what its rules allow; add a deny from pods if the setting is in force",
        );
    }
    // A pool may also be for load balancers alone.
    let is_for_pods = |pool: &&&Tree| {
        let uses = pool.list("allowedUses").unwrap_or_default();
        uses.is_empty() || uses.iter().any(|purpose| purpose.text() == Ok("Workload"))
    };
    let cidrs = pools.iter().filter(is_for_pods).map(|pool| pool.need("cidr")).collect::<Result<Vec<_>>>()?;
    Ok(Settings {
        failsafes,
        overlay: overlay::read(felix, &pools, first, findings)?,
        uses_ebpf: felix.map_or(Ok(None), |spec| spec.flag("bpfEnabled"))?,
        pods: Some(addresses(cidrs)?).filter(|pods| !pods.is_empty()),
    })
}

fn failsafe_rules(direction: Direction, list: Option<&Tree>, default: &str) -> Result<Vec<Rule>> {
    let rule = Rule::unwritten(
        Origin::Implied,
        "failsafe",
        direction,
        Action::Allow,
        "Calico keeps these ports open, whatever a policy says",
    );
    let Some(list) = list else { return Ok(vec![Rule { ports: of_entries(default), ..rule }]) };
    let mut by_net = IndexMap::<_, Vec<_>>::new();
    for entry in list.items()? {
        let written = entry.only("protocol port net")?.filled("protocol");
        let protocol =
            Some(written.map_or(Ok(TCP), protocol)?).filter(|protocol| WITH_PORTS.contains(protocol));
        let protocol =
            protocol.ok_or_else(|| entry.error("a failsafe port needs the protocol TCP, UDP or SCTP"))?;
        let port = entry.need("port")?.number("a port")?;
        let net =
            entry.filled("net").map_or(Ok([Range::ALL].into_iter().collect()), |net| addresses([net]))?;
        by_net.entry(net).or_default().push(span(protocol, port, port));
    }
    let for_net = |(net, ports): (RangeSet<_>, Vec<_>)| Rule {
        peer: Peers::of([net.into()]),
        ports: ports.into_iter().collect(),
        ..rule.clone()
    };
    Ok(by_net.into_iter().map(for_net).collect())
}
