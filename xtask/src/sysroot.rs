//! Where a program's libraries come from: this machine, or Debian's packages for another architecture.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::apt::DEBIAN_12;
use crate::architecture::{Architecture, NATIVE};
use crate::setup;

/// In an unpacked sysroot, the packages that it was made from.
const ARCHIVES: &str = "var/cache/apt/archives";

pub struct Sysroot {
    pub architecture: Architecture,
    pub folder: PathBuf,
}

/// The Debian package that a library is from.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Package {
    pub name: String,
    pub source: String,
    pub version: String,
}

impl Sysroot {
    pub fn native() -> Self {
        Self { architecture: NATIVE, folder: "/".into() }
    }

    /// Unpacks packages of Debian 12, with all that they depend on, unless that has been done.
    pub fn unpack(sh: &Shell, architecture: Architecture, name: &str, packages: &[&str]) -> Result<Self> {
        let folder = setup::unpacked(sh, &format!("{}-{name}", architecture.name), |files| {
            let archives = sh.create_dir(files.join(ARCHIVES))?;
            for archive in setup::open_apt(sh, DEBIAN_12, architecture)?.download_with_needs(packages)? {
                cmd!(sh, "dpkg-deb --extract {archive} {files}").quiet().run()?;
                sh.copy_file(archive, &archives)?;
            }
            // An absolute link would lead to this machine's files.
            for link in cmd!(sh, "find {files} -type l -lname '/*'").read()?.lines() {
                let target = files.join(std::fs::read_link(link)?.strip_prefix("/")?);
                cmd!(sh, "ln --symbolic --relative --force --no-target-directory {target} {link}")
                    .quiet()
                    .run()?;
            }
            Ok(())
        })?;
        Ok(Self { architecture, folder })
    }

    /// Copies a program to `to` under `root`, and the libraries that it loads, which it returns.
    pub fn install(&self, sh: &Shell, program: &Path, root: &Path, to: &str) -> Result<BTreeSet<PathBuf>> {
        let libraries = self.libraries(sh, program)?;
        for library in &libraries {
            install(sh, library, &root.join(library.strip_prefix(&self.folder)?))?;
        }
        install(sh, program, &root.join(to))?;
        Ok(libraries)
    }

    fn libraries(&self, sh: &Shell, program: &Path) -> Result<BTreeSet<PathBuf>> {
        if self.architecture == NATIVE {
            let listing = cmd!(sh, "ldd {program}").ignore_status().ignore_stderr().read()?;
            return Ok(listing
                .split_whitespace()
                .filter(|word| word.starts_with('/'))
                .map(PathBuf::from)
                .collect());
        }
        // `ldd` would have to run the program's loader.
        let (mut libraries, mut unread) = (BTreeSet::<PathBuf>::new(), vec![program.to_owned()]);
        while let Some(file) = unread.pop() {
            let headers = cmd!(sh, "readelf --program-headers --dynamic {file}").env("LC_ALL", "C").read()?;
            let after =
                |start| headers.lines().filter_map(move |line| line.split_once(start)?.1.strip_suffix(']'));
            let loader = after("[Requesting program interpreter: /").map(|path| Ok(self.folder.join(path)));
            for library in loader.chain(after("Shared library: [").map(|name| self.library(name))) {
                let library = library?;
                // libc names the loader again, without its folder.
                if libraries.iter().all(|known| known.file_name() != library.file_name()) {
                    libraries.insert(library.clone());
                    unread.push(library);
                }
            }
        }
        Ok(libraries)
    }

    fn library(&self, name: &str) -> Result<PathBuf> {
        let places =
            ["lib", "usr/lib"].map(|lib| self.folder.join(lib).join(self.architecture.triplet()).join(name));
        places
            .into_iter()
            .find(|place| place.exists())
            .with_context(|| format!("{:?} has no {name}", self.folder))
    }

    pub fn package_of(&self, sh: &Shell, library: &Path) -> Result<Package> {
        // A package may know it under /lib or /usr/lib, and a cross compiler has files of the same name.
        let name = library.canonicalize()?.file_name().context("no name")?.to_owned();
        let file = format!("/{}/{}", self.architecture.triplet(), name.display());
        let format = "--showformat=${Package} ${source:Package} ${source:Version}";
        let fields = if self.architecture == NATIVE {
            let owners = cmd!(sh, "dpkg-query --search *{file}").read()?;
            let name = owners.split(':').next().context("no package")?;
            let architecture = NATIVE.name;
            cmd!(sh, "dpkg-query --show {format} {name}:{architecture}").read()?
        } else {
            let holds_it = |archive: &PathBuf| {
                let contents = cmd!(sh, "dpkg-deb --contents {archive}").read();
                contents.is_ok_and(|contents| {
                    contents.lines().any(|line| line.starts_with('-') && line.ends_with(&file))
                })
            };
            let archive = sh.read_dir(self.folder.join(ARCHIVES))?.into_iter().find(holds_it);
            let archive = archive.with_context(|| format!("no package holds {library:?}"))?;
            cmd!(sh, "dpkg-deb --show {format} {archive}").read()?
        };
        let fields: Vec<_> = fields.split(' ').map(String::from).collect();
        let [name, source, version] = fields.try_into().ok().context("dpkg gave other fields")?;
        Ok(Package { name, source, version })
    }
}

pub fn install(sh: &Shell, from: &Path, to: &Path) -> Result<()> {
    sh.create_dir(to.parent().context("no folder")?)?;
    Ok(sh.copy_file(from, to)?)
}
