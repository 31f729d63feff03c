//! Deleting earlier generations. Deletion comes a while after a switch, because the kernel empties a deleted
//! map at once, under any packet that is still in the old rules.

use std::collections::HashSet;
use std::io;
use std::time::{Duration, Instant};

use crate::dataplane::nftables::expressions::Name;
use crate::dataplane::nftables::transport::{Contents, Table};

/// The wait between a switch and a sweep, which is far longer than a packet stays in the rules.
const GRACE: Duration = Duration::from_millis(100);
/// Under a stream of changes, we stop and wait for a sweep after this many switches.
const MAX_UNSWEPT: usize = 8;

#[derive(Default)]
pub struct Gc {
    /// The chains, sets and counters in force. It is `None` when no sweep is due.
    keep: Option<HashSet<Name>>,
    /// When each switch since the last sweep was made.
    switches: Vec<Instant>,
}

impl Gc {
    /// Stops all deletion until the next switch.
    pub fn hold(&mut self) {
        self.keep = None;
    }

    pub fn note_switch(&mut self, keep: HashSet<Name>) {
        self.keep = Some(keep);
        self.switches.push(Instant::now());
    }

    /// Keeps something that has been added since the last switch.
    pub fn spare(&mut self, name: Name) {
        if let Some(keep) = &mut self.keep {
            keep.insert(name);
        }
    }

    pub fn sweep(&mut self, table: &Table) -> io::Result<()> {
        let wait = self.switches.last().map_or(Duration::ZERO, |last| GRACE.saturating_sub(last.elapsed()));
        if !wait.is_zero() && self.switches.len() < MAX_UNSWEPT {
            return Ok(());
        }
        let Some(keep) = self.keep.take() else { return Ok(()) };
        std::thread::sleep(wait);
        self.switches.clear();
        let mut unused = Contents { counters: table.counter_names()?, ..table.contents()? };
        for names in [&mut unused.chains, &mut unused.sets, &mut unused.counters] {
            names.retain(|name| !keep.contains(name));
        }
        table.delete(&unused)
    }
}
