//! What the agent does to a NIC's driver. It reads a real API server, as only then can it roll back.

use std::time::Duration;

use rolewall_lab::kubernetes::{Pki, repository, start_api_server, start_etcd};
use rolewall_lab::vm::{LINK, Nic, TAP, Vm};
use rolewall_lab::*;

use crate::agent::Service;
use crate::{ETCD, assert_closed, assert_open};

/// About what a gigabit PHY takes to negotiate. QEMU's takes half a second.
const NEGOTIATION: Duration = Duration::from_secs(5);

/// The only Node, so its turn at XDP comes at once, while its first policy is on trial.
const NODE: &str = "
apiVersion: v1
kind: Node
metadata: {name: worker-a}
status: {addresses: [{type: InternalIP, address: 10.20.1.1}, {type: InternalIP, address: 'fd20::1:1'}]}
";

/// The .deb's unit, made to read the cluster.
const FROM_THE_CLUSTER: &str = "
[Unit]
ConditionPathExists=
[Service]
UnsetEnvironment=ROLEWALL_POLICY
Environment=KUBECONFIG=/lab/admin.kubeconfig
";

#[test]
fn igb_is_reset_only_by_choosing_xdp() {
    let worker = Worker::new(Nic::Igb);
    worker.assert_defaults_touch_no_driver();

    let (vm, service) = (&worker.vm, worker.service());
    worker.start_with_no_policy(Backend::Xdp);
    let before = carrier_changes(vm);
    worker.apply(&worker_policy(&[]));
    vm.sh(&format!("until [ $(< /sys/class/net/{LINK}/carrier_changes) != {before} ]; do sleep 0.02; done"));
    vm.set_link(false);
    std::thread::sleep(NEGOTIATION);
    vm.set_link(true);

    worker.wait_until_enforcing();
    // The loop takes a second policy only once the trial of the first is over.
    worker.revise();
    let log = service.log();
    assert!(!log.contains("rolled back") && !log.contains("out of reach"), "{log}");
    assert!(!log.contains("this node's turn"), "the reset came after the trial: {log}");
    assert_eq!(service.metrics().get("rolewall_rejections_total{source=\"policy\"}"), 0.0);
    assert_eq!(carrier_changes(vm), before + 2, "the link went down once, and came up");
    worker.assert_a_restart_keeps_xdp();
}

#[test]
fn virtio_loses_offloads_only_by_choosing_xdp() {
    let worker = Worker::new(Nic::Virtio);
    let takes_large_segments = || offloads(&worker.vm).contains("tap: tcp-segmentation-offload: on");
    assert!(takes_large_segments());
    worker.assert_defaults_touch_no_driver();

    worker.start_with_no_policy(Backend::Xdp);
    worker.apply(&worker_policy(&[]));
    worker.wait_until_enforcing();
    assert!(!takes_large_segments(), "XDP costs virtio nothing, or this test cannot see it");
    worker.assert_a_restart_keeps_xdp();
}

/// A worker in a VM, and its cluster's control plane.
struct Worker {
    vm: Vm,
    controller: Host,
    stranger: Host,
    _control_plane: [Process; 2],
}

impl Worker {
    fn new(nic: Nic) -> Self {
        let lab = Lab::new();
        let (controller, stranger) =
            (lab.machine("controller-a", CONTROLLER), lab.machine("stranger", OUTSIDER));
        Pki::new(&controller).hand_out("admin", &lab.switch);
        let _control_plane = [start_etcd(&controller), start_api_server(&controller)];
        let worker = Self { vm: lab.vm("worker-a", WORKER, nic), controller, stranger, _control_plane };

        worker.apply(&std::fs::read_to_string(repository().join("deploy/chart/files/crd.yaml")).unwrap());
        worker.apply(NODE);
        worker.vm.write("/etc/systemd/system/rolewall.service.d/cluster.conf", FROM_THE_CLUSTER);
        Service::install(&worker.vm);
        worker
    }

    fn service(&self) -> Service<'_> {
        Service(&self.vm)
    }

    fn kubectl(&self, arguments: &str) {
        self.controller.sh(&format!("HOME=. kubectl --kubeconfig=admin.kubeconfig {arguments}"));
    }

    fn apply(&self, manifest: &str) {
        write(&self.controller.folder.join("manifest.yaml"), manifest);
        self.kubectl("apply --validate=false --filename=manifest.yaml");
    }

    /// So that the next policy is the node's first.
    fn start_with_no_policy(&self, backend: Backend) {
        self.vm.sh("systemctl stop rolewall; rolewall uninstall");
        self.kubectl("delete rolepolicies --all");
        self.service().enforce_with(backend);
        assert_open(&self.stranger, WORKER[0], ETCD);
    }

    fn wait_until_enforcing(&self) {
        wait_until("the agent enforces", || self.service().metrics().get("rolewall_enforcing") == 1.0);
        self.assert_protected();
    }

    #[track_caller]
    fn assert_protected(&self) {
        for address in WORKER {
            assert_open(&self.controller, address, ETCD);
            assert_closed(&self.stranger, address, ETCD);
        }
    }

    fn revise(&self) {
        let before = self.service().revision();
        self.apply(&worker_policy(&["name: dns, from: [nodes], ports: [53/udp]"]));
        wait_until("the new policy is in force", || self.service().revision() != before);
    }

    fn assert_defaults_touch_no_driver(&self) {
        let vm = &self.vm;
        assert_open(&self.stranger, WORKER[0], ETCD);
        let before = (carrier_changes(vm), offloads(vm));
        self.start_with_no_policy(Backend::Auto);
        self.apply(&worker_policy(&[]));
        self.wait_until_enforcing();
        assert_eq!((carrier_changes(vm), offloads(vm)), before);
        assert_eq!(self.service().placement().0, "tc");

        self.revise();
        self.service().enforce_with(Backend::Auto);
        self.assert_protected();
        vm.sh("systemctl stop rolewall; rolewall uninstall");
        assert_eq!((carrier_changes(vm), offloads(vm)), before);
    }

    fn assert_a_restart_keeps_xdp(&self) {
        let vm = &self.vm;
        let before = (xdp_program(vm), carrier_changes(vm));
        self.service().enforce_with(Backend::Xdp);
        self.wait_until_enforcing();
        assert_eq!((xdp_program(vm), carrier_changes(vm)), before);
    }
}

/// Lets the controller reach the worker's echo server.
fn worker_policy(more: &[&str]) -> String {
    policy(&[&["name: echo, roles: [worker], from: [controller], ports: [2379/tcp]"], more].concat())
}

fn carrier_changes(vm: &Vm) -> u32 {
    vm.sh(&format!("cat /sys/class/net/{LINK}/carrier_changes")).parse().unwrap()
}

/// What virtio tells the hypervisor to stop doing shows on the tap, and not in the VM.
fn offloads(vm: &Vm) -> String {
    let of_tap = vm.switch.sh(&format!("ethtool --show-features {TAP} | sed 's/^/tap: /'"));
    of_tap + &vm.sh(&format!("ethtool --show-features {LINK}"))
}

/// The id of the program that the driver itself runs.
fn xdp_program(vm: &Vm) -> u64 {
    const NATIVE: u64 = 1;
    let link: serde_json::Value =
        serde_json::from_str(&vm.sh(&format!("ip -json link show {LINK}"))).unwrap();
    assert_eq!(link[0]["xdp"]["mode"], NATIVE, "{link}");
    link[0]["xdp"]["prog"]["id"].as_u64().unwrap()
}
