//! Whether the kernel still holds what was applied.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Intact,
    /// Another tool's program has come or gone, or the node's turn at XDP has come.
    Outdated,
    /// Another tool's program runs before one of ours.
    Overtaken,
    Damaged(&'static str),
}
