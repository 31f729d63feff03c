//! Warnings of what is valid, but likely to be a mistake. Host bits are noticed earlier, as a CIDR is read.

mod all;
mod cover;
mod exceptions;
mod joining;
mod labels;
mod limits;
mod members;
mod objects;
mod pods;
mod rules;
mod symbol;

pub use self::all::{membership_warnings, warnings};
pub use self::pods::notes;
