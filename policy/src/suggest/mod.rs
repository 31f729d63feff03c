//! From audited packets to the rules that would admit them.
//!
//! Each agent keeps a [`Tally`], and puts it in the policies' terms as its [`Evidence`].

mod observation;
mod tally;

pub use observation::{Evidence, Observation, observe};
pub use tally::Tally;
