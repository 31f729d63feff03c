//! Downloading Debian's packages, of any release and architecture, without touching the machine's own.

use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::Result;
use xshell::{Cmd, Shell};

use crate::architecture::Architecture;

pub const DEBIAN_11: &str = "bullseye";
pub const DEBIAN_12: &str = "bookworm";

/// It keeps its own lists, and takes nothing to be installed.
pub struct Apt<'a> {
    sh: &'a Shell,
    settings: Vec<String>,
    downloads: PathBuf,
}

impl<'a> Apt<'a> {
    pub fn open(sh: &'a Shell, release: &str, architecture: Architecture) -> Result<Self> {
        let home = sh.current_dir().join(format!("target/debian/apt/{release}-{}", architecture.name));
        let (sources, downloads) = (home.join("sources.list"), home.join("downloads"));
        let source = "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org";
        sh.write_file(
            &sources,
            format!("{source}/debian {release} main\n{source}/debian-security {release}-security main\n"),
        )?;
        sh.remove_path(&downloads)?;
        let settings = [
            ("Dir::Etc::SourceList", sources),
            ("Dir::Etc::SourceParts", sh.create_dir(home.join("no-sources"))?),
            ("Dir::State::Lists", sh.create_dir(home.join("lists"))?),
            ("Dir::State::Status", "/dev/null".into()),
            ("Dir::Cache", sh.create_dir(home.join("cache"))?),
            ("Dir::Cache::Archives", sh.create_dir(&downloads)?),
            ("Debug::NoLocking", "true".into()),
            ("APT::Architecture", architecture.name.into()),
            ("APT::Architectures", architecture.name.into()),
            ("APT::Sandbox::User", "root".into()),
        ];
        let settings = settings.map(|(name, value)| format!("-o{name}={}", value.display())).into();
        let apt = Self { sh, settings, downloads };

        static UPDATED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
        let mut updated = UPDATED.lock().expect("nothing panics while it is held");
        if !updated.contains(&home) {
            apt.get().arg("update").run()?;
            updated.push(home);
        }
        Ok(apt)
    }

    fn get(&self) -> Cmd<'a> {
        self.sh.cmd("apt-get").args(&self.settings).arg("-qq").quiet()
    }

    pub fn kernel_behind(&self, package: &str) -> Result<Option<String>> {
        let listing = self.sh.cmd("apt-cache").args(&self.settings).args(["depends", package]).read()?;
        let mut dependencies = listing.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
        Ok(dependencies.find(|name| name.starts_with("linux-image-")).map(String::from))
    }

    pub fn download(&self, package: &str) -> Result<Vec<PathBuf>> {
        let _inside = self.sh.push_dir(&self.downloads);
        self.get().args(["download", package]).run()?;
        self.archives()
    }

    /// Downloads all that installing `packages` would. One may be the path of a .deb, which is left out.
    pub fn download_with_needs(&self, packages: &[&str]) -> Result<Vec<PathBuf>> {
        self.get().args(["install", "--download-only", "--no-install-recommends"]).args(packages).run()?;
        self.archives()
    }

    fn archives(&self) -> Result<Vec<PathBuf>> {
        let files = self.sh.read_dir(&self.downloads)?.into_iter();
        Ok(files.filter(|file| file.extension().is_some_and(|extension| extension == "deb")).collect())
    }
}
