//! What each built-in profile and add-on must allow and drop.

use crate::{Addresses, CONTROLLER, FAR_WORKER, JOINER, OUTSIDER, POD, WORKER};

pub const ADMIN: Addresses = crate::OFFICE;
pub const BOOTSTRAP: Addresses = ["10.20.2.1", "fd20::2:1"];
pub const BALANCER: Addresses = ["10.20.9.1", "fd20::9:1"];
pub const CLIENT: Addresses = ["10.20.10.1", "fd20::10:1"];
pub const SUBNET: Addresses = ["10.20.11.1", "fd20::11:1"];
pub const UPSTREAM: Addresses = ["10.20.12.1", "fd20::12:1"];
pub const VIP: Addresses = ["10.20.13.1", "fd20::13:1"];
pub const SERVICE: Addresses = ["10.96.0.10", "fd96::10"];
/// A pod of a third node.
pub const FAR_POD: Addresses = ["10.244.2.9", "fd44:0:0:2::9"];

pub struct Case {
    pub is_egress: bool,
    /// The node that judges: `CONTROLLER`, `WORKER` or `BOOTSTRAP`.
    pub node: Addresses,
    pub from: Addresses,
    pub to: Addresses,
    /// One packet, as `explain --port` takes it: `2379/tcp`, `ping`, `esp`.
    pub port: &'static str,
    /// `rule` if allowed, `rule/reason` if dropped, and empty for egress that no rule matches.
    pub series: &'static str,
}

pub struct Table {
    /// What follows `rolewall init`.
    pub init: &'static str,
    pub cases: &'static [Case],
}

/// A packet for the node itself.
const fn at(node: Addresses, from: Addresses, port: &'static str, series: &'static str) -> Case {
    via(node, from, node, port, series)
}

/// A packet that arrives at the node for another address.
const fn via(
    node: Addresses,
    from: Addresses,
    to: Addresses,
    port: &'static str,
    series: &'static str,
) -> Case {
    Case { is_egress: false, node, from, to, port, series }
}

/// A packet that the node sends.
const fn out(node: Addresses, to: Addresses, port: &'static str, series: &'static str) -> Case {
    Case { is_egress: true, node, from: node, to, port, series }
}

/// The given arguments, then the addresses of the two roles, the pods and each named network.
macro_rules! init {
    (@admins) => { "admins=10.20.8.0/24,fd20::8:0/112" };
    (@balancers) => { "load-balancers=10.20.9.0/24,fd20::9:0/112" };
    (@clients) => { "clients=10.20.10.0/24,fd20::10:0/112" };
    (@subnet) => { "subnet=10.20.11.0/24,fd20::11:0/112" };
    (@upstreams) => { "upstreams=10.20.12.0/24,fd20::12:0/112" };
    (@vips) => { "vips=10.20.13.0/24,fd20::13:0/112" };
    (@services) => { "services=10.96.0.0/12,fd96::/112" };
    ($($arguments:literal)+ $(, $network:ident)*) => {
        concat!(
            $($arguments, " ",)+
            "--role controller=10.20.0.0/28,fd20::/124 --role worker=10.20.1.0/24,fd20::1:0/112",
            " --network pods=10.244.0.0/16,fd44::/32",
            $(" --network ", init!(@$network),)*
        )
    };
}

/// One table for each profile, then those for the add-ons.
#[rustfmt::skip]
pub const TABLES: &[Table] = &[
    Table { init: init!("typhoon", balancers), cases: &[
        at(CONTROLLER, OUTSIDER, "22/tcp", "ssh"),
        at(CONTROLLER, OUTSIDER, "6443/tcp", "apiserver"),
        at(CONTROLLER, JOINER, "2379/tcp", "etcd"),
        at(CONTROLLER, WORKER, "2379/tcp", "etcd/source-not-allowed"),
        at(CONTROLLER, FAR_POD, "2380/tcp", "etcd/source-not-allowed"),
        at(CONTROLLER, WORKER, "10257/tcp", "control-metrics"),
        at(CONTROLLER, JOINER, "2381/tcp", "control-metrics/source-not-allowed"),
        at(CONTROLLER, OUTSIDER, "80/tcp", "default/no-rule"),
        at(CONTROLLER, FAR_WORKER, "10250/tcp", "kubelet"),
        at(CONTROLLER, OUTSIDER, "10250/tcp", "kubelet/source-not-allowed"),
        at(CONTROLLER, WORKER, "4240/tcp", "default/no-rule"),
        at(WORKER, CONTROLLER, "22/tcp", "worker-ssh"),
        at(WORKER, FAR_WORKER, "22/tcp", "worker-ssh/source-not-allowed"),
        at(WORKER, OUTSIDER, "443/tcp", "http"),
        at(WORKER, OUTSIDER, "6443/tcp", "default/no-rule"),
        at(WORKER, FAR_POD, "9100/tcp", "node-metrics"),
        at(WORKER, CONTROLLER, "10249/tcp", "node-metrics/source-not-allowed"),
        at(WORKER, FAR_POD, "9790/tcp", "metrics"),
        at(WORKER, OUTSIDER, "9790/tcp", "metrics/source-not-allowed"),
        at(WORKER, FAR_WORKER, "8472/udp", "vxlan"),
        at(WORKER, OUTSIDER, "4789/udp", "vxlan/source-not-allowed"),
        at(WORKER, CONTROLLER, "ping", "icmp"),
        at(WORKER, OUTSIDER, "ping", "icmp/source-not-allowed"),
        at(WORKER, BALANCER, "10254/tcp", "load-balancers"),
        out(WORKER, OUTSIDER, "443/tcp", ""),
    ] },
    Table { init: init!("kops", admins, balancers), cases: &[
        at(CONTROLLER, ADMIN, "22/tcp", "ssh"),
        at(CONTROLLER, WORKER, "22/tcp", "ssh/source-not-allowed"),
        at(CONTROLLER, WORKER, "443/tcp", "apiserver"),
        at(CONTROLLER, ADMIN, "443/tcp", "apiserver"),
        at(CONTROLLER, FAR_POD, "443/tcp", "apiserver"),
        at(CONTROLLER, OUTSIDER, "443/tcp", "apiserver/source-not-allowed"),
        at(CONTROLLER, FAR_WORKER, "3988/tcp", "kops-controller"),
        at(CONTROLLER, FAR_POD, "3988/tcp", "kops-controller/source-not-allowed"),
        at(CONTROLLER, WORKER, "10250/tcp", "kubelet"),
        at(CONTROLLER, ADMIN, "10250/tcp", "kubelet/source-not-allowed"),
        at(CONTROLLER, WORKER, "9790/tcp", "metrics"),
        at(CONTROLLER, OUTSIDER, "9790/tcp", "metrics/source-not-allowed"),
        at(CONTROLLER, JOINER, "4001/tcp", "controllers"),
        at(CONTROLLER, JOINER, "ping", "controllers"),
        at(CONTROLLER, WORKER, "4001/tcp", "default/no-rule"),
        at(CONTROLLER, WORKER, "8472/udp", "default/no-rule"),
        at(CONTROLLER, BALANCER, "3990/tcp", "load-balancers"),
        at(CONTROLLER, BALANCER, "3990/udp", "default/no-rule"),
        at(WORKER, CONTROLLER, "10250/tcp", "workers"),
        at(WORKER, FAR_WORKER, "8472/udp", "workers"),
        at(WORKER, FAR_WORKER, "ping", "workers"),
        at(WORKER, FAR_POD, "10250/tcp", "kubelet"),
        at(WORKER, FAR_POD, "8080/tcp", "default/no-rule"),
        at(WORKER, BALANCER, "3990/tcp", "default/no-rule"),
        at(WORKER, OUTSIDER, "ping", "default/no-rule"),
    ] },
    // Here every Node is a worker, so the control plane is JOINER, which has none.
    Table { init: init!("gke --with deny-egress", admins, subnet, upstreams), cases: &[
        at(WORKER, FAR_POD, "10255/tcp", "read-only"),
        at(WORKER, FAR_WORKER, "10255/tcp", "read-only"),
        at(WORKER, SUBNET, "10255/tcp", "read-only-outside/denied"),
        at(WORKER, JOINER, "10255/tcp", "read-only-outside/denied"),
        at(WORKER, OUTSIDER, "10255/tcp", "read-only-outside/denied"),
        at(WORKER, SUBNET, "10255/udp", "subnet"),
        at(WORKER, SUBNET, "10256/tcp", "subnet"),
        at(WORKER, FAR_WORKER, "ping", "subnet"),
        at(WORKER, FAR_POD, "8080/tcp", "pods"),
        at(WORKER, FAR_POD, "9790/tcp", "metrics"),
        at(WORKER, OUTSIDER, "9790/tcp", "metrics/source-not-allowed"),
        at(WORKER, JOINER, "10250/tcp", "control-plane"),
        at(WORKER, OUTSIDER, "443/tcp", "control-plane/source-not-allowed"),
        at(WORKER, JOINER, "15017/tcp", "webhooks"),
        at(WORKER, OUTSIDER, "9443/tcp", "webhooks/source-not-allowed"),
        at(WORKER, JOINER, "8080/tcp", "default/no-rule"),
        at(WORKER, ADMIN, "22/tcp", "ssh"),
        at(WORKER, JOINER, "22/tcp", "ssh/source-not-allowed"),
        out(WORKER, JOINER, "443/tcp", "cluster-egress"),
        out(WORKER, SUBNET, "ping", "cluster-egress"),
        out(WORKER, FAR_POD, "53/udp", "cluster-egress"),
        out(WORKER, UPSTREAM, "53/udp", "deny-egress-upstreams"),
        out(WORKER, OUTSIDER, "443/tcp", "deny-egress/denied"),
        out(WORKER, ADMIN, "123/udp", "deny-egress/denied"),
    ] },
    Table { init: init!("openshift --role bootstrap=10.20.2.0/24,fd20::2:0/112", admins, balancers), cases: &[
        at(CONTROLLER, ADMIN, "22/tcp", "ssh"),
        at(CONTROLLER, WORKER, "22/tcp", "ssh/source-not-allowed"),
        at(CONTROLLER, OUTSIDER, "6443/tcp", "apiserver"),
        at(CONTROLLER, BOOTSTRAP, "2379/tcp", "etcd"),
        at(CONTROLLER, POD, "2379/tcp", "etcd"),
        at(CONTROLLER, WORKER, "2379/tcp", "etcd/source-not-allowed"),
        at(CONTROLLER, JOINER, "2380/tcp", "etcd-peers"),
        at(CONTROLLER, POD, "2380/tcp", "etcd-peers/source-not-allowed"),
        at(CONTROLLER, WORKER, "22623/tcp", "machine-config"),
        at(CONTROLLER, BALANCER, "22623/tcp", "machine-config"),
        at(CONTROLLER, POD, "22623/tcp", "machine-config/source-not-allowed"),
        at(CONTROLLER, OUTSIDER, "22624/tcp", "machine-config/source-not-allowed"),
        at(CONTROLLER, POD, "17697/tcp", "control-health"),
        at(CONTROLLER, OUTSIDER, "6080/tcp", "control-health/source-not-allowed"),
        at(CONTROLLER, WORKER, "6385/tcp", "metal3"),
        at(CONTROLLER, OUTSIDER, "6180/tcp", "metal3/source-not-allowed"),
        at(CONTROLLER, OUTSIDER, "443/tcp", "default/no-rule"),
        at(CONTROLLER, FAR_POD, "10259/tcp", "kubernetes"),
        at(CONTROLLER, OUTSIDER, "10257/tcp", "kubernetes/source-not-allowed"),
        at(CONTROLLER, ADMIN, "10250/tcp", "kubelet/source-not-allowed"),
        at(CONTROLLER, ADMIN, "19531/tcp", "default/no-rule"),
        at(WORKER, OUTSIDER, "443/tcp", "http"),
        at(WORKER, OUTSIDER, "6443/tcp", "default/no-rule"),
        at(WORKER, CONTROLLER, "10250/tcp", "kubelet"),
        at(WORKER, FAR_POD, "9790/tcp", "metrics"),
        at(WORKER, OUTSIDER, "9790/tcp", "metrics/source-not-allowed"),
        at(WORKER, CONTROLLER, "1936/tcp", "node-health"),
        at(WORKER, OUTSIDER, "1936/tcp", "node-health/source-not-allowed"),
        at(WORKER, FAR_POD, "9100/tcp", "host-services"),
        at(WORKER, OUTSIDER, "9000/tcp", "host-services/source-not-allowed"),
        at(WORKER, CONTROLLER, "9999/udp", "host-services-udp"),
        at(WORKER, FAR_POD, "9999/udp", "host-services-udp/source-not-allowed"),
        at(WORKER, FAR_POD, "53/udp", "dns"),
        at(WORKER, OUTSIDER, "53/udp", "dns/source-not-allowed"),
        at(WORKER, FAR_WORKER, "6081/udp", "geneve"),
        at(WORKER, FAR_POD, "6081/udp", "geneve/source-not-allowed"),
        at(WORKER, CONTROLLER, "esp", "ipsec"),
        at(WORKER, OUTSIDER, "4500/udp", "ipsec/source-not-allowed"),
        at(WORKER, FAR_WORKER, "vrrp", "vrrp"),
        at(WORKER, OUTSIDER, "vrrp", "vrrp/source-not-allowed"),
        at(WORKER, BOOTSTRAP, "ping", "icmp"),
        at(WORKER, OUTSIDER, "ping", "icmp/source-not-allowed"),
        at(WORKER, CONTROLLER, "30000/tcp", "services"),
        at(WORKER, OUTSIDER, "32767/udp", "services/source-not-allowed"),
        at(WORKER, CONTROLLER, "111/tcp", "default/no-rule"),
        at(BOOTSTRAP, OUTSIDER, "6443/tcp", "apiserver"),
        at(BOOTSTRAP, CONTROLLER, "22623/tcp", "machine-config"),
        at(BOOTSTRAP, CONTROLLER, "2380/tcp", "etcd-peers"),
        at(BOOTSTRAP, WORKER, "2379/tcp", "etcd/source-not-allowed"),
        at(BOOTSTRAP, ADMIN, "22/tcp", "ssh"),
        at(BOOTSTRAP, OUTSIDER, "22/tcp", "ssh/source-not-allowed"),
        at(BOOTSTRAP, ADMIN, "19531/tcp", "bootstrap-journal"),
        at(BOOTSTRAP, OUTSIDER, "19531/tcp", "bootstrap-journal/source-not-allowed"),
        at(BOOTSTRAP, ADMIN, "10250/tcp", "bootstrap-kubelet"),
        // Two rules are as narrow, and the first is charged.
        at(BOOTSTRAP, OUTSIDER, "10250/tcp", "kubelet/source-not-allowed"),
    ] },
    Table { init: init!("kubeadm", admins, balancers), cases: &[
        at(CONTROLLER, ADMIN, "22/tcp", "ssh"),
        at(CONTROLLER, WORKER, "22/tcp", "ssh/source-not-allowed"),
        at(CONTROLLER, JOINER, "6443/tcp", "apiserver"),
        at(CONTROLLER, FAR_WORKER, "6443/tcp", "apiserver"),
        at(CONTROLLER, POD, "6443/tcp", "apiserver"),
        at(CONTROLLER, ADMIN, "6443/tcp", "apiserver"),
        at(CONTROLLER, BALANCER, "6443/tcp", "apiserver"),
        at(CONTROLLER, OUTSIDER, "6443/tcp", "apiserver/source-not-allowed"),
        at(CONTROLLER, JOINER, "2380/tcp", "etcd"),
        at(CONTROLLER, WORKER, "2379/tcp", "etcd/source-not-allowed"),
        at(CONTROLLER, POD, "2379/tcp", "etcd/source-not-allowed"),
        at(CONTROLLER, BALANCER, "2379/tcp", "etcd/source-not-allowed"),
        at(WORKER, CONTROLLER, "2379/tcp", "default/no-rule"),
        at(WORKER, CONTROLLER, "10250/tcp", "kubelet"),
        at(WORKER, FAR_POD, "10250/tcp", "kubelet"),
        at(WORKER, ADMIN, "10250/tcp", "kubelet/source-not-allowed"),
        at(WORKER, FAR_WORKER, "10256/tcp", "kube-proxy"),
        at(WORKER, FAR_POD, "10256/tcp", "kube-proxy/source-not-allowed"),
        at(WORKER, FAR_POD, "9790/tcp", "metrics"),
        at(WORKER, OUTSIDER, "9790/tcp", "metrics/source-not-allowed"),
        at(WORKER, CONTROLLER, "ping", "ping"),
        at(WORKER, OUTSIDER, "ping", "ping/source-not-allowed"),
        at(WORKER, CONTROLLER, "8472/udp", "default/no-rule"),
        at(WORKER, OUTSIDER, "443/tcp", "default/no-rule"),
        out(WORKER, OUTSIDER, "443/tcp", ""),
    ] },
    // The host that is otherwise SUBNET is a server that runs only etcd.
    Table { init: init!("k3s --role etcd=10.20.11.1,fd20::11:1", admins, balancers), cases: &[
        at(CONTROLLER, ADMIN, "22/tcp", "ssh"),
        at(CONTROLLER, OUTSIDER, "22/tcp", "ssh/source-not-allowed"),
        at(CONTROLLER, WORKER, "6443/tcp", "apiserver"),
        at(CONTROLLER, BALANCER, "6443/tcp", "apiserver"),
        at(CONTROLLER, OUTSIDER, "6443/tcp", "apiserver/source-not-allowed"),
        at(CONTROLLER, JOINER, "2379/tcp", "etcd"),
        at(CONTROLLER, SUBNET, "2380/tcp", "etcd"),
        at(CONTROLLER, WORKER, "2379/tcp", "etcd/source-not-allowed"),
        at(CONTROLLER, POD, "2379/tcp", "etcd/source-not-allowed"),
        at(CONTROLLER, OUTSIDER, "80/tcp", "http"),
        at(WORKER, OUTSIDER, "443/tcp", "http"),
        at(WORKER, FAR_POD, "10250/tcp", "kubelet"),
        at(WORKER, OUTSIDER, "10250/tcp", "kubelet/source-not-allowed"),
        at(WORKER, FAR_WORKER, "9790/tcp", "metrics"),
        at(WORKER, ADMIN, "9790/tcp", "metrics/source-not-allowed"),
        at(WORKER, CONTROLLER, "8472/udp", "vxlan"),
        at(WORKER, OUTSIDER, "8472/udp", "vxlan/source-not-allowed"),
        at(WORKER, FAR_WORKER, "ping", "ping"),
        at(WORKER, OUTSIDER, "ping", "ping/source-not-allowed"),
        at(WORKER, CONTROLLER, "10256/tcp", "default/no-rule"),
    ] },
    Table { init: init!("kubeadm --with cilium --with wireguard --with monitoring", admins), cases: &[
        at(WORKER, CONTROLLER, "8472/udp", "cilium-vxlan"),
        at(WORKER, FAR_POD, "8472/udp", "cilium-vxlan/source-not-allowed"),
        at(WORKER, CONTROLLER, "4240/tcp", "cilium-health"),
        at(WORKER, OUTSIDER, "4240/tcp", "cilium-health/source-not-allowed"),
        at(CONTROLLER, FAR_POD, "4244/tcp", "cilium-hubble"),
        at(CONTROLLER, ADMIN, "4244/tcp", "cilium-hubble/source-not-allowed"),
        at(CONTROLLER, WORKER, "9965/tcp", "cilium-metrics"),
        at(CONTROLLER, JOINER, "9962/tcp", "cilium-metrics/source-not-allowed"),
        at(WORKER, CONTROLLER, "51871/udp", "wireguard"),
        at(WORKER, FAR_WORKER, "51821/udp", "wireguard"),
        at(WORKER, OUTSIDER, "51820/udp", "wireguard/source-not-allowed"),
        at(WORKER, CONTROLLER, "9100/tcp", "monitoring"),
        at(CONTROLLER, FAR_POD, "2381/tcp", "monitoring"),
        at(CONTROLLER, OUTSIDER, "10257/tcp", "monitoring/source-not-allowed"),
        via(CONTROLLER, FAR_POD, POD, "8080/tcp", "default/no-rule"),
    ] },
    Table { init: init!("kubeadm --with calico --with ipvs"
        "--with node-local-dns", admins, services), cases: &[
        at(WORKER, CONTROLLER, "179/tcp", "calico-bgp"),
        at(WORKER, OUTSIDER, "179/tcp", "calico-bgp/source-not-allowed"),
        at(WORKER, FAR_WORKER, "ipip", "calico-overlay"),
        at(WORKER, FAR_WORKER, "4789/udp", "calico-overlay"),
        at(WORKER, FAR_POD, "ipip", "calico-overlay/source-not-allowed"),
        at(WORKER, CONTROLLER, "5473/tcp", "calico-typha"),
        at(WORKER, FAR_POD, "5473/tcp", "calico-typha/source-not-allowed"),
        via(CONTROLLER, FAR_POD, POD, "8080/tcp", "routed-pods"),
        via(CONTROLLER, OUTSIDER, POD, "8080/tcp", "default/no-rule"),
        via(CONTROLLER, POD, SERVICE, "443/tcp", "ipvs"),
        via(CONTROLLER, OUTSIDER, SERVICE, "443/tcp", "default/no-rule"),
        at(CONTROLLER, POD, "443/tcp", "default/no-rule"),
        at(CONTROLLER, POD, "53/udp", "node-local-dns"),
        at(CONTROLLER, POD, "53/tcp", "node-local-dns"),
        at(CONTROLLER, WORKER, "53/udp", "node-local-dns/source-not-allowed"),
    ] },
    Table { init: init!("kubeadm --with routed-pods --with pinniped --with keepalived", admins), cases: &[
        via(CONTROLLER, WORKER, POD, "9899/sctp", "routed-pods"),
        via(CONTROLLER, FAR_POD, POD, "2379/tcp", "routed-pods"),
        at(CONTROLLER, FAR_POD, "2379/tcp", "etcd/source-not-allowed"),
        via(CONTROLLER, ADMIN, POD, "8080/tcp", "default/no-rule"),
        at(WORKER, CONTROLLER, "8443/tcp", "pinniped-api"),
        at(WORKER, FAR_WORKER, "8443/tcp", "pinniped-api/source-not-allowed"),
        via(CONTROLLER, ADMIN, POD, "8444/tcp", "pinniped-proxy"),
        at(WORKER, OUTSIDER, "8444/tcp", "pinniped-proxy/source-not-allowed"),
        at(CONTROLLER, JOINER, "vrrp", "keepalived"),
        at(CONTROLLER, OUTSIDER, "vrrp", "keepalived/source-not-allowed"),
    ] },
    Table { init: init!("kubeadm --with flannel --with web --with metallb --with nodeports"
        "--with deny-egress", admins, clients, vips, upstreams), cases: &[
        at(WORKER, CONTROLLER, "8472/udp", "flannel-vxlan"),
        at(WORKER, FAR_WORKER, "4789/udp", "flannel-vxlan"),
        at(WORKER, OUTSIDER, "8472/udp", "flannel-vxlan/source-not-allowed"),
        at(CONTROLLER, OUTSIDER, "80/tcp", "web"),
        at(WORKER, OUTSIDER, "443/tcp", "web"),
        at(WORKER, OUTSIDER, "443/udp", "default/no-rule"),
        at(WORKER, CONTROLLER, "7946/udp", "metallb-members"),
        at(WORKER, CLIENT, "7946/tcp", "metallb-members/source-not-allowed"),
        via(WORKER, CLIENT, VIP, "5432/tcp", "metallb-vips"),
        via(WORKER, CLIENT, VIP, "53/udp", "metallb-vips"),
        via(WORKER, CLIENT, VIP, "443/tcp", "web"),
        via(WORKER, OUTSIDER, VIP, "5432/tcp", "default/no-rule"),
        at(WORKER, CLIENT, "5432/tcp", "default/no-rule"),
        at(WORKER, CLIENT, "30000/tcp", "nodeports"),
        at(WORKER, CLIENT, "32767/udp", "nodeports"),
        at(WORKER, CLIENT, "32768/tcp", "default/no-rule"),
        at(WORKER, OUTSIDER, "30080/tcp", "nodeports/source-not-allowed"),
        out(WORKER, CONTROLLER, "6443/tcp", "deny-egress-cluster"),
        out(WORKER, FAR_POD, "8080/tcp", "deny-egress-cluster"),
        out(CONTROLLER, UPSTREAM, "123/udp", "deny-egress-upstreams"),
        out(CONTROLLER, OUTSIDER, "ping", "deny-egress/denied"),
    ] },
    Table { init: init!("kops --with kops-gossip --with kops-cilium-etcd"
        "--with kops-routed-pods", admins), cases: &[
        at(CONTROLLER, WORKER, "3993/udp", "kops-gossip"),
        at(CONTROLLER, FAR_WORKER, "4000/tcp", "kops-gossip"),
        at(CONTROLLER, OUTSIDER, "4000/udp", "kops-gossip/source-not-allowed"),
        at(CONTROLLER, WORKER, "4003/tcp", "kops-cilium-etcd"),
        at(CONTROLLER, FAR_POD, "4003/tcp", "kops-cilium-etcd/source-not-allowed"),
        at(CONTROLLER, WORKER, "4001/tcp", "default/no-rule"),
        at(WORKER, FAR_POD, "8080/tcp", "kops-routed-pods"),
        at(WORKER, FAR_POD, "esp", "kops-routed-pods"),
        at(WORKER, FAR_POD, "gre", "default/no-rule"),
        at(CONTROLLER, FAR_POD, "8080/tcp", "default/no-rule"),
    ] },
];
