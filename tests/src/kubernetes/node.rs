//! A host with a kubelet, containerd and, when asked, a pod network and kube-proxy.

use std::path::PathBuf;

use serde_json::json;

use super::pki::Pki;
use super::{BUSYBOX, SERVICE_RANGE, repository};
use crate::{CONTROLLER, Host, Metrics, Process, WORKER, artifact, write};

const ADDRESSES: [&str; 2] = [CONTROLLER[0], WORKER[0]];

pub struct Node {
    pub host: Host,
    number: usize,
    init: Option<Process>,
}

impl Node {
    /// `tests/kubernetes-node` says what kinds there are.
    pub(super) fn start(host: Host, pki: &Pki, number: usize, proxy_mode: &str, kind: &str) -> Self {
        let (name, address) = (&*host.name, ADDRESSES[number]);
        pki.issue("kubelet", &format!("/O=system:nodes/CN=system:node:{name}"), &format!("IP:{address}"));
        // In the controller's own folder, the next node's certificate takes this one's place.
        let mut node = host.clone();
        node.folder.push("node");
        std::fs::create_dir_all(node.folder.join("cni")).unwrap();
        ["kubelet", "admin"].iter().for_each(|user| pki.hand_out(user, &node));

        let containerd = format!(
            "version = 2
             disabled_plugins = ['io.containerd.internal.v1.opt']
             [plugins.'io.containerd.grpc.v1.cri']
             sandbox_image = '{BUSYBOX}'
             restrict_oom_score_adj = true
             disable_apparmor = true
             containerd.snapshotter = 'native'
             cni.bin_dir = '{}'
             cni.conf_dir = '/mnt/cni'",
            artifact("LAB_CNI_PLUGINS").display()
        );
        write(&node.folder.join("containerd.toml"), containerd);
        let kubelet = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": "ca.crt"}},
            "tlsCertFile": "kubelet.crt",
            "tlsPrivateKeyFile": "kubelet.key",
            "cgroupDriver": "cgroupfs",
            "failCgroupV1": false,
            "failSwapOn": false,
            "oomScoreAdj": 0,
            "resolvConf": "",
            "volumePluginDir": "/mnt/plugins",
            "evictionHard": {"memory.available": "0%", "nodefs.available": "0%", "imagefs.available": "0%"},
            "imageGCHighThresholdPercent": 100,
            "nodeStatusUpdateFrequency": "2s",
            "nodeStatusReportFrequency": "2s",
        });
        write(&node.folder.join("kubelet.yaml"), kubelet.to_string());

        crate::drops::note_guarded(&host, &node.folder);
        host.forward();
        // Loads conntrack, whose machine-wide limit the node's script then shields.
        host.nft("table ip lab { chain track { ct state new; }; }");
        host.sh(&format!("nft delete table ip lab; ip route add {SERVICE_RANGE} dev eth0"));
        let cgroup = format!("rolewall-lab-{}-{number}", std::process::id());
        let settings = [name, address, &cgroup, proxy_mode, kind];
        let mut command = vec![repository().join("tests/kubernetes-node")];
        command.extend(
            settings.map(PathBuf::from).into_iter().chain(["LAB_BUSYBOX_IMAGE", "LAB_IMAGE"].map(artifact)),
        );
        Self { init: Some(node.spawn(command)), host, number }
    }

    pub fn address(&self) -> &'static str {
        ADDRESSES[self.number]
    }

    pub fn pod_cidr(&self) -> String {
        format!("10.244.{}.0/24", self.number)
    }

    /// A bridge for the pods, VXLAN to the other node and masquerade, as Flannel has it; and kube-proxy.
    pub fn start_network(&self) {
        let (own, other) = (self.number, 1 - self.number);
        self.host.sh(&format!(
            "ip link add overlay up type vxlan id 1 remote {} dstport 8472 dev eth0
             ip address add 10.244.{own}.0/32 dev overlay
             ip route add 10.244.{other}.0/24 via 10.244.{other}.0 dev overlay onlink",
            ADDRESSES[other]
        ));
        self.host.set_bridge_netfilter(true);
        self.host.nft(
            "table ip cni {
                chain postrouting {
                    type nat hook postrouting priority srcnat + 1
                    ip saddr 10.244.0.0/16 ip daddr != 10.244.0.0/16 masquerade fully-random
                }
            }",
        );
        let bridge = json!({
            "type": "bridge", "isDefaultGateway": true, "hairpinMode": true, "mtu": 1450,
            "ipam": {"type": "host-local", "subnet": self.pod_cidr()},
        });
        let host_ports = json!({"type": "portmap", "capabilities": {"portMappings": true}});
        let folder = self.host.folder.join("node");
        write(
            &folder.join("cni/lab.conflist"),
            json!({"cniVersion": "0.4.0", "name": "lab", "plugins": [bridge, host_ports]}).to_string(),
        );
        write(&folder.join("start-proxy"), "");
    }

    /// `None` while no agent answers.
    pub fn metrics(&self) -> Option<Metrics> {
        self.host.http_get(9790, "/metrics").map(|(_, text)| Metrics::parse(&text))
    }

    pub fn metric(&self, series: &str) -> Option<f64> {
        self.metrics()?.0.get(series).copied()
    }

    /// Whether the agent says that its uplink has `backend`.
    pub fn runs(&self, backend: &str) -> bool {
        self.metric(&format!("rolewall_interface_info{{interface=\"eth0\",backend=\"{backend}\"}}")).is_some()
    }

    pub fn mount_bpffs(&self) {
        let namespaces = format!("/proc/{}/ns", self.init.as_ref().unwrap().id());
        self.host.sh(&format!(
            "nsenter --mount={namespaces}/mnt --pid={namespaces}/pid_for_children mount -t bpf bpf /sys/fs/bpf"
        ));
    }

    /// Each thing in the kernel or on the disk that has rolewall's name.
    pub fn traces(&self) -> String {
        let unshare = self.init.as_ref().unwrap().id();
        self.host.sh(&format!(
            "root=/proc/{unshare}/root
             {{ nft list tables; ip -d link; tc filter show dev eth0 ingress; ls $root/sys/fs/bpf $root/var/lib; }} |
                 grep -E 'rolewall|xdp' || true"
        )) + &self.boot_files()
    }

    /// The boot unit, the link that enables it, and the program that it runs.
    pub fn boot_files(&self) -> String {
        self.host.sh("find node/systemd -name 'rolewall*'; ls node/lib/rolewall/boot/*/rolewall 2>/dev/null | tail -n 1")
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.host.sh("tail -n 20 node/*.log node/log/pods/*/*/*.log || true"));
        }
        self.init = None;
        // A cgroup can only go once the last of its processes has.
        self.host.sh(
            "for attempt in $(seq 100); do
                 for cgroup in $(cat node/cgroups); do [ ! -e $cgroup ] || find $cgroup -depth -type d -delete || again=yes; done
                 [ -n \"$again\" ] || break
                 again=; sleep 0.1
             done",
        );
    }
}
