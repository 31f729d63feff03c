//! Reading what `init` needs to know of a cluster. Only the Nodes must be readable.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};

use anyhow::{Context, Result};
use rolewall_policy::cluster::Node;
use rolewall_sources::kubernetes::{Api, endpoints, in_words};
use rolewall_sources::nodes;
use serde_json::Value;

/// An object that does not exist, or that we may not read, is null.
#[derive(Default)]
pub struct Inventory {
    pub nodes: Vec<Node>,
    /// A few whole Nodes.
    pub examples: Vec<Value>,
    pub api_servers: Vec<SocketAddr>,
    /// The DaemonSets and Deployments, each as `NAMESPACE/NAME`, and kube-system's static pods.
    pub components: Vec<String>,
    pub has_published_services: bool,
    pub kubeadm_config: Value,
    pub kube_proxy_config: Value,
    pub cilium_config: Value,
    pub calico_pools: Value,
    pub openshift_network: Value,
    pub service_cidrs: Value,
    /// This machine's address on its way to the API server, and the server's.
    pub route: Option<(IpAddr, IpAddr)>,
}

impl Inventory {
    pub async fn read(api: &Api) -> Result<Self> {
        let get = async |path: &str| api.get::<Value>(path).await.unwrap_or_default();
        let config_map = async |name: &str| {
            get(&format!("/api/v1/namespaces/kube-system/configmaps/{name}")).await["data"].take()
        };
        let examples: Value =
            api.get("/api/v1/nodes?limit=5").await.map_err(in_words).context("cannot list the Nodes")?;

        let mut components = Vec::new();
        for path in [
            "/apis/apps/v1/daemonsets",
            "/apis/apps/v1/deployments",
            "/api/v1/namespaces/kube-system/pods?limit=500",
        ] {
            let list = get(path).await;
            // A static pod, such as kube-vip's, is owned by its Node.
            let is_component = |object: &&Value| {
                object["metadata"]["ownerReferences"][0]["kind"] == "Node" || path.contains("/apps/")
            };
            let text =
                |object: &Value, key: &str| object["metadata"][key].as_str().unwrap_or_default().to_owned();
            components.extend(
                items(&list)
                    .filter(is_component)
                    .map(|object| format!("{}/{}", text(object, "namespace"), text(object, "name"))),
            );
        }
        let services = get("/api/v1/services").await;
        Ok(Self {
            nodes: nodes::read_once(api).await??.list,
            examples: items(&examples).cloned().collect(),
            api_servers: endpoints::api_servers(api).await.unwrap_or_default(),
            components,
            has_published_services: items(&services).any(|service| {
                service["spec"]["type"] == "NodePort" || service["spec"]["type"] == "LoadBalancer"
            }),
            kubeadm_config: config_map("kubeadm-config").await,
            kube_proxy_config: config_map("kube-proxy").await,
            cilium_config: config_map("cilium-config").await,
            calico_pools: get("/apis/crd.projectcalico.org/v1/ippools").await,
            openshift_network: get("/apis/config.openshift.io/v1/networks/cluster").await,
            service_cidrs: get("/apis/networking.k8s.io/v1/servicecidrs").await,
            route: route_to(&api.address().get()),
        })
    }
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list["items"].as_array().into_iter().flatten()
}

/// Connecting a UDP socket chooses its address, and sends nothing.
fn route_to(server: &str) -> Option<(IpAddr, IpAddr)> {
    server.to_socket_addrs().ok()?.find_map(|server| {
        let socket = UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        socket.connect(server).ok()?;
        Some((socket.local_addr().ok()?.ip(), server.ip()))
    })
}
