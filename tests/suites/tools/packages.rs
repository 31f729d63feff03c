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
    drops::note_guarded(node, "/sys/fs/bpf/rolewall".as_ref());
    let agent =
        node.spawn(format!("env {} {}", setting("Environment"), setting("ExecStart")).split_whitespace());
    wait_until("it is ready", || node.http_get(9790, "/readyz").is_some_and(|(status, _)| status == 200));
    scene.assert_protected();
    assert!(node.sh("rolewall status").split_whitespace().any(|word| word == "tc"));

    drop(agent);
    node.sh("dpkg --remove rolewall");
    scene.stranger.dial(node, CONTROLLER[0], 2379).assert_open();
    assert_eq!(node.sh("ls /sys/fs/bpf /var/lib | grep rolewall || true"), "");
}

#[test]
fn the_image_is_small_and_carries_its_notices() {
    let host = Lab::new().bare_host("builder");
    let (image, dist) = (artifact("LAB_IMAGE"), artifact("LAB_DEB").with_file_name(""));
    let debs = host.sh(&format!("ls {}*.deb", dist.display()));
    assert!(image.metadata().unwrap().len() < debs.lines().count() as u64 * (12 << 20));
    let image = image.display();
    // What `docker load` takes.
    host.sh(&format!(
        "tar -xf {image}; tar -xzf $(grep -o 'Layers\":..[^\"]*' manifest.json | cut -d'\"' -f3)"
    ));
    assert!(host.sh("chroot . /usr/bin/rolewall --version").starts_with("rolewall "));

    let json = |command: &str| serde_json::from_str::<serde_json::Value>(&host.sh(command)).unwrap();
    let index = json(&format!("skopeo inspect --raw oci-archive:{image}"));
    assert_eq!(index["manifests"].as_array().unwrap().len(), debs.lines().count());
    for deb in debs.lines() {
        let architecture = host.sh(&format!("dpkg-deb --field {deb} Architecture"));
        let architecture = architecture.trim();
        host.sh(&format!("skopeo --override-arch={architecture} copy --quiet oci-archive:{image} dir:copy"));
        let manifest = json("cat copy/manifest.json");
        let layer = manifest["layers"][0]["digest"].as_str().unwrap().trim_start_matches("sha256:");
        host.sh(&format!("mkdir {architecture}; tar -xzf copy/{layer} -C {architecture}"));

        let machines = host.sh(&format!(
            "find {architecture} -type f ! -name NOTICES | LC_ALL=C xargs readelf -h | grep Machine: | sort -u"
        ));
        let machine = if architecture == "amd64" { "X86-64" } else { "AArch64" };
        assert!(machines.lines().count() == 1 && machines.contains(machine), "{machines}");
        host.sh(&format!(
            "dpkg-deb --extract {deb} deb; cmp deb/usr/bin/rolewall {architecture}/usr/bin/rolewall"
        ));

        let notices = host.sh(&format!("cat {architecture}/usr/share/doc/rolewall/NOTICES"));
        let libraries =
            ["libc6", "libgcc-s1", "libmnl0", "libnftnl11"].map(|name| format!("{name}:{architecture}"));
        let others = ["aya v", "aya-ebpf v", "ring v", "GNU GENERAL PUBLIC LICENSE"].map(String::from);
        for name in libraries.iter().chain(&others) {
            assert!(notices.contains(name), "{name}");
        }
    }
}
