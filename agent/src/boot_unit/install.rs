//! Installing and removing the boot unit. It runs a copy of this program, and is skipped if that is gone.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};

use super::host::Host;
use crate::host::unless_missing;

pub const NAME: &str = "rolewall-restore.service";
const PACKAGED_UNIT: &str = include_str!("../../../deploy/debian/rolewall-restore.service");
const PACKAGED_PROGRAM: &str = "/usr/bin/rolewall";
/// This first line tells our unit from one that the host's owner wrote.
const HEADER: &str = "# Written by rolewall's chart. `rolewall uninstall` removes it.\n";
pub const WANTS: &str = "multi-user.target.wants";

/// A folder in the state folder. It holds a link to the program's copy in use, which is in one of two slots.
pub const COPIES: &str = "boot";
pub const CURRENT: &str = "current";
const SLOTS: [&str; 2] = ["a", "b"];

/// The host's paths of two folders that a container has under other names.
const STATE_ON_HOST: &str = "/var/lib/rolewall";
const UNITS_ON_HOST: &str = "/etc/systemd/system";

/// Installs the unit, or fails with the reason why a boot is not covered. `init` is the folder in /proc of
/// the host's first process.
///
/// Nothing is written where all is in place, so that a full disk takes nothing away.
pub fn install(state_dir: &Path, unit_dir: &Path, init: &Path) -> Result<()> {
    ensure!(unit_dir.is_dir(), "the host has no {UNITS_ON_HOST}, and the boot unit needs systemd");
    ensure!(!has_foreign_unit(unit_dir), "the host has a {NAME} of its own; remove it, and restart the pod");
    let host = Host::read(init)?;
    ensure!(
        !host.mounts_with(UNITS_ON_HOST, "ro"),
        "the host's {UNITS_ON_HOST} is read-only; make it writable, and restart the pod"
    );
    let is_noexec = statvfs(state_dir).is_ok_and(|mount| mount.flags().contains(FsFlags::ST_NOEXEC));
    ensure!(
        !is_noexec && !host.mounts_with(STATE_ON_HOST, "noexec"),
        "the host's {STATE_ON_HOST} is mounted noexec; mount it with exec, and restart the pod"
    );
    copy(&program_files()?, &state_dir.join(COPIES))
        .with_context(|| format!("cannot copy the program to the host's {STATE_ON_HOST}"))?;
    enable(unit_dir).with_context(|| format!("cannot write {NAME} in the host's {UNITS_ON_HOST}"))?;
    // This check comes last, since a host that has systemd's folders may well start it at its next boot.
    ensure!(
        host.init == "systemd",
        "the host was started by {:?}, and the boot unit needs systemd",
        host.init
    );
    Ok(())
}

/// Removes our unit and the copies of the program. The .deb's unit is left alone.
pub fn remove(state_dir: &Path, unit_dir: &Path) -> Result<()> {
    let (unit, link, copies) = (unit_dir.join(NAME), unit_dir.join(WANTS).join(NAME), state_dir.join(COPIES));
    // The link goes first, so that the unit never finds half a copy.
    let removed = unless_missing(fs::remove_file(copies.join(CURRENT)));
    removed
        .and_then(|_| unless_missing(fs::remove_dir_all(&copies)))
        .with_context(|| format!("cannot remove {copies:?}"))?;
    if is_ours(&unit) {
        let removed = unless_missing(fs::remove_file(link)).and_then(|_| fs::remove_file(&unit));
        removed.with_context(|| format!("cannot remove {unit:?}"))?;
    }
    Ok(())
}

fn is_ours(unit: &Path) -> bool {
    fs::read_to_string(unit).is_ok_and(|text| text.starts_with(HEADER))
}

/// The .deb's unit lies elsewhere, and shows here only by the link that enables it.
fn has_foreign_unit(unit_dir: &Path) -> bool {
    let unit = unit_dir.join(NAME);
    if unit.symlink_metadata().is_ok() {
        return !is_ours(&unit);
    }
    fs::read_link(unit_dir.join(WANTS).join(NAME)).is_ok_and(|target| target != Path::new("..").join(NAME))
}

/// This program, its loader and its libraries, each with its name in the copy.
fn program_files() -> Result<Vec<(String, PathBuf)>> {
    let program = std::env::current_exe()?;
    // The loader lists the libraries, as it does for `ldd`. Unlike /proc/self/maps, the list has the names
    // that the loader will look for.
    let listing = Command::new(&program).env("LD_TRACE_LOADED_OBJECTS", "1").output()?;
    ensure!(listing.status.success(), "cannot list the libraries of {program:?}; build it with glibc");
    let file = |line: &str| {
        let (file, _address) = line.trim().rsplit_once(" (")?;
        let (name, path) = file.split_once(" => ").unwrap_or((file, file));
        // Only the loader is listed by its path, and the vDSO has none.
        let name = if name.starts_with('/') { "loader" } else { name };
        path.starts_with('/').then(|| (name.into(), path.into()))
    };
    let listing = String::from_utf8(listing.stdout)?;
    Ok(listing.lines().filter_map(file).chain([("rolewall".into(), program)]).collect())
}

fn copy(files: &[(String, PathBuf)], copies: &Path) -> io::Result<()> {
    let current = copies.join(CURRENT);
    let is_copied = |(name, from): &(String, PathBuf)| {
        fs::read(current.join(name)).is_ok_and(|copy| fs::read(from).is_ok_and(|original| original == copy))
    };
    let [first, second] = SLOTS;
    let uses_second = fs::read_link(&current).is_ok_and(|slot| slot == Path::new(second));
    let (old, new) = if uses_second { (second, first) } else { (first, second) };
    let folder = copies.join(new);
    unless_missing(fs::remove_dir_all(&folder))?;
    if files.iter().all(is_copied) {
        return Ok(());
    }
    if let Err(error) = fill(&folder, files) {
        // Half a copy would take the room that the saved state needs.
        let _ = fs::remove_dir_all(&folder);
        return Err(error);
    }
    replace(&current, |draft| symlink(new, draft))?;
    unless_missing(fs::remove_dir_all(copies.join(old))).map(drop)
}

fn fill(folder: &Path, files: &[(String, PathBuf)]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    for (name, from) in files {
        fs::copy(from, folder.join(name))?;
        sync(&folder.join(name))?;
    }
    sync(folder)
}

fn enable(unit_dir: &Path) -> io::Result<()> {
    let copy = format!("{STATE_ON_HOST}/{COPIES}/{CURRENT}");
    let loader = format!("{copy}/loader");
    // SELinux lets systemd run nothing from /var/lib, but a service that starts in /usr/bin is unconfined.
    let has_selinux = unit_dir.join("../../selinux/config").exists();
    let launcher = if has_selinux { "/usr/bin/env " } else { "" };
    let start = format!("ExecStart={launcher}{loader} --library-path {copy} {copy}/rolewall");
    let text = PACKAGED_UNIT.replace(&format!("ExecStart={PACKAGED_PROGRAM}"), &start);
    let text = HEADER.to_owned() + &text.replace(PACKAGED_PROGRAM, &loader);
    let (unit, link) = (unit_dir.join(NAME), unit_dir.join(WANTS).join(NAME));
    if !fs::read_to_string(&unit).is_ok_and(|present| present == text) {
        replace(&unit, |draft| fs::write(draft, text).and_then(|()| sync(draft)))?;
    }
    if link.symlink_metadata().is_err() {
        fs::create_dir_all(unit_dir.join(WANTS))?;
        replace(&link, |draft| symlink(Path::new("..").join(NAME), draft))?;
    }
    Ok(())
}

/// After a crash, `path` is either as it was or as `make` left it.
fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let draft = path.with_extension("new");
    unless_missing(fs::remove_file(&draft))?;
    make(&draft)?;
    fs::rename(&draft, path)?;
    path.parent().map_or(Ok(()), sync)
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
