//! Whether the kernel still holds what was applied.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Intact,
    /// Another tool's program has come or gone.
    Outdated,
    Damaged(&'static str),
}
