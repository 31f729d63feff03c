//! From what an operator wrote to what one node enforces, with no I/O.
//!
//! [`api`] reads the documents, and [`resolve`] merges them and resolves their names. [`cluster`] says which
//! Nodes and addresses each name stands for. [`plan`] compiles all that for one node. Each of these
//! imports only from those before it, and from [`net`].

pub mod api;
pub mod cluster;
pub mod diagnostic;
pub mod limits;
pub mod net;
pub mod plan;
pub mod resolve;
#[cfg(test)]
mod tests;
