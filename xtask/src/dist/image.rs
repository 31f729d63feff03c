//! An image with one layer for each architecture, as an archive that is both an OCI layout and what
//! `docker load` reads.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};
use xshell::{Shell, cmd};

use crate::architecture::{Architecture, NATIVE};

/// The same files make the same bytes.
const REPEATABLY: [&str; 5] = ["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--mode=a+rX,go-w"];

/// An image of `root`, for this machine's architecture.
pub fn write(
    sh: &Shell,
    root: &Path,
    name: &str,
    entrypoint: &[&str],
    arguments: &[&str],
    to: &Path,
) -> Result<()> {
    write_for_each(sh, &[(NATIVE, root.into())], name, entrypoint, arguments, to)
}

pub fn write_for_each(
    sh: &Shell,
    roots: &[(Architecture, PathBuf)],
    name: &str,
    entrypoint: &[&str],
    arguments: &[&str],
    to: &Path,
) -> Result<()> {
    let layout = sh.create_temp_dir()?;
    let layout = layout.path();
    let hash = |bytes: &[u8]| anyhow::Ok(cmd!(sh, "sha256sum").stdin(bytes).read()?[..64].to_owned());
    let store = |kind: &str, bytes: &[u8]| -> Result<(Value, String)> {
        let hash = hash(bytes)?;
        let path = format!("blobs/sha256/{hash}");
        sh.write_file(layout.join(&path), bytes)?;
        let digest = format!("sha256:{hash}");
        Ok((json!({"mediaType": media_type(kind), "digest": digest, "size": bytes.len()}), path))
    };
    let store_document = |kind: &str, mut document: Value| {
        document["schemaVersion"] = 2.into();
        document["mediaType"] = media_type(kind).into();
        anyhow::Ok(store(kind, document.to_string().as_bytes())?.0)
    };

    let (mut manifests, mut for_docker) = (Vec::new(), Vec::new());
    for (architecture, root) in roots {
        let files =
            cmd!(sh, "tar --create --numeric-owner {REPEATABLY...} --directory {root} .").output()?.stdout;
        let (layer, layer_path) = store("layer.v1.tar+gzip", &gzip(sh, &files)?)?;
        let config = json!({
            "architecture": architecture.name,
            "os": "linux",
            "config": {"Entrypoint": entrypoint, "Cmd": arguments, "Env": ["PATH=/usr/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", hash(&files)?)]},
        });
        let (config, config_path) = store("config.v1+json", config.to_string().as_bytes())?;
        let mut manifest = store_document("manifest.v1+json", json!({"config": config, "layers": [layer]}))?;
        manifest["platform"] = json!({"architecture": architecture.name, "os": "linux"});
        manifests.push(manifest);
        // Docker's own format has room for one architecture under a name.
        if *architecture == NATIVE {
            for_docker.push(json!({"Config": config_path, "RepoTags": [name], "Layers": [layer_path]}));
        }
    }
    let mut index = store_document("index.v1+json", json!({"manifests": manifests}))?;
    index["annotations"] =
        json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});

    for (file, content) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        ("index.json", json!({"schemaVersion": 2, "manifests": [index]})),
        ("manifest.json", for_docker.into()),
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

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}

fn gzip(sh: &Shell, bytes: &[u8]) -> Result<Vec<u8>> {
    let folder = sh.create_temp_dir()?;
    let file = folder.path().join("layer");
    sh.write_file(&file, bytes)?;
    Ok(cmd!(sh, "gzip --no-name --stdout {file}").output()?.stdout)
}
