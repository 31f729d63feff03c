//! What the agent keeps in its state folder, so that a restart or a reboot loses nothing.

mod folder;
mod saved;
mod saver;

pub use self::folder::Store;
pub use self::saved::{Audited, LockoutRefusal, Options, Saved};
pub use self::saver::Saver;
