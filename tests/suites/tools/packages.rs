//! What `cargo xtask dist` makes, and what the chart renders.

use nix::mount::{MsFlags, mount};
use rolewall_lab::kubernetes::repository;
use rolewall_lab::*;

/// What is written there ends with this thread.
fn overlay_the_system(node: &Host) {
    for folder in ["/etc", "/usr", "/var"] {
        let layers = node.sh(&format!("mkdir -p upper{folder} work{folder}; echo -n upperdir=$PWD/upper{folder},workdir=$PWD/work{folder}"));
        mount(
            Some("overlay"),
            folder,
            Some("overlay"),
            MsFlags::empty(),
            Some(&*format!("lowerdir={folder},{layers}")),
        )
        .unwrap();
    }
}

#[test]
fn the_deb_installs_enforces_and_leaves_nothing() {
    let scene = Scene::new();
    let node = &scene.node;
    overlay_the_system(node);
    node.sh(&format!("dpkg --install {}", artifact("LAB_DEB").display()));
    assert!(
        node.sh("bash -c '. /usr/share/bash-completion/completions/rolewall; complete -p rolewall'")
            .contains("_rolewall")
    );
    assert_eq!(node.sh("systemd-analyze verify /lib/systemd/system/rolewall*.service 2>&1"), "");

    node.sh("systemctl --root=/ enable rolewall.service");
    assert_eq!(node.sh("systemctl --root=/ is-enabled rolewall-restore.service"), "enabled\n");

    // As its unit would start it, with the default folders.
    write("/etc/rolewall/policies/cluster.yaml".as_ref(), EXAMPLE_POLICY);
    let setting = |key| node.sh(&format!("sed -n 's/^{key}=//p' /lib/systemd/system/rolewall.service"));
    let agent =
        node.spawn(format!("env {} {}", setting("Environment"), setting("ExecStart")).split_whitespace());
    wait_until("it is ready", || node.http_get(9790, "/readyz").is_some_and(|(status, _)| status == 200));
    scene.assert_protected();
    assert!(node.sh("rolewall status").contains("xdp"));

    drop(agent);
    node.sh("dpkg --remove rolewall");
    scene.stranger.dial(node, CONTROLLER[0], 2379).assert_open();
    assert_eq!(node.sh("ls /sys/fs/bpf /var/lib | grep rolewall || true"), "");
}

#[test]
fn the_charts_boot_unit_needs_nothing_of_the_host() {
    const UNIT: &str = "/etc/systemd/system/rolewall-restore.service";
    let node = Lab::new().bare_host("node");
    overlay_the_system(&node);
    let rolewall = binary().display().to_string();
    let install = format!("setpriv --bounding-set=-all --inh-caps=-all {rolewall} boot-unit install");
    node.sh(&install);
    // A damaged copy is replaced, and only one is kept.
    node.sh(&format!("echo > /var/lib/rolewall/boot/current/libnftnl.so.11; {install}; {install}"));
    assert_eq!(node.sh("ls /var/lib/rolewall/boot").lines().count(), 2);
    assert_eq!(node.sh(&format!("systemd-analyze verify {UNIT} 2>&1")), "");
    assert_eq!(node.sh("systemctl --root=/ is-enabled rolewall-restore.service"), "enabled\n");

    let setting = |key| node.sh(&format!("sed -n 's/^{key}=//p' {UNIT}")).trim().to_owned();
    node.sh("mkdir -p root/var/lib; cp -a /var/lib/rolewall root/var/lib");
    let help = node.sh(&format!("chroot root {} --help", setting("ExecStart")));
    assert!(help.contains("Usage: rolewall restore"), "{help}");
    let condition = setting("ConditionFileIsExecutable");
    assert!(condition.starts_with("/var/lib/rolewall/") && setting("ExecStart").starts_with(&condition));

    node.sh(&format!("{rolewall} uninstall"));
    assert_eq!(node.sh("find /etc/systemd/system /var/lib -maxdepth 2 -name 'rolewall*'"), "");

    // A unit that the host's owner has masked stays so.
    let refusal = node.sh(&format!("ln -s /dev/null {UNIT}; {rolewall} uninstall; ! {install} 2>&1"));
    assert!(refusal.contains("of its own"), "{refusal}");
}

#[test]
fn the_image_is_small_and_carries_its_notices() {
    let host = Lab::new().bare_host("builder");
    let image = artifact("LAB_IMAGE");
    assert!(image.metadata().unwrap().len() < 12 << 20);
    host.sh(&format!(
        "tar -xf {}; tar -xzf $(grep -o 'Layers\":..[^\"]*' manifest.json | cut -d'\"' -f3)",
        image.display()
    ));
    assert!(host.sh("chroot . /usr/bin/rolewall --version").starts_with("rolewall "));
    let notices = host.sh("cat usr/share/doc/rolewall/NOTICES");
    assert!(
        ["aya v", "aya-ebpf v", "ring v", "libnftnl11", "GNU GENERAL PUBLIC LICENSE"]
            .iter()
            .all(|name| notices.contains(name))
    );
}

#[test]
fn the_alerts_fire_when_they_should() {
    let rules = repository().join("deploy/tests/alerts.yaml");
    assert!(
        Lab::new()
            .switch
            .sh(&format!("promtool test rules {} 1>&2; echo passed", rules.display()))
            .contains("passed")
    );
}

#[test]
fn the_chart_renders_its_values_and_refuses_others() {
    let host = Lab::new().switch;
    let chart = repository().join("deploy/chart").display().to_string();
    let render = |settings: &str| {
        host.sh(&format!("HOME=. helm template x {chart} --kube-version 1.34.0 {settings} 2>&1 || true"))
    };
    host.sh(&format!("HOME=. helm lint --strict {chart} --kube-version 1.34.0"));

    let rendered = render(
        "--set 'labels.team=a: b,imagePullSecrets[0].name=registry,namespace.name=fw,agent.interfaces={bond*,eth0}' \
         --set-string image.tag=7 --set monitoring.podMonitor=true,monitoring.prometheusRule=true,monitoring.dashboard=true",
    );
    for (text, times) in [
        ("kind: PodMonitor", 1),
        ("alert: Rolewall", 7),
        ("grafana_dashboard", 1),
        ("- name: registry", 3),
        ("image: \"localhost/rolewall:7\"", 3),
        ("readOnlyRootFilesystem: true", 3),
        ("value: \"bond*,eth0\"", 1),
    ] {
        assert_eq!(rendered.matches(text).count(), times, "{text}\n{rendered}");
    }
    let objects: Vec<_> = rendered.split("\n---\n").collect();
    assert!(objects.len() > 15 && objects.iter().all(|object| object.contains("team: 'a: b'")), "{rendered}");
    assert!(!render("").contains("monitoring.coreos.com"));
    assert!(!render("").contains("name: boot-unit"));
    for (value, action) in [("true", "install"), ("remove", "remove")] {
        let rendered = render(&format!("--set agent.restoreAtBoot={value}"));
        assert!(rendered.contains(&format!("args: [boot-unit, {action}, ")), "{rendered}");
    }
    for wrong in ["agent.backend=ebpf", "loglevel=debug", "image.digest=latest"] {
        assert!(render(&format!("--set {wrong}")).contains("don't meet the specifications"), "{wrong}");
    }
}
