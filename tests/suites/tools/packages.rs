//! What `cargo xtask dist` makes.

use nix::mount::{MsFlags, mount};
use rolewall_lab::*;

/// What is written there ends with this thread.
pub fn overlay_the_system(node: &Host) {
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
