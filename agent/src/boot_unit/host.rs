//! Reads the host's init system and mounts from its first process.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

pub struct Host {
    /// The name of the host's first process.
    pub init: String,
    /// The host's mount table. A runtime may give a container the same folders with other options.
    mounts: String,
}

impl Host {
    pub fn read(process: &Path) -> Result<Self> {
        let read = |name| {
            let path = process.join(name);
            let bytes = fs::read(&path).with_context(|| format!("cannot read {path:?}"))?;
            anyhow::Ok(String::from_utf8_lossy(&bytes).trim_end().to_owned())
        };
        Ok(Self { init: read("comm")?, mounts: read("mounts")? })
    }

    /// Whether the mount that holds `path` has `option`.
    pub fn mounts_with(&self, path: &str, option: &str) -> bool {
        let mounts = self.mounts.lines().filter_map(|line| {
            let fields: Vec<_> = line.split(' ').collect();
            let [_device, mount_point, _kind, options, ..] = fields[..] else { return None };
            Path::new(path).starts_with(mount_point).then_some((mount_point, options))
        });
        // Of several mounts on one folder, this takes the last, which is on top.
        let innermost = mounts.max_by_key(|(mount_point, _)| mount_point.len());
        innermost.is_some_and(|(_, options)| options.split(',').any(|found| found == option))
    }
}
