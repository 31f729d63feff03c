//! etcd's port is closed from the first packet of a boot.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rolewall_lab::traffic::at;
use rolewall_lab::vm::MAC;
use rolewall_lab::*;
use socket2::{Domain, Socket, Type};

use crate::agent::{POLICY_FILE, Service};
use crate::{ETCD, Site, assert_open};

const PAUSE: Duration = Duration::from_millis(25);

#[test]
fn the_deb_covers_a_boot() {
    let site = Site::new();
    let vm = &site.vm;
    assert_eq!(vm.sh("stat --file-system --format=%T /sys/fs/cgroup"), "cgroup2fs");

    // With no policy there is nothing to start.
    let service = Service::install(vm);
    vm.sh("systemctl start rolewall");
    assert_eq!(property(&site, "rolewall", "ActiveState"), "inactive");
    assert_open(&site.stranger, CONTROLLER[0], ETCD);

    // Debian's nftables.service flushes every table, at each boot and each shutdown.
    vm.sh("systemctl enable --now nftables");
    vm.write(POLICY_FILE, EXAMPLE_POLICY);
    vm.sh("systemctl enable --now rolewall");
    service.wait_until_ready();
    site.assert_protected();
    wait_for_saved_state(&site);

    assert_eq!(service.metrics().get("rolewall_boot_covered"), 1.0);
    assert_covers_a_reboot(&site);
    service.wait_until_ready();
    assert_eq!(service.placement().0, "tc");
    site.assert_protected();
    for unit in ["rolewall", "rolewall-restore"] {
        assert_eq!(property(&site, unit, "LimitMEMLOCK"), "infinity");
    }

    // The saved policy outlives its file, and the agent is there to say so.
    vm.sh(&format!("systemctl stop rolewall; rm {POLICY_FILE}; systemctl start rolewall"));
    assert_eq!(property(&site, "rolewall", "ActiveState"), "active");
    wait_until("the agent reports the missing policy", || {
        service.get("/metrics").is_some() && service.status().to_string().contains("holds no policy")
    });
    site.assert_protected();

    vm.sh("dpkg --remove rolewall");
    assert_open(&site.stranger, CONTROLLER[0], ETCD);
    assert_eq!(vm.sh("find /sys/fs/bpf /var/lib /etc/systemd/system -maxdepth 2 -name 'rolewall*'"), "");
}

#[test]
fn the_charts_unit_covers_a_boot() {
    let site = Site::new();
    let vm = &site.vm;
    vm.share(&artifact("LAB_IMAGE"));
    site.lab.switch.sh("mkdir layers image; tar -xf rolewall-image*.tar -C layers
         tar -xzf layers/$(grep -o 'Layers\":..[^\"]*' layers/manifest.json | cut -d'\"' -f3) -C image");
    vm.sh("cp -r /lab/image /image; mkdir /var/lib/rolewall");
    vm.write("/image/policy.yaml", EXAMPLE_POLICY);

    // The containers of the chart's DaemonSet, with their mounts and their capabilities.
    let container = "mkdir -p /run/boot-unit; systemd-run --setenv=ROLEWALL_BOOT_OUTCOME=/boot-unit/outcome \
                     -p RootDirectory=/image -p MountAPIVFS=yes -p NoNewPrivileges=yes \
                     -p BindPaths=/var/lib/rolewall:/host/state -p BindPaths=/run/boot-unit:/boot-unit";
    let init_container = |action: &str| {
        vm.sh(&format!(
            "{container} --wait -p BindPaths=/etc:/host/etc -p BindReadOnlyPaths=/proc/1:/host/init \
             -p CapabilityBoundingSet= /usr/bin/rolewall boot-unit {action} \
             --state-dir=/host/state --unit-dir=/host/etc/systemd/system --init-dir=/host/init"
        ))
    };
    let start_pod = || {
        init_container("install");
        vm.sh(&format!(
            "{container} -p BindPaths=/sys/fs/bpf:/host/bpf \
             -p 'CapabilityBoundingSet=CAP_NET_ADMIN CAP_BPF CAP_PERFMON' /usr/bin/rolewall agent \
             --policy=/policy.yaml --state-dir=/host/state --pin-dir=/host/bpf/rolewall"
        ));
        Service(vm).wait_until_ready();
        assert_eq!(Service(vm).metrics().get("rolewall_boot_covered"), 1.0);
    };
    start_pod();
    site.assert_protected();
    wait_for_saved_state(&site);

    // No kubelet starts the pod again, so the unit is all that the host has.
    assert_covers_a_reboot(&site);
    site.assert_protected();
    let leaks = leaks_during(&site, start_pod);
    assert_eq!(leaks, [0, 0], "the agent left a gap as it took over");

    // The probes can tell: with no unit, they get in.
    init_container("remove");
    let leaks = leaks_during(&site, || vm.reboot());
    assert!(leaks.iter().all(|&count| count > 0), "{leaks:?}");
}

#[track_caller]
fn assert_covers_a_reboot(site: &Site) {
    let leaks = leaks_during(site, || site.vm.reboot());
    assert_eq!(leaks, [0, 0]);

    // An agent that happened to win the race would prove nothing.
    let log = site.vm.sh("journalctl --boot --output=cat --unit=rolewall-restore");
    assert!(log.contains("Restored cluster"), "{log}");
    let time = |unit, name| property(site, unit, name).parse::<u64>().unwrap();
    let restored = time("rolewall-restore", "ActiveEnterTimestampMonotonic");
    assert!(restored > 0 && restored <= time("network-pre.target", "ActiveEnterTimestampMonotonic"));
    assert!(time("etcd-stand-in", "ActiveEnterTimestampMonotonic") < restored);
    assert_eq!(site.vm.sh("systemctl --failed --no-legend"), "");
    assert!(!site.vm.sh("journalctl --boot _PID=1").contains("ordering cycle"));
}

fn property(site: &Site, unit: &str, name: &str) -> String {
    site.vm.sh(&format!("systemctl show --value --property={name} {unit}"))
}

fn wait_for_saved_state(site: &Site) {
    wait_until("the state is saved", || site.vm.try_sh("test -e /var/lib/rolewall/state.json").is_ok());
}

/// The stranger and the friend send SYNs to etcd's port throughout `action`, and on until the friend's are
/// answered. Returns how many packets the stranger got from that port, resets too, in IPv4 and in IPv6.
fn leaks_during(site: &Site, action: impl FnOnce()) -> [u64; 2] {
    let Site { friend, stranger, .. } = site;
    for host in [friend, stranger] {
        // No probe waits for the VM to say where it is.
        for address in CONTROLLER {
            host.sh(&format!("ip neighbour replace {address} lladdr {MAC} dev eth0"));
        }
        count_answers_anew(host);
    }
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                for host in [stranger, friend] {
                    CONTROLLER.into_iter().for_each(|address| send_syn(host, address));
                }
                std::thread::sleep(PAUSE);
            }
        });
        // The prober must end even if the action panics.
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            action();
            count_answers_anew(friend);
            wait_until("the friend is answered", || answers(friend).iter().all(|&count| count >= 20));
        }));
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
    answers(stranger)
}

fn send_syn(client: &Host, address: &str) {
    let to = at(address, ETCD);
    let socket = client.enter(|| Socket::new(Domain::for_address(to), Type::STREAM, None)).unwrap();
    socket.set_nonblocking(true).unwrap();
    let error = socket.connect(&to.into()).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EINPROGRESS));
}

fn count_answers_anew(host: &Host) {
    host.nft(&format!(
        "flush ruleset
         table inet answers {{
             counter v4 {{}}
             counter v6 {{}}
             chain prerouting {{
                 type filter hook prerouting priority raw
                 meta nfproto ipv4 tcp sport {ETCD} counter name v4
                 meta nfproto ipv6 tcp sport {ETCD} counter name v6
             }}
         }}"
    ));
}

fn answers(host: &Host) -> [u64; 2] {
    ["v4", "v6"].map(|counter| {
        let listing = host.sh(&format!("nft --json list counter inet answers {counter}"));
        let listing: serde_json::Value = serde_json::from_str(&listing).unwrap();
        listing["nftables"][1]["counter"]["packets"].as_u64().unwrap()
    })
}
