//! An image of one layer, as an archive that is both an OCI layout and what `docker load` reads.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use xshell::{Shell, cmd};

/// The same files make the same bytes.
const REPEATABLY: [&str; 5] = ["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--mode=a+rX,go-w"];

pub fn write(
    sh: &Shell,
    root: &Path,
    name: &str,
    entrypoint: &[&str],
    arguments: &[&str],
    to: &Path,
) -> Result<()> {
    let layout = sh.create_temp_dir()?;
    let layout = layout.path();
    let hash = |bytes: &[u8]| anyhow::Ok(cmd!(sh, "sha256sum").stdin(bytes).read()?[..64].to_owned());
    let store = |kind: &str, bytes: &[u8]| -> Result<(Value, String)> {
        let (hash, media_type) = (hash(bytes)?, format!("application/vnd.oci.image.{kind}"));
        let path = format!("blobs/sha256/{hash}");
        sh.write_file(layout.join(&path), bytes)?;
        Ok((json!({"mediaType": media_type, "digest": format!("sha256:{hash}"), "size": bytes.len()}), path))
    };

    let files =
        cmd!(sh, "tar --create --numeric-owner {REPEATABLY...} --directory {root} .").output()?.stdout;
    let compressed = sh.create_temp_dir()?;
    let compressed = compressed.path().join("layer");
    sh.write_file(&compressed, &files)?;
    let (layer, layer_path) =
        store("layer.v1.tar+gzip", &cmd!(sh, "gzip --no-name --stdout {compressed}").output()?.stdout)?;
    let config = json!({
        "architecture": super::architecture(),
        "os": "linux",
        "config": {"Entrypoint": entrypoint, "Cmd": arguments, "Env": ["PATH=/usr/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", hash(&files)?)]},
    });
    let (config, config_path) = store("config.v1+json", config.to_string().as_bytes())?;
    let kind = "application/vnd.oci.image.manifest.v1+json";
    let manifest = json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": [layer]});
    let (mut manifest, _) = store("manifest.v1+json", manifest.to_string().as_bytes())?;
    manifest["annotations"] =
        json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});

    for (file, content) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        ("index.json", json!({"schemaVersion": 2, "manifests": [manifest]})),
        ("manifest.json", json!([{"Config": config_path, "RepoTags": [name], "Layers": [layer_path]}])),
    ] {
        sh.write_file(layout.join(file), content.to_string())?;
    }
    let contents = ["oci-layout", "index.json", "manifest.json", "blobs"];
    Ok(cmd!(
        sh,
        "tar --create --numeric-owner {REPEATABLY...} --file {to} --directory {layout} {contents...}"
    )
    .quiet()
    .run()?)
}
