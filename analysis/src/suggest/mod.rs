//! From audited packets to the rules that would admit them.
//!
//! Each agent keeps a [`Tally`], and puts it in the policies' terms as its [`Evidence`]. The evidence
//! of any number of agents makes a [`Proposal`].

mod apart;
mod directory;
mod grouping;
mod intent;
mod observation;
mod proposal;
mod tally;

pub use self::observation::{Evidence, observe};
pub use self::proposal::Proposal;
pub use self::tally::Tally;
