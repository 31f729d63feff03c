//! Who may reach what in effect, and how a change moves that. It reads compiled plans, not rules.
//!
//! Addresses, ports and [`links`] are cut once into [`atoms`], so that every set is a bit set. For each atom of
//! ports and of links, [`drops`] finds the [`pairs`] of addresses that a node drops or limits. What one plan drops and
//! another does not becomes rows, whose sets a [`vocabulary`] puts into words.

mod addresses;
mod atoms;
mod diff;
mod drops;
mod links;
mod matrix;
mod pairs;
mod ports;
mod published;
mod published_diff;
mod receivers;
mod row;
mod side;
mod space;
mod vocabulary;

pub(crate) use self::addresses::cidrs;
pub use self::diff::diff;
pub use self::matrix::matrix;
pub(crate) use self::ports::{icmp_entry, icmp_parts};
pub use self::row::{Change, Only, Reach};
pub use self::vocabulary::Description;
