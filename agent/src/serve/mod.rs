//! How others read the agent's state.

pub mod control;
pub mod http;
mod metrics;
mod scrape;
