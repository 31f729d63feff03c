//! Talking to the kernel, through libnftnl and netlink.

pub mod ffi;
mod log;
mod table;

pub use self::ffi::{Declaration, Elements};
pub use self::log::Log;
pub use self::table::{Contents, Table};
