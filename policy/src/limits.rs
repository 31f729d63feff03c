//! The stated limits. Input past one is refused with a message that names it.

pub const MAX_POLICY_BYTES: usize = 8 << 20;
pub const MAX_RULES_PER_NODE: usize = 2048;
/// A rule makes at most two clauses, and eBPF has room for no more.
pub const MAX_CLAUSES: usize = 2 * MAX_RULES_PER_NODE;
pub const MAX_PREFIXES: usize = 200_000;
pub const MAX_NODES: usize = 10_000;
/// This size has room for `MAX_NODES` Nodes as `kubectl` prints them, image lists included.
pub const MAX_NODE_LIST_BYTES: usize = 512 << 20;
pub const MAX_OBJECT_LIST_BYTES: usize = 512 << 20;
/// eBPF has counters for two plans with this many outcomes.
pub const MAX_OUTCOMES: usize = 6290;
pub const MAX_NAME_BYTES: usize = 253;
pub const MAX_DESCRIPTION_BYTES: usize = 4096;
/// How many patterns the globs of one rule's `interfaces` may come to.
pub const MAX_NAME_PATTERNS: usize = 128;
/// The most flows that a `limit` may admit in its period.
pub const MAX_RATE: u32 = 1_000_000;
/// How many rules a confined policy may have, and how many entries in its networks and its rules' `from` and `except`.
pub const MAX_CONFINED_RULES: usize = 32;
pub const MAX_CONFINED_ENTRIES: usize = 1000;

// The limits below bound what a text of the allowed size can cost to read.
// Policies at the limits above are well within them.
pub const MAX_VALUES: usize = 1_000_000;
pub const MAX_KEYS: usize = 225_000;
pub const MAX_MAPPINGS: usize = 50_000;
pub const MAX_MERGED_KEYS: usize = 50_000;
pub const MAX_ANCHORS: usize = 50_000;
/// How many values one file's anchors may hold, and how many its aliases may repeat.
pub const MAX_ALIASED_VALUES: usize = 300_000;
pub const MAX_DEPTH: usize = 64;
