//! Noticing that someone else has changed our rules.

use std::collections::BTreeSet;
use std::io;

use crate::dataplane::nftables::expressions::Name;
use crate::dataplane::nftables::ruleset::Keys;
use crate::dataplane::nftables::transport::Table;

#[derive(Default)]
pub struct DriftCheck {
    /// The chains in force, and how many rules each should have.
    chains: Vec<Name>,
    lengths: Vec<usize>,
    /// The digest of the chains in force, as the first check found them.
    digest: Option<u64>,
    /// What the sets hold that are not constant, and that no rule fills.
    keys: Keys,
    /// The version of the kernel's ruleset when the chains were last intact.
    version: Option<u32>,
}

impl DriftCheck {
    pub fn expecting(lengths: impl Iterator<Item = (Name, usize)>, keys: Keys) -> Self {
        let (chains, lengths) = lengths.unzip();
        Self { chains, lengths, keys, ..Self::default() }
    }

    /// Call this before writing some of the chains again, as the kernel then numbers their rules anew.
    pub fn forget_digest(&mut self) {
        self.digest = None;
    }

    /// Call this after a commit that has changed only `keys`. If no other came between, nothing need be read again.
    pub fn note_change_of_keys(&mut self, table: &Table, keys: Keys) -> io::Result<()> {
        self.keys = keys;
        let version = table.ruleset_version()?;
        if self.version == Some(version.wrapping_sub(1)) {
            self.version = Some(version);
        }
        Ok(())
    }

    /// Whether the chains are as we wrote them. Their rules are only read when some table has changed.
    pub fn is_intact(&mut self, table: &Table) -> io::Result<bool> {
        let version = Some(table.ruleset_version()?);
        if version != self.version {
            let (lengths, digest) = table.inspect(&self.chains)?;
            if lengths != self.lengths || *self.digest.get_or_insert(digest) != digest {
                return Ok(false);
            }
            for (set, keys) in &self.keys {
                if BTreeSet::from_iter(table.keys_in(set, |key| Some(key.into()))?) != *keys {
                    return Ok(false);
                }
            }
            self.version = version;
        }
        Ok(true)
    }
}
