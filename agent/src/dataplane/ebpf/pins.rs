//! Our folder in bpffs, which keeps hooks and maps alive while no agent runs.

use std::fs::{self, DirBuilder};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, Map, MapData};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use super::sys;
use crate::host::unless_missing;

/// Every name that we pin starts with this prefix, since the folder may be shared.
const PREFIX: &str = "rolewall_";

#[derive(Clone)]
pub struct Pins(pub PathBuf);

impl Pins {
    pub fn create(&self) -> Result<()> {
        let folder = &self.0;
        let mount = std::path::absolute(folder)?.ancestors().find_map(|ancestor| statfs(ancestor).ok());
        ensure!(
            mount.is_some_and(|mount| mount.filesystem_type() == BPF_FS_MAGIC),
            "{folder:?} is not on a bpffs; run `mount -t bpf bpf /sys/fs/bpf`, or set --pin-dir"
        );
        let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
        created.with_context(|| {
            format!("cannot create {folder:?}; it takes root, under SELinux the type spc_t, and a name with no dots")
        })
    }

    /// Takes over what is pinned in another folder, unless this one is in use.
    pub fn move_from(&self, old: &Self) -> Result<()> {
        let names = if self.names()?.is_empty() { old.names()? } else { Vec::new() };
        for name in &names {
            self.create()?;
            fs::rename(old.path(name), self.path(name)).with_context(|| {
                format!(
                    "cannot take over the programs in {:?}; keep that --pin-dir, or uninstall from it first",
                    old.0
                )
            })?;
        }
        Ok(())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(format!("{PREFIX}{name}"))
    }

    pub fn names(&self) -> Result<Vec<String>> {
        if !self.0.is_dir() {
            return Ok(Vec::new());
        }
        let entries = fs::read_dir(&self.0).with_context(|| format!("cannot read {:?}", self.0))?;
        let ours = |entry: fs::DirEntry| Some(entry.file_name().to_str()?.strip_prefix(PREFIX)?.into());
        Ok(entries.flatten().filter_map(ours).collect())
    }

    /// A pinned map that holds one number, if it is there.
    pub fn open_word(&self, name: &str) -> Result<Option<Array<MapData, u32>>> {
        let path = self.path(name);
        let open = || Ok(Map::from_map_data(MapData::from_pin(&path)?)?.try_into()?);
        path.exists().then(open).transpose()
    }

    /// bpffs has no plain files, so a mark is a folder.
    pub fn mark(&self, name: &str) -> Result<()> {
        let path = self.path(name);
        fs::create_dir_all(&path).with_context(|| format!("cannot create {path:?}"))
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        remove(&self.path(name))
    }

    /// Removes our pins, and the folder too unless it is a mount point or holds anything else.
    pub fn remove_all(&self) -> Result<()> {
        self.names()?.iter().try_for_each(|name| self.remove(name))?;
        let _ = fs::remove_dir(&self.0);
        Ok(())
    }
}

/// An open descriptor for each pin. Deleting a pin then detaches and forgets nothing, and can be undone.
#[derive(Default)]
pub struct OpenPins(Vec<(PathBuf, OwnedFd)>);

impl OpenPins {
    pub fn all(pins: &Pins) -> Result<Self> {
        let paths = pins.names()?.into_iter().map(|name| pins.path(&name));
        Ok(Self(paths.filter_map(|path| sys::open_pin(&path).ok().map(|object| (path, object))).collect()))
    }

    pub fn are_all_pinned(&self) -> bool {
        self.0.iter().all(|(path, _)| path.exists())
    }

    /// Puts back the pins that were deleted, and closes all the descriptors.
    pub fn pin_again(&mut self, pins: &Pins) -> Result<()> {
        for (path, object) in std::mem::take(&mut self.0).into_iter().filter(|(path, _)| !path.exists()) {
            pins.create()?;
            sys::pin(object.as_fd(), &path).with_context(|| format!("cannot pin {path:?} again"))?;
        }
        Ok(())
    }
}

fn remove(path: &Path) -> Result<()> {
    let removed = if path.is_dir() { fs::remove_dir(path) } else { fs::remove_file(path) };
    unless_missing(removed).map(drop).with_context(|| format!("cannot remove {path:?}"))
}
