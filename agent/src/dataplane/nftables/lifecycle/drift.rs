//! Noticing that someone else has changed our rules.

use std::io;

use crate::dataplane::nftables::expressions::Name;
use crate::dataplane::nftables::transport::Table;

#[derive(Default)]
pub struct DriftCheck {
    /// The chains in force, and how many rules each should have.
    chains: Vec<Name>,
    lengths: Vec<usize>,
    /// The digest of the chains in force, as the first check found them.
    digest: Option<u64>,
    /// The version of the kernel's ruleset when the chains were last intact.
    version: Vec<u8>,
}

impl DriftCheck {
    pub fn expecting(lengths: impl Iterator<Item = (Name, usize)>) -> Self {
        let (chains, lengths) = lengths.unzip();
        Self { chains, lengths, ..Self::default() }
    }

    /// Call this before writing some of the chains again, as the kernel then numbers their rules anew.
    pub fn forget_digest(&mut self) {
        self.digest = None;
    }

    /// Whether the chains are as we wrote them. Their rules are only read when some table has changed.
    pub fn is_intact(&mut self, table: &Table) -> io::Result<bool> {
        let version = table.ruleset_version()?;
        if version != self.version {
            let (lengths, digest) = table.inspect(&self.chains)?;
            if lengths != self.lengths || *self.digest.get_or_insert(digest) != digest {
                return Ok(false);
            }
            self.version = version;
        }
        Ok(true)
    }
}
