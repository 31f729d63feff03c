//! Choosing a profile, its add-ons and its addresses for a cluster, and saying what was found and what was guessed.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result, anyhow};
use ipnet::IpNet;
use jiff::Timestamp;
use rolewall_analysis::profiles::{ADDONS, BuiltIn, Definition, PROFILES, Recipe};
use rolewall_policy::api::Mode;
use rolewall_policy::cluster::CONTROL_PLANE;
use rolewall_policy::net::{RangeSet, private_ranges};
use serde_json::Value;

use super::inventory::{Inventory, items};

/// A part of a component's `NAMESPACE/NAME`, and the add-on for it.
const CNIS: [(&str, &str); 6] = [
    ("/calico-node", "calico"),
    ("/cilium", "cilium"),
    ("flannel", "flannel"),
    ("canal", "flannel"),
    ("/kube-router", "routed-pods"),
    ("/kindnet", "routed-pods"),
];
const OTHER_COMPONENTS: [(&str, &str); 9] = [
    ("metallb", "metallb"),
    ("ingress-nginx/", "ingress-nginx"),
    ("/kube-vip", "kube-vip"),
    ("/keepalived", "keepalived"),
    ("/longhorn-manager", "longhorn"),
    ("/node-local-dns", "node-local-dns"),
    ("node-exporter", "monitoring"),
    ("pinniped", "pinniped"),
    ("tailscale", "tailscale"),
];
/// These profiles open the overlay that their distribution comes with.
const WITH_OWN_OVERLAY: [&str; 4] = ["k3s", "rke2", "talos", "openshift"];
/// The profiles that the add-on `joining` is for.
const JOIN_AT_KNOWN_PORTS: [&str; 4] = ["kubeadm", "k3s", "rke2", "talos"];

/// What the command line adds. A role or a network that it names is not guessed.
pub struct Given {
    pub addons: Vec<BuiltIn>,
    pub roles: Vec<Definition>,
    pub networks: Vec<Definition>,
}

struct Discovery<'a> {
    inventory: &'a Inventory,
    recipe: Recipe,
    notes: Vec<String>,
}

/// Also returns a line for each thing that was found or guessed.
pub fn recipe(
    inventory: &Inventory,
    Given { addons, roles, networks }: Given,
    expires: Timestamp,
) -> Result<(Recipe, Vec<String>)> {
    let (name, note) = distribution(inventory);
    let profile =
        *PROFILES.iter().find(|profile| profile.name == name).context("the profile is not built in")?;
    let recipe = Recipe { profile, addons, roles, networks, mode: Mode::Audit, expires };
    let mut discovery = Discovery { inventory, recipe, notes: vec![note] };
    discovery.roles();
    discovery.cni();
    discovery.components();
    discovery.addresses()?;
    Ok((discovery.recipe, discovery.notes))
}

fn distribution(inventory: &Inventory) -> (&'static str, String) {
    let says = |field: &str, text: &str| {
        inventory
            .examples
            .iter()
            .any(|node| node["status"]["nodeInfo"][field].as_str().is_some_and(|value| value.contains(text)))
    };
    let has_label = |label| inventory.nodes.iter().any(|node| node.labels.contains_key(label));
    let signs = [
        ("k3s", says("kubeletVersion", "+k3s"), "the kubelets' version"),
        ("rke2", says("kubeletVersion", "+rke2"), "the kubelets' version"),
        ("gke", says("kubeletVersion", "-gke."), "the kubelets' version"),
        ("talos", says("osImage", "Talos"), "the nodes' operating system"),
        ("openshift", has_label("node.openshift.io/os_id"), "the Nodes' labels"),
        ("kops", has_label("kops.k8s.io/instancegroup"), "the Nodes' labels"),
        ("typhoon", has_label("node.kubernetes.io/controller"), "the Nodes' labels"),
        ("kubeadm", !inventory.kubeadm_config.is_null(), "the ConfigMap kubeadm-config"),
    ];
    match signs.into_iter().find(|&(_, holds, _)| holds) {
        Some((name, _, sign)) => (name, format!("found: the distribution is {name}, by {sign}")),
        None => ("kubeadm", "guessed: the distribution is like kubeadm, as nothing says what it is".into()),
    }
}

impl Discovery<'_> {
    fn roles(&mut self) {
        let nodes = &self.inventory.nodes;
        let controllers = nodes.iter().filter(|node| node.labels.contains_key(CONTROL_PLANE)).count();
        self.notes.push(format!(
            "found: the roles, by the Nodes' labels: {controllers} controller, {} worker",
            nodes.len() - controllers
        ));
    }

    fn add(&mut self, name: &str, why: &str) {
        let addon = ADDONS
            .iter()
            .find(|addon| addon.name == name)
            .filter(|addon| !self.recipe.addons.contains(addon));
        if let Some(&addon) = addon {
            self.recipe.addons.push(addon);
            self.notes.push(format!("found: {why}, so the add-on {name} is added"));
        }
    }

    fn add_for_components(&mut self, known: &[(&str, &str)]) {
        for (part, addon) in known {
            if let Some(component) =
                self.inventory.components.iter().find(|component| component.contains(part))
            {
                self.add(addon, component);
            }
        }
    }

    fn cni(&mut self) {
        let Inventory { examples, cilium_config, .. } = self.inventory;
        let has_own = WITH_OWN_OVERLAY.contains(&self.recipe.profile.name);
        let (count, cnis) = (
            self.recipe.addons.len(),
            CNIS.iter().copied().filter(|&(_, addon)| !has_own || addon != "flannel"),
        );
        self.add_for_components(&cnis.collect::<Vec<_>>());
        let flannel = examples.iter().find_map(|node| {
            node["metadata"]["annotations"]["flannel.alpha.coreos.com/backend-type"].as_str()
        });
        match flannel {
            Some("vxlan") if !has_own => self.add("flannel", "flannel uses VXLAN"),
            Some("host-gw") => self.add("routed-pods", "flannel routes its pods"),
            Some("wireguard") => self.add("wireguard", "flannel uses WireGuard"),
            _ => {}
        }
        if cilium_config["routing-mode"] == "native" {
            self.add("routed-pods", "Cilium routes its pods");
        }
        let uses_wireguard = |node: &Value| {
            node["metadata"]["annotations"]["projectcalico.org/WireguardPublicKey"].is_string()
        };
        if cilium_config["enable-wireguard"] == "true" || examples.iter().any(uses_wireguard) {
            self.add("wireguard", "the CNI uses WireGuard");
        }
        let is_given =
            CNIS.iter().any(|&(_, name)| self.recipe.addons.iter().any(|addon| addon.name == name));
        if self.recipe.addons.len() == count && !is_given {
            self.notes.push(match has_own {
                true => "guessed: the CNI is the one that comes with the distribution".into(),
                false => "not found: the CNI; `rolewall preflight` will show what it needs".into(),
            });
        }
    }

    fn components(&mut self) {
        self.add_for_components(&OTHER_COMPONENTS);
        if setting(&self.inventory.kube_proxy_config["config.conf"], "mode") == Some("ipvs") {
            self.add("ipvs", "kube-proxy uses IPVS");
        }
        if self.inventory.has_published_services {
            self.add("services", "there are Services with NodePorts or load balancers");
        }
    }

    fn addresses(&mut self) -> Result<()> {
        let (inventory, needs) = (self.inventory, self.recipe.needs().map_err(|error| anyhow!(error))?);
        match pod_ranges(inventory) {
            Some((ranges, source)) => {
                self.define("pods", ranges, &format!("found: the pods' ranges, in {source}"))
            }
            None if needs.contains("pods") => {
                let claimed = inventory.nodes.iter().flat_map(|node| &node.pod_cidrs).copied().collect();
                self.define(
                    "pods",
                    as_text(IpNet::aggregate(&claimed)),
                    "guessed: the pods' ranges, from today's Nodes",
                );
            }
            None => self
                .notes
                .push("found: no range of pods but the Nodes' podCIDRs, which the policy follows".into()),
        }
        let services = service_ranges(inventory);
        if needs.contains("services") {
            self.define("services", services, "found: the Services' ranges");
        } else if !services.is_empty() {
            self.notes
                .push(format!("found: the Services' ranges, which no rule needs: {}", services.join(", ")));
        }
        if needs.contains("controller") && self.recipe.roles.iter().all(|role| role.name != "controller") {
            let prefixes = as_text(inventory.api_servers.iter().map(|server| server.ip()));
            self.notes.push(format!(
                "guessed: the controllers' addresses, from today's API servers: {}",
                prefixes.join(", ")
            ));
            self.recipe.roles.push(Definition { name: "controller".into(), prefixes });
        }
        if needs.contains("clients") {
            self.define(
                "clients",
                vec!["0.0.0.0/0".into(), "::/0".into()],
                "guessed: the network clients, which may reach the Services",
            );
        }
        if let Some((own, server)) = inventory.route.filter(|_| needs.contains("admins")) {
            let private: RangeSet<IpAddr> = private_ranges().collect();
            let doubt = match own.is_loopback() || private.contains(own) && !private.contains(server) {
                true => {
                    ". A tunnel or NAT seems to be in the way, so the nodes see another: give it with --network admins=CIDR"
                }
                false => "",
            };
            if self.is_undefined("admins") {
                self.notes.push(format!(
                    "guessed: the network admins is the address that you dial from, {own}{doubt}"
                ));
                self.recipe
                    .networks
                    .push(Definition { name: "admins".into(), prefixes: vec![own.to_string()] });
            }
        }
        self.joining();
        Ok(())
    }

    /// A new machine has no Node yet, so only its address can let it in. The nodes' own neighbours are the best guess.
    fn joining(&mut self) {
        if self.recipe.roles.iter().any(|role| role.name == "worker") {
            return;
        }
        let addresses = self.inventory.nodes.iter().flat_map(|node| &node.addresses);
        let subnets = addresses.filter_map(|&address| {
            Some(IpNet::new(address, if address.is_ipv4() { 24 } else { 64 }).ok()?.trunc())
        });
        let subnets = as_text(IpNet::aggregate(&subnets.collect()));
        if subnets.is_empty() || !JOIN_AT_KNOWN_PORTS.contains(&self.recipe.profile.name) {
            return self.notes.push("not found: the addresses that new machines will have; if some will join, add --role worker=CIDR".into());
        }
        self.recipe.addons.extend(ADDONS.iter().find(|addon| addon.name == "joining"));
        self.define(
            "joining",
            subnets,
            "guessed: the network joining, from which new workers may reach the API server",
        );
    }

    fn is_undefined(&self, network: &str) -> bool {
        self.recipe.networks.iter().all(|given| given.name != network)
    }

    fn define(&mut self, network: &str, prefixes: Vec<String>, note: &str) {
        if self.is_undefined(network) && !prefixes.is_empty() {
            self.notes.push(format!("{note}: {}", prefixes.join(", ")));
            self.recipe.networks.push(Definition { name: network.into(), prefixes });
        }
    }
}

/// The value of `key` in a YAML text that a ConfigMap holds, at whatever depth.
fn setting<'a>(text: &'a Value, key: &str) -> Option<&'a str> {
    let value = text.as_str()?.lines().find_map(|line| line.trim().strip_prefix(key)?.strip_prefix(':'))?;
    Some(value.trim().trim_matches(['"', '\'']))
}

/// The CIDRs in these texts, each of which may list several.
fn cidrs<'a>(texts: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let words = texts.into_iter().flat_map(|text| text.split([',', ' ']));
    as_text(words.filter_map(|word| word.parse::<IpNet>().ok()).collect::<BTreeSet<_>>())
}

fn as_text(all: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    all.into_iter().map(|one| one.to_string()).collect()
}

/// A CNI's own pools come first, since it may ignore the cluster's range.
fn pod_ranges(inventory: &Inventory) -> Option<(Vec<String>, &'static str)> {
    let Inventory { calico_pools, cilium_config, openshift_network, kubeadm_config, .. } = inventory;
    let of_cilium =
        ["cluster-pool-ipv4-cidr", "cluster-pool-ipv6-cidr"].map(|key| cilium_config[key].as_str());
    let of_openshift = openshift_network["spec"]["clusterNetwork"].as_array().into_iter().flatten();
    let sources = [
        (cidrs(items(calico_pools).filter_map(|pool| pool["spec"]["cidr"].as_str())), "Calico's IPPools"),
        (
            cidrs(of_cilium.into_iter().flatten().filter(|_| cilium_config["ipam"] == "cluster-pool")),
            "cilium-config",
        ),
        (cidrs(of_openshift.filter_map(|network| network["cidr"].as_str())), "OpenShift's Network"),
        (cidrs(setting(&kubeadm_config["ClusterConfiguration"], "podSubnet")), "kubeadm-config"),
    ];
    sources.into_iter().find(|(ranges, _)| !ranges.is_empty())
}

fn service_ranges(Inventory { service_cidrs, kubeadm_config, .. }: &Inventory) -> Vec<String> {
    let listed = items(service_cidrs).filter_map(|object| object["spec"]["cidrs"].as_array()).flatten();
    cidrs(
        listed
            .filter_map(Value::as_str)
            .chain(setting(&kubeadm_config["ClusterConfiguration"], "serviceSubnet")),
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn discover(inventory: Inventory) -> (String, String) {
        let inventory =
            Inventory { route: Some(([10, 20, 8, 1].into(), [10, 20, 0, 1].into())), ..inventory };
        let given = Given { addons: Vec::new(), roles: Vec::new(), networks: Vec::new() };
        let (recipe, notes) = recipe(&inventory, given, Timestamp::UNIX_EPOCH).unwrap();
        (recipe.write().unwrap().0, notes.join("\n"))
    }

    #[test]
    fn kubeadm_with_calico_ipvs_and_metallb() {
        let (policy, notes) = discover(Inventory {
            components: ["calico-system/calico-node", "metallb-system/speaker"].map(String::from).into(),
            kubeadm_config: json!({"ClusterConfiguration": "networking:\n  podSubnet: 10.1.0.0/16\n  serviceSubnet: 10.96.0.0/12,fd96::/108\n"}),
            kube_proxy_config: json!({"config.conf": "detectLocalMode: \"\"\nmode: \"ipvs\"\n"}),
            calico_pools: json!({"items": [{"spec": {"cidr": "192.168.0.0/16"}}]}),
            ..Inventory::default()
        });
        let expected = [
            "mode: Audit",
            "pods: [192.168.0.0/16]",
            "services: [10.96.0.0/12, \"fd96::/108\"]",
            "admins: [\"10.20.8.1\"]",
            "calico-bgp",
            "metallb-members",
        ];
        for text in expected {
            assert!(policy.contains(text), "{text}\n{policy}");
        }
        assert!(notes.starts_with("found: the distribution is kubeadm"), "{notes}");
        assert!(notes.contains("guessed: the network clients"), "{notes}");
    }

    #[test]
    fn k3s_keeps_its_own_overlay() {
        let annotations = json!({"flannel.alpha.coreos.com/backend-type": "vxlan"});
        let node = json!({"metadata": {"annotations": annotations}, "status": {"nodeInfo": {"kubeletVersion": "v1.33.1+k3s1"}}});
        let (policy, notes) = discover(Inventory { examples: vec![node], ..Inventory::default() });
        assert_eq!(policy.matches("8472/udp").count(), 1, "{policy}");
        assert!(notes.starts_with("found: the distribution is k3s"), "{notes}");
    }
}
